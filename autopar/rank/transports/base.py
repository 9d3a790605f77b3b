"""What every transport offers to one rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..layouts import Reduction as Reduction

Group = tuple[int, ...]
"""Global ranks in the order of their coordinate on the mesh axes, which need not be ascending."""

Pieces = Sequence[Tensor]
"""Flat, contiguous tensors that stand for their concatenation."""


class Work(Protocol):
    """A collective, send or receive that has been started."""

    def wait(self) -> None:
        """Return when the result is in place and the input may be reused."""


class Transport(Protocol):
    """Collectives on flat, contiguous tensors of any dtype.

    Sizes count elements, follow the group's order, may differ and may be 0. The members of a group start its
    collectives in one order and wait for them in one order. The two orders may differ, and any number may be in
    flight. A reduction gives every member the same bits; "max" and "min" keep NaN, and a "sum" of bools is their "or".
    """

    can_be_captured: bool
    """Whether a CUDA graph can record its calls: all that they do is to queue work on the device."""

    def buffer(self, group: Group, numel: int, dtype: torch.dtype) -> Tensor:
        """Long-lived memory, with its own storage, that this group all-reduces at the least cost.

        Every member calls this at the same point. The memory is freed with the tensor.
        """

    def all_reduce(self, group: Group, tensor: Tensor, op: Reduction) -> Work:
        """Reduce `tensor` over the group, in place."""

    def all_gather(self, group: Group, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        """Fill `out` with the members' parts, one after another. `part` may be this member's own slice of `out`."""

    def reduce_scatter(self, group: Group, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        """Fill `out` with this member's piece of the reduced `whole`, which may be overwritten."""

    def takes_pieces(self, group: Group) -> bool:
        """Whether it has `gather_pieces`, `reduce_pieces` and `swap_pieces` for this group, which spare a copy."""

    def all_to_all(
        self, group: Group, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]
    ) -> Work:
        """Send the i-th piece to the i-th member, and fill `out` with what each member sent."""

    def broadcast(self, group: Group, tensor: Tensor, source: int) -> Work:
        """Overwrite `tensor` with that of the global rank `source`."""

    def send(self, group: Group, tensor: Tensor, peer: int) -> Work:
        """Pass `tensor` to the global rank `peer`, another member. The rest of the group takes no part.

        Messages from one rank to another match in the order of their starts, and may be awaited in any order. No start
        blocks, but all must follow one global order, in which even blocking sends would finish.
        """

    def recv(self, group: Group, tensor: Tensor, peer: int) -> Work:
        """Overwrite `tensor` with the next message from the global rank `peer`, which has the same size and dtype."""
