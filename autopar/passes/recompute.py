"""Computes a marked region's values again in backward, so that forward need not keep them."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from autopar.ir.graph import ShardedGraph, operands, set_operands


def recompute(graph: ShardedGraph) -> ShardedGraph:
    """Give each region's backward its own copies of the region's forward ops, made just before they are needed.

    Expects choices, which the copies keep. Afterwards only a region's inputs live from forward to backward. A copy of
    a random draw has the same key and number, and so the same values; a buffer is still updated once.
    """
    copies: dict[fx.Node, fx.Node] = {}
    for node in list(graph.fx.nodes):
        origin = node.meta["origin"]
        if origin.phase != "backward" or not origin.region:
            continue
        missing, waiting = set(), node.all_input_nodes
        while waiting:
            value = waiting.pop()
            made = value.meta["origin"]
            inside = value.op == "call_function" and (made.phase, made.region) == ("forward", origin.region)
            if inside and value not in copies and value not in missing:
                missing.add(value)
                waiting += value.all_input_nodes

        def own(value: fx.Node, region: int = origin.region) -> fx.Node:
            return copies.get(value, value) if value.meta["origin"].region == region else value

        with graph.fx.inserting_before(node):
            for value in sorted(missing):
                copies[value] = graph.fx.node_copy(value, own)
                copies[value].meta["origin"] = replace(value.meta["origin"], phase="backward", again=True)
        set_operands(node, map(own, operands(node)))
    graph.remove_unused()
    return graph
