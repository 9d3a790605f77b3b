"""Steps the user's optimizer class on each rank's tensors, with the user's settings."""

from autopar.runtime.optimizer.sharded import sharded_optimizer as sharded_optimizer
