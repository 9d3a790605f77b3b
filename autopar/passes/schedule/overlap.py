"""Orders the step so that communication runs beside compute."""

from __future__ import annotations

import itertools

from torch import fx

from autopar.cost.work import product_flops
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, shape_of
from autopar.ir.reasons import GatherAgain
from autopar.ir.records import Placed, input_of, origin_of, placed, resharded, timing_of, turn_of
from autopar.ir.traits import is_collective, only_rearranges, traits
from autopar.passes.schedule.aliases import owner_of
from autopar.passes.schedule.buckets import fuse_buckets, near_end

_MOST_PUT_OFF = 4
"""Each product that is put off keeps its operands alive. An attention block has four."""


def overlap_collectives(graph: ShardedGraph) -> ShardedGraph:
    """Fuse the traffic of gradients and parameters into buckets; start each collective early and wait for it late.

    Expects reshards. Afterwards a collective is a start and a `wait`, with whatever does not need it in between.
    Nothing leaves its piece, but what the last microbatch starts is awaited after the loop.
    """
    _hoist_collectives(graph)
    graph.sort_pieces()
    _cover_waits(graph)
    _cover_repeated_gathers(graph)
    _insert_waits(graph, fuse_buckets(graph))
    graph.sort_pieces()
    return graph


def _hoist_collectives(graph: ShardedGraph) -> None:
    """Start a collective once its operand exists. A count over the batch, such as of labels, can go first of all."""
    from_batch: set[fx.Node] = set()
    for node in graph.fx.nodes:
        is_weight = node.op == "placeholder" and input_of(node).role != "batch"
        if not is_weight and from_batch.issuperset(node.all_input_nodes) and not traits(node).sink:
            from_batch.add(node)
    first: set[fx.Node] = set()
    for node in reversed(list(graph.fx.nodes)):
        if node in first or (node in from_batch and is_collective(node) and not shape_of(node)):
            first.update([node], node.all_input_nodes)
        elif is_collective(node):
            source = max(operands(node))
            if source.op == "call_function" and not is_collective(source) and _phase(source) == _phase(node):
                source.append(node)
    for node in sorted((node for node in first if node.op != "placeholder"), reverse=True):
        graph.placeholders[-1].append(node)


def _cover_waits(graph: ShardedGraph) -> None:
    """Compute the latest weights' gradients while backward waits for a collective, instead of before its start."""
    at_end, products = near_end(graph), list[fx.Node]()
    varying = graph.token_axes if graph.own_batch else set()
    for node in [node for node in graph.fx.nodes if _phase(node) == "backward"]:
        if node in at_end:
            products += [node] if product_flops(node) else []
        elif is_collective(node) and _is_worth_covering(node, varying):
            timing = timing_of(node)
            moved = [product for product in products[-_MOST_PUT_OFF:] if timing_of(product) == timing]
            for value in moved:
                moved += [user for user in value.users if user < node and user not in moved]
            for value in sorted(moved, reverse=True):
                node.append(value)
            products = []


def _is_worth_covering(collective: fx.Node, varying: set[int]) -> bool:
    """Wrapped data ranks must finish gradients in one order, but each has its own reshards on the `varying` axes."""
    if collective.target is ops.reshard:
        return turn_of(collective) is None and varying.isdisjoint(resharded(collective).step.axes)
    return collective.target in (ops.dispatch, ops.combine)


def _cover_repeated_gathers(graph: ShardedGraph) -> None:
    """Have a product run beside backward's own gather of an activation: mostly that of the input's gradient."""
    for gather in graph.calls(ops.reshard):
        if resharded(gather).step.reason != GatherAgain():
            continue
        views = [gather]
        for value in views:
            views += [user for user in value.users if only_rearranges(user) and not is_collective(user)]
        for view in reversed(views[1:]):  # Its wait goes before the first of them.
            if timing_of(first := min(view.users)) == timing_of(view):
                first.prepend(view)
        node, (shard,) = min(gather.users).prev, operands(gather)
        while node > shard and _phase(node) == "backward":
            if product_flops(node) and timing_of(node) == timing_of(gather):
                if node < gather:
                    node.prepend(gather)
                break
            node = node.prev


def _phase(node: fx.Node) -> str:
    return origin_of(node).phase


def _insert_waits(graph: ShardedGraph, deadlines: dict[fx.Node, fx.Node]) -> None:
    """Wait just before the first use, or before the collective's deadline if that comes sooner.

    A collective may read its operand until it is awaited, so one that reads state ends before any state changes.
    """
    changes = [node for node in graph.fx.nodes if node.target in (ops.update, ops.write)]
    for node in list(graph.fx.nodes):
        if is_collective(node):
            due = [*node.users, deadlines.get(node, graph.output)]
            if _phase(node) != "update" and any(owner_of(value).op == "placeholder" for value in operands(node)):
                due += itertools.islice((change for change in changes if change > node), 1)
            with graph.fx.inserting_before(min(due)):
                records = timing_of(node).awaited(), Placed(placed(node).layout, ())
                waited = graph.add_beside(node, ops.wait, (node,), *records)
            node.replace_all_uses_with(waited, lambda user: user.target is not ops.wait)
