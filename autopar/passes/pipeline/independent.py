"""Repeats a step that was traced for one microbatch, as if each were a batch of its own.

Unequal ones have a symbol for their rows, whose guards must hold for both values. The first plan is compiled with the
trace, so if a guard fails the parts can still be traced in turn.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from autopar.errors import PlanError
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.instances import depends_on_rows, has_part_symbol, write_out_parts
from autopar.ir.nodes import operands, set_operands, shape_of
from autopar.ir.parts import combination
from autopar.ir.records import (
    KEY,
    Origin,
    Placed,
    Timing,
    amend,
    input_of,
    marked,
    origin_of,
    placed,
    set_val,
    timing_of,
    type_of,
    val_of,
)
from autopar.ir.traits import only_rearranges
from autopar.ir.types import tensor_type
from autopar.layout import Cut, Layout, Owners, Partial, Placement
from autopar.layout.layout import with_placement
from autopar.layout.substitution import Substitution


def repeat_microbatch(graph: ShardedGraph) -> ShardedGraph:
    """Make a step of the whole batch from the graph of one microbatch, whose gradients are already divided.

    Expects layouts, with no cut on the time axis. Afterwards each microbatch takes its rows, has its own random draws,
    and sees the state that the one before it left. Gradients add up; results combine as `combination` says.
    """
    if graph.microbatches > 1 and graph.strategy.independent_microbatches:
        if graph.shorter:
            raise _needs_own_traces("the plan with symbols does not hold for this batch")
        _Repeater(graph).run()
    return graph


def size_microbatches(graph: ShardedGraph) -> ShardedGraph:
    """Put the rows of unequal independent microbatches in the place of their symbol.

    Expects loops. Afterwards the graph has the sizes of the longer parts, and its `shorter` those of the others. Raises
    unless all that the passes have assumed holds for both.
    """
    if (sizes := graph.sizes) and has_part_symbol(graph):
        for node in graph.fx.nodes:
            if not timing_of(node).loop and depends_on_rows(graph, node):
                raise _needs_own_traces(f"{node} depends on a part's rows outside the loop")
        write_out_parts(graph)
        if (broken := sizes.broken_by_parts()) is not None:
            raise _needs_own_traces(f"the plan needs {broken}")
        graph.sizes = sizes if sizes.symbols else None
    return graph


def _needs_own_traces(why: str) -> PlanError:
    """If a trace's first plan raises this, the compiler traces the parts in turn."""
    fix = "a batch that divides, or varying={} to trace them one after another"
    return PlanError("the unequal independent microbatches cannot share one trace", why=why, fix=fix)


def _sums_across_stages(graph: ShardedGraph) -> set[fx.Node]:
    """The additions of values from different stages, and the additions, views and casts that follow them."""
    found: set[fx.Node] = set()
    for node in graph.fx.nodes:
        values, stage = operands(node), timing_of(node).stage
        is_sum = node.target is torch.ops.aten.add.Tensor and len(values) == 2
        if is_sum or (only_rearranges(node) and node.target is not operator.getitem):
            is_far = any(value in found or timing_of(value).stage not in (None, stage) for value in values)
            found.update([node] if is_far and placed(node).layout else [])
    return found


class _Repeater:
    def __init__(self, graph: ShardedGraph) -> None:
        self._graph, self._count = graph, graph.microbatches
        self._parts = list(map(Substitution.in_part, graph.part_rows))

    def run(self) -> None:
        graph = self._graph
        carried = graph.carried()
        results, gradients, written = graph.outputs
        for state, end in carried.items():
            self._carry(state, end)
        for index, end in enumerate([*results, *(each for each in written if each not in carried.values())]):
            self._combine(end, is_loss=index == graph.loss_index)
        joining = _sums_across_stages(graph)
        for like in gradients:
            self._add_up(like, joining)
        for node in graph.placeholders:
            if marked(node).rows:
                self._take_rows(node)
            elif input_of(node) == KEY:
                self._read_by(ops.rekey, node)

    def _add(self, target: Any, args: list[Any], origin: Origin, stage: int | None, layouts: Placed) -> fx.Node:
        return self._graph.add(target, args, val_of(args[0]), origin, Timing(stage), layouts)

    def _read_by(self, target: Any, placeholder: fx.Node, stage: int | None = None) -> fx.Node:
        """Put an op between a placeholder and all that read its value."""
        layout = placed(placeholder).layout
        with self._graph.fx.inserting_after(self._graph.placeholders[-1]):
            read = self._add(target, [placeholder], Origin(), stage, Placed.alike(layout))
        for user in list(placeholder.users):
            if user.target is ops.like and user.args[0] is placeholder:
                user.update_arg(0, read)
            elif user is not read and user.target not in (ops.like, ops.write):
                user.replace_input_with(placeholder, read)
        return read

    def _time_cut(self, rows: int) -> Cut:
        return Cut(0, Owners.of(enumerate(in_part(rows) for in_part in self._parts)))

    def _all_rows(self, node: fx.Node) -> torch.Tensor:
        rows, *others = shape_of(node)
        return tensor_type((sum(in_part(rows) for in_part in self._parts), *others), type_of(node).dtype)

    def _joined(self, layout: Layout) -> Layout:
        """Of all parts' rows, where each is cut as its own part is."""
        return tuple(
            Cut(0, Owners.join(in_part(cut.owners) for in_part in self._parts))
            if isinstance(cut, Cut) and cut.dim == 0
            else cut
            for cut in layout
        )

    def _take_rows(self, node: fx.Node) -> None:
        part, rows = self._read_by(ops.part, node), shape_of(node)[0]
        layout = self._joined(placed(node).layout)
        amend(set_val(node, self._all_rows(node)), Placed, layout=layout)
        amend(part, Placed, needs=(with_placement(layout, self._graph.time_axis, self._time_cut(rows)),))

    def _term(self, end: fx.Node, value: fx.Node, layout: Layout, on_time: Placement) -> fx.Node:
        layouts = Placed(with_placement(layout, self._graph.time_axis, on_time), (layout,))
        with self._graph.fx.inserting_before(end):
            return self._add(ops.part, [value], origin_of(end), timing_of(value).stage, layouts)

    def _add_up(self, like: fx.Node, joining: set[fx.Node]) -> None:
        """Each stage adds up its own terms of a gradient, so that a tied weight's is sent once a step."""
        waiting = [like]
        while waiting:
            node = waiting.pop()
            values = operands(node)
            for index, value in enumerate(values[: 1 if node is like else None]):
                if value in joining and len(value.users) == 1 and values.count(value) == 1:
                    waiting.append(value)
                else:
                    values[index] = self._term(node, value, placed(value).layout, Partial())
            set_operands(node, values)

    def _combine(self, end: fx.Node, is_loss: bool) -> None:
        value, layout, how = operands(end)[0], placed(end).layout, combination(val_of(end), is_loss)
        if how == "join":
            joined, in_time = self._joined(layout), self._time_cut(shape_of(end)[0])
            term = set_val(self._term(end, value, joined, in_time), self._all_rows(end))
            amend(term, Placed, needs=(layout,))
            amend(set_val(end, type_of(term)), Placed, layout=joined, needs=(joined,))
        else:
            if how == "mean":
                with self._graph.fx.inserting_before(end):
                    (op, number), stage = self._weighing(), timing_of(value).stage
                    value = self._add(op, [value, number], origin_of(end), stage, Placed.alike(layout))
            term = self._term(end, value, layout, Partial())
        end.update_arg(0, term)

    def _weighing(self) -> tuple[Any, Any]:
        """The op and the number that give a part its share of a mean."""
        if (sizes := self._graph.sizes) and sizes.part is not None:
            return torch.ops.aten.mul.Scalar, sizes.of(sizes.part / sum(self._graph.part_rows))
        return torch.ops.aten.div.Scalar, self._count

    def _carry(self, state: fx.Node, end: fx.Node) -> None:
        made, layout = origin_of(operands(end)[0]), placed(state).layout
        if made.phase != "forward":
            raise PlanError(
                f'backward changes "{input_of(state).name}", which the next microbatch may already have read',
                at=made.source,
                fix="change it in the forward pass, or use microbatches=1",
            )
        stage = (timing_of(operands(end)[0]).stage or 0) if self._graph.pipeline_size > 1 else None
        previous = self._read_by(ops.previous, state, stage)
        with self._graph.fx.inserting_before(end):
            args = [operands(end)[0], previous]
            end.update_arg(0, self._add(ops.carry, args, made, stage, Placed.alike(layout, 2)))
