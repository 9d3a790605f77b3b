"""From a call's batch to its plan: traces and compiles once for each signature, and keeps the latest few."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import optim

from autopar import torch_private
from autopar.errors import AutoparWarning, SpecError, with_details
from autopar.ir.graph import Input, ShardedGraph, shape_of
from autopar.ir.strategy import Strategy
from autopar.layout import Layout, Shape
from autopar.passes.driver import Plan
from autopar.runtime.holding import holding_of
from autopar.runtime.optimizer import is_elementwise, parameters_of
from autopar.runtime.runner import Runner
from autopar.trace.batch import Batch, dotted
from autopar.trace.params import Params
from autopar.trace.specs import Specs
from autopar.trace.step import Traced, trace_step

MOST_SIGNATURES = 64
WARN_AT_COMPILE = 9
_PROPERTIES = ("requires_grad", "dtype", "shape", "hooks")


@dataclass(eq=False)
class Compiled:
    """One signature's trace, and its plans by the ids of the parameters that they update (None: they update none)."""

    function: Callable[..., Any]
    key: Hashable
    traced: Traced
    properties: list[tuple[object, ...]]
    keeps_alive: list[object]
    """The arguments that `key` knows by their id."""
    plans: dict[Hashable, Plan] = field(default_factory=dict)
    runners: dict[Plan, Runner] = field(default_factory=dict)

    def stale(self) -> str | None:
        if (now := _properties(self.traced)) != self.properties:
            for described, old, new in zip(self.traced.tensors, self.properties, now):
                for what, before, after in zip(_PROPERTIES, old, new):
                    if before != after:
                        return f'the {what} of "{described.name}" changed'
        return self.traced.guards.changed()


class Compiler:
    def __init__(self, params: Params, specs: Specs, strategy: Strategy, device: torch.device) -> None:
        self.params, self.specs = params, specs
        self._strategy, self._device = strategy, device
        self._cache: list[Compiled] = []
        """The latest used first."""
        self._layouts: dict[tuple[Input, Shape], tuple[Layout, Sequence[str | None]]] = {}
        self._traces = 0

    def trace(self, function: Callable[..., Any], batch: Batch, backward: bool) -> Compiled:
        kind = self._device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = (backward, autocast, torch.get_default_dtype(), batch.tree.signature)
        change = None
        for index, compiled in enumerate(self._cache):
            if compiled.function is function and compiled.key == key:
                stale = compiled.stale()
                if stale is None:
                    self._cache.insert(0, self._cache.pop(index))
                    return compiled
                change = change or stale
        with _no_garbage_collection():
            traced = trace_step(function, self.params, batch, self._device, backward=backward)
        self.specs.apply(traced)
        traced.graph.strategy = self._strategy
        self._count_trace(function, batch, change)
        compiled = Compiled(function, key, traced, _properties(traced), batch.tree.objects)
        self._cache = [compiled, *self._cache[: MOST_SIGNATURES - 1]]
        return compiled

    def plan(self, compiled: Compiled, optimizer: optim.Optimizer | None) -> Plan:
        """The plan that ends with this optimizer's update or, without one, with the gradients."""
        key = optimizer and (is_elementwise(optimizer), *map(id, parameters_of(optimizer)))
        if key not in compiled.plans:
            traced, first = compiled.traced, not self._layouts
            self._pin_layouts(traced)
            with _no_garbage_collection():
                if optimizer is None:
                    plan = Plan(traced.graph)
                else:
                    plan = Plan(traced.graph, optimized_names(optimizer, traced.states), is_elementwise(optimizer))
            for node in plan.graph.placeholders:
                if (described := node.meta["input"]).role == "state":
                    self._layouts[described, shape_of(node)] = plan.graph.input_layouts[described], node.meta["reasons"]
            if first:
                _warn_of_idle_axes(plan.graph)
            compiled.plans[key] = plan
        return compiled.plans[key]

    def _pin_layouts(self, traced: Traced) -> None:
        """Keep each weight where an earlier compile, or another program, has put it."""
        for node in traced.graph.placeholders:
            described = node.meta["input"]
            if pinned := self._layouts.get((described, shape_of(node))):
                node.meta["pinned"] = pinned
            elif described.role == "borrowed" and "spec" not in node.meta:
                held = holding_of(traced.tensors[described]).layout_on(traced.graph.mesh)
                node.meta.update({"pinned": (held, ["another program"] * len(held))} if held else {})

    def _count_trace(self, function: Callable[..., Any], batch: Batch, change: str | None) -> None:
        self._traces += 1
        if self._traces != WARN_AT_COMPILE:
            return
        earlier: Any = next((compiled.key for compiled in self._cache if compiled.function is function), ((),))
        differing = [path for path, described in batch.tree.signature if (path, described) not in earlier[-1]]
        change = change or (f"the argument {dotted(differing[0])} changed" if differing else "the function changed")
        message = with_details(
            f"the program has compiled {self._traces} times; this time {change}",
            fix="pad batches to a multiple of some length, and pass a number that varies as a 0-d tensor",
        )
        warnings.warn(message, AutoparWarning, stacklevel=5)


def optimized_names(optimizer: optim.Optimizer, states: Any) -> set[str]:
    by_id = {id(state.tensor): state for state in states}
    strangers = [p for p in parameters_of(optimizer) if p.requires_grad and not getattr(by_id.get(id(p)), "chosen", 0)]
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


def _warn_of_idle_axes(graph: ShardedGraph) -> None:
    for axis, (name, size) in enumerate(zip(graph.mesh.names, graph.mesh.shape)):
        if size > 1 and not any(layout[axis] for node in graph.fx.nodes if (layout := node.meta.get("layout"))):
            message = with_details(
                f'nothing is cut on the axis "{name}", so its {size} ranks all do the same work',
                fix=f'specs={{"*.up.weight": ("{name}", None)}} to cut a weight; an axis called "dp" cuts the batch',
            )
            warnings.warn(message, AutoparWarning, stacklevel=5)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A compile makes many small objects that all stay alive, so collecting would only search them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
