"""What differs when each data rank gives a batch of its own: they compile apart, and compare only what they share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from autopar.errors import LaunchError, PlanError
from autopar.ir.rank_program import RankProgram
from autopar.layout import DATA_AXIS, Mesh
from autopar.layout.mesh import axis_size
from autopar.passes.driver import CompiledStep
from autopar.rank.checksums import checksum
from autopar.runtime.control.fingerprint import CallRecord
from autopar.runtime.data.parts import Part
from autopar.runtime.executors import Executor
from autopar.runtime.state.on_demand import OnDemand


def check_data_ranks(mesh: Mesh, batches: int) -> None:
    if (ranks := axis_size(mesh, DATA_AXIS)) != batches:
        raise LaunchError(
            f"a wrapped module gets one batch from each process, so one process cannot be {ranks} data ranks",
            mesh=mesh,
            fix=f"Mesh(dp=-1), which is 1 here; or autopar run -n {mesh.size} train.py",
        )


def check_same_batch(executor: Executor, tensors: Sequence[Tensor]) -> None:
    """For `verify`, which has one device's gradients of one batch to compare with."""
    with executor.call("verify"):
        batches = executor.every_rank([[list(each.shape), checksum(each)] for each in tensors])
    if any(each != batches[0] for each in batches):
        raise PlanError("the data ranks have given verify different batches", fix="the same batch on every rank")


def own_tensors(tensors: Sequence[Tensor], own_batch: bool) -> list[Tensor] | None:
    """The batch with other modules' results gathered, and with `own_batch` no part standing for more. None if it is."""
    if not any(type(each) is OnDemand or (own_batch and type(each) is Part) for each in tensors):
        return None
    plain = {id(each): each.whole() for each in tensors if isinstance(each, OnDemand)}
    plain |= {id(each): each.as_subclass(Tensor) for each in tensors if own_batch and isinstance(each, Part)}
    return [plain.get(id(each), each) for each in tensors]


@contextlib.contextmanager
def calling_apart(
    executor: Executor, method: str, shared: str | None, settings: Sequence[str], own: Callable[[], CallRecord]
) -> Iterator[None]:
    """`shared` is the digest of what all ranks do together. With None each runs alone, as DDP's forward does."""
    if shared is None:
        yield
        return
    with executor.call(CallRecord(method, plan=shared, settings=tuple(settings), is_apart=True)):
        mesh = executor.mesh
        if others := tuple(name for name, size in zip(mesh.names, mesh.shape) if name != DATA_AXIS and size > 1):
            executor.compare(own(), others)
        yield


def allocating(
    executor: Executor, plan: CompiledStep, programs: Sequence[RankProgram]
) -> contextlib.AbstractContextManager[None]:
    """Data ranks make their buckets together. One that needs others than the rest must not wait for them in vain."""
    comm, graph = executor.comms[0], plan.graph
    if graph.own_batch and graph.pipeline_size == 1 and axis_size(graph.mesh, DATA_AXIS) > 1:
        shared = [each for each in programs[0].buckets if any(axis.startswith(DATA_AXIS) for axis in each.axes)]
        if not all(map(comm.has_bucket, shared)):
            return executor.call(
                CallRecord("compile", plan="+".join(map(str, plan.data_digests.values())), is_apart=True)
            )
    return contextlib.nullcontext()
