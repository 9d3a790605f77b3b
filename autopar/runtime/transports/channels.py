"""A channel is one group's collectives. These need torch alone, so an exported program runs them too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.runtime.transports.base import Group, Pieces, PiecesTransport, Reduction, Work
from autopar.runtime.transports.pieces import as_pieces, assign, count_of, fill, joined
from autopar.runtime.transports.reductions import reduce_into

_SUMMABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
_MESSAGE_TAG, _SWAP_TAG = 1, 2
_SMALL_BYTES = 1 << 16
_PAIR_BYTES = 1 << 26
"""Two members send no more by swapping their tensors than a ring does, but need memory for a second one."""


class Finished:
    """A collective with nothing left to do."""

    def wait(self) -> None:
        pass


class Once:
    """Works that are awaited as one, and the local work that follows them. A second wait does nothing.

    For one of gloo's messages, it would never end.
    """

    def __init__(self, *works: Work, then: Callable[[], object] | None = None) -> None:
        self._works, self._then = works, then

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._works, self._then, then = (), None, self._then
        if then is not None:
            then()


class Message(NamedTuple):
    start: Callable[..., Any]
    """The backend's `send` or `recv`."""
    tensor: Tensor
    member: int


class SoloChannel:
    """The collectives of a group of one."""

    takes_pieces = False

    def buffer(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        return None

    def all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        return Finished()

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        out.copy_(part)
        return Finished()

    def reduce_scatter(self, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        return self.all_gather(out, whole, sizes)

    def all_to_all(self, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]) -> Work:
        return self.all_gather(out, pieces, out_sizes)

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        return Finished()


class BackendChannel:
    """Collectives made of those that gloo and NCCL get right. A subclass connects, and says how to start and wait."""

    _backend: Any
    _index: int
    _count: int
    _on_cpu: bool

    @property
    def takes_pieces(self) -> bool:
        return self._on_cpu

    def buffer(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        return None

    def all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        numel = tensor.numel()
        if numel == 0:
            return Finished()
        if self._on_cpu and tensor.nbytes * (self._count - 1) <= (_PAIR_BYTES if self._count == 2 else _SMALL_BYTES):
            return self._gather_and_reduce(tensor, op)  # One trip, where gloo's ring makes several.
        if op == "sum" and tensor.dtype in _SUMMABLE:
            return self._native_all_reduce(tensor, op)
        if op == "sum" and tensor.is_complex():
            return self.all_reduce(torch.view_as_real(tensor).view(-1), op)
        if tensor.dtype == torch.bool:
            return self._native_all_reduce(tensor.view(torch.uint8), "min" if op == "min" else "max")
        if tensor.dtype in _SUMMABLE and tensor.is_floating_point():
            # The backends' maximum drops NaN, so a flag for it travels beside each value.
            sign = 1 if op == "max" else -1
            both = torch.cat([tensor, tensor.isnan().to(tensor.dtype) * sign])
            return Once(
                self._native_all_reduce(both, op),
                then=lambda: tensor.copy_(both[:numel].masked_fill_(both[numel:] != 0, torch.nan)),
            )
        if tensor.dtype in _SUMMABLE:
            return self._native_all_reduce(tensor, op)
        return self._gather_and_reduce(tensor, op)

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        if out.numel() == 0:
            return Finished()
        if self._on_cpu:  # gloo's own refuses uneven parts, and is slower on even ones.
            return self.gather_pieces(as_pieces(out, sizes), [part])
        if min(sizes) != max(sizes):
            return self.all_to_all(out, part.repeat(self._count), sizes, [part.numel()] * self._count)
        outs = list(_as_bytes(out).chunk(self._count))
        return self._start(self._backend.allgather, [outs], [_as_bytes(part)], options=None)

    def reduce_scatter(self, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        if whole.numel() == 0:
            return Finished()
        if self._on_cpu:
            return self.reduce_pieces(out, as_pieces(whole, sizes), op)
        if op == "sum" and whole.dtype in _SUMMABLE and min(sizes) == max(sizes):
            pieces = list(whole.chunk(self._count))
            return self._start(self._backend.reduce_scatter, [out], [pieces], options=dist.ReduceScatterOptions())
        parts = out.new_empty(self._count, out.numel())
        work = self.all_to_all(parts.view(-1), whole, [out.numel()] * self._count, sizes)
        return Once(work, then=lambda: reduce_into(out, parts.unbind(), op))

    def gather_pieces(self, outs: Sequence[Pieces], part: Pieces) -> Work:
        assign(outs[self._index], part)
        others = self._others(outs)
        places, sent = [piece for pieces in others for piece in pieces], [joined(part)] * len(others)
        if all(len(pieces) == 1 for pieces in others):
            return self._swap(sent, places)
        sizes = list(map(count_of, others))
        arrived = part[0].new_empty(sum(sizes))
        return Once(self._swap(sent, arrived.split_with_sizes(sizes)), then=lambda: fill(places, arrived))

    def reduce_pieces(self, out: Tensor, pieces: Sequence[Pieces], op: Reduction) -> Work:
        torch.cat(tuple(pieces[self._index]), out=out)
        arrived = out.new_empty(self._count - 1, out.numel()).unbind()
        work = self._swap([*map(joined, self._others(pieces))], arrived)
        return Once(work, then=lambda: reduce_into(out, [out, *arrived], op))

    def _swap(self, sent: Sequence[Tensor], arriving: Sequence[Tensor]) -> Work:
        """An all-to-all with the other members, in their order.

        gloo sends only once it hears that the receive has started. Its own all-to-all starts the sends first, so that
        word queues behind the data, and the two directions take turns.
        """
        members = self._others(range(self._count))
        receives = [Message(self._backend.recv, *each) for each in zip(arriving, members)]
        sends = [Message(self._backend.send, *each) for each in zip(sent, members)]
        return self._messages(receives + sends, _SWAP_TAG)

    def _others(self, by_member: Sequence[Any]) -> list[Any]:
        return [*by_member[: self._index], *by_member[self._index + 1 :]]

    def all_to_all(self, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]) -> Work:
        in_bytes = ([size * out.element_size() for size in sizes] for sizes in (out_sizes, piece_sizes))
        return self._start(
            self._backend.alltoall_base, _as_bytes(out), _as_bytes(pieces), *in_bytes, options=dist.AllToAllOptions()
        )

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        if tensor.numel() == 0:
            return Finished()
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._start(self._backend.broadcast, [_as_bytes(tensor)], options=options)

    def send(self, tensor: Tensor, member: int) -> Work:
        return self._messages([Message(self._backend.send, tensor, member)], _MESSAGE_TAG)

    def recv(self, tensor: Tensor, member: int) -> Work:
        return self._messages([Message(self._backend.recv, tensor, member)], _MESSAGE_TAG)

    def _messages(self, messages: Sequence[Message], tag: int) -> Work:
        needed = [Message(start, _as_bytes(tensor), member) for start, tensor, member in messages if tensor.numel()]
        return self._start_messages(needed, tag) if needed else Finished()

    def _native_all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        return self._start(self._backend.allreduce, [tensor], options=options)

    def _gather_and_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        """Every member reduces the same parts in the same order."""
        if self._on_cpu and self._count == 2:
            other = torch.empty_like(tensor)
            parts: Sequence[Tensor] = (other, tensor) if self._index else (tensor, other)
            work = self._swap([tensor], [other])
        else:
            arrived, sizes = tensor.new_empty(self._count, tensor.numel()), [tensor.numel()] * self._count
            work, parts = self.all_to_all(arrived.view(-1), tensor.repeat(self._count), sizes, sizes), arrived.unbind()
        return Once(work, then=lambda: reduce_into(tensor, parts, op))

    def _start(self, collective: Callable[..., Any], *args: object, options: Any) -> Work:
        """Call the backend's `collective`."""
        raise NotImplementedError

    def _start_messages(self, messages: Sequence[Message], tag: int) -> Work:
        raise NotImplementedError


class ChannelTransport(PiecesTransport):
    """Has a channel for each group. Channels count members by their place in the group, not by rank."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.channels: dict[Group, Any] = {}
        self._rank, self._device = rank, device
        self.can_be_captured = device.type == "cuda"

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
        return self.channels[group].gather_pieces(outs, part)

    def reduce_pieces(self, group: Group, out: Tensor, pieces: Sequence[Pieces], op: Reduction) -> Work:
        return self.channels[group].reduce_pieces(out, pieces, op)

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


def _as_bytes(tensor: Tensor) -> Tensor:
    """The backends know only some dtypes. A contiguous tensor of under two elements may have any stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
