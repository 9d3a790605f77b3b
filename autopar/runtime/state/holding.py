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
from autopar.layout import Cut, Layout, Mesh, Shape
from autopar.layout.layout import is_apart, together, whole
from autopar.rank.checksums import checksum
from autopar.rank.shards import shard_of
from autopar.runtime.executors import Executor, Hosts
from autopar.runtime.state.release import refill, release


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


@dataclass(frozen=True, eq=False)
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


@dataclass(frozen=True)
class Ring:
    """What the replicas keep of one weight for an exchange in 8 bits."""

    hosts: Hosts
    sides: list[Sharded]
    """Its value at the last exchange, and the left and the right neighbour's."""


class Holding:
    """Shared by every program that reads the tensor, so all of them see its present value."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Callable[[], Tensor] = weakref.ref(tensor)  # type: ignore[assignment]
        self._copies: dict[Arrangement, tuple[Executor, list[Tensor]]] = {}
        self._source = 0
        """While there are no shards: the rank whose tensor has the value."""
        self._lent = False
        """Whether only some ranks' tensors were filled again."""
        self._fingerprint = -1, 0
        self._provisional = False
        """Whether the shards are as a file was read, and so need not stay once a program asks for others."""
        self._aside: Sharded | None = None
        """The replicas' own values, while the user's tensor has their average."""
        self.ring: Ring | None = None
        self.has_changed = False
        """Whether a step has written the tensor."""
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
        layouts = (together(place.layout) for place in self._copies if place.mesh == mesh)
        return None if self._provisional else next(layouts, None)

    def replicas(self, executor: Executor) -> Sharded | None:
        """The replicas' own values, if they differ. They go on after a `give_back`, unless the user has set others."""
        for place, (holder, shards) in self._copies.items():
            if is_apart(place.layout):
                return Sharded(holder, place.layout, shards)
        if self._aside and not _same_bits(self._whole(executor), self._aside.whole()):
            self._aside = self.ring = None
        return self._aside

    def place_for(self, wanted: Arrangement) -> Arrangement:
        """A place that has the value on the same ranks, or else `wanted`."""
        return next((place for place in self._copies if place.ranks == wanted.ranks), wanted)

    def shards(self, place: Arrangement, executor: Executor, name: str) -> list[Tensor]:
        """The value as a program holds it. The first program to ask takes it from the user's tensor."""
        copy = self._copies.get(place)
        if copy is None:
            own = self.replicas(executor)
            made = own.laid_out(place, executor) if own else own_shards(self._whole(executor), place.layout, executor)
            release(self._tensor(), name)
            self._copies = {} if self._provisional else self._copies
            if own and not is_apart(place.layout):
                self._copies[place_of(own.executor, own.layout)] = own.executor, own.shards
            copy = self._copies[place] = executor, made
            self._source, self._lent, self._provisional, self._aside = 0, False, False, None
        return copy[1]

    def sharded(self, executor: Executor) -> Sharded:
        """The value for reading, without communication if a program holds it."""
        if own := self.replicas(executor):
            return own
        for place, (holder, shards) in self._copies.items():
            return Sharded(holder, place.layout, shards)
        return Sharded.replicated(self._whole(executor), executor)

    def restore(self, value: Sharded, name: str) -> None:
        """Take these shards as the value. The user's tensor may be on the meta device."""
        tensor, place = self._tensor(), place_of(value.executor, value.layout)
        if tensor.is_meta:
            refill(tensor, torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape))
        release(tensor, name)
        self._provisional |= place not in self._copies
        self._copies = {place: (value.executor, value.shards)}
        self._source, self._lent, self._aside, self.ring = 0, False, None, None

    def written(self, place: Arrangement) -> None:
        """Note that the shards in `place` have changed, which outdates any others."""
        self.has_changed, self._provisional = True, False
        if len(self._copies) > 1:
            self._copies = {place: self._copies[place]}
            self.ring = self.ring if is_apart(place.layout) else None

    def whole(self, executor: Executor) -> Tensor:
        """A copy of the value, on every rank."""
        return self._whole(executor) if self._copies else self._whole(executor).clone()

    def assign(self, value: Tensor) -> None:
        """Set the value from a whole tensor that every rank has."""
        self.ring = None
        if not self._copies:
            self._tensor().detach().copy_(value)
        for place, (executor, shards) in self._copies.items():
            for comm, shard in zip(executor.comms, shards):
                shard.copy_(shard_of(value, place.layout, comm.coordinates))

    def give_back(self, executor: Executor, rank: int | None = None) -> None:
        """Put the value into the user's tensor, on one rank or all, and drop the shards."""
        if self.is_taken:
            value = self.whole(executor)
            self._aside, self._copies = self.replicas(executor), {}
            self._lent = rank is not None and len(executor.comms) < executor.mesh.size
            self._source = rank if rank is not None and self._lent else 0
            if executor.receives(rank):
                refill(self._tensor(), value)

    def _whole(self, executor: Executor) -> Tensor:
        for place, (holder, shards) in self._copies.items():
            return holder.whole(shards, place.layout).to(executor.device)
        with torch_private.no_torch_function():
            return executor.from_rank(self._tensor().detach(), self._source)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return bool(torch.isclose(first, second.to(first.device), rtol=0, atol=0, equal_nan=True).all())


_HOLDINGS = WeakIdKeyDictionary()


def holding_of(tensor: Tensor) -> Holding:
    if tensor not in _HOLDINGS:
        _HOLDINGS[tensor] = Holding(tensor)
    return _HOLDINGS[tensor]
