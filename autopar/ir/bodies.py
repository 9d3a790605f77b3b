"""Which ops make up each loop within the microbatches'."""

from __future__ import annotations

from torch.fx import Node

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, varies
from autopar.ir.records import carried_on


def inner_bodies(graph: ShardedGraph, axis: int) -> list[list[Node]]:
    """The ops of each loop on a time axis after the microbatches', with those of the loops within. Expects totals."""

    def neighbours(node: Node) -> list[Node]:
        near = (*node.all_input_nodes, *node.users)
        return [each for each in near if any(varies(each, inner) for inner in axes)]

    axes, bodies, seen = range(axis, graph.time_axes.stop), [], set[Node]()
    for node in graph.calls(ops.accumulate):
        if carried_on(node) == axis and node not in seen:
            bodies.append(sorted(ancestors([node], neighbours)))
            seen.update(bodies[-1])
    return sorted(bodies)


def bodies_with_totals(graph: ShardedGraph) -> list[list[Node]]:
    """Of the inner loops on all axes, each in order."""
    bodies = (body for axis in graph.time_axes[1:] for body in inner_bodies(graph, axis))
    return [sorted({*body, *(user for node in body for user in node.users)}) for body in bodies]


def ends_microbatches(graph: ShardedGraph, node: Node) -> bool:
    return node.target is ops.total and carried_on(node) == graph.time_axis
