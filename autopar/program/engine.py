"""Carries out a program's calls: compiles for the batch, connects, starts up, and runs."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, optim

from autopar import progress, torch_private
from autopar.errors import TraceError
from autopar.ir.graph import Ending
from autopar.ir.records import KEY, LOSS_SCALE, Input
from autopar.passes.driver import CompiledStep
from autopar.program.agreement import PlanAgreement, Prepared
from autopar.program.compiled import Compiled
from autopar.program.compiler import Compiler
from autopar.program.ends import StepEnd
from autopar.program.gathered import Gathering
from autopar.program.own_batch import allocating, check_data_ranks, own_tensors
from autopar.program.reading import joined_value, state_value
from autopar.program.replicas import Replicas, twins
from autopar.rank.checksums import draws_key
from autopar.report.anomaly import check_for_nans, is_detecting
from autopar.runtime import checkpoint
from autopar.runtime.allocator import trim
from autopar.runtime.checkpoint.outside import OutsideState
from autopar.runtime.control import job
from autopar.runtime.control.preemption import Calls
from autopar.runtime.data.parts import Joined, Part, data_position, join_parts
from autopar.runtime.executors import Executor, check_fit, check_room, make_executor
from autopar.runtime.gradients import deliver, without_way_back
from autopar.runtime.measuring import profiling
from autopar.runtime.optimizer.attached import Attached
from autopar.runtime.paused import PausingRunner
from autopar.runtime.runner import Runner
from autopar.runtime.seeds import SEEDS, RepeatedKeys
from autopar.runtime.state.gradient import drop_gradients
from autopar.runtime.state.sharded_state import sharded_state
from autopar.runtime.state.startup import Source, run_startup
from autopar.trace.batch import Batch, Readable, as_given, signature_of
from autopar.trace.checks import explaining_checks
from autopar.trace.counters import Entries
from autopar.trace.eager import run_eagerly
from autopar.trace.params import is_claimed
from autopar.trace.prologue import AwaitsStartup
from autopar.trace.python.reach import reach
from autopar.trace.source import warn
from autopar.trace.traced import Traced, Use

_T = TypeVar("_T")


class Engine:
    def __init__(
        self,
        loss: Callable[..., Any],
        compiler: Compiler,
        startup: Sequence[Source] = (),
        backend: str = "local",
        timeout: float = 1,
    ) -> None:
        self.loss, self.signature = loss, signature_of(loss)
        self.compiler, self.optimizer, self.scaling = compiler, compiler.optimizer, compiler.scaling
        self.device = compiler.options.planned_device or compiler.options.device
        self.inspected: list[Compiled] = []
        """The latest step, for each replica or once for all."""
        self.ending: Ending | None = None
        """Of that step's plan, if it is the ordinary loop's and has run."""
        self.gathering = Gathering()
        self.calls, self.attached = Calls(), Attached(self.optimizer, compiler.params.states, is_claimed)
        self.loads = 0
        self.has_trained = False
        """Whether `step` or `value_and_grad` has run."""
        self._startup: Sequence[Source] | None = startup
        self._backend, self._timeout = backend, timeout
        self._executor: Executor | None = None
        self.replicas = Replicas(compiler) if compiler.options.strategy.sync else None
        self._seed = self._read_seed()
        self._draws = 0
        self.repeated_keys = RepeatedKeys()
        self._agreement = PlanAgreement()
        self._only_compiles = False
        self._outside = OutsideState(loss, lambda function: Entries(reach(function).places.values()).find)

    @property
    def awaits_startup(self) -> bool:
        """Whether there is a source of first values that has not been read yet."""
        return bool(self._startup)

    @property
    def has_started(self) -> bool:
        return self._startup is None

    @property
    def has_peers(self) -> bool:
        """Whether other processes run some of the ranks."""
        return job.launched() and self._backend != "local" and job.world_size() > 1

    def adopt(self, optimizer: optim.Optimizer) -> None:
        """Save and load this optimizer too."""
        self.attached.add(optimizer)

    def connected(self) -> Executor:
        if self._executor is None or self._executor.mesh != self.compiler.mesh:
            check_fit(self.compiler.mesh, self._backend)
            if self.compiler.options.own_batch:
                check_data_ranks(self.compiler.mesh, self.data_position()[1])
            self._executor = make_executor(self.compiler.mesh, self.device, self._backend, self._timeout)
            if self.compiler.options.own_batch:  # All ranks open a group, but only some data ranks' plans may need it.
                mesh = self.compiler.mesh
                self._executor.open((name,) for name, size in zip(mesh.names, mesh.shape) if size > 1)
        return self._executor

    def open_default_group(self) -> None:
        """For the eager code around a wrapped module."""
        if self.has_peers or (job.launched() and job.world_size() == 1):
            job.open_default_group(self.device, self._timeout)

    def call(self, method: str, work: Callable[[], _T], may_stop: bool = True) -> _T:
        """Run a method that uses the state. Signals take effect before or after it."""
        self.check_room()
        with progress.showing(job.is_first_rank):
            if self.gathering.is_idle:
                return self.calls.run(method, work, may_stop)
            with self.gathering.suspended(self):
                return self.calls.run(method, work, may_stop)

    def data_position(self) -> tuple[int, int]:
        return data_position(self.compiler.mesh, job.rank() if job.launched() and self._backend != "local" else None)

    def start(self) -> None:
        if self._startup is not None:
            executor = self.connected()
            run_startup(self._startup, self._contents(), executor)
            seed = self._read_seed() if any(callable(each.given) for each in self._startup) else self._seed
            self._seed, self._startup = executor.every_rank(seed)[0], None

    def key(self) -> int:
        """The key of the next call's random draws."""
        data_rank = self.data_position()[0] if self.compiler.options.own_batch else 0
        return draws_key(self._seed + data_rank, self._draws)

    def draw(self, draws: bool) -> int:
        """That key, if the call `draws` any. The call after it then gets another."""
        key, self._draws = self.key() if draws else 0, self._draws + draws
        return key

    def end_of(self, compiled: Compiled) -> StepEnd:
        """How the plan ends that describes a trace."""
        if compiled.key.awaits_backward:
            return self.ending or compiled.traced.graph.ending
        return self.optimizer if compiled.use == "train" else None

    def scalars(self) -> dict[str, Any]:
        """The state that is in no tensor."""
        return {"seed": self._seed, "draws": self._draws, **self.scaling.state_dict()}

    def set_draws(self, seed: int, draws: int) -> None:
        """Go on from the `scalars` of an earlier run."""
        self._seed, self._draws = seed, draws

    def whole_inputs(self, traced: Traced, batch: Batch) -> dict[Input, Tensor]:
        """All that the next call would read. Call this on every rank."""
        self.start()
        executor = self.connected()
        values = {name: sharded_state(tensor).whole(executor) for name, tensor in traced.tensors.items()}
        for name, given in zip(traced.batch, batch.values):
            values[name] = given.whole(executor) if isinstance(given, Joined) else given.detach().to(executor.device)
        values.update({name: each.to(executor.device) for name, each in zip(traced.derived, batch.derived)})
        values[KEY] = torch.tensor(self.key(), device=executor.device)
        values[LOSS_SCALE] = torch.ones((), dtype=torch.float32, device=executor.device)
        return values

    def batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], signature: inspect.Signature | None = None) -> Batch:
        batch = Batch(signature or self.signature, args, kwargs)
        batch.fetch = self._fetch
        if (own := own_tensors(batch.tensors, self.compiler.options.own_batch)) is not None:
            batch.replace(own, own)
        if any(isinstance(tensor, Part) for tensor in batch.tensors):
            values = join_parts(batch.tensors, [names[0] for names in batch.names()], self.connected())
            batch.replace([value.like if isinstance(value, Joined) else value for value in values], values)
        return batch

    def trace(self, use: Use, function: Callable[..., Any], batch: Batch) -> Compiled:
        """Of the whole batch."""
        is_step = use == "train" and self.replicas is None
        if not is_step and use != "function" and self.compiler.awaits_planner and self.optimizer:
            with contextlib.suppress(TraceError):
                self.compile(batch)  # The layouts will stay, so they are chosen for training if it can be.
        compiled = self._traced(function, batch, use)
        if is_step or (use != "function" and not (self.inspected and self.inspected[0].use == "train")):
            self.inspected, self.ending = [compiled], None
        return compiled

    @progress.showing(job.is_first_rank)
    def compile(self, batch: Batch) -> None:
        self._only_compiles, batch = True, copy.copy(batch)
        batch.awaits_backward = self.compiler.options.own_batch
        try:
            traces = self._trace_step(batch)
        finally:
            self._only_compiles = False
        for compiled in traces:
            if self.compiler.general_plan(compiled, self.end_of(compiled)) is None:
                self.compiler.plan(compiled, self.end_of(compiled))

    def run(
        self, method: str, use: Use, fn: Callable[..., Any], batch: Batch, optimizer: optim.Optimizer | None = None
    ) -> tuple[Any, dict[str, Tensor | None]]:
        """What the function returns, and its gradients unless the optimizer takes them."""
        if use == "train" and is_detecting():
            self.check_for_nans(batch)

        def prepare() -> Prepared:
            traces = self._trace_step(batch) if optimizer else [self.trace(use, fn, batch)]
            self.check_room()  # A mark inside the loss may only now have said what the mesh is.
            plans = [self.compiler.plan_to_run(compiled, optimizer) for compiled in traces]
            self.calls.guard.hold(changes=optimizer is not None)
            for compiled in dict.fromkeys(traces):
                self.meet_outside(compiled)
            return traces, plans

        with self.calling(method, batch, prepare) as (traces, plans), self.profiled(method), explaining_checks():
            first = traces[0]
            runners = [
                self.runner(each, plan, optimizer, twin) for each, plan, twin in zip(traces, plans, twins(traces))
            ]
            self.calls.guard.hold(changes=runners[0].writes_state)
            draws = any(runner.draws for runner in runners)
            key = self.repeated_keys.instead_of(self.key()) if draws else 0
            if optimizer and self.replicas:
                outcome = self.replicas.run(runners, self.connected(), batch.values, key, self.scaling)
            else:
                outcome = runners[0]([*batch.values, *batch.derived], key, self.scaling)
            self._draws, self.has_trained = self._draws + draws, self.has_trained or use == "train"
            first.traced.stores.make(outcome.results, self.whole, first.numbers)
        gradients = {} if optimizer else {name: outcome.gradients.get(name) for name in first.traced.trained}
        return self._returned(method, first, batch, outcome.results), gradients

    @contextlib.contextmanager
    def started(self, call: str) -> Iterator[None]:
        """Wraps a call that only reads or moves the state."""
        with self.connected().call(call), torch.inference_mode(False):
            self.start()
            yield

    def calling(self, method: str, batch: Batch, prepare: Callable[[], Prepared]) -> AbstractContextManager[Prepared]:
        """Wraps a call that runs plans, and gives those on which the ranks agree."""
        return self._agreement.calling(self, method, batch, prepare)

    def save(self, path: Any, extra: Any) -> None:
        executor = self.connected()
        with checkpoint.calling(executor, "save", path) as folder:
            self.start()
            scalars = self.scalars() | ({"steps": self.replicas.steps} if self.replicas else {})
            checkpoint.save(folder, self._contents(), scalars, extra, executor)

    def load(self, path: Any) -> Any:
        executor = self.connected()
        with checkpoint.calling(executor, "load", path) as folder:
            scalars, extra, note = checkpoint.load(folder, self._contents(), executor, bool(self._startup))
            self._seed = executor.every_rank(scalars.get("seed", self._seed))[0]
            self._draws, self._startup = scalars.get("draws", self._draws), None
            if self.replicas:
                self.replicas.steps = int(scalars.get("steps", 0))
            self.scaling.load_state_dict(scalars)
            self.loads += 1
            drop_gradients(state.tensor for state in self.compiler.params.states())
        if note:
            warn(note)
        return extra

    def check_room(self) -> None:
        """Before compiling, which takes seconds for a mesh that is too large to run."""
        if self._executor is None:
            check_room(self.compiler.mesh, self._backend)

    def whole(self, tensor: Tensor) -> Tensor:
        return sharded_state(tensor).whole(self.connected())

    def profiled(self, method: str) -> AbstractContextManager[None]:
        if not torch_private.is_profiling():
            return contextlib.nullcontext()
        return profiling.named(method, self.connected().comms)

    def _trace_step(self, batch: Batch) -> list[Compiled]:
        if self.replicas is None:
            return [self.trace("train", self.loss, batch)]
        self.inspected = self.replicas.trace(batch, lambda part: self._traced(self.loss, part, "train"))
        return self.inspected

    def runner(self, compiled: Compiled, plan: CompiledStep, optimizer: optim.Optimizer | None, twin: int) -> Runner:
        """A runner has one call's sizes at a time, so a replica that runs the plan with other sizes needs a `twin`."""
        key = (plan, twin) if twin else plan
        programs = plan.code_for(compiled.values, [comm.rank for comm in self.connected().comms])
        if key not in compiled.runners:
            with torch.inference_mode(False):
                self.start()
                traced, replicas, executor = compiled.traced, self.replicas, self.connected()
                if replicas is None and (kept := self.compiler.cache.retire_runners(compiled)) is not None:
                    for comm in executor.comms:
                        comm.keep_buckets({key for runner in kept for key in runner.bucket_ids})
                    trim()  # The next buckets are larger than the holes.
                only_looks = replicas is not None and optimizer is None and compiled.use != "function"
                make = replicas.runner_class if replicas and optimizer else Runner
                make = PausingRunner if plan.graph.ending else make
                inputs = [*traced.batch, *traced.derived]
                with allocating(executor, plan, programs):
                    compiled.runners[key] = make(
                        plan.graph, programs, executor, traced.tensors, inputs, optimizer, only_looks
                    )
        if plan.graph.sizes is not None:
            compiled.runners[key].resize(programs, compiled.substitution, compiled.values)
        return compiled.runners[key]

    def _contents(self) -> checkpoint.Contents:
        params, replicas = self.compiler.params, self.replicas.count if self.replicas else None
        states = params.states()
        layouts = self.compiler.layouts.of_states(states)
        return checkpoint.Contents(
            states, params.modules, self.attached, *layouts, replicas, self._outside, self._reached
        )

    def _read_seed(self) -> int:
        return SEEDS.next("".join(state.name for state in self.compiler.params.states()))

    def _traced(self, function: Callable[..., Any], batch: Batch, use: Use) -> Compiled:
        self._outside.set_reached(function)
        try:
            compiled = self.compiler.trace(function, batch, use)
        except AwaitsStartup:
            with self.started("startup"):
                pass
            compiled = self.compiler.trace(function, batch, use)
        if compiled.traced.entries and self._outside.meet_entries(function, compiled.traced.entries):
            compiled = self.compiler.trace(function, batch, use)
        while (waiting := self._outside.waiting) and compiled.traced.prologue:
            self.meet_outside(compiled)
            if self._outside.waiting == waiting:
                break
            compiled = self.compiler.trace(function, batch, use)  # Python may have read the value from before the load.
        return compiled

    def _fetch(self, batch: Batch, source: Readable, replica: int | None) -> Tensor:
        """The whole value of an input that the step's Python reads."""
        if isinstance(source, int):
            is_joined = isinstance(batch.values[source], Joined)
            return joined_value(batch, source, self.connected()) if is_joined else as_given(batch, source, replica)
        # A compile needs no other rank. If it gets another value than a call would, that call compiles again.
        is_owned = is_claimed(source)
        if is_owned and self.awaits_startup and (source.is_meta or not self._only_compiles):
            raise AwaitsStartup
        is_only_value = replica is None and not job.launched()
        if not sharded_state(source).is_taken and (self._only_compiles or source.is_meta or is_only_value):
            return as_given(batch, source, replica)
        return state_value(source, self.connected(), replica, is_owned)

    def _reached(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in reach(self.loss).tensors().items() if not is_claimed(tensor)}

    def meet_outside(self, compiled: Compiled) -> None:
        traced = compiled.traced
        if compiled.borrowed and (self._outside.waiting or not compiled.runners):
            read = {d.name: t for d, t in traced.tensors.items() if d.role == "borrowed" and not is_claimed(t)}
            written = [each.name for each in traced.written if each.role == "borrowed" and each.name in read]
            self._outside.meet(compiled.function, read, written)

    def check_for_nans(self, batch: Batch) -> None:
        """On the whole batch, even where replicas each take a part."""
        compiled = self._traced(self.loss, batch, "train")
        with self.connected().call("detect_anomaly"), torch.inference_mode(False):
            self.meet_outside(compiled)
            values = self.whole_inputs(compiled.traced, batch)
        eagerly = functools.partial(run_eagerly, self.loss, compiled.traced, compiled.graph, batch)
        check_for_nans(compiled.graph, values, eagerly)

    def _returned(self, method: str, compiled: Compiled, batch: Batch, results: list[Tensor]) -> Any:
        traced, count = compiled.traced, len(compiled.traced.result.paths)
        results = results[: len(results) - traced.stores.count]
        if traced.receivers:
            given = traced.tensors | dict(zip(traced.batch, batch.tensors))
            hooked = [d.role == "borrowed" and bool(torch_private.gradient_hooks(given[d])) for d in traced.receivers]
            deliver([given[each] for each in traced.receivers], results[count:], hooked, traced.graph.replicas)
        if compiled.use != "train":
            results = without_way_back(method, results, batch.tensors)
        return traced.result.rebuild(results[:count], compiled.numbers)
