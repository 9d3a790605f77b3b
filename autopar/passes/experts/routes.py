"""Sorts each layer's rows by expert once, and takes them to the ranks that have those."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import ROUTED
from autopar.ir.nodes import operands, producer, results, set_operands, shape_of
from autopar.ir.reasons import RowsTravel, Way
from autopar.ir.records import (
    Completed,
    FactorCut,
    LayoutStep,
    PairCut,
    Placed,
    Resharded,
    RoutedCut,
    amend,
    completed,
    origin_of,
    placed,
    timing_of,
    type_of,
)
from autopar.layout import Cut, Layout, Owners
from autopar.layout.layout import Routed
from autopar.passes.experts.regions import Region, has_rows, regions
from autopar.passes.sharding.partition import place
from autopar.rank.owners import combined
from autopar.rules.experts import EXPERTS
from autopar.rules.facts import facts_of

aten = torch.ops.aten


def route_rows(graph: ShardedGraph) -> ShardedGraph:
    """Run the routed ops, and the row-wise ops between them, on rows that are sorted by expert.

    Expects layouts. Afterwards a routed op takes a `route` in place of its ids, and rows enter and leave by `dispatch`
    and `combine`. On the axes that cut the experts those are all-to-alls, and the rows between them are `Routed`:
        routed_mm(x, w, ids)   becomes   combine(routed_mm(dispatch(x, routing), w, routing), routing)
    """
    if found := regions(graph):
        for region in found:
            _Router(graph, region).run()
        graph.remove_unused()
    return graph


class _Router:
    def __init__(self, graph: ShardedGraph, region: Region) -> None:
        self._graph, self._ops = graph, region
        self._first = first = next(node for node in region if node.target in ROUTED)
        self._experts = {
            axis: choice.passed for axis, choice in enumerate(completed(first).choices) if isinstance(choice, PairCut)
        }
        self._count = facts_of(first).sizes[EXPERTS]
        self._sorted: dict[fx.Node, fx.Node | None] = {}
        """The results whose rows are in their experts' order, each with its `combine` once it has one."""
        self._dispatched: dict[tuple[fx.Node, Layout], fx.Node] = {}

    def run(self) -> None:
        ids, layout = operands(self._first)[-1], placed(self._first).needs[-1]
        owners = Owners.of([(0, self._count)])
        for axis, cut in self._experts.items():
            owners = combined(owners, cut.owners, self._graph.mesh.shape[axis])
        with self._graph.fx.inserting_before(next(iter(self._ops))):
            args = ids, owners if self._experts else self._count
            self._routing = self._add(ops.route, args, ids, self._first, layout, layout, "counts")
        for node, rows in self._ops.items():
            self._enter(node, rows)
        for value in self._sorted:
            for user in [user for user in value.users if user not in self._ops and self._routing not in user.args]:
                user.replace_input_with(value, self._combine(value))

    def _enter(self, node: fx.Node, rows: str) -> None:
        values, needs, facts = operands(node), placed(node).needs, facts_of(node)
        is_routed = node.target in ROUTED
        for at, dims in enumerate(facts.operands[: -1 if is_routed else None]):
            if has_rows(dims, rows) and values[at] not in self._sorted:
                values[at] = self._dispatch(values[at], needs[at], node)
            elif values[at] in self._sorted and not has_rows(dims, rows):
                values[at] = self._combine(values[at])
        choices = list(completed(node).choices)
        for axis, experts in self._experts.items():
            own = choices[axis]
            assert isinstance(own, FactorCut)
            choices[axis] = RoutedCut(rows, own.owners, experts)
        amend(node, Completed, choices=tuple(choices))
        place(node)
        if is_routed:
            values[-1] = self._routing
            amend(node, Placed, needs=(*placed(node).needs[:-1], needs[-1]))
        set_operands(node, values)
        self._sorted |= {value: None for position, value in results(node) if has_rows(facts.results[position], rows)}

    def _combine(self, value: fx.Node) -> fx.Node:
        if (made := self._sorted[value]) is None:
            there = placed(value).layout
            home = tuple(Cut(0, cut.owners) if isinstance(cut, Routed) else cut for cut in there)
            with self._graph.fx.inserting_after(value):
                made = self._add(ops.combine, (value, self._routing), value, producer(value)[0], there, home, "back")
            self._sorted[value] = made
        return made

    def _dispatch(self, value: fx.Node, home: Layout, user: fx.Node) -> fx.Node:
        if (value, home) not in self._dispatched:
            there = tuple(
                Routed(0, cut.owners, self._experts[axis].owners) if axis in self._experts else cut  # type: ignore[union-attr]
                for axis, cut in enumerate(home)
            )
            source, need, repeats = _before_copies(value, home)
            with self._graph.fx.inserting_before(user):
                made = self._add(ops.dispatch, (source, self._routing, *repeats), value, user, need, there, "there")
            self._dispatched[value, home] = made
        return self._dispatched[value, home]

    def _add(
        self, op: Any, args: Any, typed: fx.Node, model: fx.Node, need: Layout, layout: Layout, way: Way
    ) -> fx.Node:
        """With the type of one node, and the origin and timing of another."""
        needs = (need,) if op is ops.route else (need, placed(self._routing).layout)
        is_backward = origin_of(model).phase == "backward"
        step = LayoutStep("all_to_all", tuple(self._experts), need, layout, RowsTravel(way, is_backward))
        records = Placed(layout, needs), *([Resharded(step)] if self._experts else [])
        origin = origin_of(model) if op is not ops.route else replace(origin_of(model), region=0)  # Never recomputed.
        return self._graph.add(op, args, type_of(typed), origin, timing_of(model), *records)


def _before_copies(value: fx.Node, layout: Layout) -> tuple[fx.Node, Layout, tuple[int, ...]]:
    """What to dispatch, in which layout, and how often each row. A token's copies for its experts are never stored."""
    chain = [value]
    while chain[-1].target in (aten.reshape.default, aten.clone.default):
        chain.append(operands(chain[-1])[0])
    if (copies := chain[-1]).target is aten.expand.default and len(shape_of(copies)) == len(shape_of(value)) + 1:
        (source,), (tokens, repeats, *rest) = operands(copies), shape_of(copies)
        is_repeat = shape_of(source) == (tokens, 1, *rest) and shape_of(value)[1:] == tuple(rest)
        needs = [layout, *(placed(node).needs[0] for node in chain)]
        stays = needs == [placed(node).layout for node in (*chain, copies)]
        if is_repeat and stays and isinstance(repeats, int) and timing_of(copies) == timing_of(value):
            return source, needs[-1], (repeats,)
    return value, layout, ()
