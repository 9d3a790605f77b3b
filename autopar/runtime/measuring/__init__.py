"""Timing, profiling and watching a rank's steps."""
