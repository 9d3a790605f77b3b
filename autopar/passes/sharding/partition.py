"""Turns each op's choices into the layouts of its operands and results."""

from __future__ import annotations

from autopar.ir.graph import ShardedGraph, results
from autopar.ir.records import NO_VALUE, Placed, attach, completed
from autopar.ir.traits import traits
from autopar.rules.facts import facts_of


def partition_ops(graph: ShardedGraph) -> ShardedGraph:
    """Put every op in its local form.

    Expects choices. Afterwards every value has a layout, and every op lists the layouts that it needs:
        mm(x, w) cut on k   needs   x: [8, 32@tp] and w: [32@tp, 16],   and gives   [8, 16] sum@tp
    """
    for node in graph.ops():
        if traits(node).sink:
            attach(node, NO_VALUE)
            continue
        by_axis = [facts_of(node).placements(choice) for choice in completed(node).choices]
        needs = tuple(zip(*(needed for needed, _ in by_axis)))
        attach(node, Placed((), needs))
        for position, value in results(node):
            layout = tuple(made[position] for _, made in by_axis)
            attach(value, Placed(layout, needs if value is node else ()))
    return graph
