"""A group's collectives, made of those that gloo and NCCL do right and fast.

The backend object is made directly and not by `new_group`. That keeps the members in the group's own order, involves
no other rank, and leaves the default process group to the user.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..torch_private import gather_into_tensor, nccl_options, reduce_scatter_tensor
from .base import Group, Pieces, Reduction, Work
from .channels import FINISHED, Channel, Once
from .pieces import as_pieces, assign, count_of, fill, joined, recut, reduce_into

LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
"""Makes the kernels of several communicators start in the order of their calls, so that they cannot block each other.

NCCL reads it once in a process.
"""
_SUMMABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
_MESSAGE_TAG, _SWAP_TAG = 1, 2
_SMALL_BYTES = 1 << 16
_PAIR_BYTES = 1 << 26
"""Two members send no more by swapping their tensors than a ring does, but need memory for a second one."""


class Message(NamedTuple):
    start: Callable[..., Any]
    """The backend's `send` or `recv`."""
    tensor: Tensor
    member: int


class BackendCollectives(Channel):
    """What is the same on both backends."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self._index: int = backend.rank()
        self._count: int = backend.size()

    def all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        numel = tensor.numel()
        if numel == 0:
            return FINISHED
        if op == "sum" and tensor.is_complex():
            return self.all_reduce(torch.view_as_real(tensor).view(-1), op)
        if tensor.dtype == torch.bool:
            return self._native_all_reduce(tensor.view(torch.uint8), "min" if op == "min" else "max")
        if tensor.dtype not in _SUMMABLE:
            return self._gather_and_reduce(tensor, op)
        if op == "sum" or not tensor.is_floating_point():
            return self._native_all_reduce(tensor, op)
        # The backends' maximum drops NaN, so a flag for it travels beside each value.
        sign = 1 if op == "max" else -1
        both = torch.cat([tensor, tensor.isnan().to(tensor.dtype) * sign])
        return Once(
            self._native_all_reduce(both, op),
            then=lambda: tensor.copy_(both[:numel].masked_fill_(both[numel:] != 0, torch.nan)),
        )

    def all_to_all(self, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]) -> Work:
        in_bytes = ([size * out.element_size() for size in sizes] for sizes in (out_sizes, piece_sizes))
        return self._start(
            self.backend.alltoall_base, _as_bytes(out), _as_bytes(pieces), *in_bytes, options=dist.AllToAllOptions()
        )

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        if tensor.numel() == 0:
            return FINISHED
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._start(self.backend.broadcast, [_as_bytes(tensor)], options=options)

    def send(self, tensor: Tensor, member: int) -> Work:
        return self._messages([Message(self.backend.send, tensor, member)], _MESSAGE_TAG)

    def recv(self, tensor: Tensor, member: int) -> Work:
        return self._messages([Message(self.backend.recv, tensor, member)], _MESSAGE_TAG)

    def _messages(self, messages: Sequence[Message], tag: int) -> Work:
        needed = [Message(start, _as_bytes(tensor), member) for start, tensor, member in messages if tensor.numel()]
        return self._start_messages(needed, tag) if needed else FINISHED

    def _native_all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        return self._start(self.backend.allreduce, [tensor], options=options)

    def _gather_and_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        """Every member reduces the same parts in the same order."""
        raise NotImplementedError

    def _start(self, collective: Callable[..., Any], *args: object, options: Any = None) -> Work:
        """Call one of the backend's collectives."""
        return Once(collective(*args) if options is None else collective(*args, options))

    def _start_messages(self, messages: Sequence[Message], tag: int) -> Work:
        return Once(*(start([tensor], member, tag) for start, tensor, member in messages))


class GlooCollectives(BackendCollectives):
    """gloo's own gather refuses uneven parts, and is slower on even ones than sends and receives are."""

    takes_pieces = True

    def all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        if 0 < tensor.nbytes * (self._count - 1) <= (_PAIR_BYTES if self._count == 2 else _SMALL_BYTES):
            return self._gather_and_reduce(tensor, op)  # One trip, where gloo's ring makes several.
        return super().all_reduce(tensor, op)

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        return self.gather_pieces(as_pieces(out, sizes), [part]) if out.numel() else FINISHED

    def reduce_scatter(self, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        return self.reduce_pieces(out, as_pieces(whole, sizes), op) if whole.numel() else FINISHED

    def gather_pieces(self, outs: Sequence[Pieces], part: Pieces) -> Work:
        assign(outs[self._index], part)
        return self._swap_into([joined(part)] * (self._count - 1), self._others(outs))

    def swap_pieces(self, outs: Sequence[Pieces], pieces: Sequence[Pieces]) -> Work:
        work = self._swap_into([*map(joined, self._others(pieces))], self._others(outs))
        recut(outs[self._index], pieces[self._index])
        return work

    def _swap_into(self, sent: Sequence[Tensor], others: Sequence[Pieces]) -> Work:
        places = [piece for pieces in others for piece in pieces]
        if all(len(pieces) == 1 for pieces in others):
            return self._swap(sent, places)
        sizes = list(map(count_of, others))
        arrived = places[0].new_empty(sum(sizes))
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
        receives = [Message(self.backend.recv, *each) for each in zip(arriving, members)]
        sends = [Message(self.backend.send, *each) for each in zip(sent, members)]
        return self._messages(receives + sends, _SWAP_TAG)

    def _others(self, by_member: Sequence[Any]) -> list[Any]:
        return [*by_member[: self._index], *by_member[self._index + 1 :]]

    def _gather_and_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        if self._count == 2:
            other = torch.empty_like(tensor)
            parts: Sequence[Tensor] = (other, tensor) if self._index else (tensor, other)
            work = self._swap([tensor], [other])
        else:
            arrived, sizes = tensor.new_empty(self._count, tensor.numel()), [tensor.numel()] * self._count
            work, parts = self.all_to_all(arrived.view(-1), tensor.repeat(self._count), sizes, sizes), arrived.unbind()
        return Once(work, then=lambda: reduce_into(tensor, parts, op))


class NcclCollectives(BackendCollectives):
    """Nothing here waits for the device: a start and a wait only order streams, so a CUDA graph can record them.

    torch keeps the memory of each operand from being reused until NCCL's stream is done with it.
    """

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        width = max(sizes)
        if width == 0:
            return FINISHED
        if width == min(sizes):
            return self._start(gather_into_tensor(self.backend), _as_bytes(out), _as_bytes(part))
        if width == out.numel():  # As for a pipeline stage's weight, where padding would multiply the size.
            return self.broadcast(out.copy_(part) if part.numel() else out, list(sizes).index(width))
        padded = out.new_empty(self._count, width)
        padded[self._index, : part.numel()].copy_(part)
        work = self.all_gather(padded.view(-1), padded[self._index], [width] * self._count)
        return Once(work, then=lambda: torch.cat([row[:size] for row, size in zip(padded, sizes)], out=out))

    def reduce_scatter(self, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        width, pieces = max(sizes), whole.split_with_sizes
        if op != "sum" or whole.dtype not in _SUMMABLE or width == whole.numel():
            return Once(self.all_reduce(whole, op), then=lambda: out.copy_(pieces(sizes)[self._index]))
        if width == min(sizes):
            return self._start(reduce_scatter_tensor(self.backend), out, whole, options=dist.ReduceScatterOptions())
        filler, own = whole.new_zeros(width - min(sizes)), out.new_empty(width)
        padded = torch.cat([each for piece in pieces(sizes) for each in (piece, filler[: width - piece.numel()])])
        work = self.reduce_scatter(own, padded, [width] * self._count, op)
        return Once(work, then=lambda: out.copy_(own[: out.numel()]))

    def _gather_and_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        arrived = tensor.new_empty(self._count, tensor.numel())
        work = self.all_gather(arrived.view(-1), tensor, [tensor.numel()] * self._count)
        return Once(work, then=lambda: reduce_into(tensor, arrived.unbind(), op))


def connect_nccl(store: dist.Store, name: str, group: Group, rank: int, device: torch.device, seconds: float) -> Any:
    """Blocks until every member has called it, so that no step has to make a communicator.

    Sends and receives then share the group's one stream, where they run in the order of their starts.
    """
    os.environ.setdefault(LAUNCH_ORDER, "1")
    options = nccl_options(name, group, timedelta(seconds=seconds))
    with default_variable("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0"):
        backend = dist.ProcessGroupNCCL(dist.PrefixStore(name, store), group.index(rank), len(group), options)
    backend.eager_connect_single_device(device)
    return backend


@contextlib.contextmanager
def default_variable(name: str, value: str | None) -> Iterator[None]:
    """Set an environment variable for a while, unless the user has set it."""
    if value is None or name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


def _as_bytes(tensor: Tensor) -> Tensor:
    """The backends know only some dtypes. A contiguous tensor of under two elements may have any stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def own_gpu(local_rank: int) -> torch.device:
    """The one that the script has made current, or else the host's GPUs in turn.

    GPU 0 is current before anybody chooses, so it counts as no choice.
    """
    return torch.device("cuda", torch.cuda.current_device() or local_rank % torch.cuda.device_count())


def gpu_identity(device: torch.device) -> str:
    """Equal on ranks that NCCL refuses to connect, whatever number each knows the GPU by."""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"
