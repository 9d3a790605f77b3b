"""Joins values to the ops that need them on another stage."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import op_name, operands, set_operands
from autopar.ir.reasons import OnOtherStage
from autopar.ir.records import LayoutStep, Placed, Resharded, input_of, marked, origin_of, placed, timing_of
from autopar.ir.timetable import OUTSIDE_LOOP
from autopar.ir.traits import traits


def insert_transfers(graph: ShardedGraph) -> ShardedGraph:
    """Send each value once to each stage that needs it, straight from where it is made.

    Expects pieces. Afterwards a value of the loop goes by a `transfer`, which the timetable carries out. Any other goes
    by a `send`, which is started and awaited like a collective; one that all stages need is broadcast.
    """
    if graph.pipeline_size == 1:
        return graph
    arrived: dict[tuple[fx.Node, int | None], fx.Node] = {}
    for node in list(graph.ops()):
        values, stage = operands(node), timing_of(node).stage
        for index in range(len(sent_operands(node))):
            value = values[index]
            if is_remote(graph, value, node):
                key = value, stage if stage is None or timing_of(value).repeats else graph.coordinate_of(stage)
                values[index] = arrived[key] = arrived.get(key) or _carrier(graph, value, node)
        if values != operands(node):
            set_operands(node, values)
    # Without its mark, a broadcast result is awaited only after the update, which then waits for no other stage.
    for result in dict.fromkeys(graph.outputs[0]):
        if operands(result)[0].target is ops.send:
            result.replace_all_uses_with(operands(result)[0])
            graph.fx.erase_node(result)
    graph.sort_pieces()
    return graph


def sent_operands(node: fx.Node) -> list[fx.Node]:
    """The leading operands that must be where the op runs. Some ops take only what their rank happens to have."""
    if traits(node).any_stage:
        return []
    return operands(node)[:1] if node.target is ops.like else operands(node)


def is_remote(graph: ShardedGraph, value: fx.Node, user: fx.Node) -> bool:
    source, stage = timing_of(value), timing_of(user).stage
    if source.stage is None or stage is None or source.repeats:
        return source.stage not in (None, stage)
    return graph.coordinate_of(source.stage) != graph.coordinate_of(stage)


def _carrier(graph: ShardedGraph, value: fx.Node, user: fx.Node) -> fx.Node:
    source, timing, layout = timing_of(value), timing_of(user), placed(value).layout
    origin, layouts = replace(origin_of(user), again=False), Placed.alike(layout)
    if source.repeats:
        assert source.piece.order < timing.piece.order, f"{user} would wait for a later piece"
        timing = replace(timing, part="backward" if timing.part == "weights" else timing.part)
        with graph.fx.inserting_before(user):
            return graph.add_beside(value, ops.transfer, (value,), origin, timing, layouts)
    name = input_of(value).name if value.op == "placeholder" else None
    who = marked(user).purpose or origin.module or op_name(user.target)
    reason = OnOtherStage(who, name, source.piece.stage, timing.stage)
    step = LayoutStep("broadcast" if timing.stage is None else "send", (graph.pipeline_axis,), layout, layout, reason)
    if timing.part not in OUTSIDE_LOOP:
        timing = replace(timing, part="before" if source.part == "before" else "between")
    with graph.fx.inserting_before(graph.placeholders[-1].next if value.op == "placeholder" else user):
        return graph.add_beside(
            value, ops.send, (value,), origin, timing, layouts, Resharded(step, sender=source.stage)
        )
