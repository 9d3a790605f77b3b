"""The candidates for one mesh: solutions of the integer program, the usual plans, and their neighbours."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import fx

from autopar.ir.cluster import Cluster
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import shape_of
from autopar.layout import DATA_AXIS, SEQUENCE_AXIS, Mesh
from autopar.layout.mesh import PIPELINE_AXIS, axis_size
from autopar.layout.sizes import example
from autopar.layout.spec import UserSpec
from autopar.planner.experts import Ties
from autopar.planner.forecast import Forecast, Setting
from autopar.planner.groups import Cuts, Group, Groups
from autopar.planner.problem import IntegerProgram
from autopar.planner.recompute import Units
from autopar.planner.sweep import swept_share
from autopar.planner.terms import CostTerms, Quantity

_DOUBT_OF_USUAL, _DOUBT_OF_MIXED = 0.97, 1.1
"""Where one axis cuts both rows and weights, they compete for ops, and completion may settle that in a dearer way."""
_SAME = 2e-3
"""Forecasts that are relatively nearer than this count as equal."""
FEWEST_TOKENS, AMPLE_TOKENS = 16, 128
"""Of a row on one rank: below the first `cp` is not tried, and from the second on it surely beats idle data ranks."""


class StepSummary:
    """What the planner knows of a traced step on any mesh."""

    def __init__(
        self, graph: ShardedGraph, cluster: Cluster, state_copies: float, modules: Container[str] | None = None
    ) -> None:
        """Expects a `simplified` graph. `modules` are given when the mesh is open too."""
        self.cluster, self.state_copies, self.size = cluster, state_copies, len(graph.fx.nodes)
        self.zero_group, self.has_own_rows = graph.strategy.zero_group, graph.has_own_rows
        self.groups, self.units = Groups(graph), Units(graph, modules)
        self.terms = CostTerms(graph, self.groups, self.units, cluster, modules is not None or graph.pipeline_size > 1)
        self.swept = swept_share(graph, self.groups)
        self.rows = next((shape[0] for shape in map(shape_of, graph.inputs("batch")) if shape), 1)
        self.length = max((example(shape_of(node)[dim]) for node, dim in self.groups.sequences.items()), default=1)
        """Of the longest sequence."""
        self.experts = max((group.experts for group in self.groups.all), default=0)
        """Of the largest mixture."""

    def least_bytes(self) -> tuple[float, float]:
        """For all ranks together: of the state, and of one row's activations when all layers are recomputed."""
        total = sum(self.terms.loads.values(), np.zeros(len(Quantity)))
        state = total[Quantity.WEIGHTS] + total[Quantity.TRAINED] * (1 + self.state_copies)
        held = total[Quantity.KEPT] + total[Quantity.PASSING] + total[Quantity.SAVED] / max(1, len(self.units.all))
        return state, held / max(1, example(self.rows))


@dataclass(frozen=True, eq=False)
class Candidate:
    space: SearchSpace
    cuts: Cuts
    setting: Setting
    seconds: tuple[float, float]
    """By the forecast: with nothing recomputed, and with all that may be."""
    bytes: tuple[float, float]
    doubt: float
    """What to multiply the seconds by when choosing what to try next."""
    extras: int
    """In how many ways it departs from the usual plans: by its cuts, ZeRO stage, microbatches and schedule."""

    @property
    def is_usual(self) -> bool:
        """Whether a person would write it first: data parallelism, ZeRO-3 or Megatron, with no more than was asked."""
        return not self.extras

    def at(self, recomputed: float) -> tuple[float, float]:
        seconds, size = (none + (most - none) * recomputed for none, most in (self.seconds, self.bytes))
        return seconds, size

    def needs(self, limit: float) -> float:
        """The part of the layers that must be recomputed to come as near the limit as it can."""
        none, most = self.bytes
        return 0 if none <= limit or most >= none else min(1, (none - limit) / (none - most))


class SearchSpace:
    def __init__(
        self,
        step: StepSummary,
        mesh: Mesh,
        settings: Sequence[Setting],
        recomputes: bool,
        has_replicas: bool,
        expert_axis: str | None = None,
    ) -> None:
        """An `expert_axis` cuts all experts and no other weights. Any other axis may cut experts, or not."""
        self.mesh, self.settings, self._step = mesh, settings, step
        closed = (PIPELINE_AXIS, DATA_AXIS) if has_replicas else (PIPELINE_AXIS,)
        axes = [name for name, size in zip(mesh.names, mesh.shape) if size > 1 and name not in closed]
        self._ties = Ties(step.groups, mesh, axes, example(step.rows), step.has_own_rows, expert_axis)
        self._problem = IntegerProgram(step.groups, step.terms, mesh, axes, step.cluster, self._ties)
        forecast = Forecast(
            mesh,
            step.cluster,
            len(step.units.all),
            step.state_copies,
            step.zero_group,
            step.terms.logit_blocks,
            step.swept,
        )
        # The parts of the layers that are recomputed: none, and all that may be. Forecasts are linear in between.
        self._shares = (0, int(recomputes and bool(step.units.all)))
        self._seconds = {each: np.array([forecast.seconds(each, share) for share in self._shares]) for each in settings}
        self._bytes = {each: np.array([forecast.bytes(each, share) for share in self._shares]) for each in settings}
        least = min(settings, key=lambda each: (each.zero, each.microbatches))
        is_open_pipeline = PIPELINE_AXIS in mesh.names and len({each.microbatches for each in settings}) > 1
        plain = () if is_open_pipeline else (least, replace(least, zero=3))
        self._extras = {each: 0 if each in plain else max(1, each.differences(least)) for each in settings}
        self._known: set[bytes] = set()
        self._solved: dict[tuple[Setting, int, float, bool], Cuts | None] = {}

    def usual(self) -> list[Candidate]:
        """Data parallelism on the data axis or on all axes, and Megatron's plan with and without its vocabulary.

        Each also comes with the experts cut on `dp` and `cp`; and, though that is not usual, on the other axes or all.
        """
        problem, groups = self._problem, self._step.groups.all
        paired, tables = _megatron_groups(groups)
        rows = {pair for pair in problem.open if groups[pair[0]].has_rows}
        megatron = [
            {(index, axis) for index, axis in problem.open if index in chosen and axis != DATA_AXIS}
            for chosen in (paired, paired | tables)
        ]
        experts = {pair for pair in problem.open if groups[pair[0]].experts}
        on_data = {pair for pair in experts if pair[1] in (DATA_AXIS, SEQUENCE_AXIS)}
        found = itertools.product((set(), on_data, experts - on_data, experts), (set(), rows, *megatron))
        return [each for cut, rest in found for each in self._new(problem.forced | cut | rest, cut <= on_data)]

    def specs(self, cuts: Cuts) -> dict[str, UserSpec]:
        return self._step.groups.specs(cuts - self._ties.implied(cuts), self.mesh)

    def best(self, limit: float, settings: Sequence[Setting] | None = None, plain: bool = False) -> list[Candidate]:
        """For each setting, the fastest cuts that fit by the forecast; or else those that take the least memory.

        In `plain` ones the data axis cuts only rows and experts, and another cuts rows only with the experts.
        """
        found = []
        for setting in settings or self._seconds:
            for share in dict.fromkeys(self._shares):
                memory, cuts = self._bytes[setting][share], self._solve(setting, share, math.inf, plain)
                found.append(cuts)
                if cuts is None or max(memory @ self._problem.amounts(cuts)) <= limit:
                    break
                least = self._solve(setting, share, 0, plain)
                fits = least is not None and max(memory @ self._problem.amounts(least)) <= limit
                found.append(self._solve(setting, share, limit, plain) if fits else least)
        return [each for cuts in found if cuts is not None for each in self._new(cuts)]

    def neighbours(self, cuts: Cuts) -> list[Candidate]:
        """With one cut more or less, if that makes a difference."""
        rows = np.concatenate([*self._seconds.values(), *self._bytes.values()], 1)
        own = rows @ self._problem.amounts(cuts)
        near = (cuts ^ {pair} for pair in self._problem.open)
        differing = (each for each in near if not np.allclose(rows @ self._problem.amounts(each), own, _SAME, 0))
        return [each for other in differing for each in self._new(other)]

    def idle_axes(self, cuts: Cuts) -> set[str]:
        return set(self._problem.axes) - {axis for _, axis in cuts}

    def only_renames(self, cuts: Cuts) -> bool:
        """Whether an axis does just what `dp`, `cp` or the experts' own does: another mesh has the same plan."""
        by_axis = {axis: {index for index, each in cuts if each == axis} for axis in self._problem.axes}
        data, _ = by_axis.pop(DATA_AXIS, None), by_axis.pop(SEQUENCE_AXIS, None)
        for axis, cut in by_axis.items():
            kinds = (self._step.groups.all[index] for index in cut)
            if axis != self._ties.own_axis and {bool(group.experts) for group in kinds if group.weights} == {True}:
                return True
            is_long = self._step.length >= AMPLE_TOKENS * axis_size(self.mesh, axis)
            if is_long and cut and all(self._step.groups.all[index].has_sequence for index in cut):
                return True
        rows = {index for index, group in enumerate(self._step.groups.all) if group.has_rows}
        dense = {index for index in data or () if not self._step.groups.all[index].experts}
        return any(rows and rows <= cut and (data in (None, cut) or dense == cut) for cut in by_axis.values())

    def row_parts(self, cuts: Cuts) -> int:
        """Over how many ranks the samples are dealt."""
        axes = {axis for index, axis in cuts if self._step.groups.all[index].has_rows}
        return math.prod(size for name, size in zip(self.mesh.names, self.mesh.shape) if name in axes)

    def _solve(self, setting: Setting, share: int, limit: float, plain: bool) -> Cuts | None:
        """A limit of 0 asks for the least memory."""
        if (key := (setting, share, limit, plain)) not in self._solved:
            seconds, memory, groups = self._seconds[setting][share], self._bytes[setting][share], self._step.groups.all
            barred = frozenset(
                (i, axis)
                for i, axis in self._problem.open
                if plain and groups[i].has_rows != (axis == DATA_AXIS) and not groups[i].experts
            ).difference(self._ties.needs.values())
            solve = functools.partial(self._problem.solve, seconds if limit else memory, memory, limit or math.inf)
            while (cuts := solve(barred)) and (stranded := self._stranded(cuts)):
                barred |= stranded
            self._solved[key] = cuts
        return self._solved[key]

    def _stranded(self, cuts: Cuts) -> Cuts:
        return self._step.groups.stranded(cuts) - self._problem.forced - self._ties.implied(cuts)

    def _new(self, cuts: Cuts, is_usual: bool = False) -> Iterator[Candidate]:
        cuts = self._ties.kept(cuts.difference(self._problem.followers)) | self._problem.forced
        cuts -= self._stranded(cuts)
        amounts, groups = self._problem.amounts(cuts), self._step.groups.all
        if (key := amounts.tobytes()) in self._known:  # Such as a cut that an earlier group keeps from every op.
            return
        self._known.add(key)
        on_rows = {axis for index, axis in cuts if groups[index].has_rows}
        on_weights = {axis for index, axis in cuts if groups[index].weights and not groups[index].experts}
        doubt = _DOUBT_OF_USUAL if is_usual else 1 if on_rows.isdisjoint(on_weights) else _DOUBT_OF_MIXED
        for setting, seconds in self._seconds.items():
            times, sizes = ((each @ amounts).max(1).tolist() for each in (seconds, self._bytes[setting]))
            times = [each + self._step.cluster.call_seconds for each in times]
            extras = self._extras[setting] + (not is_usual)
            yield Candidate(self, cuts, setting, (times[0], times[1]), (sizes[0], sizes[1]), doubt, extras)


def _megatron_groups(groups: Sequence[Group]) -> tuple[set[int], set[int]]:
    """Those that pair matrices up, as heads and FFN do; and then the longest dims of other matrices, the vocabularies.

    No matrix is cut twice.
    """
    paired, tables, taken = set[int](), set[int](), set[fx.Node]()
    for index, group in enumerate(groups):
        matrices = {node for node in group.weights if len(shape_of(node)) > 1}
        if not group.experts and len(matrices) > len(group.factors) and taken.isdisjoint(matrices):
            paired.add(index)
            taken |= matrices
    for index, group in enumerate(groups):
        seeds = [(node, dim) for node, dim in group.named if len(shape_of(node)) == 2]
        matrices = group.weights & {node for node, _ in seeds}
        is_longest = all(shape_of(node)[dim] == max(shape_of(node)) for node, dim in seeds)
        if matrices and is_longest and taken.isdisjoint(matrices):
            tables.add(index)
            taken |= matrices
    return paired, tables
