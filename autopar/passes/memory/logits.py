"""Runs a large head and its loss on a block of tokens at a time, so that the logits are never whole."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import replace

import torch
from torch import fx

from autopar.cost.work import product_flops
from autopar.ir import ops
from autopar.ir.graph import LogitBlocks, ShardedGraph
from autopar.ir.nodes import (
    ancestors,
    copy_node,
    descendants,
    op_name,
    operands,
    producer,
    result_types,
    results,
    set_operands,
    shape_of,
)
from autopar.ir.records import (
    Completed,
    Marked,
    Origin,
    Placed,
    attach,
    choices_of,
    completed,
    find,
    origin_of,
    placed,
    timing_of,
    type_of,
)
from autopar.ir.traits import is_view
from autopar.layout import DATA_AXIS, Cut, Layout
from autopar.layout.layout import whole, with_placement
from autopar.layout.mesh import axis_size
from autopar.passes.memory.heads import Head, TokenCut, best_cut, find_heads, held_shape
from autopar.passes.memory.recipes import return_recipes
from autopar.rules.facts import facts_of

_MOST_TRIPS = 128
_MOST_LOOPS = 3
_MOST_GROWTH = 4
"""A plan with symbols serves batches of up to so many times its example's tokens, as its trips are fixed."""

_Units = dict[fx.Node, list[fx.Node]]
"""For each op of a loop, and each mark of what leaves it: all of those, which wait for the same values."""


def cut_logits(graph: ShardedGraph) -> ShardedGraph:
    """Cut the tokens of each large head on a time axis, with all ops that make or read something as wide.

    Expects layouts. Afterwards one loop has forward and backward. Before a pause, backward starts from a gradient of 1,
    and is scaled later. If it must wait, as for a total over the tokens, it has a loop of its own, which computes the
    logits again. Marks stand where tokens enter or leave a loop, so that no two loops share a slice:
        sum(exp(mm(x, w)))   becomes   mark(sum(exp(mm(mark(x): [8@<loop 1>, 4], w))))
    """
    units: _Units = {}
    done: set[fx.Node] = set()
    for head in find_heads(graph):
        if head.product in done or (trips := _trips(graph, head)) < 2:
            continue
        return_recipes(graph, head)
        cut = best_cut(graph, head, trips) if head.product.users else None
        if cut and (loops := _Loops(graph, cut, units)).save_memory():
            done.update(cut.cuts)
            loops.write()
            graph.remove_unused()
    return graph


def _trips(graph: ShardedGraph, head: Head) -> int:
    *lengths, classes = held_shape(head.product)
    tokens, strategy, (rows, fewest) = math.prod(lengths), graph.strategy, head.block(graph, classes)
    most = _MOST_GROWTH * head.tokens * max(fewest, tokens) // max(1, tokens)
    bool(math.prod(shape_of(head.product)[:-1]) <= most)  # With symbols, this notes a guard.
    trips = min(-(-tokens // rows), _MOST_TRIPS) if tokens >= fewest else 1
    # A loop changes when weights are gathered, which data ranks must agree on whatever their own lengths are.
    shares_gathers = graph.own_batch and axis_size(graph.mesh, DATA_AXIS) > 1 and (strategy.zero == 3 or strategy.auto)
    return max(trips, 2) if shares_gathers else trips


class _Loops:
    """Sorts the ops of one head into loops. A wide value never leaves a loop: each that needs it makes its own."""

    def __init__(self, graph: ShardedGraph, cut: TokenCut, units: _Units) -> None:
        self._graph, self._cut, self._units = graph, cut, units
        first, self._needed_whole = min(cut.cuts), cut.needed_whole()
        span = ancestors(cut.cuts, lambda node: [value for value in self._inputs(node) if value >= first])
        self._span = sorted(node for node in span if producer(node)[0] is node)
        self._whole = ancestors(self._needed_whole, lambda node: [v for v in node.all_input_nodes if v >= first])
        """What stays as it is, such as logits that the step returns."""
        self._follow_tokens()
        self._numbers = self._numbered(0)
        self._late = descendants(graph.inputs("incoming")) if graph.pauses else set()
        self._for_one: dict[fx.Node, fx.Node] = {}
        """If backward runs before the pause: what it starts from, for an incoming gradient of 1."""
        self._is_ahead = not any(self._numbers.values()) and self._may_run_ahead()
        if not self._is_ahead:
            forward = [number for node, number in self._numbers.items() if origin_of(node).phase == "forward"]
            self._numbers = self._numbered(max(forward, default=-1) + 1)

    def _inputs(self, node: fx.Node) -> list[fx.Node]:
        return [*node.all_input_nodes, *self._units.get(node, ())]

    def _follow_tokens(self) -> None:
        """Also cut what lies between two wide ops and has a few numbers for each token, such as a log-sum-exp."""
        cut = self._cut
        for node in self._span:
            if node in cut.cuts or node in self._units or not choices_of(node) or product_flops(node):
                continue
            for value, dims in zip(operands(node), facts_of(node).operands):
                if isinstance(made := cut.made(value), Cut) and (choice := cut.taken(node, dims, made)):
                    cut.cuts[node] = choice
                    if any(cut.is_wide(result) for _, result in results(node)):
                        del cut.cuts[node]
                    break

    def _may_run_ahead(self) -> bool:
        """Whether backward can be in forward's loop. With microbatches, that loop is then in backward's piece."""
        graph = self._graph
        if graph.pauses:
            return self._can_scale()
        if graph.pipeline_size == 1 or graph.microbatches == 1:
            return True
        starts = [node for node in self._cut.cuts if origin_of(node).phase == "forward"]
        later = ancestors(starts, lambda node: [user for user in node.users if origin_of(user).phase == "forward"])
        stages = {timing_of(node).stage for node in later} - {None}
        return len(stages) <= 1 and later.isdisjoint(graph.carried().values())

    def _starts(self) -> list[fx.Node]:
        """What leads from the incoming gradients to the loop."""
        found = ancestors(self._late & self._numbers.keys(), lambda node: self._late.intersection(self._inputs(node)))
        return sorted(node for node in found if producer(node)[0] not in self._numbers)

    def _can_scale(self) -> bool:
        """Whether backward is a multiple of one incoming number, and has no fp16 values, which need its true scale."""
        starts = self._starts()
        given = [type_of(node) for node in starts if node.op == "placeholder"]
        if len(given) != 1 or given[0].ndim or any(product_flops(node) or node in self._units for node in starts):
            return False
        types = [val for node in (*starts, *self._numbers) for val in result_types(node) if val is not None]
        numbers = [val for node in self._late & self._numbers.keys() for val in result_types(node) if val is not None]
        keeps_dtypes = all(val.ndim or val.dtype == given[0].dtype for val in numbers)
        return self._graph.is_linear and keeps_dtypes and all(val.dtype != torch.float16 for val in types)

    def _start_from_one(self) -> None:
        graph, copies = self._graph, self._for_one
        for node in self._starts():
            with graph.fx.inserting_after(max(node, graph.placeholders[-1])):
                if node.op == "placeholder":
                    records = Origin(phase="backward"), Placed(whole(graph.axes), ())
                    copies[node] = graph.add_beside(node, torch.ops.aten.full.default, ([], 1), *records)
                    copies[node].kwargs = {"dtype": type_of(node).dtype, "device": graph.device}
                else:
                    copies[node] = copy_node(graph.fx, node, lambda value: copies.get(value, value))

    def _numbered(self, first_of_backward: int) -> dict[fx.Node, int]:
        """The first loop in which each op can run."""
        cut, numbers = self._cut, dict[fx.Node, int]()
        complete: dict[fx.Node, int] = {}  # The first loop for which an op's results exist whole.
        for node in self._span:
            if node not in cut.cuts or node in self._whole:
                complete[node] = max((complete.get(producer(value)[0], 0) for value in self._inputs(node)), default=0)
                continue
            number = first_of_backward if origin_of(node).phase == "backward" else 0
            for value, need in zip(operands(node), facts_of(node).placements(cut.cuts[node])[0]):
                source = producer(value)[0]
                is_direct = source in numbers and need == cut.made(value)
                number = max(number, numbers[source] if is_direct else complete.get(source, 0))
            numbers[node], complete[node] = number, number + 1
        return numbers

    def _makes_wide(self, node: fx.Node) -> bool:
        return any(self._cut.is_wide(value) for _, value in results(node))

    def save_memory(self) -> bool:
        if any(origin_of(node).phase != "forward" for node in self._whole if node in self._cut.cuts):
            return False
        made = [node for node in self._numbers if self._makes_wide(node) and not is_view(node)]
        return bool(made) and max(self._numbers.values()) < _MOST_LOOPS

    def write(self) -> None:
        graph, cut = self._graph, self._cut
        ends = defaultdict(list)
        for node, number in self._numbers.items():
            if not all(cut.is_wide(value) for _, value in results(node)):
                ends[number].append(node)
        axis, product = _time_axis(graph, cut.trips), cut.head.product
        bodies = [self._body(ends[number]) for number in sorted(ends)]
        shape, origin = held_shape(product), origin_of(product)
        times = sum(product in body for body in bodies) + (product in self._whole)
        blocks = LogitBlocks(origin, math.prod(shape[:-1]), shape[-1], cut.trips, times, bool(self._whole))
        graph.logit_blocks = (*graph.logit_blocks, blocks)
        if self._is_ahead and graph.pauses:
            self._start_from_one()
        wide = {value for body in bodies for node in body for _, value in results(node) if cut.is_wide(value)}
        for number, body in zip(sorted(ends), bodies):
            self._write_loop(body, ends[number], wide, axis)

    def _body(self, ends: list[fx.Node]) -> list[fx.Node]:
        """Backward's own loop does not read what is whole, which forward could then not hand over without a copy."""
        is_again = all(origin_of(node).phase == "backward" for node in ends)

        def made_inside(node: fx.Node) -> list[fx.Node]:
            sources = [producer(value)[0] for value in node.all_input_nodes if self._cut.is_wide(value)]
            return [each for each in sources if each not in self._whole or (is_again and self._takes_blocks(each))]

        return sorted(ancestors(ends, made_inside))

    def _takes_blocks(self, node: fx.Node) -> bool:
        needs = zip(operands(node), facts_of(node).placements(self._cut.cuts[node])[0])
        return all(need == self._cut.made(value) for value, need in needs if self._cut.is_wide(value))

    def _write_loop(self, body: list[fx.Node], ends: list[fx.Node], wide: set[fx.Node], axis: int) -> None:
        """Copies the ops to where the last of them stands. Those that nothing reads any more are dropped later."""
        graph, timing = self._graph, timing_of(self._cut.head.product)
        phases = {origin_of(node).phase for node in ends}
        copies: dict[fx.Node, fx.Node] = {}
        entries: dict[tuple[fx.Node, Layout], fx.Node] = {}

        def operand(node: fx.Node, value: fx.Node, need: Layout) -> fx.Node:
            value = self._for_one.get(value, value)
            if value in copies or need[axis] is None:
                return copies.get(value, value)
            if (key := (value, with_placement(need, axis, None))) not in entries:
                origin = replace(origin_of(node), region=0, phase="backward" if "backward" in phases else "forward")
                with graph.fx.inserting_before(start):
                    entries[key] = self._mark(value, key[1], origin, op_name(node.target))
                attach(entries[key], timing)
            return entries[key]

        body = sorted(body)
        start = following = max(value for node in body for _, value in [(0, node), *results(node)]).next
        for node in body:
            choice, origin = self._cut.cuts[node], replace(origin_of(node), region=0)
            if phases == {"backward"} and origin.phase == "forward":
                origin = replace(origin, phase="backward", again=True)
            needs, made = facts_of(node).placements(choice)
            layouts = tuple(with_placement(each, axis, need) for each, need in zip(placed(node).needs, needs))
            values = [operand(node, value, need) for value, need in zip(operands(node), layouts)]
            choices = (*choices_of(node)[:axis], choice, *choices_of(node)[axis + 1 :])
            with graph.fx.inserting_before(following):
                copies[node] = copy = copy_node(graph.fx, node)
                set_operands(copy, values)
                attach(copy, origin, timing, Placed((), layouts), replace(completed(node), choices=choices))
                for position, value in results(node):
                    if value is not node:
                        copies[value] = attach(copy_node(graph.fx, value, copies.__getitem__), origin, timing)
                    layout = with_placement(placed(value).layout, axis, made[position])
                    attach(copies[value], Placed(layout, layouts if value is node else ()))
            start = min(start, copy)
        unit = list(copies.values())
        for value in (value for node in ends for _, value in results(node) if value not in wide):
            with graph.fx.inserting_after(value):
                unit.append(self._mark(copies[value], placed(value).layout, replace(origin_of(value), region=0), ""))
            value.replace_all_uses_with(self._scaled(unit[-1]) if self._for_one and value in self._late else unit[-1])
        self._move_behind(unit[len(copies) :], start, following)
        self._units.update(dict.fromkeys(unit, unit))

    def _mark(self, value: fx.Node, layout: Layout, origin: Origin, purpose: str) -> fx.Node:
        return self._graph.add_beside(value, ops.mark, (value,), origin, Placed.alike(layout), Marked(purpose=purpose))

    def _scaled(self, value: fx.Node) -> fx.Node:
        incoming, layout = min(self._for_one), placed(value).layout
        with self._graph.fx.inserting_after(value):
            record = Placed(layout, (layout, whole(self._graph.axes)))
            return self._graph.add_beside(value, ops.scale, (value, incoming), record)

    def _move_behind(self, exits: list[fx.Node], start: fx.Node, following: fx.Node) -> None:
        """What stands before a loop, but needs its results, keeps its order. So gradients are reduced in theirs."""

        def early_users(node: fx.Node) -> list[fx.Node]:
            return [user for user in (*node.users, *self._units.get(node, ())) if user < start]

        for node in sorted(ancestors(exits, early_users)):
            following.prepend(node)


def _time_axis(graph: ShardedGraph, trips: int) -> int:
    """A new one, on which all ops are whole."""
    before = len(graph.axes.names)
    graph.inner_trips = (*graph.inner_trips, trips)
    more = (None,) * (len(graph.axes.names) - before)

    @functools.cache
    def longer(record: Placed | Completed) -> Placed | Completed:
        if isinstance(record, Completed):
            return replace(record, choices=record.choices + more)
        return Placed(record.layout and record.layout + more, tuple(need + more for need in record.needs))

    for node in graph.fx.nodes:
        attach(node, *(longer(record) for kind in (Placed, Completed) if (record := find(node, kind))))
    return graph.time_axes[-1]
