"""Turns each op's choices into the layouts of its operands and results."""

from __future__ import annotations

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph, results


def partition(graph: ShardedGraph) -> ShardedGraph:
    """Put every op in its local form.

    Expects choices. Afterwards every value has a layout, and every op lists the layouts that it needs:
        mm(x, w) cut on k   needs   x: [8, 32@tp] and w: [32@tp, 16],   and gives   [8, 16] sum@tp
    """
    for node in graph.ops():
        if ops.is_sink(node):
            node.meta["needs"] = []
            continue
        by_axis = [node.meta["facts"].placements(choice) for choice in node.meta["choices"]]
        node.meta["needs"] = list(zip(*(needs for needs, _ in by_axis)))
        for position, value in results(node):
            value.meta["layout"] = tuple(made[position] for _, made in by_axis)
    return graph
