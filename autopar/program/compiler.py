"""From a call's batch to its plan: traces and compiles once for each signature, and keeps the latest few."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import optim

from autopar import torch_private
from autopar.errors import PlanError, SpecError
from autopar.ir.graph import Update
from autopar.ir.state import State
from autopar.layout import Mesh
from autopar.passes.driver import CompiledStep
from autopar.planner.recompute import Unit, with_recompute
from autopar.program import advice
from autopar.program.auto_plan import AutoPlanner
from autopar.program.cache import Cache
from autopar.program.kept_layouts import KeptLayouts
from autopar.rank.containers import dotted
from autopar.rank.update.kinds import is_elementwise, parameters_of
from autopar.rank.update.scaling import Scaling
from autopar.runtime.allocator import no_garbage_collection
from autopar.runtime.optimizer.state_size import state_copies
from autopar.runtime.runner import Runner
from autopar.runtime.state.sharded_state import ShardedState, sharded_state
from autopar.trace.batch import Batch
from autopar.trace.marks import pin_changes
from autopar.trace.params import Params, is_claimed
from autopar.trace.parts import independent_parts
from autopar.trace.rows import Dealing
from autopar.trace.specs import Specs
from autopar.trace.step import Options, Traced, Use, trace_step

WARN_AT_COMPILE = 9
_PROPERTIES = ("requires_grad", "dtype", "shape", "hooks")


class Key(NamedTuple):
    """What a trace depends on that is known before it is made."""

    use: Use
    is_whole_batch: bool
    evaluates_with_grad: bool
    autocast: torch.dtype | bool
    default_dtype: torch.dtype
    signature: tuple[tuple[tuple[Any, ...], Hashable], ...]
    firsts: tuple[int, ...]
    """Which tensors of the batch are one object."""


@dataclass(eq=False)
class Compiled:
    """One signature's trace, and its plans by the ids of the parameters that they update (None: they update none)."""

    function: Callable[..., Any]
    use: Use
    key: Key
    traced: Traced
    properties: list[tuple[object, ...]]
    keeps_alive: list[object]
    """The arguments that `key` knows by their id."""
    plans: dict[Hashable, CompiledStep] = field(default_factory=dict)
    runners: dict[CompiledStep, Runner] = field(default_factory=dict)
    recomputed: Sequence[Unit] = ()
    """The layers that the planner has recomputed."""

    @functools.cached_property
    def borrowed(self) -> list[ShardedState]:
        return [
            sharded_state(tensor) for described, tensor in self.traced.tensors.items() if described.role == "borrowed"
        ]

    def stale(self, batch: Batch) -> str | None:
        if self.traced.changes.are_spent:
            return self.traced.changes.reason
        if self.traced.memory_orders != batch.memory_orders(self.traced.memory_use):
            return "the strides of the batch changed"
        for described in self.traced.receivers:
            if described.role == "borrowed" and is_claimed(self.traced.tensors[described]):
                return f'another program has taken "{described.name}"'
        if (now := _properties(self.traced)) != self.properties:
            for described, old, new in zip(self.traced.tensors, self.properties, now):
                for what, before, after in zip(_PROPERTIES, old, new):
                    if before != after:
                        return f'the {what} of "{described.name}" changed'
        return self.traced.hidden.changed(batch.tree) or self.traced.guards.changed()


class Compiler:
    def __init__(
        self, params: Params, specs: Specs, options: Options, optimizer: optim.Optimizer | None, scaling: Scaling
    ) -> None:
        self.params, self.specs = params, specs
        self.options, self.optimizer, self.scaling = options, optimizer, scaling
        self.awaits_planner = options.strategy.auto
        """The layouts that it chooses for the first step hold for later ones too."""
        self.cache = Cache()
        self.compiles = 0
        self.layouts, self._dealing = KeptLayouts(), Dealing()
        self._traces: Counter[tuple[int, Use]] = Counter()
        self._pin_changes = pin_changes()

    @property
    def mesh(self) -> Mesh:
        return self.specs.mesh or self.specs.default_mesh

    def trace(self, function: Callable[..., Any], batch: Batch, use: Use) -> Compiled:
        entries = self.cache.entries
        if self._pin_changes != pin_changes():
            self._pin_changes = pin_changes()
            if entries:
                advice.warn_of_late_pins(entries[0].traced.graph, self.params.named_modules())
        kind = self.options.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        with_grad = use == "evaluate" and torch.is_grad_enabled()
        signature = batch.tree.signature, batch.firsts
        key = Key(use, batch.of_all is None, with_grad, autocast, torch.get_default_dtype(), *signature)
        change = doubted = None
        for index, compiled in enumerate(entries):
            if compiled.function is function and compiled.key == key:
                stale = compiled.stale(batch)
                if stale is None and (stale := compiled.traced.changes.doubt()):
                    doubted = doubted or compiled
                if stale is None:
                    entries.insert(0, entries.pop(index))
                    return compiled
                change = change or stale
        if use != "function" and (batch.of_all or independent_parts(self.options.strategy, batch) > 1):
            self._dealing.check(batch.of_all or batch)
        with no_garbage_collection(), _without_anomaly_checks():
            traced = trace_step(function, self.params, batch, self.options, use)
        if doubted is not None:
            traced.changes.settle(doubted.traced.changes)
        self.specs.apply(traced, is_loss=use != "function")
        compiled = Compiled(function, use, key, traced, _properties(traced), batch.tree.objects)
        self.compiles += 1
        if not self.cache.add(compiled):
            self._count_trace(compiled, entries, change)
        return compiled

    def plan(self, compiled: Compiled, optimizer: optim.Optimizer | None) -> CompiledStep:
        """The plan that ends with this optimizer's update or, without one, with the gradients."""
        key, traced, strategy = _plan_key(optimizer), compiled.traced, self.options.strategy
        if key in compiled.plans:
            return compiled.plans[key]
        is_open = strategy.auto or strategy.memory_limit is not None or strategy.recompute == "auto"
        if is_open and not compiled.plans and compiled.use != "function":
            self.layouts.pin(traced)
            self._choose(compiled)
        if key not in compiled.plans:  # The planner's own plan may be the one that is asked for.
            self.layouts.pin(traced)
            with no_garbage_collection():
                plan = CompiledStep(with_recompute(traced.graph, compiled.recomputed), self._update(optimizer, traced))
            self._keep(compiled, key, plan)
        return compiled.plans[key]

    def auto_planner(self, compiled: Compiled) -> AutoPlanner:
        """It judges a training step together with its update."""
        optimizer = self.optimizer if compiled.use == "train" else None
        return AutoPlanner(compiled.traced, self.specs, self._update(optimizer, compiled.traced))

    def _choose(self, compiled: Compiled) -> None:
        graph = compiled.traced.graph
        graph.strategy = replace(graph.strategy, zero=self.options.strategy.zero)
        found = self.auto_planner(compiled).choose(layouts_too=self.awaits_planner)
        self.options = replace(self.options, strategy=replace(self.options.strategy, zero=found.choice.strategy.zero))
        self.awaits_planner = False
        assert found.plan is not None
        compiled.recomputed = found.choice.recomputed
        self._keep(compiled, _plan_key(self.optimizer if compiled.use == "train" else None), found.plan)

    def _keep(self, compiled: Compiled, key: Hashable, plan: CompiledStep) -> None:
        """The loss decides where the weights that it uses live. Another function may use too little of the model."""
        if compiled.use != "function":
            if self.layouts.is_empty:
                advice.warn_of_idle_axes(plan.graph)
                advice.warn_of_empty_ranks(plan.graph)
                advice.warn_of_few_rows(plan.graph)
            self.layouts.remember(plan.graph)
        compiled.plans[key] = plan

    def _update(self, optimizer: optim.Optimizer | None, traced: Traced) -> Update | None:
        if optimizer is None:
            return None
        names = optimized_names(optimizer, traced.states)
        _check_sparse(optimizer, sorted(names.intersection(traced.sparse)))
        state = state_copies(optimizer, traced.states)
        return Update(
            names, is_elementwise(optimizer), self.scaling.needs_norm, names.intersection(traced.trained), state
        )

    def _count_trace(self, new: Compiled, before: Sequence[Compiled], change: str | None) -> None:
        known = {id(each.function) for each in self.cache.entries}  # A dropped function's id may become another's.
        self._traces = Counter({key: count for key, count in self._traces.items() if key[0] in known})
        self._traces[id(new.function), new.use] += 1
        if self._traces[id(new.function), new.use] != WARN_AT_COMPILE:
            return
        earlier = next((compiled.key.signature for compiled in before if compiled.function is new.function), ())
        differing = [path for path, described in new.key.signature if (path, described) not in earlier]
        change = change or (f"the argument {dotted(differing[0])} changed" if differing else "the function changed")
        advice.warn_of_recompiles(WARN_AT_COMPILE, change)


def _without_anomaly_checks() -> contextlib.AbstractContextManager[object]:
    """They read values, which a trace lacks. The engine makes them before each step."""
    return torch.autograd.set_detect_anomaly(False) if torch.is_anomaly_enabled() else contextlib.nullcontext()


def _check_sparse(optimizer: optim.Optimizer, names: Sequence[str]) -> None:
    """Those of torch's optimizers that take a sparse gradient do with it what they do with the dense one."""
    if names and not type(optimizer).step.__module__.startswith("torch.optim."):
        raise PlanError(
            f'the gradient of "{names[0]}" is sparse, but {type(optimizer).__name__} would get a dense one',
            why="an optimizer may leave alone the rows that a sparse gradient lacks",
            fix="sparse=False if it treats both alike, or a class of torch.optim",
        )


def _plan_key(optimizer: optim.Optimizer | None) -> Hashable:
    return optimizer and (is_elementwise(optimizer), *map(id, parameters_of(optimizer)))


def optimized_names(optimizer: optim.Optimizer, states: Sequence[State]) -> set[str]:
    by_id = {id(state.tensor): state for state in states}
    chosen = {id(state.tensor) for state in states if state.chosen}
    strangers = [param for param in parameters_of(optimizer) if param.requires_grad and id(param) not in chosen]
    if strangers:
        known = by_id.get(id(strangers[0]))
        which = f'"{known.name}"' if known else f"of shape {list(strangers[0].shape)}"
        raise SpecError(
            f"the optimizer has a parameter, {which}, that is not among params",
            fix="build the optimizer from the same parameters, or add that one to params",
        )
    return {by_id[id(param)].name for param in parameters_of(optimizer) if id(param) in by_id}


def _properties(traced: Traced) -> list[tuple[object, ...]]:
    """What the trace depends on in each of the user's tensors, which can change while it stays the same object."""
    with torch_private.no_torch_function():
        return [(t.requires_grad, t.dtype, t.shape, torch_private.gradient_hooks(t)) for t in traced.tensors.values()]
