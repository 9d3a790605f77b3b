"""Where the present value of a user's tensor is: in the tensor itself, or in the shards of some programs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.layout import Layout, Mesh
from autopar.layout.shards import shard_of
from autopar.runtime.executors import Executor
from autopar.runtime.fingerprint import checksum
from autopar.runtime.release import refill, release


@dataclass(frozen=True, eq=False)
class Place:
    """A way to hold a tensor. Equal places are one object, so a step looks them up by identity."""

    mesh: Mesh
    layout: Layout
    ranks: int
    """How many of the mesh's ranks are in this process."""


@functools.cache
def _place(mesh: Mesh, layout: Layout, device: torch.device, ranks: int) -> Place:
    return Place(mesh, layout, ranks)


def place_of(executor: Executor, layout: Layout) -> Place:
    return _place(executor.mesh, layout, executor.device, len(executor.comms))


def own_shards(whole: Tensor, layout: Layout, executor: Executor) -> list[Tensor]:
    """A copy of its part for each rank in this process."""
    return [shard_of(whole, layout, comm.coordinates).clone() for comm in executor.comms]


class Holding:
    """Shared by every program that reads the tensor, so all of them see its present value."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Callable[[], Tensor] = weakref.ref(tensor)  # type: ignore[assignment]
        self._copies: dict[Place, tuple[Executor, list[Tensor]]] = {}
        self._source = 0
        """While there are no shards: the rank whose tensor has the value."""
        self._lent = False
        """Whether only some ranks' tensors were filled again."""
        self._fingerprint = -1, 0
        self.agreed = False
        """Whether every rank has been given rank 0's value of a borrowed tensor."""

    @property
    def is_taken(self) -> bool:
        """Whether the user's tensor is released, on this rank or another."""
        return bool(self._copies) or self._lent

    def fingerprint(self) -> int:
        """Of a borrowed tensor that the ranks have agreed on, and that the user may change on each of them."""
        if self.is_taken or not self.agreed:
            return 0
        tensor = self._tensor()
        if self._fingerprint[0] != (version := torch_private.version(tensor)):
            self._fingerprint = version, checksum(tensor)
        return self._fingerprint[1]

    def layout_on(self, mesh: Mesh) -> Layout | None:
        return next((place.layout for place in self._copies if place.mesh == mesh), None)

    def place_for(self, wanted: Place) -> Place:
        """A place that has the value on the same ranks, or else `wanted`."""
        return next((place for place in self._copies if place.ranks == wanted.ranks), wanted)

    def shards(self, place: Place, executor: Executor, name: str) -> list[Tensor]:
        """The value as a program holds it. The first program to ask takes it from the user's tensor."""
        copy = self._copies.get(place)
        if copy is None:
            copy = self._copies[place] = executor, own_shards(self._whole(executor), place.layout, executor)
            release(self._tensor(), name)
            self._source, self._lent = 0, False
        return copy[1]

    def written(self, place: Place) -> None:
        """Note that the shards in `place` have changed, which outdates any others."""
        if len(self._copies) > 1:
            self._copies = {place: self._copies[place]}

    def whole(self, executor: Executor) -> Tensor:
        """A copy of the value, on every rank."""
        return self._whole(executor) if self._copies else self._whole(executor).clone()

    def assign(self, value: Tensor) -> None:
        """Set the value from a whole tensor that every rank has."""
        if not self._copies:
            self._tensor().detach().copy_(value)
        for place, (executor, shards) in self._copies.items():
            for comm, shard in zip(executor.comms, shards):
                shard.copy_(shard_of(value, place.layout, comm.coordinates))

    def give_back(self, executor: Executor, rank: int | None = None) -> None:
        """Put the value into the user's tensor, on one rank or all, and drop the shards."""
        if self.is_taken:
            value = self.whole(executor)
            self._copies = {}
            self._lent = rank is not None and len(executor.comms) < executor.mesh.size
            self._source = rank if rank is not None and self._lent else 0
            if executor.receives(rank):
                refill(self._tensor(), value)

    def _whole(self, executor: Executor) -> Tensor:
        for place, (holder, shards) in self._copies.items():
            return holder.whole(shards, place.layout).to(executor.device)
        with torch_private.no_torch_function():
            return executor.from_rank(self._tensor().detach(), self._source)


_HOLDINGS = WeakIdKeyDictionary()


def holding_of(tensor: Tensor) -> Holding:
    if tensor not in _HOLDINGS:
        _HOLDINGS[tensor] = Holding(tensor)
    return _HOLDINGS[tensor]
