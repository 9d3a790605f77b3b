"""Finds the ops that run for each microbatch, and sorts the step into pieces."""

from __future__ import annotations

import operator
from dataclasses import replace

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph, ancestors, is_view, operands
from autopar.ir.records import (
    Placed,
    Timing,
    amend,
    attach,
    choices_of,
    origin_of,
    placed,
    resharded,
    timing_of,
    val_of,
)


def find_loops(graph: ShardedGraph) -> ShardedGraph:
    """Put what differs between microbatches into the part "forward" or "backward".

    Expects reshards. Afterwards the time axis has no collectives:
        all_reduce@time(term)   becomes   total(accumulate(term))
    """
    if graph.microbatches == 1:
        return graph
    for node in list(graph.fx.nodes):
        if node.target is ops.carry or (ops.is_collective(node) and resharded(node).step.axes == (graph.time_axis,)):
            _split_total(graph, node)
    for node in graph.fx.nodes:
        parts = {timing_of(value).part for value in node.all_input_nodes} - {"before"}
        layouts = [*filter(None, [placed(node).layout]), *placed(node).needs]
        is_cut = any(choices_of(node)[graph.time_axis :]) or any(layout[-1] for layout in layouts)
        if node.target is not ops.total and (parts or is_cut or node.target in (ops.previous, ops.rekey)):
            is_backward = "backward" in parts or origin_of(node).phase == "backward"
            amend(node, Timing, part="backward" if is_backward else "forward")
        if node.target is ops.total:
            amend(node, Timing, part="before")
    return graph


def _split_total(graph: ShardedGraph, node: fx.Node) -> None:
    term = operands(node)[0]
    model, terms = node if node.target is ops.carry else term, placed(term).layout
    with graph.fx.inserting_before(max(*operands(node), graph.placeholders[-1]).next):  # So that no term lives long.
        running = graph.add_beside(model, ops.accumulate, node.args, Placed(terms, placed(node).needs))
        total = graph.add_beside(model, ops.total, (running,), Placed(placed(node).layout, (terms,)))
    node.replace_all_uses_with(total)
    graph.fx.erase_node(node)


def cut_pieces(graph: ShardedGraph) -> ShardedGraph:
    """Sort the graph: what the loop needs, then each stage's pieces, then the rest.

    Expects a loop. A total, and the start of its reduction over ranks, stay in the piece that adds it up, and run with
    its `last` microbatch. So each gradient is on its way as soon as its last term exists.
    """
    if graph.microbatches == 1:
        return graph
    needed = ancestors(node for node in graph.fx.nodes if timing_of(node).repeats)
    for node in graph.fx.nodes:
        if node not in needed and node.op != "placeholder":
            amend(node, Timing, part="after")
    if graph.strategy.schedule == "zero_bubble" and graph.pipeline_size > 1:
        _put_off_weights(graph)
    for node in graph.fx.nodes:
        if node.target is ops.total or _leads_to_reduction(node):
            attach(node, replace(timing_of(operands(node)[0]), last=True))
    graph.sort_pieces()
    return graph


def _leads_to_reduction(node: fx.Node) -> bool:
    if not (ops.is_reduction(node) or is_view(node) or node.target is torch.ops.aten._to_copy.default):
        return False
    source = operands(node)[0]
    is_near = timing_of(source).stage == timing_of(node).stage and isinstance(val_of(node), torch.Tensor)
    return timing_of(source).last and not ops.is_collective(source) and is_near


def _put_off_weights(graph: ShardedGraph) -> None:
    """Backward keeps only what another stage waits for."""
    backward = [node for node in graph.fx.nodes if timing_of(node).part == "backward"]
    sent = [n for n in backward if any(timing_of(user).stage != timing_of(n).stage for user in n.users)]
    urgent, senders = ancestors(sent), {timing_of(node).stage for node in sent}
    for node in backward:
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        if maker not in urgent and timing_of(node).stage in senders:
            amend(node, Timing, part="weights")
