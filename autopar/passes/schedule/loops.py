"""Makes the loops of a step explicit: the one over microbatches, and any within it."""

from __future__ import annotations

import itertools

import networkx as nx
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph, varies
from autopar.ir.records import NO_VALUE, Loop, Origin, Timing, amend, timing_of


def insert_loops(graph: ShardedGraph) -> ShardedGraph:
    """Put a `loop` op before each body, and make the body one run of ops.

    Expects totals in place of collectives on the time axes, and pieces. Afterwards each op's timing names the innermost
    loop that it is in. On a time axis after the microbatches', each connected region that is cut gets a loop:
        total(accumulate(sum(slice@block(x))))   becomes   loop: accumulate(sum(slice@block(x)));  total(...)
    """
    numbers = itertools.count()
    for axis in graph.time_axes:
        bodies = _microbatch_body(graph) if axis == graph.time_axis else _connected_bodies(graph, axis)
        for body in bodies:
            timing = timing_of(body[0]) if axis > graph.time_axis else Timing()
            loop = Loop(axis, graph.axes.shape[axis], next(numbers), timing.loop)
            with graph.fx.inserting_before(body[0]):
                graph.add(ops.loop, (loop.trips,), None, Origin(), timing, NO_VALUE, loop)
            for node in body:
                amend(node, Timing, loop=loop)
    return graph


def _microbatch_body(graph: ShardedGraph) -> list[list[fx.Node]]:
    body = [node for node in graph.fx.nodes if timing_of(node).part not in ("before", "after")]
    return [body] if body else []


def _connected_bodies(graph: ShardedGraph, axis: int) -> list[list[fx.Node]]:
    """Also reorders the graph, as little as it can, so that nothing else stands between the ops of a body."""
    cut, inner = nx.Graph(), range(axis, graph.time_axes.stop)
    cut.add_nodes_from(node for node in graph.fx.nodes if any(varies(node, each) for each in inner))
    cut.add_edges_from([(value, node) for node in cut for value in node.all_input_nodes if value in cut])
    regions = nx.connected_components(cut)
    bodies = {min(nodes): sorted(nodes) for nodes in regions if any(varies(node, axis) for node in nodes)}
    first = {node: head for head, body in bodies.items() for node in body}
    order = nx.DiGraph()
    for node in graph.fx.nodes:
        order.add_node(unit := first.get(node, node))
        order.add_edges_from((source, unit) for v in node.all_input_nodes if (source := first.get(v, v)) is not unit)
    assert nx.is_directed_acyclic_graph(order), "the body of a loop needs one of its own totals"
    for unit in list(nx.lexicographical_topological_sort(order))[:-1]:
        for node in bodies.get(unit, [unit]):
            graph.output.prepend(node)
    return sorted(bodies.values())
