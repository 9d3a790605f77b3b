"""autopar as a strategy for Lightning's `Trainer`. It needs the extra `autopar[lightning]`."""

from autopar.lightning.strategy import AutoparStrategy

__all__ = ["AutoparStrategy"]
