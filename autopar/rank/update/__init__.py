"""What follows backward: unscaling, clipping, and the optimizer's step on a rank's shards."""
