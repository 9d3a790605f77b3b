"""Joins values to the ops that need them in another layout."""

from __future__ import annotations

import functools
import math
import sys
from collections import defaultdict
from dataclasses import replace

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import op_name, operands, producer, set_operands
from autopar.ir.reasons import NeedsLayout, NeedsTotal, NoRule, Reason
from autopar.ir.records import (
    LayoutStep,
    Placed,
    Resharded,
    StepKind,
    input_of,
    marked,
    origin_of,
    placed,
    timing_of,
    type_of,
)
from autopar.ir.traits import is_view
from autopar.ir.types import VaryingType
from autopar.layout import SEQUENCE_AXIS, Cut, GroupCut, Layout, Partial, Placement
from autopar.layout.layout import with_placement
from autopar.layout.mesh import batch_axes
from autopar.rules.facts import runs_whole

# What shrinks a value goes first and what grows it last, so that each step moves as little as it can.
_ORDER: tuple[StepKind, ...] = ("slice", "reduce_scatter", "all_reduce", "all_to_all", "all_gather")


def insert_reshards(graph: ShardedGraph) -> ShardedGraph:
    """Give every operand the layout that its consumer needs.

    Expects complete layouts. Afterwards only a reshard joins two that differ, and one serves all its consumers:
        relu(h: [8, 16] sum@tp)   becomes   relu(reshard(h): [8, 16])
    """
    wanted: dict[fx.Node, dict[Layout, fx.Node]] = defaultdict(dict)
    for node in graph.ops():
        for value, need in zip(operands(node), placed(node).needs):
            if need != placed(value).layout:
                wanted[value].setdefault(need, node)
    routes = {value: _Reshards(graph, value, needs) for value, needs in wanted.items()}
    for node in sorted({user for value in routes for user in value.users if placed(user).needs}):
        needs = zip(operands(node), placed(node).needs)
        with graph.fx.inserting_before(node):
            laid_out = [routes[value].to(need, node) if value in routes else value for value, need in needs]
        set_operands(node, laid_out)
    return graph


@functools.lru_cache(maxsize=4096)
def route(
    before: Layout, after: Layout, time: int = sys.maxsize, scatter_terms: bool = False, joint: tuple[int, ...] = ()
) -> tuple[LayoutStep, ...]:
    """The steps between two layouts. Each axis can change on its own: in one step, or in two for a cut in groups.

    The axes from `time` on are totalled first and sliced last, so that ranks communicate once for all trips. With
    `scatter_terms`, each microbatch's term is scattered before that, and the total takes only a shard's memory.
    Two `joint` axes that gather or scatter the same dim do so in one step.
    """
    hops: list[tuple[float, int, StepKind, Placement]] = []
    for axis, (old, new) in enumerate(zip(before, after)):
        turn = -math.inf
        for kind, placement in _hops(old, new, axis >= time):
            turn = max(turn, _turn(kind, axis - time, scatter_terms))
            hops.append((turn, axis, kind, placement))
    steps: list[LayoutStep] = []

    def can_merge(step: LayoutStep) -> bool:
        return step.kind == "all_reduce" and step.axes[-1] < time and step.after[step.axes[0]] is None

    for _, axis, kind, placement in sorted(hops, key=lambda hop: hop[0]):
        step = LayoutStep(kind, (axis,), before, with_placement(before, axis, placement))
        if steps and ((can_merge(steps[-1]) and can_merge(step)) or _are_one(steps[-1], step, joint)):
            earlier = steps.pop()
            step = replace(step, axes=(*earlier.axes, axis), before=earlier.before)
        steps.append(step)
        before = step.after
    return tuple(steps)


def _are_one(first: LayoutStep, second: LayoutStep, joint: tuple[int, ...]) -> bool:
    if (*first.axes, *second.axes) != joint or first.kind != second.kind:
        return False
    if first.kind == "reduce_scatter":
        is_one_sum = len({first.before[axis] for axis in joint}) == 1
        return is_one_sum and _cut_alike(second.after, joint)
    return first.kind == "all_gather" and _cut_alike(first.before, joint)


def _cut_alike(layout: Layout, axes: tuple[int, ...]) -> bool:
    return len({cut.dim for axis in axes if isinstance(cut := layout[axis], Cut)}) == 1


def _turn(kind: StepKind, depth: int, scatter_terms: bool) -> float:
    """`depth` is that of a time axis, from 0 for the microbatches', and negative for an axis of the mesh."""
    if depth < 0:
        return _ORDER.index(kind)
    if kind == "slice":
        return len(_ORDER)
    return _ORDER.index("reduce_scatter") + 0.5 if scatter_terms and not depth else -1 - depth


def _hops(old: Placement, new: Placement, is_time: bool) -> list[tuple[StepKind, Placement]]:
    """What one axis does in turn. A sum is scattered within each group first, so that only shards go across."""
    if old == new:
        return []
    if isinstance(old, Partial) and isinstance(new, GroupCut):
        assert old == Partial(), "only a sum can be a gradient"
        return [("reduce_scatter", replace(new, partial=True)), ("all_reduce", new)]
    if old and new and (is_time or GroupCut in (type(old), type(new))):
        return [(_kind(old, None), None), ("slice", new)]
    return [(_kind(old, new), new)]


def _kind(old: Placement, new: Placement) -> StepKind:
    assert not isinstance(new, Partial), "completion passes on only sums that are already partial"
    if old is None:
        return "slice"
    if isinstance(old, Partial):
        return "all_reduce" if new is None else "reduce_scatter"
    return "all_gather" if new is None else "all_to_all"


class _Reshards:
    """How one value gets into each layout that is wanted of it. A cut is sliced from a whole copy if there is one."""

    def __init__(self, graph: ShardedGraph, value: fx.Node, needs: dict[Layout, fx.Node]) -> None:
        self._graph, self._value = graph, value
        self._made = {placed(value).layout: value}
        self._last_step: dict[Layout, tuple[LayoutStep, fx.Node]] = {}
        time = graph.time_axis
        joint = () if isinstance(type_of(value), VaryingType) else batch_axes(graph.mesh)
        needs = {_on_the_way(graph, value, need): user for need, user in needs.items()} | needs
        for need in sorted(needs, key=lambda layout: sum(isinstance(placement, Cut) for placement in layout)):
            starts = [have for have in (*self._made, *self._last_step) if _can_reach(have, need)]
            # A microbatch cannot take its rows from a copy that exists only after the last one.
            starts = [have for have in starts if have[time:] in (placed(value).layout[time:], need[time:])]
            routes = (route(have, need, time, graph.strategy.zero > 1, joint) for have in starts)
            steps = min(routes, key=lambda steps: sum(step.kind != "slice" for step in steps))
            for step in steps:
                self._last_step.setdefault(step.after, (step, needs[need]))

    def to(self, layout: Layout, user: fx.Node) -> fx.Node:
        if layout not in self._made:
            step, consumer = self._last_step[layout]
            is_on_the_way = (origin_of(user).phase, origin_of(consumer).phase) == ("forward", "backward")
            if is_on_the_way and self._graph.pipeline_size > 1 and step.axes[0] < self._graph.time_axis:
                consumer = user  # Or a stage would put this step off, and all of forward that follows from it.
            source = self.to(step.before, user)
            # A sum is blamed on the op that left it partial; anything else on the op that cannot do without it.
            is_sum = step.kind in ("all_reduce", "reduce_scatter")
            blamed = self._value if is_sum and origin_of(self._value).source else consumer
            self._made[layout] = self._graph.add(
                ops.reshard,
                (source,),
                type_of(self._value),
                origin_of(blamed),
                timing_of(blamed),
                Placed(layout, (step.before,)),
                Resharded(replace(step, reason=_reason(step, self._value, consumer))),
            )
        return self._made[layout]


def _on_the_way(graph: ShardedGraph, value: fx.Node, need: Layout) -> Layout:
    """Two kinds of value get from one cut on `cp` to another by a gather and a slice.

    Labels of changing length are small, and which of them an all-to-all would move depends on the length's remainder.
    A table of positions that ZeRO stores is gathered as every weight is, whatever part of it this length needs.
    """
    if SEQUENCE_AXIS not in graph.mesh.names:
        return need
    axis, val = graph.mesh.names.index(SEQUENCE_AXIS), type_of(value)
    old, new = placed(value).layout[axis], need[axis]
    if not (isinstance(old, Cut) and isinstance(new, Cut)) or old == new:
        return need
    is_label = isinstance(val, VaryingType) and not val.is_floating_point() and old.dim == new.dim
    used = graph.input_layouts.get(input_of(value)) if value.op == "placeholder" else None
    return with_placement(need, axis, None) if is_label or (used and used[axis] is None) else need


def _can_reach(have: Layout, need: Layout) -> bool:
    is_halfway = any(isinstance(old, GroupCut) and old.partial for old in have)
    return not is_halfway and all(old == new for old, new in zip(have, need) if isinstance(new, Partial))


def _reason(step: LayoutStep, value: fx.Node, consumer: fx.Node) -> Reason:
    old, new = step.before[step.axes[0]], step.after[step.axes[0]]
    while is_view(consumer) and consumer.users:
        consumer = next(iter(consumer.users))
    who = marked(consumer).purpose or ("the result" if consumer.op == "output" else op_name(consumer.target))
    if isinstance(old, GroupCut) and old.partial:
        return NeedsTotal(who, None)
    if isinstance(old, Partial):
        value = operands(value)[0] if value.target is ops.mark else value
        return NeedsTotal(who, op_name(producer(value)[0].target), old.op, scattered=new is not None)
    if runs_whole(consumer):
        return NoRule(who)
    if isinstance(new, Cut):
        return NeedsLayout(who, new.dim, whole=False)
    assert isinstance(old, Cut)
    return NeedsLayout(who, old.dim, whole=True)
