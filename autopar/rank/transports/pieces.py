"""Treats several flat tensors as one without joining them, and reduces them where a transport does that itself."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .base import Pieces, Reduction


def as_pieces(flat: Tensor, sizes: Sequence[int]) -> list[Pieces]:
    """One piece for each member."""
    return [[each] for each in flat.split(list(sizes))]


def count_of(pieces: Pieces) -> int:
    return sum(map(Tensor.numel, pieces))


def joined(pieces: Pieces) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces))


def windows(by_member: Sequence[Pieces], step: int) -> Iterator[tuple[Pieces, ...]]:
    """Every member's next `step` elements, until all have run out."""
    return itertools.zip_longest(*(_windows(pieces, step) for pieces in by_member), fillvalue=())


def _windows(pieces: Pieces, step: int) -> Iterator[Pieces]:
    window: list[Tensor] = []
    room = step
    for piece in pieces:
        start, size = 0, piece.numel()
        while size - start > room:
            yield [*window, piece[start : start + room]]
            window, start, room = [], start + room, step
        window.append(piece[start:] if start else piece)
        room -= size - start
    if room < step:
        yield window


def fill(pieces: Pieces, flat: Tensor) -> None:
    torch.split_with_sizes_copy(flat, [piece.numel() for piece in pieces], out=pieces)  # type: ignore[arg-type]


def recut(targets: Pieces, pieces: Pieces) -> None:
    """Copies between two ways to cut the same length."""
    if len(targets) == 1:
        torch.cat(tuple(pieces), out=targets[0])
    else:
        fill(targets, joined(pieces))


def assign(targets: Pieces, pieces: Pieces) -> None:
    for target, piece in zip(targets, pieces):
        if target.data_ptr() != piece.data_ptr():
            target.copy_(piece)


# Unlike gloo's, these keep NaN, and adding bools gives their "or".
COMBINE: dict[Reduction, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def reduce_into(out: Tensor, parts: Sequence[Tensor], op: Reduction) -> None:
    """Reduce two or more parts in their order, which fixes the bits. `out` may be one of the first two."""
    combine = COMBINE[op]
    combine(parts[0], parts[1], out=out)
    for part in parts[2:]:
        combine(out, part, out=out)


def even_sizes(numel: int, count: int) -> list[int]:
    return [numel // count + (index < numel % count) for index in range(count)]
