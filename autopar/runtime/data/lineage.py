"""Follows a sharded loader's rows through the user's loop, to tell whether one device would have the same."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.runtime.control.fingerprint import checksum
from autopar.runtime.data.rowwise import FILLS, RESHAPES, goes_by_rows, tensors_in

_TAKE_SETTINGS = {"slice", "select", "roll", "fill", "masked_fill", "constant_pad_nd", "full_like", "floor_divide"}
"""Beside the pointwise ops, those whose numbers are never a count of rows, and so must be equal on all ranks."""


@dataclass(frozen=True)
class Lineage:
    samples: int
    """How many this rank has."""
    history: int = 0
    """A checksum of the numbers that went into it. Ranks that scale or crop differently have no common batch."""
    mixed_by: str | None = None
    """The first call that is not known to go row by row."""


_NOTHING = Lineage(0)
_writes: weakref.WeakKeyDictionary[Any, Lineage] = weakref.WeakKeyDictionary()
"""What in-place writes add to the lineage of every view of a storage."""


def with_writes(tensor: Tensor, lineage: Lineage) -> Lineage:
    written = _written(tensor)
    return Lineage(lineage.samples, (lineage.history + written.history) % 2**32, lineage.mixed_by or written.mixed_by)


def _written(tensor: Tensor) -> Lineage:
    return _writes.get(tensor.untyped_storage(), _NOTHING) if _writes and tensor.layout == torch.strided else _NOTHING


class RowFollower(torch_private.TorchDispatchMode):
    """Watches the ops of one call of a torch function."""

    def __init__(self, call: str, parts: Sequence[tuple[Tensor, Lineage]], mixes: bool) -> None:
        super().__init__()
        self._call, self._mixes = call, mixes
        self._known = {id(tensor): (tensor, lineage) for tensor, lineage in parts}
        self._written_to: set[torch.UntypedStorage] = set()

    def lineage(self, tensor: Tensor) -> Lineage | None:
        """Before `with_writes`. A plain tensor has one if a view of it was written to."""
        if self._has_rows(tensor):
            return self._known[id(tensor)][1]
        is_written = tensor.layout == torch.strided and tensor.untyped_storage() in self._written_to
        return Lineage(0, 0, self._call) if is_written else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        parts = list(filter(self._has_rows, tensors_in((args, kwargs))))
        if not parts:
            return op(*args, **kwargs)
        if kernel := torch_private.composite_kernel(op):
            with self:  # In inference mode, autograd has not taken `to` and `reshape` apart.
                return kernel(*args, **kwargs)
        arguments, name = torch_private.arguments(op), op.overloadpacket.__name__.removesuffix("_")
        given = dict(zip((each.name for each in arguments), torch_private.flat_arguments(op, args, kwargs)))
        with torch_private.no_modes():
            lineage = self._of_result(name, op.tags, given, parts)
        count, made = parts[0].shape[:1], op(*args, **kwargs)
        targets = tensors_in([given[each.name] for each in arguments if each.alias_info and each.alias_info.is_write])
        for tensor in (*targets, *tensors_in(made)):
            is_folded = name in RESHAPES and tensor.ndim > 0 and len(tensor) % max(lineage.samples, 1) == 0
            if tensor.shape[:1] == count or is_folded:
                self._note(tensor, lineage, bool(targets))
            elif name not in FILLS:
                self._note(tensor, replace(lineage, mixed_by=lineage.mixed_by or self._call), bool(targets))
        return made

    def _has_rows(self, value: Any) -> bool:
        return id(value) in self._known

    def _of_result(self, name: str, tags: Sequence[Any], given: Mapping[str, Any], parts: Sequence[Tensor]) -> Lineage:
        lineages = [with_writes(*self._known[id(part)]) for part in parts]
        samples, mixed_by = lineages[0].samples, next((each.mixed_by for each in lineages if each.mixed_by), None)
        if mixed_by or self._mixes or not goes_by_rows(name, tags, given, self._has_rows):
            return Lineage(samples, 0, mixed_by or self._call)
        history = sum(each.history for each in lineages)
        if name in _TAKE_SETTINGS or torch.Tag.pointwise in tags:
            numbers = [self._number(value, parts[0].ndim) for value in given.values()]
            history += zlib.crc32(repr(numbers).encode()) if any(each is not None for each in numbers) else 0
        return Lineage(samples, history % 2**32)

    def _number(self, value: Any, ndim: int) -> Any:
        """The host does not wait to read a tensor on a GPU."""
        if type(value) is Tensor and value.is_cpu and not self._has_rows(value):
            return checksum(value[:1] if value.ndim == ndim else value)
        return value if isinstance(value, Number | list) else None

    def _note(self, tensor: Tensor, lineage: Lineage, is_write: bool) -> None:
        if is_write and tensor.layout == torch.strided:
            own = self._known.setdefault(id(tensor), (tensor, replace(lineage, history=0)))[1]
            _writes[tensor.untyped_storage()] = replace(lineage, history=lineage.history - own.history)
            self._written_to.add(tensor.untyped_storage())
        else:
            self._known[id(tensor)] = tensor, replace(lineage, history=lineage.history - _written(tensor).history)
