"""Runs every microbatch's forward first, where their backward needs a total over the batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import fx

from autopar.ir import ops
from autopar.ir.bodies import bodies_with_totals, ends_microbatches
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, copy_node
from autopar.ir.records import Timing, amend, attach, origin_of, timing_of
from autopar.ir.traits import is_collective, traits


def insert_sweep(graph: ShardedGraph) -> ShardedGraph:
    """Give the totals that microbatches wait for a sweep of their own: a copy of the forward ops that lead to them.

    Expects parts, and no such total that needs another. Afterwards what the sweep does not need runs "between"
    it and the rest of the loop. A copy of a random draw has the same values, and state is written once:
        mul(h, total(accumulate(sum(h))))   becomes   sweep: accumulate(sum(h'));  between: t = total;  mul(h, t)
    GPipe holds all microbatches anyway, so there the sweep is forward itself, as far as that needs no total.
    """
    in_loop = {node for node in graph.fx.nodes if timing_of(node).repeats}
    totals = {node for node in graph.calls(ops.total) if ends_microbatches(graph, node)}
    if not (early := totals & ancestors(in_loop)):
        return graph
    walk = _Walks(graph)
    waiting = walk.down(early)
    swept = ancestors(early) & in_loop
    assert swept.isdisjoint(waiting), "a total of the sweep needs another"
    moved = set()
    if graph.keeps_sweep:
        moved = in_loop - walk.down([*early, *(node for node in in_loop if timing_of(node).part != "forward")])
    late = walk.down([*(totals - early), *filter(_ends_step, graph.fx.nodes)])
    first = walk.up(swept | moved) | in_loop | early
    for node in walk.up([*in_loop, *(waiting - late)]) - first - set(graph.placeholders):
        amend(node, Timing, part="between")
    for node in moved:
        amend(node, Timing, part="sweep")
    _copy_into_sweep(graph, swept - moved, early)
    graph.remove_unused()
    return graph


class _Walks:
    """Through the graph, with each inner loop as one op."""

    def __init__(self, graph: ShardedGraph) -> None:
        self._bodies = {node: body for body in bodies_with_totals(graph) for node in body}

    def up(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        return self._walk(nodes, lambda node: node.all_input_nodes)

    def down(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        return self._walk(nodes, lambda node: node.users)

    def _walk(self, nodes: Iterable[fx.Node], step: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
        return ancestors(nodes, lambda node: [*step(node), *self._bodies.get(node, ())])


def _ends_step(node: fx.Node) -> bool:
    """Whether it hands something over, or reduces it for that, and so is best done with the others of its kind."""
    if is_collective(node):
        return all(map(_ends_step, node.users))
    is_result = node.target is ops.mark and any(user.op == "output" for user in node.users)
    return is_result or traits(node).sink or node.target in (ops.like, ops.share) or origin_of(node).phase == "update"


def _copy_into_sweep(graph: ShardedGraph, nodes: set[fx.Node], early: set[fx.Node]) -> None:
    copies: dict[fx.Node, fx.Node] = {}
    for node in sorted(nodes):
        with graph.fx.inserting_after(node):
            copies[node] = copy_node(graph.fx, node, lambda value: copies.get(value, value))
        attach(copies[node], replace(timing_of(node), part="sweep"))
    for total in early:
        (running,) = total.all_input_nodes
        total.replace_input_with(running, copies.get(running, running))
