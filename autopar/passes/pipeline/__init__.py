"""Microbatches and stages: what repeats, where it runs, and in which order."""
