"""Whether the predicted peak fits a device."""

from __future__ import annotations

from typing import NamedTuple

import torch

from autopar.ir.graph import ShardedGraph
from autopar.ir.units import size

_TIGHT = 0.9
"""The peak counts tensors only. The allocator's gaps, the kernels' scratch space and NCCL's buffers come on top."""


class Fit(NamedTuple):
    peak: int
    room: int
    whose: str
    is_limited: bool = False
    """Whether `memory_limit` sets the room."""

    @property
    def is_over(self) -> bool:
        return self.peak > self.room

    @property
    def verdict(self) -> str:
        return "does not fit" if self.is_over else "barely fits" if self.peak > _TIGHT * self.room else "fits"

    @property
    def share(self) -> str:
        """For example "35% of a device's 80 GiB"."""
        part = "under 1%" if 100 * self.peak < self.room else f"{self.peak / self.room:.0%}"
        amount = f"{size(self.peak - self.room)} more than" if self.is_over else f"{part} of"
        return f"{amount} {self.whose} {size(self.room)}"


def fit_of(graph: ShardedGraph, peak: int) -> Fit:
    """Against a device of the strategy's cluster, or with none named the program's own GPU; or a lower limit."""
    strategy = graph.strategy
    fit = Fit(peak, strategy.machines.memory, "a device's")
    if strategy.cluster is None and graph.device.type == "cuda" and torch.cuda.is_available():
        fit = Fit(peak, torch.cuda.get_device_properties(graph.device).total_memory, "this GPU's")
    is_limited = strategy.memory_limit is not None and strategy.memory_bytes <= fit.room
    return Fit(peak, strategy.memory_bytes, "the allowed", True) if is_limited else fit
