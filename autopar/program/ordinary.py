"""The ordinary loop: a call whose results are part of the user's autograd graph.

A plan's backward is for one set of results, and a plan with a loop has also had to guess their gradient. Both guesses
are what the last backward brought. Where one turns out wrong, forward runs again from what it had started from, without
the user's Python; so does a second backward. So a guess decides cost only.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.errors import PlanError
from autopar.ir.graph import Ending, ShardedGraph
from autopar.ir.nodes import descendants, result_types
from autopar.ir.records import Input
from autopar.layout.mesh import batch_axes
from autopar.passes.driver import CompiledStep
from autopar.program.agreement import Prepared
from autopar.program.compiled import Compiled
from autopar.program.engine import Engine
from autopar.program.optimizer_step import serve_optimizers
from autopar.program.own_batch import calling_apart
from autopar.program.tails import Tails
from autopar.rank.containers import dotted
from autopar.rank.torch_private import multiply_all
from autopar.report.anomaly import is_detecting
from autopar.runtime.control.fingerprint import CallRecord, record_call
from autopar.runtime.gradients import Awaited, deliver
from autopar.runtime.paused import Halfway, PausingRunner, Start
from autopar.runtime.state.edges import asked_for, lead_to
from autopar.runtime.state.release import enter_loop
from autopar.torch_private import stand_ins
from autopar.trace.batch import Batch
from autopar.trace.checks import explaining_checks

_SAFE_GUESSES = 2.0**-20, 2.0**30
"""Gradients from a guess in this range can be scaled to another without having lost bits."""


class OrdinaryLoop:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.tails = engine, Tails(engine)
        serve_optimizers(self.tails)
        self.reached: dict[tuple[int, frozenset[int]], frozenset[int]] = {}
        """For a function's id and its results that can get a gradient: those that got one the last time."""
        self.guess = 1.0
        with torch.inference_mode(False), torch.enable_grad():
            self.anchor = torch.zeros((), device="cpu", requires_grad=True) + 0
        """Only a backward that is for all weights reaches it."""

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        engine = self.engine
        batch = engine.batch(args, kwargs)
        if not torch.is_grad_enabled():
            return engine.run("evaluate", "evaluate", engine.loss, batch)[0]
        if engine.replicas:
            raise PlanError(
                "with sync the replicas have gradients of their own, so there is no one `.grad` for backward to fill",
                fix="program.step(batch)",
            )
        if is_detecting() and not engine.compiler.options.own_batch:
            engine.check_for_nans(batch)
        batch.awaits_backward = True

        def prepare() -> Prepared:
            compiled = engine.trace("train", engine.loss, batch)
            engine.check_room()
            if not compiled.runners:
                enter_loop([each.tensor for each in compiled.traced.states], engine.compiler.options.own_batch)
            plan = self.plan(compiled)
            engine.calls.guard.hold(changes=False)
            engine.meet_outside(compiled)
            return [compiled], [plan]

        with (
            engine.calling("forward", batch, prepare) as (traces, plans),
            engine.profiled("forward"),
            explaining_checks(),
        ):
            engine.ending = plans[0].graph.ending
            return _Call(self, traces[0], plans[0], batch).forward()

    def plan(self, compiled: Compiled, results: frozenset[int] | None = None) -> CompiledStep:
        """For a backward from these results, or else from those that are expected to get a gradient."""
        graph = compiled.traced.graph
        assert graph.ending is not None
        if graph.incoming and not graph.pauses and graph.loss_index not in graph.incoming:
            raise PlanError(
                f"with {_what_cannot_pause(graph)}, backward can start only from the loss, and this result has none",
                fix='return a scalar loss: alone, first in a tuple, or as "loss"; or call it under torch.no_grad()',
            )
        if not graph.pauses and (changed := compiled.traced.late_writes):
            raise PlanError(
                f'with {_what_cannot_pause(graph)}, backward runs ahead, but a hook in it changes "{changed[0].name}"',
                fix="program.step(batch); or let the hook store a new tensor in a plain attribute",
            )
        if results is None:
            results = self.reached.get((id(compiled.function), frozenset(graph.incoming)), graph.ending.results)
            results = results if graph.pauses else graph.ending.results
        can_defer = bool(batch_axes(graph.mesh)) and self.engine.compiler.options.strategy.zero < 2
        ending = Ending(results, can_defer and bool(results) and self.tails.defers)
        return self.engine.compiler.plan_to_run(compiled, ending)


class _Call:
    """One forward, until its backward."""

    def __init__(self, loop: OrdinaryLoop, compiled: Compiled, plan: CompiledStep, batch: Batch) -> None:
        self._plan = plan
        self._loop, self.engine, self._compiled, self._batch = loop, loop.engine, compiled, batch
        self._traced, self._graph = compiled.traced, compiled.traced.graph
        self._count = len(self._traced.result.paths)
        self._run: Halfway | None = None
        self._guess, self._loads = loop.guess, loop.engine.loads
        self._scale: Tensor | None = None
        self._awaited = {at: Awaited.make() for at in self._traced.late_stores}

    def forward(self) -> Any:
        engine, traced = self.engine, self._traced
        self._runner = self._runner_for(self._plan)
        engine.calls.guard.hold(changes=self._runner.writes_state)
        key = engine.repeated_keys.instead_of(engine.draw(True)) if self._runner.draws else 0
        self._start = Start([*self._batch.values, *self._batch.derived], key)
        self._scale = engine.scaling.scale_on(engine.device).clone() if engine.scaling.is_scaled else None
        self._run = run = self._runner.forward(self._start, engine.scaling, self._guessed(self._plan))
        results, run.results = run.results, [None] * self._count + run.results[self._count :]
        if self._graph.incoming:
            if traced.trained:
                engine.calls.begin_update()
            given = traced.tensors | dict(zip(traced.batch, self._batch.tensors))
            self._receivers = [given[each] for each in traced.receivers]
            ends = self._loop.anchor, lead_to((each.tensor for each in traced.states), self._compiled)
            linked = _Link.apply(self, [results[at] for at in self._graph.incoming], *ends, *self._receivers)
            for at, each in zip(self._graph.incoming, linked):
                results[at] = each
            for index, at in traced.rebased.items():
                if (tensor := self._batch.tensors[index]) is self._batch.values[index]:  # Else it is one rank's rows.
                    tensor.copy_(results[at])  # It has these values already, but not their history.
        stored = [self._awaited.get(at, each) for at, each in enumerate(results)] if self._awaited else results
        traced.stores.make(stored, engine.whole, self._compiled.numbers)
        return traced.result.rebuild(results[: self._count], self._compiled.numbers)

    def backward(self, gradients: Sequence[Tensor | None], only: set[int] | None) -> list[Tensor | None]:
        """Returns the gradients of the inputs that wait for one. `only` has the ids of the weights in `inputs=`."""
        incoming = {at: each for at, each in zip(self._graph.incoming, gradients) if each is not None}
        if not incoming:
            return [None] * len(self._receivers)
        run, self._run, factor = self._run, None, 1.0
        self._check_start(incoming)
        plan = self._plan
        if plan.graph.incoming.keys() != incoming.keys():
            self._loop.reached[id(self._compiled.function), frozenset(self._graph.incoming)] = frozenset(incoming)
            run, plan = None, self._loop.plan(self._compiled, frozenset(incoming))
        with self._calling(plan, incoming), self.engine.profiled("backward"), explaining_checks():
            if not plan.graph.pauses:
                factor, holds = self._settle_guess(actual := float(next(iter(incoming.values()))))
                if self._is_apart and plan.data_digests[False] and not self._all_agree(factor, holds):
                    self._guess, factor, holds = actual, 1.0, False
                run = run if holds else None
            if run is None:
                with self._repeating(plan):
                    self._plan, self._runner = plan, self._runner_for(plan)
                    run = self._runner.forward(self._start, self.engine.scaling, self._guessed(plan), is_repeat=True)
                    run.results[: self._count] = [None] * self._count
            results, values = run.results, run.gradients
            if values is None:
                named = {self._graph.incoming[at]: self._scaled(each) for at, each in incoming.items()}
                late, values = self._runner.backward(self._start, run, named)
                results = [early if each is None else each for early, each in zip(results, late)]
            outside = [each.contiguous() for each in results[self._count : self._count + len(self._receivers)]]
            self._rescale([*(shard for each in values for shard in each.shards), *outside], factor)
            if values and (only is None or only):
                self._loop.tails.add(self._runner, values, only)
            for at in self._awaited.keys() - plan.graph.unreached:
                Awaited.fill(self._awaited[at], results[at])
        return self._for_receivers(outside, plan, only is None)

    @property
    def _is_apart(self) -> bool:
        return self._graph.own_batch and self.engine.data_position()[1] > 1

    def _all_agree(self, factor: float, holds: bool) -> bool:
        """The gradients are the data ranks' mean already, so a factor that only some of them need comes too late."""
        return len(set(self.engine.connected().every_rank(f"{factor!r} {holds}"))) == 1

    def _runner_for(self, plan: CompiledStep) -> PausingRunner:
        runner = self.engine.runner(self._compiled, plan, None, 0)
        assert isinstance(runner, PausingRunner)
        return runner

    def _check_start(self, incoming: Mapping[int, Tensor]) -> None:
        if self._loads != self.engine.loads:
            raise PlanError("this backward is of a forward from before program.load", fix="run forward again")
        # A batch of one row has no loop, but a script must not work or fail by the length of its batch.
        is_ahead = not self._graph.pauses or self._graph.strategy.microbatches > 1
        for at in (at for at in incoming if is_ahead and at != self._graph.loss_index):
            path = self._traced.result.paths[at] if at < self._count else ("a tensor that the step has stored",)
            name = dotted(path) if path else "the result"
            raise PlanError(
                f'with {_what_cannot_pause(self._graph)}, backward can start only from the loss, not from "{name}"',
                fix="compute the whole loss inside, and return it; or detach() that result",
            )

    def _calling(self, plan: CompiledStep, incoming: Mapping[int, Tensor]) -> contextlib.AbstractContextManager[None]:
        executor = self.engine.connected()
        if len(executor.comms) == executor.mesh.size:
            return executor.call("backward")
        names = [self._graph.incoming[at] for at in incoming]
        record = functools.partial(record_call, "backward", names, list(incoming.values()), plan.digest, ())
        if self._is_apart:
            shared = plan.data_digests[True] if plan.graph.pauses else plan.data_digests[False]
            return calling_apart(executor, "backward", shared, (), lambda: record(False))
        return executor.call(record(True))

    def _repeating(self, plan: CompiledStep) -> contextlib.AbstractContextManager[None]:
        """A wrapped module's forward may need the other data ranks where its backward does not."""
        if self._is_apart and (shared := plan.data_digests[False]):
            return self.engine.connected().call(CallRecord("forward, once more", plan=shared, is_apart=True))
        return contextlib.nullcontext()

    def _guessed(self, plan: CompiledStep) -> dict[Input, Tensor]:
        if plan.graph.pauses:
            return {}
        types = {node: result_types(node)[0] for node in plan.graph.inputs("incoming")}
        made = [
            torch.full(val.shape, self._guess, dtype=val.dtype, device=self.engine.device)
            for val in types.values()
            if val is not None
        ]
        return dict(zip(plan.graph.incoming.values(), map(self._scaled, made)))

    def _settle_guess(self, actual: float) -> tuple[float, bool]:
        """What the gradients of a run on the guess must be multiplied by, and whether that gives the right ones."""
        if actual == self._guess:
            return 1.0, True
        scales = self._traced.is_linear and math.isfinite(actual) and not _has_narrow_range(self._plan)
        if not scales or _SAFE_GUESSES[0] < abs(actual) < _SAFE_GUESSES[1]:
            self._loop.guess = actual if math.isfinite(actual) and actual else 1.0
        if scales:
            return actual / self._guess, True
        self._guess = actual
        return 1.0, False

    def _scaled(self, gradient: Tensor) -> Tensor:
        return gradient if self._scale is None else gradient * self._scale.to(gradient.device)

    def _rescale(self, tensors: list[Tensor], factor: float) -> None:
        if tensors and (factor != 1 or self._scale is not None):
            precise = torch.tensor(factor, dtype=torch.float64)
            multiply_all(tensors, precise if self._scale is None else factor / self._scale)

    def _for_receivers(self, terms: Sequence[Tensor], plan: CompiledStep, accumulates: bool) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for at, (described, tensor, term) in enumerate(
            zip(self._traced.receivers, self._receivers, terms), self._count
        ):
            if at in plan.graph.unreached:
                found.append(None)
            elif accumulates and described.role == "borrowed" and torch_private.gradient_hooks(tensor):
                deliver([tensor], [term], [True], 1)  # The plan has run its hooks, and autograd would again.
                found.append(None)
            else:
                found.append((term.sum(0) if term.ndim > tensor.ndim else term).to(tensor.device))
        return found


def _what_cannot_pause(graph: ShardedGraph) -> str:
    if graph.pipeline_size > 1:
        return "a pipeline"
    return "microbatches" if graph.strategy.microbatches > 1 else "cuda_graphs"


def _has_narrow_range(plan: CompiledStep) -> bool:
    """Whether backward has values in fp16, which vanish or overflow at another scale."""
    late = descendants(plan.graph.inputs("incoming"))
    return any(val is not None and val.dtype == torch.float16 for node in late for val in result_types(node))


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, results: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(each.detach() if type(each) is Tensor else each for each in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call | None = ctx.call
        if call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but what this call of an autopar program had"
                " saved is freed. Pass retain_graph=True to the first backward."
            )
        if torch.is_grad_enabled():
            raise PlanError(
                "create_graph=True asks for the gradient of a compiled backward",
                fix="take that gradient inside the wrapped module or the loss, where it is traced like any other op",
            )
        (anchor, _), (lead, _), *_ = ctx.next_functions
        only = None if stand_ins.will_reach(anchor) else asked_for(lead)
        ctx.call = call if stand_ins.keeps_graph() else None
        return None, None, None, None, *call.engine.call("backward", lambda: call.backward(gradients, only))
