"""Tensors without memory, which stand for a value that the ranks hold in shards, or for a view of one."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.rank.checksums import checksum
from autopar.runtime.control.fingerprint import CallRecord
from autopar.runtime.executors import Executor
from autopar.runtime.state.sharded import Arrangement, Sharded, place_of


class Store:
    """Where the value of an alias is."""

    name: str
    place: Arrangement | None
    """None while the value is in the plain tensor that `whole` gives."""
    is_weight = False
    norms: dict[float, Tensor] | None = None
    """By order, where they are kept until the next write."""

    def read(self) -> Sharded:
        raise NotImplementedError

    def write(self) -> Sharded:
        """Its shards may be changed in place."""
        return self.read()

    def become_plain(self, device: torch.device) -> None:
        """Give up the shards for one whole tensor, unless a program needs them."""

    def siblings(self) -> Sequence[Store]:
        """Those whose norms are likely to be wanted with this one's."""
        return ()

    def whole(self) -> Tensor:
        """For reading. It needs the other ranks only if the value is cut."""
        value = self.read()
        if not any(value.layout):
            return value.shards[0].contiguous()
        with value.executor.call(f'gathering "{self.name}"'):
            return value.whole()


class OwnShards(Store):
    """A result of an op on shards."""

    def __init__(self, name: str, value: Sharded) -> None:
        self.name, self.place = name, place_of(value.executor, value.layout)
        self._value: Sharded | Tensor = value

    def read(self) -> Sharded:
        assert isinstance(self._value, Sharded)
        return self._value

    def whole(self) -> Tensor:
        return self._value if isinstance(self._value, Tensor) else super().whole()

    def become_plain(self, device: torch.device) -> None:
        self._value, self.place = self.whole().to(device), None


class ShardAlias(Tensor):
    store: Store
    viewed: Callable[[Tensor], Tensor] | None = None
    """Takes this view of the store's whole value."""
    is_tracked = False
    """Whether autograd records its uses. Their results are whole, as each data rank has its own gradient for them."""

    def result(self, value: Sharded) -> Tensor:
        """A new tensor of this shape, for the result of an op on these shards."""
        raise NotImplementedError

    @property
    def place(self) -> Arrangement | None:
        """None if only the whole value will do."""
        return None if self.viewed else self.store.place

    def within(self, whole: Tensor) -> Tensor:
        return self.viewed(whole) if self.viewed else whole

    def whole(self) -> Tensor:
        """For reading."""
        return self.within(self.store.whole()).to(self.device)


def tensors_in(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            yield from tensors_in(each)


def replaced(item: Any, replace: Callable[[Tensor], Any]) -> Any:
    """The arguments of an op, with other tensors."""
    if isinstance(item, Tensor):
        return replace(item)
    if type(item) in (list, tuple):
        return type(item)([replaced(each, replace) for each in item])
    return {key: replaced(each, replace) for key, each in item.items()} if type(item) is dict else item


def agree_on_write(executor: Executor, stores: Sequence[Store], how: str, operands: Sequence[Any]) -> None:
    """Ranks that changed a value in different ways would hold parts of different values, or replicas that drift.

    A gradient that is only scaled is not worth the wait, as clipping does that in every step.
    """
    if len(executor.comms) == executor.mesh.size:
        return
    items = [item for each in operands for item in (each if isinstance(each, list) else [each])]
    given = [each for each in items if not isinstance(each, ShardAlias)]
    if any(store.is_weight for store in stores) or any(isinstance(each, Tensor) and each.ndim for each in given):
        values = [checksum(each) if isinstance(each, Tensor) else each for each in given]
        digest = zlib.crc32(repr(values).encode())
        more = f" and {len(stores) - 1} more" if len(stores) > 1 else ""
        with executor.call(CallRecord(f'changing "{stores[0].name}"{more} by {how}, with values #{digest:08x}')):
            pass
