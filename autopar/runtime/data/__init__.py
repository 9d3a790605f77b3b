"""Batches of which each rank has only its part."""
