"""Makes cheap values where they are needed, so that they are neither sent nor kept."""

from __future__ import annotations

import operator
from collections import defaultdict
from dataclasses import replace

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands
from autopar.ir.records import Resharded, attach, find, origin_of, resharded, timing_of, turn_of
from autopar.ir.timetable import Part
from autopar.ir.traits import is_slice, is_view, only_rearranges, traits


def make_local_copies(graph: ShardedGraph) -> ShardedGraph:
    """Copy each op that has no stage to the stages that use it, and each free rearrangement into the pieces that do.

    Expects a loop, if there are microbatches. Afterwards every stage builds its own masks and rotary tables, a piece
    takes its own rows of the batch, and ZeRO stage 3 gathers a weight in the piece that uses it.
    """
    if graph.microbatches == graph.pipeline_size == 1:
        return graph
    floating, sinking = set(graph.placeholders), set()
    gathered: set[fx.Node] = set()
    for node in graph.fx.nodes:
        inputs, timing = node.all_input_nodes, timing_of(node)
        if (
            node.op == "placeholder"
            or traits(node).sink
            or (origin_of(node).phase == "update" and not find(node, Resharded))
        ):
            continue
        rearranges = only_rearranges(node)
        if floating.issuperset(inputs) and (timing.stage is None or rearranges) and _may_float(node):
            floating.add(node)
        if turn_of(node) is not None or (rearranges and inputs[0] in gathered):
            gathered.add(node)
        takes_rows = is_slice(node) and resharded(node).step.axes == (graph.time_axis,)
        is_free = is_view(node) or (node.target is operator.getitem and inputs[0] in sinking)
        # With no stage of its own, a view of one trip's part would run on the first stage, far from its readers.
        is_adrift = is_free and timing.repeats and timing.stage is None and node not in floating
        is_adrift = is_adrift and graph.pipeline_size > 1 and inputs[0] in sinking
        if node in gathered or takes_rows or is_adrift or (is_free and not timing.repeats and node in floating):
            sinking.add(node)
        if node not in floating and node not in sinking and graph.pipeline_size > 1:
            _follow_operand(node, floating)
    for node in reversed(list(graph.fx.nodes)):
        if node.op != "placeholder" and (node in floating or node in sinking):
            _copy_for_users(graph, node, sinks=node in sinking)
    return graph


def _may_float(node: fx.Node) -> bool:
    """Not what has an effect, nor what the optimizer changes in place."""
    return not traits(node).single and bool(node.users) and origin_of(node).phase != "update"


def _follow_operand(node: fx.Node, floating: set[fx.Node]) -> None:
    """A reshard runs where its value is made, and so does what is in the loop but has no stage yet."""
    timing = timing_of(node)
    source = next((timing_of(value) for value in operands(node) if value not in floating), None)
    if node.target in (ops.reshard, ops.total) and source and source.stage is not None:
        is_shared = any(timing_of(user).stage != source.stage for user in node.users)
        part = source.part if is_shared and timing.repeats and source.repeats else timing.part
        attach(node, replace(timing, stage=source.stage, part=part))
    elif timing.stage is None and timing.repeats:
        attach(node, replace(timing, stage=(source and source.stage) or 0))


def _copy_for_users(graph: ShardedGraph, node: fx.Node, sinks: bool) -> None:
    timing = timing_of(node)
    groups: dict[tuple[int | None, Part], list[fx.Node]] = defaultdict(list)
    for user in node.users:
        wanted = timing_of(user)
        groups[wanted.stage, wanted.part if sinks else timing.part].append(user)
    for index, ((stage, part), users) in enumerate(groups.items()):
        with graph.fx.inserting_after(node):
            copy = graph.fx.node_copy(node) if index else node
        attach(copy, replace(timing, stage=stage, part=part))
        for user in users:
            user.replace_input_with(node, copy)
