"""Tries one rank of a job of any size in this process, with its real shards and kernels."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.cost.estimate import Estimate, estimate_alone
from autopar.errors import LaunchError, PlanError
from autopar.ir.records import input_of
from autopar.ir.units import duration, size
from autopar.layout import Layout
from autopar.layout.layout import apart
from autopar.program.agreement import Prepared
from autopar.program.engine import Engine
from autopar.program.program import Program
from autopar.rank.layouts import local_shape
from autopar.rank.shards import shard_of
from autopar.runtime.data.parts import Joined
from autopar.runtime.executors import Executor, is_available
from autopar.runtime.measuring import meter
from autopar.runtime.measuring.alone import LoneExecutor, made_up
from autopar.runtime.state.sharded_state import Sharded, sharded_state
from autopar.trace.batch import Batch

_BLOCKS, _BLOCK_SECONDS, _MOST_STEPS = 5, 0.2, 50


class OneRank(Engine):
    """Takes over an engine that has not started, and spoils its model's weights.

    No startup runs, since that may need whole tensors. A tensor that has no values gets made-up ones.
    """

    def __init__(self, engine: Engine, batch: Batch, rank: int) -> None:
        if engine.optimizer is None:
            raise PlanError("there is no step to measure without an optimizer", fix="parallelize(..., optimizer=...)")
        if not is_available(engine.device):
            raise LaunchError(f"the device {engine.device} is not available here", fix='device="cpu"')
        super().__init__(engine.loss, engine.compiler)
        batch.awaits_backward = False  # What is measured is a whole step, also for the ordinary loop.
        self.compile(batch)
        given = batch.fetch  # The state is this engine's own from here on.
        batch.fetch = lambda whole, read, replica: (given if isinstance(read, int) else self._fetch)(
            whole, read, replica
        )
        if self.compiler.options.own_batch:
            self.trace("train", self.loss, batch)
        self.mesh = self.compiler.mesh
        if rank not in range(self.mesh.size):
            raise LaunchError(f"there is no rank {rank}", mesh=self.mesh, fix=f"--rank from 0 to {self.mesh.size - 1}")
        self.rank, self._example, self._has_started = rank, batch, False
        self.held_bytes = 0
        """Of the shards that `start` has made."""
        self._own_plan = Program(self)._plan("measure", rank)
        self.cluster = self._own_plan.graph.strategy.machines
        self._lone = LoneExecutor(self.mesh, self.device, rank, self.cluster)

    def predicted(self) -> Estimate:
        return estimate_alone(self._own_plan.graph, self._own_plan.rank(self.rank), self.rank)

    def take_step(self) -> Any:
        self.start()
        return self.run("step", "train", self.loss, self._example, self.optimizer)[0]

    def connected(self) -> Executor:
        return self._lone

    @contextlib.contextmanager
    def calling(self, method: str, batch: Batch, prepare: Callable[[], Prepared]) -> Iterator[Prepared]:
        yield prepare()

    def start(self) -> None:
        if self._has_started:
            return
        self._has_started, graph, traced = True, self._own_plan.graph, self.inspected[0].traced
        layouts = {input_of(node): graph.stored(node) for node in graph.placeholders}
        for described, tensor in traced.tensors.items():
            if described in layouts and (described.role == "state" or tensor.is_meta):
                shard = self._shard(tensor, layouts[described])
                if tensor.is_meta and tensor.ndim > 1 and shard.is_floating_point() and shard.itemsize > 1:
                    shard.sub_(0.5).mul_(max(1, math.prod(tensor.shape[1:])) ** -0.5)  # Activations keep their size.
                layout = apart(layouts[described], self.mesh) if graph.replicas > 1 else layouts[described]
                sharded_state(tensor).restore(Sharded(self._lone, layout, [shard]), described.name)
        given = self._example.tensors
        if self.replicas:  # They deal out the rows themselves.
            self._example.values = [self._shard(tensor, ()) for tensor in given]
        else:
            held = [layouts[described] for described in traced.batch]
            self._example.values = [Joined(self._shard(t, layout), layout, t) for t, layout in zip(given, held)]

    def _shard(self, tensor: Tensor, layout: Layout) -> Tensor:
        at: Sequence[int] = self.mesh.coordinates(self.rank)
        if tensor.is_meta:
            shard = made_up(local_shape(tensor.shape, layout, at), tensor.dtype, self.device)
        else:
            shard = shard_of(tensor.detach(), layout, at).to(self.device, copy=True)
        self.held_bytes += shard.nbytes
        return shard


class Measurement(NamedTuple):
    first_seconds: float
    step_seconds: float
    peak_bytes: int


def measure(one: OneRank) -> Measurement:
    needed, free, first = one.predicted().peak_bytes, meter.free_bytes(one.device), list[float]()
    too_large = f"rank {one.rank} does not fit on {one.device}"
    fix = "a device with more memory; or more ranks, zero=3, recompute or microbatches"
    if free is not None and needed > free:
        raise LaunchError(too_large, why=f"it is predicted to need {size(needed)}, and {size(free)} are free", fix=fix)

    def start() -> meter.Step:
        started = time.perf_counter()
        one.take_step()
        meter.synchronize(one.device)
        first.append(time.perf_counter() - started)
        return one.take_step

    try:
        one.start()
        peak = meter.peak_bytes(start, one.device, one.held_bytes)
        count = min(_MOST_STEPS, math.ceil(_BLOCK_SECONDS / meter.step_seconds(one.take_step, 1, one.device)))
        seconds = statistics.median(meter.step_seconds(one.take_step, count, one.device) for _ in range(_BLOCKS))
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        why = f"it ran out of memory; its tensors alone are predicted to need {size(needed)}"
        raise LaunchError(too_large, why=why, fix=fix) from None
    return Measurement(first[0], seconds, peak)


def comparison(one: OneRank, measured: Measurement) -> str:
    """The measured figures beside the predicted ones."""
    predicted, device = one.predicted(), one.device
    figures: list[tuple[str, Any, float, float]] = [
        ("step", duration, measured.step_seconds, predicted.step_seconds),
        ("peak", size, measured.peak_bytes, predicted.peak_bytes),
    ]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    lines = [
        f"Rank {one.rank} of {one.mesh.size} alone on this {name}, with collectives that only copy",
        f"        {'measured':<10} predicted for {one.cluster.name}",
        *(
            f"  {label}  {show(real):<10} {show(guess)} ({guess / real - 1:+.0%})"
            for label, show, real, guess in figures
        ),
        f"  The first step took {duration(measured.first_seconds)}.",
    ]
    if one.cluster.name not in name:
        lines.append("  To predict for this machine: autopar calibrate, and Strategy(cluster=ap.Cluster.load(file))")
    return "\n".join(lines)
