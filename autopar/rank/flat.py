"""Several cut tensors as one message, in which every owner's part has the same length.

That is the form which NCCL gathers and reduce-scatters in one call. Filling and emptying it takes a few copies,
however many owners there are, and none of them needs an index tensor or the host:

    bucket                                   around its gather                            before its reduce-scatter
    one tensor whose dim 0 divides evenly    the shard's cast, if any                     none
    several such tensors                     one copy in, which also casts, and one out   one `cat`
    any other cut, which is padded           a strided copy for each stretch of equals    the same

Between CPU processes, tensors that are cut along dim 0 are neither joined nor padded.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layouts import Shape
from .owners import Owners

_PART_ALIGNMENT = 16
"""In bytes. NCCL moves less at a time where a part begins elsewhere."""
_LARGE_BYTES = 2**20
"""A smaller copy takes no longer than its launch."""


class Stretch(NamedTuple):
    """Runs of one length that neighbouring owners have in turn. One strided copy moves them all."""

    first: int
    owners: int
    length: int
    start: int
    """Where the first run is in a row of the whole tensor."""
    offset: int
    """Where each run is in a row of its owner's shard."""
    width: int
    """The length of that row."""


class Share(NamedTuple):
    """A tensor, seen as rows that are all cut alike, and its place in each owner's part."""

    rows: int
    stretches: tuple[Stretch, ...]
    sizes: tuple[int, ...]
    """Of each owner's shard."""
    is_plain: bool
    """Whether the tensor's own memory is equal parts in order."""


class EqualParts:
    """The message is [owners, length]. A tensor has the same columns in every part: as many as its largest shard."""

    def __init__(self, forms: Sequence[tuple[Shape, int, Owners]], count: int, itemsize: int) -> None:
        """A form is a tensor's whole shape, the dim that is cut, and its owners."""
        self.count, self.shares = count, [_share(*form, count) for form in forms]
        self.plain = [index for index, share in enumerate(self.shares) if share.is_plain]
        self.others = [index for index, share in enumerate(self.shares) if not share.is_plain]
        self._widths = [self.shares[index].sizes[0] for index in self.plain]
        self._starts, used = [0] * len(forms), 0
        for index in (*self.plain, *self.others):
            self._starts[index], used = used, used + max(self.shares[index].sizes)
        self.is_one_tensor = len(forms) == len(self.plain) == 1
        """Whether the message is the tensor itself."""
        unit = 1 if self.is_one_tensor else max(1, _PART_ALIGNMENT // itemsize)
        self.length = -(-used // unit) * unit
        self.has_gaps = self.length * count > sum(sum(share.sizes) for share in self.shares)

    def shards(self, part: Tensor, owner: int, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Views of an owner's part."""
        places = zip(self._starts, self.shares, shapes)
        return [part[start : start + share.sizes[owner]].view(shape) for start, share, shape in places]

    def join(self, wholes: Sequence[Tensor]) -> Tensor:
        """The flat message, from contiguous tensors."""
        if self.is_one_tensor:
            return wholes[0].view(-1)
        message = (wholes[0].new_zeros if self.has_gaps else wholes[0].new_empty)(self.count, self.length)
        if self.plain:
            torch.cat(self._by_owner(wholes), 1, out=message[:, : sum(self._widths)])
        copy_all(*self._stretches(message, wholes))
        return message.view(-1)

    def part(self, flat: Tensor, wholes: Sequence[Tensor]) -> None:
        """Fill contiguous tensors from the message."""
        message = flat.view(self.count, self.length)
        if self.plain:
            torch.split_with_sizes_copy(message[:, : sum(self._widths)], self._widths, 1, out=self._by_owner(wholes))
        copy_all(*reversed(self._stretches(message, wholes)))

    def _by_owner(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        return [wholes[index].view(self.count, width) for index, width in zip(self.plain, self._widths)]

    def _stretches(self, message: Tensor, wholes: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The same elements in the message and in the tensors, as [owners, rows, length]."""
        in_message, in_wholes = [], []
        for index in self.others:
            (rows, stretches, *_), column = self.shares[index], self._starts[index]
            for first, owners, length, start, offset, width in stretches:
                shards = message[first : first + owners, column : column + rows * width].view(owners, rows, width)
                in_message.append(shards[:, :, offset : offset + length])
                runs = wholes[index].view(rows, -1)[:, start : start + owners * length]
                in_wholes.append(runs.view(rows, owners, length).transpose(0, 1))
        return in_message, in_wholes


@functools.lru_cache(maxsize=4096)
def equal_parts(forms: tuple[tuple[Shape, int, Owners], ...], count: int, itemsize: int) -> EqualParts:
    return EqualParts(forms, count, itemsize)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies that may also cast. On CUDA, contiguous ones share a kernel."""
    if len(targets) == 1:
        Tensor.copy_(*_in_words(targets[0], sources[0]))
    elif targets:
        torch.ops.aten._foreach_copy_.default(targets, sources)


def _in_words(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The same copy in pieces of 8 bytes, if it can be. Between strided tensors, CUDA moves each element by itself."""
    if target.nbytes < _LARGE_BYTES or target.dtype != source.dtype or target.itemsize >= 8 or target.is_complex():
        return target, source
    count = 8 // target.itemsize
    for x in (target, source):
        *outer, inner = x.stride()
        if inner != 1 or any(step % count for step in (*outer, x.shape[-1], x.storage_offset())):
            return target, source
    return target.view(torch.int64), source.view(torch.int64)


def _share(shape: Shape, dim: int, owners: Owners, count: int) -> Share:
    rows, inner = math.prod(shape[:dim]) * owners.repeat, math.prod(shape[dim + 1 :])
    runs = [(owner, length * inner) for owner, length in owners.runs if rows * inner]
    widths, used = [0] * count, [0] * count
    for owner, length in runs:
        widths[owner] += length
    stretches: list[Stretch] = []
    for (owner, length), start in zip(runs, itertools.accumulate((length for _, length in runs), initial=0)):
        last, key = stretches[-1] if stretches else None, (owner, length, used[owner], widths[owner])
        if last and (last.first + last.owners, last.length, last.offset, last.width) == key:
            stretches[-1] = last._replace(owners=last.owners + 1)
        else:
            stretches.append(Stretch(owner, 1, length, start, used[owner], widths[owner]))
        used[owner] += length
    is_plain = rows == len(stretches) == 1 and stretches[0].owners == count
    return Share(rows, tuple(stretches), tuple(rows * width for width in widths), is_plain)
