"""The order of a rank's step, and what its in-place ops may overwrite."""
