"""A channel is one group's collectives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Group, Pieces, Reduction, Transport, Work


class Once:
    """Works that are awaited as one, and the local work that follows them. A second wait does nothing.

    For one of gloo's messages, it would never end.
    """

    def __init__(self, *works: Work, then: Callable[[], object] | None = None) -> None:
        self._works, self._then = works, then

    @property
    def done(self) -> bool:
        """Only the works between ranks of one process can tell."""
        return all(work.done for work in self._works)  # type: ignore[attr-defined]

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._works, self._then, then = (), None, self._then
        if then is not None:
            then()


FINISHED = Once()
"""A collective with nothing left to do."""


class Channel:
    """What a channel has unless it can do better."""

    takes_pieces = False

    def buffer(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        """None where ordinary memory has to do."""
        return None


class SoloChannel(Channel):
    """The collectives of a group of one."""

    def all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        return FINISHED

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        out.copy_(part)
        return FINISHED

    def reduce_scatter(self, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        return self.all_gather(out, whole, sizes)

    def all_to_all(self, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]) -> Work:
        return self.all_gather(out, pieces, out_sizes)

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        return FINISHED


class ChannelTransport(Transport):
    """Has a channel for each group. Channels count members by their place in the group, not by rank."""

    can_be_captured = False

    def __init__(self, rank: int, device: torch.device) -> None:
        self.channels: dict[Group, Any] = {}
        self._rank, self._device = rank, device

    def buffer(self, group: Group, numel: int, dtype: torch.dtype) -> Tensor:
        shared = self.channels[group].buffer(numel, dtype)
        return torch.zeros(numel, dtype=dtype, device=self._device) if shared is None else shared

    def all_reduce(self, group: Group, tensor: Tensor, op: Reduction) -> Work:
        return self.channels[group].all_reduce(_flat(tensor), op)

    def all_gather(self, group: Group, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        return self.channels[group].all_gather(_flat(out), _flat(part), list(sizes))

    def reduce_scatter(self, group: Group, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        return self.channels[group].reduce_scatter(_flat(out), _flat(whole), list(sizes), op)

    def takes_pieces(self, group: Group) -> bool:
        return self.channels[group].takes_pieces

    def gather_pieces(self, group: Group, outs: Sequence[Pieces], part: Pieces) -> Work:
        """`all_gather`, with each member's place given as pieces. This member's may be `part` itself."""
        return self.channels[group].gather_pieces(outs, part)

    def reduce_pieces(self, group: Group, out: Tensor, pieces: Sequence[Pieces], op: Reduction) -> Work:
        """`reduce_scatter`, with what goes to each member given as pieces."""
        return self.channels[group].reduce_pieces(out, pieces, op)

    def swap_pieces(self, group: Group, outs: Sequence[Pieces], pieces: Sequence[Pieces]) -> Work:
        """`all_to_all`, with one or more pieces for each member. The two ends may cut a message differently."""
        return self.channels[group].swap_pieces(outs, pieces)

    def all_to_all(
        self, group: Group, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]
    ) -> Work:
        return self.channels[group].all_to_all(_flat(out), _flat(pieces), list(out_sizes), list(piece_sizes))

    def broadcast(self, group: Group, tensor: Tensor, source: int) -> Work:
        return self.channels[group].broadcast(_flat(tensor), group.index(source))

    def send(self, group: Group, tensor: Tensor, peer: int) -> Work:
        # A message is the tensor's bytes, which a lazy conjugate or negation has not changed yet.
        return self._channel_to(group, peer).send(_flat(tensor).resolve_conj().resolve_neg(), group.index(peer))

    def recv(self, group: Group, tensor: Tensor, peer: int) -> Work:
        assert not (tensor.is_conj() or tensor.is_neg()), "a message needs plain memory"
        return self._channel_to(group, peer).recv(_flat(tensor), group.index(peer))

    def _channel_to(self, group: Group, peer: int) -> Any:
        channel = self.channels[group]
        assert peer != self._rank and not isinstance(channel, SoloChannel), "a message needs two ranks"
        return channel


def _flat(tensor: Tensor) -> Tensor:
    # gloo would silently give a wrong answer for a strided tensor.
    assert tensor.is_contiguous(), "collectives take contiguous tensors"
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if tensor.ndim == 1 else tensor.view(-1)
