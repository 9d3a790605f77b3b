"""Finds the ops that run for each microbatch, and sorts the step into pieces."""

from __future__ import annotations

import operator
from dataclasses import replace

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.bodies import bodies_with_totals, ends_microbatches
from autopar.ir.graph import ShardedGraph
from autopar.ir.instances import depends_on_rows
from autopar.ir.nodes import ancestors, operands, varies
from autopar.ir.records import (
    Carried,
    Placed,
    Timing,
    amend,
    attach,
    origin_of,
    placed,
    resharded,
    timing_of,
    val_of,
)
from autopar.ir.traits import is_collective, is_reduction, is_view, traits


def find_loops(graph: ShardedGraph) -> ShardedGraph:
    """Put what differs between microbatches into the part "forward" or "backward".

    Expects reshards. Afterwards the time axes have no collectives:
        all_reduce@time(term)   becomes   total(accumulate(term))
    """
    time_axes = graph.time_axes
    for node in list(graph.fx.nodes) if time_axes else ():
        if node.target is ops.carry:
            _split_total(graph, node, graph.time_axis)
        elif is_collective(node) and (axis := resharded(node).step.axes[0]) in time_axes:
            _split_total(graph, node, axis)
    bodies = {body[-1]: body for body in bodies_with_totals(graph)}
    for node in graph.fx.nodes if graph.microbatches > 1 else ():
        parts = {timing_of(value).part for value in node.all_input_nodes} - {"before"}
        differs = parts or varies(node, graph.time_axis) or node.target in (ops.previous, ops.rekey)
        differs = differs or (node.op == "call_function" and depends_on_rows(graph, node))
        if differs and not ends_microbatches(graph, node):
            is_backward = "backward" in parts or origin_of(node).phase == "backward"
            amend(node, Timing, part="backward" if is_backward else "forward")
        if body := bodies.get(node):  # An inner loop stays together, in the latest part of any of its ops.
            part = max((timing_of(each).piece for each in body), key=lambda piece: piece.order).part
            for each in body:
                amend(each, Timing, part=part)
    return graph


def _split_total(graph: ShardedGraph, node: fx.Node, axis: int) -> None:
    term = operands(node)[0]
    model, terms = node if node.target is ops.carry else term, placed(term).layout
    with graph.fx.inserting_before(max(*operands(node), graph.placeholders[-1]).next):  # So that no term lives long.
        running = graph.add_beside(model, ops.accumulate, node.args, Placed(terms, placed(node).needs), Carried(axis))
        total = graph.add_beside(model, ops.total, (running,), Placed(placed(node).layout, (terms,)), Carried(axis))
    node.replace_all_uses_with(total)
    graph.fx.erase_node(node)


def cut_pieces(graph: ShardedGraph) -> ShardedGraph:
    """Sort the graph: what the loop needs, then each stage's pieces, then the rest.

    Expects parts. Afterwards a total, and the start of its reduction over ranks, are in the piece that adds it up, and
    run with its `last` microbatch. So each gradient is on its way as soon as its last term exists.
    """
    if graph.microbatches == 1:
        return graph
    needed = ancestors(node for node in graph.fx.nodes if timing_of(node).part != "before")
    for node in graph.fx.nodes:
        if node not in needed and node.op != "placeholder":
            amend(node, Timing, part="after")
    if graph.strategy.schedule == "zero_bubble" and graph.pipeline_size > 1:
        _put_off_weights(graph)
    for node in graph.fx.nodes:
        if ends_microbatches(graph, node) or _leads_to_reduction(node):
            attach(node, replace(timing_of(operands(node)[0]), last=True))
    graph.sort_pieces()
    return graph


def _leads_to_reduction(node: fx.Node) -> bool:
    if not (is_reduction(node) or is_view(node) or traits(node).cast or node.target is ops.share):
        return False
    source = operands(node)[0]
    is_near = timing_of(source).stage == timing_of(node).stage and isinstance(val_of(node), torch.Tensor)
    return timing_of(source).last and not is_collective(source) and is_near


def _put_off_weights(graph: ShardedGraph) -> None:
    """Backward keeps only what another stage waits for."""
    backward = [node for node in graph.fx.nodes if timing_of(node).part == "backward"]
    sent = [n for n in backward if any(timing_of(user).stage != timing_of(n).stage for user in n.users)]
    loops = {node: body for body in bodies_with_totals(graph) for node in body}
    urgent = ancestors(sent, lambda node: [*node.all_input_nodes, *loops.get(node, ())])
    senders = {timing_of(node).stage for node in sent}
    for node in backward:
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        if maker not in urgent and timing_of(node).stage in senders:
            amend(node, Timing, part="weights")
