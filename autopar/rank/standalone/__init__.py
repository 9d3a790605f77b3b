"""What an exported folder's `train.py` has in place of autopar's runtime."""
