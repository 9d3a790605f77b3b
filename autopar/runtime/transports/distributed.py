"""Collectives of one group through torch.distributed: gloo on the CPU, NCCL on CUDA.

The backend object is made directly and not by `new_group`. That keeps the members in the group's own order, involves
no other rank, and leaves the default process group to the user.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.runtime.job import interface_with, loopback_interface
from autopar.runtime.peers import Peers
from autopar.runtime.transports.base import Group, Reduction, Work
from autopar.runtime.transports.reductions import reduce_into

# Our own waits keep the time, as gloo's timeout names nobody, and runs from the start and not from the wait.
_NEVER = timedelta(days=20)
_SUMMABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
_SMALL_BYTES = 1 << 16


class Finished:
    """A collective with nothing left to do."""

    def wait(self) -> None:
        pass


class _Started:
    """A collective of torch.distributed, and the local work that follows it."""

    def __init__(self, peers: Peers, work: Any, on_cpu: bool, then: Callable[[], object] | None) -> None:
        self._peers, self._work, self._on_cpu, self._then = peers, work, on_cpu, then

    def wait(self) -> None:
        work, then = self._work, self._then
        if work is None:
            return
        since = time.monotonic()
        while self._on_cpu and not work.is_completed():
            try:
                work.wait(timedelta(seconds=self._peers.do_chores()))
            except RuntimeError:
                if not work.is_completed():
                    self._peers.check(since)
        try:
            work.wait()  # On CUDA this only orders the streams.
        except RuntimeError as error:
            self._peers.fail_for_lost_connection(error)
        self._work = self._then = None
        if then is not None:
            then()


class DistributedChannel:
    def __init__(self, peers: Peers, group: Group, device: torch.device, name: str) -> None:
        self._peers = peers
        self._index, self._count = group.index(peers.rank), len(group)
        self._on_cpu = device.type == "cpu"
        store = dist.PrefixStore(f"{name}/{group[0]}", peers.store)
        # Making a backend blocks where no failure can be heard, so see first that everybody is about to.
        peers.exchange(b"", group)
        self._backend: Any
        if self._on_cpu:
            nearby = len({peers.places[rank].network for rank in group}) == 1
            with _listening_on(loopback_interface() if nearby else interface_with(peers.own_address())):
                patience = timedelta(seconds=max(peers.timeout, 30))
                self._backend = dist.ProcessGroupGloo(store, self._index, self._count, patience)
        else:
            nccl = dist.ProcessGroupNCCL
            self._backend = nccl(store, self._index, self._count, nccl.Options())
        # The store may live in a member's process, which must not end while the others still read from it.
        peers.exchange(b"", group)
        peers.on_failure.append(self._sever)

    def buffer(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        return None

    def all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        numel = tensor.numel()
        if numel == 0:
            return Finished()
        if self._on_cpu and tensor.nbytes * (self._count - 1) <= _SMALL_BYTES:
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
            return self._native_all_reduce(
                both, op, lambda: tensor.copy_(both[:numel].masked_fill_(both[numel:] != 0, torch.nan))
            )
        if tensor.dtype in _SUMMABLE:
            return self._native_all_reduce(tensor, op)
        return self._gather_and_reduce(tensor, op)

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        if out.numel() == 0:
            return Finished()
        if self._on_cpu or min(sizes) != max(sizes):
            # gloo refuses uneven parts, and is slower than its all-to-all on even ones.
            return self._send_to_all(out, part, sizes)
        outs = list(_as_bytes(out).chunk(self._count))
        return self._start(self._backend.allgather, [outs], [_as_bytes(part)], options=None)

    def reduce_scatter(self, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        if whole.numel() == 0:
            return Finished()
        if not self._on_cpu and op == "sum" and whole.dtype in _SUMMABLE and min(sizes) == max(sizes):
            pieces = list(whole.chunk(self._count))
            return self._start(self._backend.reduce_scatter, [out], [pieces], options=dist.ReduceScatterOptions())
        parts = out.new_empty(self._count, out.numel())
        return self._all_to_all(
            parts.view(-1), whole, [out.numel()] * self._count, sizes, lambda: reduce_into(out, parts.unbind(), op)
        )

    def all_to_all(self, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]) -> Work:
        return self._all_to_all(out, pieces, out_sizes, piece_sizes, None)

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        if tensor.numel() == 0:
            return Finished()
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._start(self._backend.broadcast, [_as_bytes(tensor)], options=options)

    def _native_all_reduce(self, tensor: Tensor, op: Reduction, then: Callable[[], object] | None = None) -> Work:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        return self._start(self._backend.allreduce, [tensor], options=options, then=then)

    def _gather_and_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        parts = tensor.new_empty(self._count, tensor.numel())
        sizes = [tensor.numel()] * self._count
        return self._send_to_all(parts.view(-1), tensor, sizes, lambda: reduce_into(tensor, parts.unbind(), op))

    def _send_to_all(
        self, out: Tensor, part: Tensor, sizes: Sequence[int], then: Callable[[], object] | None = None
    ) -> Work:
        return self._all_to_all(out, part.repeat(self._count), sizes, [part.numel()] * self._count, then)

    def _all_to_all(
        self,
        out: Tensor,
        pieces: Tensor,
        out_sizes: Sequence[int],
        piece_sizes: Sequence[int],
        then: Callable[[], object] | None,
    ) -> Work:
        width = out.element_size()
        return self._start(
            self._backend.alltoall_base,
            _as_bytes(out),
            _as_bytes(pieces),
            [size * width for size in out_sizes],
            [size * width for size in piece_sizes],
            options=dist.AllToAllOptions(),
            then=then,
        )

    def _start(
        self, collective: Callable[..., Any], *args: object, options: Any, then: Callable[[], object] | None = None
    ) -> Work:
        # Collectives that do not match abort the process or hang, so none starts before the calls are compared.
        self._peers.confirm()
        if options is not None:
            options.timeout = _NEVER if self._on_cpu else timedelta(seconds=self._peers.timeout)
            args = (*args, options)
        return _Started(self._peers, collective(*args), self._on_cpu, then)

    def _sever(self) -> None:
        """End the collectives in flight, which would keep this process and its peers from exiting."""
        if not self._on_cpu:
            self._backend.abort()
            return
        # gloo has no working abort, but a receive that times out closes every connection of its group.
        for member in set(range(self._count)) - {self._index}:
            with contextlib.suppress(RuntimeError):
                self._backend.recv([torch.empty(1)], member, 0).wait(timedelta(milliseconds=1))


def _as_bytes(tensor: Tensor) -> Tensor:
    """The backends know only some dtypes. A contiguous tensor of under two elements may have any stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@contextlib.contextmanager
def _listening_on(interface: str | None) -> Iterator[None]:
    """Unless a variable names an interface, gloo listens where the host's name leads, which is often loopback."""
    interface = None if "GLOO_SOCKET_IFNAME" in os.environ else interface
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ["GLOO_SOCKET_IFNAME"]
