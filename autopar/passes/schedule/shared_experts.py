"""Finds work for a rank while its tokens are on their way to the experts."""

from __future__ import annotations

from collections.abc import Callable

from torch import fx

from autopar.cost.work import product_flops
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.layers import layer_of
from autopar.ir.nodes import ancestors
from autopar.ir.records import choices_of, origin_of, timing_of
from autopar.ir.traits import is_collective
from autopar.passes.schedule.buckets import near_end


def cover_dispatches(graph: ShardedGraph) -> ShardedGraph:
    """Put the products of a layer that have nothing to do with its experts, as a shared expert's, behind the dispatch.

    Expects routed rows. Afterwards they stand between that and its first reader, where its wait will be.
    """
    dispatches = list(filter(is_collective, graph.calls(ops.dispatch)))
    settled = near_end(graph) if dispatches else set()
    for start in dispatches:
        moved = _cover(graph, start, settled)
        for node in sorted(moved, reverse=True):
            start.append(node)
        settled |= moved
    return graph


def _cover(graph: ShardedGraph, start: fx.Node, settled: set[fx.Node]) -> set[fx.Node]:
    """The products, with what reads the earlier ones and what the later ones read."""
    earlier, later = _window(start, lambda node: node.prev), _window(start, lambda node: node.next)
    needed = ancestors([start], lambda node: earlier.intersection(node.all_input_nodes))
    waiting = ancestors([start], lambda node: later.intersection(node.users))
    free = {node for node in (earlier | later) - needed - waiting if node not in settled and _fits(graph, node, start)}
    put_off = ancestors(free & earlier, lambda node: earlier.intersection(node.users))
    return put_off | ancestors(free & later, lambda node: later.intersection(node.all_input_nodes))


def _window(start: fx.Node, neighbour: Callable[[fx.Node], fx.Node]) -> set[fx.Node]:
    """The ops on one side, as far as another phase or another layer's rows."""
    found, node = set(), neighbour(start)
    while node.op in ("call_function", "get_attr") and origin_of(node).phase == origin_of(start).phase:
        if node.target in (ops.dispatch, ops.combine) and node.args[1] is not start.args[1]:
            break
        found.add(node)
        node = neighbour(node)
    return found


def _fits(graph: ShardedGraph, node: fx.Node, start: fx.Node) -> bool:
    is_near = timing_of(node) == timing_of(start) and layer_of(origin_of(node).module) == layer_of(
        origin_of(start).module
    )
    return is_near and bool(product_flops(node)) and not any(choices_of(node)[graph.time_axis + 1 :])
