"""Makes, of a backward from all results, the one from those that get a gradient."""

from __future__ import annotations

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import descendants, operands, same_type, shape_of
from autopar.ir.records import input_of, type_of

aten = torch.ops.aten


def prune_backward(graph: ShardedGraph) -> ShardedGraph:
    """Drop what only the gradients of other results lead to, without tracing the user's code again.

    Expects the trace. Afterwards a weight that backward does not reach has no gradient, as on one device:
        like(add(from_loss, from_logits), w)   becomes   like(from_loss, w)
    """
    if graph.ending is None:
        return graph
    placeholders = {input_of(node): node for node in graph.inputs("incoming")}
    kept = {index: each for index, each in graph.incoming.items() if index in graph.ending.results}
    absent = [placeholders[each] for index, each in graph.incoming.items() if index not in kept]
    dead = descendants(absent) - descendants(placeholders[each] for each in kept.values()) - {graph.output}
    results, gradients, written = graph.outputs
    graph.incoming, graph.unreached = kept, frozenset(index for index, each in enumerate(results) if each in dead)
    graph.gradient_names = [name for name, grad in zip(graph.gradient_names, gradients) if grad not in dead]
    graph.output.args = ((results, [grad for grad in gradients if grad not in dead], written),)
    for node in graph.calls(ops.write):
        if node in dead:
            graph.fx.erase_node(node)
    states = {input_of(node): node for node in graph.placeholders}
    for described, mark in zip(graph.written, written):
        if mark in dead:
            mark.update_arg(0, states[described])
    dead.difference_update(results, written)
    for node in [node for node in graph.fx.nodes if node not in dead and not dead.isdisjoint(node.all_input_nodes)]:
        _do_without(graph, node, dead)
    graph.remove_unused()
    for node in absent:
        graph.fx.erase_node(node)
    return graph


def _do_without(graph: ShardedGraph, node: fx.Node, dead: set[fx.Node]) -> None:
    live = [value for value in operands(node) if value not in dead]
    if node.target is aten.add.Tensor and not node.kwargs and len(live) == 1 and same_type(live[0], node):
        node.replace_all_uses_with(live[0])
        return
    for value in [value for value in node.all_input_nodes if value in dead]:
        with graph.fx.inserting_before(node):
            zeros = graph.add_beside(value, aten.full.default, (list(shape_of(value)), 0))
        zeros.kwargs = {"dtype": type_of(value).dtype, "device": graph.device}
        node.replace_input_with(value, zeros)
