"""Treats several flat tensors as one, without joining them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autopar.runtime.transports.base import Pieces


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


def assign(targets: Pieces, pieces: Pieces) -> None:
    for target, piece in zip(targets, pieces):
        if target.data_ptr() != piece.data_ptr():
            target.copy_(piece)
