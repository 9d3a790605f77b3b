"""Sharded checkpoints in the format of torch.distributed.checkpoint, and the other files that hold weights."""

from autopar.runtime.checkpoint.agreement import calling
from autopar.runtime.checkpoint.contents import Contents
from autopar.runtime.checkpoint.loading import load
from autopar.runtime.checkpoint.saving import save

__all__ = ["Contents", "calling", "load", "save"]
