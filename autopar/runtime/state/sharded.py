"""A value as the parts that ranks hold."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from autopar.layout import Cut, Layout, Mesh, Shape
from autopar.layout.layout import is_apart, whole
from autopar.rank.shards import shard_of
from autopar.runtime.executors import Executor


@dataclass(frozen=True, eq=False)
class Arrangement:
    """A way to hold a tensor. Equal places are one object, so a step looks them up by identity."""

    mesh: Mesh
    layout: Layout
    ranks: int
    """How many of the mesh's ranks are in this process."""


@functools.cache
def _place(mesh: Mesh, layout: Layout, device: torch.device, ranks: int) -> Arrangement:
    return Arrangement(mesh, layout, ranks)


def place_of(executor: Executor, layout: Layout) -> Arrangement:
    return _place(executor.mesh, layout, executor.device, len(executor.comms))


def own_shards(whole: Tensor, layout: Layout, executor: Executor) -> list[Tensor]:
    """A copy of its part for each rank in this process."""
    return [shard_of(whole, layout, comm.coordinates).clone() for comm in executor.comms]


@dataclass(eq=False)
class Sharded:
    """A value as the parts of an executor's ranks."""

    executor: Executor
    layout: Layout
    shards: list[Tensor]

    @staticmethod
    def replicated(value: Tensor, executor: Executor) -> Sharded:
        """For reading only, as the ranks share `value`."""
        return Sharded(executor, whole(executor.mesh), [value] * len(executor.comms))

    @property
    def shape(self) -> Shape:
        sizes = {cut.dim: cut.owners.size for cut in self.layout if isinstance(cut, Cut)}
        return tuple(sizes.get(dim, size) for dim, size in enumerate(self.shards[0].shape))

    def whole(self, replica: int | None = None) -> Tensor:
        return self.executor.whole(self.shards, self.layout, replica)

    def on(self, executor: Executor) -> Sharded:
        """The value on this executor's ranks, for reading."""
        return self if self.executor.is_like(executor) else Sharded.replicated(self.whole(), executor)

    def laid_out(self, place: Arrangement, executor: Executor) -> list[Tensor]:
        if place is place_of(self.executor, self.layout):
            return self.shards
        if is_apart(self.layout) and is_apart(place.layout) and self.executor.is_like(executor):
            wholes = zip(self.executor.each_whole(self.shards, self.layout), executor.comms)
            return [shard_of(own.to(executor.device), place.layout, comm.coordinates).clone() for own, comm in wholes]
        return own_shards(self.whole().to(executor.device), place.layout, executor)

    def cut_further(self, place: Arrangement, executor: Executor) -> list[Tensor] | None:
        """The shards in `place`, for reading, if each rank has its own already."""
        if not self.executor.is_like(executor) or any(a not in (None, b) for a, b in zip(self.layout, place.layout)):
            return None
        held = zip(self.shards, executor.comms)
        return [shard_of(x, place.layout, comm.coordinates, self.layout).to(executor.device) for x, comm in held]

    def copied(self) -> Sharded:
        return Sharded(self.executor, self.layout, [shard.clone() for shard in self.shards])
