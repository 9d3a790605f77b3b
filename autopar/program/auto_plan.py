"""Hands a traced step to the planner, and builds the plans that it wants to see."""

from __future__ import annotations

import functools
import json
import statistics
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from autopar import planner
from autopar.errors import SpecError
from autopar.ir.graph import ShardedGraph, Update
from autopar.layout import ANY, DATA_AXIS, Mesh
from autopar.layout.mesh import axis_size, fill_world
from autopar.passes.driver import CompiledStep, lay_out, simplified
from autopar.planner import Choice, Trial, plans
from autopar.planner.choice import compiled
from autopar.planner.recompute import CHEAP_OPS, Units, mark_recompute
from autopar.planner.space import StepSummary
from autopar.runtime.allocator import no_garbage_collection
from autopar.trace.specs import Specs
from autopar.trace.traced import Traced


class AutoPlanner:
    def __init__(self, traced: Traced, specs: Specs, update: Update | None) -> None:
        self._traced, self._specs, self._update = traced, specs, update
        self._laid_out: dict[Hashable, ShardedGraph] = {}
        self._state_copies = statistics.fmean(update.state.values()) if update and update.state else 0

    @functools.cached_property
    def _simple(self) -> ShardedGraph:
        return simplified(self._traced.graph)

    @no_garbage_collection()
    def choose(self, layouts_too: bool) -> Trial:
        """What to recompute, and how far ZeRO goes, so that the step fits."""
        graph = self._traced.graph
        if not layouts_too:
            self._apply(known := Choice(graph.mesh, graph.strategy, self._specs.chosen))
            return planner.fit_memory(graph, known, self.build)
        found = planner.choose_layouts(self._simple, self._state_copies, self.build)
        self._apply(found.choice)
        return found

    @no_garbage_collection()
    def follow(self, found: Trial, first_of: Callable[[Any], Any]) -> Trial:
        """The first rank's choice in place of `found`: data ranks with batches of their own may have chosen others."""
        own = found.choice
        specs = {name: [0 if entry is ANY else entry for entry in spec] for name, spec in own.specs.items()}
        sent = json.loads(json.dumps([specs, own.strategy.zero, own.recomputed]))
        if (first := first_of(sent)) == sent:
            return found
        given, zero, recomputed = first
        chosen = {name: tuple(map(_entry, spec)) for name, spec in given.items()}
        choice = Choice(own.mesh, replace(own.strategy, zero=zero), chosen, [tuple(unit) for unit in recomputed])
        return compiled(choice, self.build)

    @no_garbage_collection()
    def for_any_batch(self, found: Trial) -> Trial:
        """Under ZeRO 3, what is recomputed decides the order of the gathers, which data ranks share.

        Those with batches of their own compile at different times, so they recompute all that any of them could need.
        """
        graph, strategy = self._traced.graph, found.choice.strategy
        if not (graph.own_batch and strategy.zero == 3 and strategy.recompute == "auto"):
            return found
        if axis_size(found.choice.mesh, DATA_AXIS) == 1:
            return found
        return compiled(replace(found.choice, recomputed=[CHEAP_OPS, *Units(graph).all]), self.build)

    @no_garbage_collection()
    def ranked_plans(self, world_size: int, modules: set[str]) -> list[plans.Plan]:
        """`modules` are the names that a pattern for recompute can match."""
        traced, strategy = self._traced, self._traced.graph.strategy
        step = StepSummary(self._simple, strategy.machines, self._state_copies, modules)
        meshes = (
            [_marked_mesh(traced, world_size)]
            if traced.marks
            else planner.meshes_of(world_size, step, strategy.memory_bytes)
        )
        tensors = {name for names in traced.names.values() for name in names}
        ranked = []
        for found in planner.search_meshes(step, strategy, meshes, self.build):
            choice = found.choice
            recomputed = plans.as_patterns({name: None for (name,) in choice.recomputed}, _outermost(modules, choice))
            chosen = replace(choice.strategy, recompute=plans.as_ranges(recomputed) or None, auto=False)
            ranked.append(plans.Plan(choice.mesh, plans.as_patterns(choice.specs, tensors), chosen, found.estimate))
        return ranked

    def build(self, choice: Choice) -> CompiledStep:
        self._apply(choice)
        key = choice.mesh, replace(choice.strategy, zero=0, zero_group=None), *choice.specs.items()
        if key not in self._laid_out:
            self._laid_out[key] = lay_out(self._traced.graph, self._simple, self._update)
        graph = replace(self._laid_out[key].copy(), strategy=choice.strategy)
        return CompiledStep(mark_recompute(graph, choice.recomputed), self._update, is_laid_out=True)

    def _apply(self, choice: Choice) -> None:
        self._specs.mesh, self._specs.chosen, self._traced.graph.strategy = choice.mesh, choice.specs, choice.strategy
        self._specs.apply(self._traced, is_loss=False)


def _entry(sent: Any) -> Any:
    return ANY if sent == 0 else tuple(sent) if isinstance(sent, list) else sent


def _marked_mesh(traced: Traced, world_size: int) -> Mesh:
    mark = traced.marks[0][1]
    mesh = fill_world(mark.mesh, world_size)
    if mesh.size != world_size:
        problem = f"a tensor is marked on {mesh!r}, which has not {world_size} ranks"
        raise SpecError(problem, at=mark.spec.origin, fix="remove the marks, so that the planner may choose the mesh")
    return mesh


def _outermost(modules: set[str], choice: Choice) -> set[str]:
    """Only the outermost match of a pattern counts, so it may also match what is inside a recomputed module."""
    inside = tuple(f"{name}." for (name,) in choice.recomputed)
    return {name for name in modules if not name.startswith(inside)}
