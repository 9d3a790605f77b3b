"""A shard as boxes in the whole tensor's coordinates, and a shard put together from whatever boxes were stored."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from autopar.layout import Cut, Layout, Mesh, Owners, Shape
from autopar.layout.layout import held_indices, whole
from autopar.runtime.executors import Executor
from autopar.runtime.state.sharded_state import Sharded

BOX_BYTES = 32 * 2**20
"""A box is read and checked as a whole, so this bounds both a reader's buffer and what it reads in vain."""

Box = tuple[range, ...]
"""The indices on each dim."""
Index = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in files. Tied names share one of these."""

    shape: Shape
    dtype: torch.dtype
    pieces: Sequence[tuple[Box, Callable[[], Tensor]]]
    """Each box, and what reads it."""

    def whole(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._read([[[range(size)] for size in self.shape]], dtype or self.dtype, torch.device("cpu"))[0]

    def mapped(self) -> Tensor:
        """For reading only. A tensor that is one piece of a file takes no memory until it is looked at."""
        return self.pieces[0][1]() if len(self.pieces) == 1 else self.whole()

    def sharded(self, layout: Layout, executor: Executor, dtype: torch.dtype) -> Sharded:
        """The parts of this process's ranks. Boxes that none of them holds are not read."""
        held = [held_indices(self.shape, layout, comm.coordinates) for comm in executor.comms]
        return Sharded(executor, layout, self._read(held, dtype, executor.device))

    def _read(self, held: list[list[list[range]]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        parts = [[_Held(ranges) for ranges in dims] for dims in held]
        shards = [torch.empty([dim.size for dim in dims], dtype=dtype, device=device) for dims in parts]
        for box, read in self.pieces:
            piece = None
            for shard, dims in zip(shards, parts):
                for overlap in itertools.product(*(dim.overlaps(span) for dim, span in zip(dims, box))):
                    piece = read() if piece is None else piece
                    shard[tuple(local for local, _ in overlap)].copy_(piece[tuple(inner for _, inner in overlap)])
        return shards


class _Held:
    """The ascending ranges of one dim that a shard holds, one after the other."""

    def __init__(self, ranges: list[range]) -> None:
        self._ranges, self._stops = ranges, [each.stop for each in ranges]
        self._starts = list(itertools.accumulate(map(len, ranges), initial=0))
        self.size = self._starts[-1]

    def overlaps(self, span: range) -> Iterator[tuple[slice, slice]]:
        """Each stretch that is also in `span`: where it is in the shard, and where in `span`."""
        for index in range(bisect.bisect_right(self._stops, span.start), len(self._ranges)):
            held = self._ranges[index]
            start, stop = max(held.start, span.start), min(held.stop, span.stop)
            if start >= stop:
                return
            shift = self._starts[index] - held.start
            yield slice(start + shift, stop + shift), slice(start - span.start, stop - span.start)


def boxes_of(shape: Shape, itemsize: int, layout: Layout, coordinates: Sequence[int]) -> Iterator[tuple[Box, Index]]:
    """The boxes of a rank's shard, each with its place in the shard. An empty shard has none."""
    held = held_indices(shape, layout, coordinates)
    dims = [list(zip(ranges, itertools.accumulate(map(len, ranges), initial=0))) for ranges in held]
    for corner in itertools.product(*dims) if math.prod(shape) else ():
        for box in _bounded(tuple(span for span, _ in corner), max(1, BOX_BYTES // itemsize)):
            shifts = [local - span.start for span, local in corner]
            yield box, tuple(slice(span.start + shift, span.stop + shift) for span, shift in zip(box, shifts))


def _bounded(box: Box, most: int) -> Iterator[Box]:
    if volume(box) <= most:
        yield box
        return
    rows = max(1, most // volume(box[1:]))
    for start in range(0, len(box[0]), rows):
        for rest in _bounded(box[1:], most):
            yield (box[0][start : start + rows], *rest)


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def tile(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether the boxes hold every element exactly once."""
    if sum(map(volume, boxes)) != math.prod(shape) or any(len(box) != len(shape) for box in boxes):
        return False
    edges = [
        sorted({0, size, *(b[d].start for b in boxes), *(b[d].stop for b in boxes)}) for d, size in enumerate(shape)
    ]
    if any(each[0] != 0 or each[-1] != size for each, size in zip(edges, shape)):
        return False
    cells = [{edge: index for index, edge in enumerate(each)} for each in edges]
    covered = np.zeros([len(each) - 1 for each in edges], dtype=bool)
    for box in boxes:
        covered[tuple(slice(cell[span.start], cell[span.stop]) for cell, span in zip(cells, box))] = True
    return bool(covered.all())


def dealt(shape: Shape, mesh: Mesh) -> Layout:
    """The layout for a tensor that no plan has placed yet: its first long enough dim, cut by all axes."""
    if not shape or not math.prod(shape):
        return whole(mesh)
    dim = next((dim for dim, size in enumerate(shape) if size >= mesh.size), shape.index(max(shape)))
    cuts = Owners.deal(shape[dim], mesh.shape)
    return tuple(Cut(dim, owners) if size > 1 else None for owners, size in zip(cuts, mesh.shape))
