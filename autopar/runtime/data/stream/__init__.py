"""A sharded loader over an `IterableDataset`. Every rank reads all of it, and they compare what they read."""
