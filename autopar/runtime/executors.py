"""Runs the ranks that live in this process: all of them, or the one that was launched here."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import limits
from autopar.errors import LaunchError
from autopar.ir.rank_program import Bucket, Task
from autopar.layout import DATA_AXIS, Cut, Layout, Mesh
from autopar.layout.layout import is_apart, together
from autopar.rank import averaging, collectives
from autopar.rank.collectives import Axes, Comm, Started, finish, gather_whole
from autopar.rank.transports.base import Group, Transport
from autopar.runtime.control import job, world
from autopar.runtime.control.fingerprint import CallRecord, with_late_checksums
from autopar.runtime.transports.memory import LocalCollective, MemoryTransport

Hosts = tuple[tuple[int, ...], ...]
"""The replicas on each host."""


class RankComm(Comm):
    """A rank of a program. It keeps the rank's buckets."""

    def __init__(self, mesh: Mesh, rank: int, transport: Transport, device: torch.device) -> None:
        super().__init__(rank, device, mesh.groups)
        self.coordinates, self.transport, self._mesh = mesh.coordinates(rank), transport, mesh
        self.replica = self.coordinates[mesh.names.index(DATA_AXIS)] if DATA_AXIS in mesh.names else 0
        self._buckets: dict[Bucket, Tensor] = {}

    def axes_of(self, group: Group) -> Axes:
        """Those along which the members differ."""
        by_axis = zip(*map(self._mesh.coordinates, group))
        return tuple(name for name, values in zip(self._mesh.names, by_axis) if len(set(values)) > 1)

    def bucket(self, bucket: Bucket) -> Tensor:
        """Batches of every shape have the same gradients, so their programs share these."""
        if bucket not in self._buckets:
            memory = self.transport.buffer(self.group(bucket.axes)[0], bucket.numel, bucket.dtype)
            self._buckets[bucket] = memory.zero_()
        return self._buckets[bucket]

    def has_bucket(self, bucket: Bucket) -> bool:
        return bucket in self._buckets

    def keep_buckets(self, used: set[int]) -> None:
        """Free all but the tensors with these ids. Every rank calls this at the same point."""
        self._buckets = {bucket: memory for bucket, memory in self._buckets.items() if id(memory) in used}


class BucketLoans:
    """Gradients that outlive their backward are still in its buckets. They move out only if those are needed again."""

    def __init__(self) -> None:
        self._loans: list[tuple[set[int], list[weakref.ref[Any]]]] = []

    def lend(self, memory: set[int], holders: Iterable[Any]) -> None:
        """`memory` has the buckets' addresses. Each holder has a list of `shards`, which may lie in them."""
        if memory:
            self._loans.append((memory, list(map(weakref.ref, holders))))

    def recall(self, memory: set[int]) -> None:
        for loan in [loan for loan in self._loans if not memory.isdisjoint(loan[0])]:
            self._loans = [other for other in self._loans if other is not loan]
            for holder in filter(None, (each() for each in loan[1])):
                holder.shards[:] = [x.clone() if address_of(x) in loan[0] else x for x in holder.shards]


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Executor:
    """All ranks in this process. It runs each until it has to wait for another."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self.mesh, self.device = mesh, device
        self.comms: list[RankComm] = []
        self.process_rank = 0
        self.loans = BucketLoans()
        self._connect()

    def _connect(self) -> None:
        meetings: dict[Any, LocalCollective] = {}
        transports = [MemoryTransport(rank, meetings, self.device) for rank in range(self.mesh.size)]
        self.comms = self.comms or [
            RankComm(self.mesh, rank, each, self.device) for rank, each in enumerate(transports)
        ]
        for comm, transport in zip(self.comms, transports):
            comm.transport = transport

    def is_like(self, other: Executor) -> bool:
        """Whether both run the same ranks."""
        return (self.mesh, len(self.comms)) == (other.mesh, len(other.comms))

    def call(self, what: str | CallRecord) -> contextlib.AbstractContextManager[None]:
        """Wrap a method that every process must call alike. `what` describes it."""
        return contextlib.nullcontext()

    def call_in_data_rank(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Like `call`, for what the other data ranks need not do."""
        return contextlib.nullcontext()

    def confirm(self) -> None:
        """Return once every process is known to be in the current call."""

    def must_amend(self) -> bool:
        """Whether the processes' plans for the current, tentative call differ. It waits for all of them."""
        return False

    def amend(self, plan: str) -> None:
        """Go on with the current call, with the plan of this digest."""

    def compare(self, record: CallRecord, axes: Axes) -> None:
        """Inside a call: raise unless the ranks along these axes have the same further record."""

    def open(self, axes: Iterable[Axes]) -> None:
        """Prepare collectives on these sets of axes."""

    def host_of(self, rank: int) -> str:
        return ""

    def open_groups(self, groups: Sequence[Group]) -> None:
        """Prepare collectives among these ranks."""

    def from_rank(self, tensor: Tensor, source: int) -> Tensor:
        """The tensor that the process of rank `source` passes, on the run's device. It may be `tensor` itself."""
        return tensor.to(self.device)

    def every_rank(self, value: object) -> list[Any]:
        """Each process's small, JSON-able value."""
        return [value]

    def receives(self, rank: int | None) -> bool:
        """Whether this process is, or holds, `rank`. None stands for every rank."""
        if rank is not None:
            self.mesh.coordinates(rank)
        return rank is None or any(comm.rank == rank for comm in self.comms)

    def run(self, tasks: Sequence[Task]) -> list[Any]:
        """Finish one task for each of `comms`, and return their results."""
        waiting: dict[int, Started | None] = dict.fromkeys(range(len(tasks)))
        results: list[Any] = [None] * len(tasks)
        try:
            while waiting:
                ready = [index for index, started in waiting.items() if started is None or started.work.done]
                assert ready, "the ranks wait for each other in a cycle"
                for index in ready:
                    started = waiting.pop(index)
                    try:
                        waiting[index] = tasks[index].send(started and collectives.wait(started))  # type: ignore[arg-type]
                    except StopIteration as stop:
                        results[index] = stop.value
        except BaseException:
            self._connect()  # Forget the collectives that some ranks had started.
            raise
        return results

    def whole(self, shards: Sequence[Tensor], layout: Layout, replica: int | None = None) -> Tensor:
        """A new, whole tensor from the shards of `comms`. Where replicas differ: their average, or one's."""
        if is_apart(layout):
            layout, shards = self.merged(shards, layout, replica)
        if not any(layout):
            return shards[0].clone(memory_format=torch.contiguous_format)
        return self.each_whole(shards, layout)[0]

    def each_whole(self, shards: Sequence[Tensor], layout: Layout) -> list[Tensor]:
        """For each of `comms`, its own replica's whole tensor, for reading."""
        names, held = self.mesh.names, zip(self.comms, shards)
        self.open((cut.peers(name),) for cut, name in zip(layout, names) if isinstance(cut, Cut))
        return self.run([gather_whole(comm, shard, layout, names, comm.coordinates) for comm, shard in held])

    def merged(
        self, shards: Sequence[Tensor], layout: Layout, replica: int | None = None
    ) -> tuple[Layout, list[Tensor]]:
        """The shards of the replicas' average, or of one replica. Of integers, the first one's stand for all."""
        self.open([(DATA_AXIS,)])
        if replica is None and not (shards[0].is_floating_point() or shards[0].is_complex()):
            replica = 0
        tasks = [self._merge(comm, shard.to(self.device), replica) for comm, shard in zip(self.comms, shards)]
        return together(layout), self.run(tasks)

    def _merge(self, comm: RankComm, shard: Tensor, replica: int | None) -> Task:
        if replica is not None:
            return (yield collectives.broadcast(comm, shard, (DATA_AXIS,), replica))
        total = yield collectives.all_reduce(comm, shard.to(averaging.wide(shard), copy=True), (DATA_AXIS,))
        return total.div_(len(comm.group((DATA_AXIS,))[0])).to(shard.dtype)


class ProcessExecutor(Executor):
    """One rank of a launched job."""

    def __init__(self, mesh: Mesh, device: torch.device, backend: str, timeout: float) -> None:
        self._world = world.connect(backend, device, timeout)
        self._opened: set[Axes] = set()
        super().__init__(mesh, device)

    def _connect(self) -> None:
        self.process_rank = self._world.rank
        self.comms = [RankComm(self.mesh, self._world.rank, self._world.transport, self.device)]

    def call(self, what: str | CallRecord) -> contextlib.AbstractContextManager[None]:
        return self._world.call(with_late_checksums(what))

    def call_in_data_rank(self, what: str) -> contextlib.AbstractContextManager[None]:
        others = tuple(name for name in self.mesh.names if name != DATA_AXIS)
        return self._world.call(what, self.comms[0].group(others)[0])

    def confirm(self) -> None:
        self._world.confirm()

    def must_amend(self) -> bool:
        return self._world.must_amend()

    def amend(self, plan: str) -> None:
        self._world.amend(plan)

    def compare(self, record: CallRecord, axes: Axes) -> None:
        self._world.compare(record, self.comms[0].group(axes)[0])

    def open(self, axes: Iterable[Axes]) -> None:
        for each in sorted(set(axes) - self._opened):
            self.open_groups(self.mesh.groups(each))
            self._opened.add(each)

    def host_of(self, rank: int) -> str:
        return self._world.host_of(rank)

    def open_groups(self, groups: Sequence[Group]) -> None:
        self._world.open_groups(groups)

    def from_rank(self, tensor: Tensor, source: int) -> Tensor:
        if self.process_rank == source:
            shared = tensor.to(self.device).contiguous()
        else:
            shared = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        self._world.transport.broadcast(tuple(range(self._world.size)), shared.view(-1), source).wait()
        return shared

    def every_rank(self, value: object) -> list[Any]:
        return self._world.all_objects(value)

    def run(self, tasks: Sequence[Task]) -> list[Any]:
        return list(map(finish, tasks))


def check_fit(mesh: Mesh, backend: str) -> None:
    """Each launched process is one rank, so their numbers must agree."""
    if backend == "local" or mesh.size == job.world_size():
        return
    if not job.launched():
        problem = f'the backend "{backend}" needs {mesh.size} processes for this mesh, but none were launched'
        raise LaunchError(problem, mesh=mesh, fix=f'autopar run -n {mesh.size} train.py, or backend="local"')
    raise LaunchError(
        f"the mesh has {mesh.size} ranks, but {job.world_size()} processes were launched",
        mesh=mesh,
        fix=f'launch {mesh.size} processes, give one axis the size -1, or use backend="local" to only look at the plan',
    )


def check_room(mesh: Mesh, backend: str) -> None:
    if backend == "local":
        fix = "launch the ranks, or only inspect the plan: explain, estimate and report run nothing"
        limits.RANKS_IN_ONE_PROCESS.check(mesh.size, "the mesh's size is", fix=fix)


def make_executor(mesh: Mesh, device: torch.device, backend: str, timeout: float) -> Executor:
    if not is_available(device):
        raise LaunchError(f"the device {device} is not available here", fix='device="cpu"')
    check_room(mesh, backend)
    if backend == "local" or not job.launched():
        return Executor(mesh, device)
    return ProcessExecutor(mesh, device, backend, timeout)


def is_available(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return (
        accelerator is not None
        and accelerator.type == device.type
        and (device.index or 0) < torch.accelerator.device_count()
    )
