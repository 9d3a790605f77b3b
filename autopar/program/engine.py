"""Carries out a program's calls: compiles for the batch, connects, starts up, and runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, optim

from autopar import torch_private
from autopar.errors import PlanError, TraceError
from autopar.ir.records import KEY, LOSS_SCALE, Input
from autopar.layout import DATA_AXIS, Mesh
from autopar.passes.driver import CompiledStep
from autopar.program.compiler import Compiled, Compiler
from autopar.rank.checksums import describe_settings, draws_key
from autopar.rank.update.scaling import Scaling
from autopar.report.anomaly import check_for_nans, is_detecting
from autopar.runtime import checkpoint
from autopar.runtime.allocator import trim
from autopar.runtime.checkpoint.outside import OutsideState
from autopar.runtime.control import job
from autopar.runtime.control.fingerprint import describe_call
from autopar.runtime.control.preemption import Calls
from autopar.runtime.data.parts import Joined, Part, data_position
from autopar.runtime.data.split import SplitTensor, join_batch
from autopar.runtime.executors import Executor, check_fit, check_room, make_executor
from autopar.runtime.gradients import deliver, without_way_back
from autopar.runtime.measuring import profiling
from autopar.runtime.optimizer import sharded_optimizer
from autopar.runtime.replicas.runner import ReplicaRunner, Rows, deal_rows
from autopar.runtime.runner import Runner
from autopar.runtime.seeds import SEEDS
from autopar.runtime.state.sharded_state import sharded_state
from autopar.runtime.state.startup import Source, run_startup
from autopar.trace.batch import Batch, signature_of
from autopar.trace.counters import Entries
from autopar.trace.eager import run_eagerly
from autopar.trace.params import is_claimed
from autopar.trace.python.reach import reach
from autopar.trace.rows import FIX, MISDEALT
from autopar.trace.source import warn
from autopar.trace.step import Traced, Use
from autopar.tree import Tree

_T = TypeVar("_T")


class Engine:
    def __init__(
        self,
        loss: Callable[..., Any],
        startup: list[Source],
        compiler: Compiler,
        optimizer: optim.Optimizer | None,
        scaling: Scaling,
        connection: tuple[torch.device, str, float],
    ) -> None:
        self.loss, self.signature = loss, signature_of(loss)
        self.compiler, self.optimizer, self.scaling = compiler, optimizer, scaling
        self.inspected: list[Compiled] = []
        """The latest step, for each replica or once for all."""
        self.calls = Calls()
        self._startup: list[Source] | None = startup
        self._connection = connection
        self._executor: Executor | None = None
        self._replica_runner: tuple[Sequence[CompiledStep], ReplicaRunner] | None = None
        self._sync = compiler.options.strategy.sync
        self._seed = self._read_seed()
        self._draws = self._steps = 0
        self._outside = OutsideState(loss, lambda function: Entries(reach(function).places.values()).find)

    @property
    def mesh(self) -> Mesh:
        return self.compiler.specs.mesh or self.compiler.specs.default_mesh

    @property
    def replicas(self) -> int | None:
        """How many keep weights of their own."""
        if self._sync is None:
            return None
        self.compiler.options.strategy.check_mesh(self.mesh)
        return self.mesh.shape[self.mesh.names.index(DATA_AXIS)]

    @property
    def device(self) -> torch.device:
        return self._connection[0]

    @property
    def awaits_startup(self) -> bool:
        """Whether there is a source of first values that has not been read yet."""
        return bool(self._startup)

    def connected(self) -> Executor:
        if self._executor is None or self._executor.mesh != self.mesh:
            check_fit(self.mesh, self._connection[1])
            self._executor = make_executor(self.mesh, *self._connection)
        return self._executor

    def call(self, method: str, work: Callable[[], _T]) -> _T:
        """Run a method that uses the state. Signals take effect before or after it."""
        self._check_room()
        return self.calls.run(method, work)

    def data_position(self) -> tuple[int, int]:
        return data_position(self.mesh, job.rank() if job.launched() and self._connection[1] != "local" else None)

    def start(self) -> None:
        if self._startup is not None:
            executor = self.connected()
            run_startup(self._startup, self._contents(), executor)
            seed = self._read_seed() if any(callable(each.given) for each in self._startup) else self._seed
            self._seed, self._startup = executor.every_rank(seed)[0], None

    def key(self) -> int:
        """The key of the next call's random draws."""
        return draws_key(self._seed, self._draws)

    def scalars(self) -> dict[str, Any]:
        """The state that is in no tensor."""
        return {"seed": self._seed, "draws": self._draws, **self.scaling.state_dict()}

    def whole_inputs(self, traced: Traced, batch: Batch) -> dict[Input, Tensor]:
        """All that the next call would read. Call this on every rank."""
        self.start()
        executor = self.connected()
        values = {name: sharded_state(tensor).whole(executor) for name, tensor in traced.tensors.items()}
        for name, given in zip(traced.batch, batch.values):
            values[name] = given.whole(executor) if isinstance(given, Joined) else given.detach().to(executor.device)
        values[KEY] = torch.tensor(self.key(), device=executor.device)
        values[LOSS_SCALE] = torch.ones((), dtype=torch.float32, device=executor.device)
        return values

    def batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], signature: inspect.Signature | None = None) -> Batch:
        batch = Batch(signature or self.signature, args, kwargs)
        if any(isinstance(tensor, Part | SplitTensor) for tensor in batch.tensors):
            values = join_batch(batch.tensors, [names[0] for names in batch.names()], self.connected())
            batch.replace([value.like if isinstance(value, Joined) else value for value in values], values)
        return batch

    def trace(self, use: Use, function: Callable[..., Any], batch: Batch) -> Compiled:
        if use != "function" and self.compiler.awaits_planner and self.optimizer and (self._sync or use == "evaluate"):
            with contextlib.suppress(
                TraceError
            ):  # The layouts will stay, so they are chosen for training if it can be.
                self.compile(batch)
        compiled = self._traced(function, batch, use)
        shows_a_step = bool(self.inspected) and self.inspected[0].use == "train"
        if (use == "train" and self._sync is None) or (use != "function" and not shows_a_step):
            self.inspected = [compiled]
        return compiled

    def compile(self, batch: Batch) -> None:
        for compiled in self._trace_replicas(batch)[0] if self._sync else [self.trace("train", self.loss, batch)]:
            self.compiler.plan(compiled, self.optimizer)

    def step(self, batch: Batch) -> Any:
        if self._sync is None:
            return self.run("step", "train", self.loss, batch, self.optimizer)[0]
        if is_detecting():
            self._check_for_nans(batch)
        by_replica, dealt = self._trace_replicas(batch)
        plans, first = tuple(self.compiler.plan(compiled, self.optimizer) for compiled in by_replica), by_replica[0]
        self.calls.guard.hold(changes=True)
        for compiled in dict.fromkeys(by_replica):
            self._meet_outside(compiled)
        with self.calling("step", first, batch, plans), self._profiled("step"), _explaining_checks():
            if self._replica_runner is None or self._replica_runner[0] != plans:
                runners = [self._runner(compiled, plan, self.optimizer) for compiled, plan in zip(by_replica, plans)]
                self._replica_runner = plans, ReplicaRunner(runners, self.connected(), first.traced.tensors)
            runner = self._replica_runner[1]
            results = runner(batch.values, dealt, self._steps, self.key() if runner.draws else 0, self.scaling)
            self._draws, self._steps = self._draws + runner.draws, self._steps + 1
            first.traced.stores.make(results, self._whole)
        return self._returned("step", first, batch, results)

    def run(
        self, method: str, use: Use, fn: Callable[..., Any], batch: Batch, optimizer: optim.Optimizer | None = None
    ) -> tuple[Any, dict[str, Tensor | None]]:
        if use == "train" and is_detecting():
            self._check_for_nans(batch)
        compiled = self.trace(use, fn, batch)
        self._check_room()  # A mark inside the loss may only now have said what the mesh is.
        plan, traced = self.compiler.plan(compiled, optimizer), compiled.traced
        self.calls.guard.hold(changes=optimizer is not None)
        self._meet_outside(compiled)
        with self.calling(method, compiled, batch, [plan]), self._profiled(method), _explaining_checks():
            runner = self._runner(compiled, plan, optimizer)
            self.calls.guard.hold(changes=runner.writes_state)
            outcome = runner(batch.values, self.key() if runner.draws else 0, self.scaling)
            self._draws += runner.draws
            traced.stores.make(outcome.results, self._whole)
        gradients = {} if optimizer else {name: outcome.gradients.get(name) for name in traced.trained}
        return self._returned(method, compiled, batch, outcome.results), gradients

    def calling(
        self, method: str, compiled: Compiled, batch: Batch, plans: Sequence[CompiledStep]
    ) -> AbstractContextManager[None]:
        executor = self.connected()
        if len(executor.comms) == executor.mesh.size:
            return executor.call(method)
        if self.data_position()[1] > 1:
            _check_parts(compiled, batch)
        context = [f"plan {'+'.join(dict.fromkeys(plan.digest for plan in plans))}"]
        if method == "step" and self.optimizer is not None:
            context.append(describe_settings(self.optimizer))
        if compiled.borrowed:
            others = hash(tuple(each.fingerprint() for each in compiled.borrowed)) % 2**32
            context.append(f"other tensors #{others:08x}")
        is_steady = method == "step" and plans[0] in compiled.runners
        return executor.call(describe_call(method, compiled.traced.batch, batch.tensors, context, is_steady))

    def save(self, path: Any, extra: Any) -> None:
        executor = self.connected()
        for tensor in Tree(extra).tensors:
            if isinstance(tensor, SplitTensor):
                tensor.whole()  # All ranks must gather it, though only one writes it.
        with checkpoint.calling(executor, "save", path) as folder:
            self.start()
            scalars = self.scalars() | ({"steps": self._steps} if self._sync else {})
            checkpoint.save(folder, self._contents(), scalars, extra, executor)

    def load(self, path: Any) -> Any:
        executor = self.connected()
        with checkpoint.calling(executor, "load", path) as folder:
            scalars, extra, note = checkpoint.load(folder, self._contents(), executor, bool(self._startup))
            self._seed = executor.every_rank(scalars.get("seed", self._seed))[0]
            self._draws, self._steps = scalars.get("draws", self._draws), int(scalars.get("steps", 0))
            self._startup = None
            self.scaling.load_state_dict(scalars)
        if note:
            warn(note)
        return extra

    def _check_room(self) -> None:
        """Before compiling, which takes seconds for a mesh that is too large to run."""
        if self._executor is None:
            check_room(self.mesh, self._connection[1])

    def _whole(self, tensor: Tensor) -> Tensor:
        return sharded_state(tensor).whole(self.connected())

    def _profiled(self, method: str) -> AbstractContextManager[None]:
        if not torch_private.is_profiling():
            return contextlib.nullcontext()
        return profiling.named(method, self.connected().comms)

    def _trace_replicas(self, batch: Batch) -> tuple[list[Compiled], list[Rows]]:
        mesh, traces = self.mesh, dict[tuple[int | None, ...], Compiled]()
        dealt = deal_rows(batch.values, self.replicas or 1)
        sizes = [tuple(None if each is None else len(each) for each in rows) for rows in dealt]
        for size, rows in dict(zip(sizes, dealt)).items():
            traces[size] = self._traced(self.loss, batch.for_replica(rows), "train")
            if self.mesh != mesh:  # A mark inside the loss has only now said what the mesh is.
                return self._trace_replicas(batch)
            _check_writes(traces[size], rows)
        self.inspected = [traces[size] for size in sizes]
        return self.inspected, dealt

    def _runner(self, compiled: Compiled, plan: CompiledStep, optimizer: optim.Optimizer | None) -> Runner:
        if plan not in compiled.runners:
            with torch.inference_mode(False):
                self.start()
                if self._sync is None and (kept := self.compiler.retire_runners(compiled)) is not None:
                    for comm in self.connected().comms:
                        comm.keep_buckets({key for runner in kept for key in runner.bucket_ids})
                    trim()  # The next buckets are larger than the holes.
                traced = compiled.traced
                only_looks = self._sync is not None and optimizer is None and compiled.use != "function"
                compiled.runners[plan] = Runner(
                    plan.graph, plan.rank, self.connected(), traced.tensors, traced.batch, optimizer, only_looks
                )
                if self.optimizer is not None:
                    sharded_optimizer(self.optimizer)
        return compiled.runners[plan]

    def _contents(self) -> checkpoint.Contents:
        params, layouts = self.compiler.params, self.compiler.state_layouts()
        contents = checkpoint.Contents(params.states(), params.modules, self.optimizer, *layouts, self.replicas)
        contents.outside, contents.reached = self._outside, self._reached
        return contents

    def _read_seed(self) -> int:
        return SEEDS.next("".join(state.name for state in self.compiler.params.states()))

    def _traced(self, function: Callable[..., Any], batch: Batch, use: Use) -> Compiled:
        self._outside.set_reached(function)
        compiled = self.compiler.trace(function, batch, use)
        if compiled.traced.entries and self._outside.meet_entries(function, compiled.traced.entries):
            return self.compiler.trace(function, batch, use)
        return compiled

    def _reached(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in reach(self.loss).tensors().items() if not is_claimed(tensor)}

    def _meet_outside(self, compiled: Compiled) -> None:
        traced = compiled.traced
        if compiled.borrowed and (self._outside.is_waiting or not compiled.runners):
            read = {d.name: t for d, t in traced.tensors.items() if d.role == "borrowed" and not is_claimed(t)}
            written = [each.name for each in traced.written if each.role == "borrowed" and each.name in read]
            self._outside.meet(compiled.function, read, written)

    def _check_for_nans(self, batch: Batch) -> None:
        """With replicas, this is the whole batch on their average."""
        compiled = self._traced(self.loss, batch, "train")
        with self.connected().call("detect_anomaly"), torch.inference_mode(False):
            self._meet_outside(compiled)
            values = self.whole_inputs(compiled.traced, batch)
        check_for_nans(compiled.traced.graph, values, functools.partial(run_eagerly, self.loss, compiled.traced, batch))

    def _returned(self, method: str, compiled: Compiled, batch: Batch, results: list[Tensor]) -> Any:
        traced, count = compiled.traced, len(compiled.traced.result.paths)
        results = results[: len(results) - traced.stores.count]
        if traced.receivers:
            given = traced.tensors | dict(zip(traced.batch, batch.tensors))
            hooked = [d.role == "borrowed" and bool(torch_private.gradient_hooks(given[d])) for d in traced.receivers]
            replicas = self.replicas if traced.graph.strategy.sync else None
            deliver([given[each] for each in traced.receivers], results[count:], hooked, replicas or 1)
        if compiled.use != "train":
            results = without_way_back(method, results, batch.tensors)
        return traced.result.rebuild(results[:count])


@contextlib.contextmanager
def _explaining_checks() -> Iterator[None]:
    """A check inside the graph can only raise torch's own error."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(MISDEALT):
            raise
        why = "every tensor that is as long as the batch is dealt with its rows"
        raise PlanError(str(error).splitlines()[0], why=why, fix=FIX) from None


def _check_parts(compiled: Compiled, batch: Batch) -> None:
    traced = compiled.traced
    for described, value in zip(traced.batch, batch.values) if traced.receivers else ():
        if isinstance(value, Joined) and described in traced.receivers:
            problem = f'"{described.name}" requires grad, but is only this rank\'s part of the batch'
            raise PlanError(problem, fix="detach() it, or compute it inside the loss")
    for described, tensor in traced.tensors.items() if compiled.borrowed else ():
        if type(tensor) in (Part, SplitTensor):
            problem = f'the step reads "{described.name}", of which each rank has its own rows, from outside the batch'
            raise PlanError(problem, fix="pass it as an argument")


def _check_writes(compiled: Compiled, rows: Rows) -> None:
    own = {described for described, each in zip(compiled.traced.batch, rows) if each is not None}
    for described in (each for each in compiled.traced.written if each not in own):
        raise PlanError(
            f'the step changes "{described.name}", which the replicas share, and each would change it differently',
            fix="make it a buffer of the model, so that each replica has its own, or return the value",
        )
