"""Brings the ways in which a mixture of experts is written to one form."""

from __future__ import annotations

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.nodes import operands, same_type, shape_of
from autopar.ir.records import type_of
from autopar.passes.experts.build import Builder
from autopar.passes.experts.flatten import flatten_rows
from autopar.passes.experts.lookups import Lookups
from autopar.passes.experts.sorts import remove_sorts
from autopar.passes.experts.views import PERMUTATIONS, before_idle_views, order_of
from autopar.passes.simplify import simplify_ops

aten = torch.ops.aten


def recognize_experts(graph: ShardedGraph) -> ShardedGraph:
    """Write each layer of experts as routed ops on the tokens in their own order, so that they are cut as any rows are.

    Expects no layouts yet. Afterwards the routed ops of a layer, forward and backward, share one node for their ids:
        index_copy(order, routed_mm(index(x, order), w, sorted_ids))   becomes   routed_mm(x, w, ids)
        bmm(x, index(w, ids))                                          becomes   routed_mm(x, w, ids)
    """
    lookups, is_grouped = Lookups(graph), graph.calls(own.routed_mm.default) or graph.calls(own.routed_outer.default)
    if is_grouped:
        remove_sorts(graph)
        simplify_ops(graph)
    if not lookups.make_products() and not is_grouped:
        return graph
    lookups.make_rows()
    lookups.make_gradients()
    simplify_ops(graph)
    for node in graph.calls(own.routed_outer.default):
        _swap_if_transposed(graph, node)
    for node in sorted(graph.calls(aten.add.Tensor)):
        _add_rows_first(graph, node)
    flatten_rows(graph)
    return simplify_ops(graph)


def _swaps_last_dims(node: fx.Node) -> bool:
    return node.target in PERMUTATIONS and order_of(node) == [0, 2, 1]


def _swap_if_transposed(graph: ShardedGraph, outer: fx.Node) -> None:
    """So a weight's gradient is made in the order in which the weight is stored."""
    value = outer
    while len(value.users) == 1:
        (user,) = value.users
        if _swaps_last_dims(user):
            build, (a, b, *rest) = Builder(graph, outer), outer.args
            swapped = build.op(own.routed_outer.default, (b, a, *rest), shape_of(user))
            user.replace_all_uses_with(made := Builder(graph, user).cast(swapped, type_of(user).dtype))
            graph.fx.erase_node(user)
            return _swap_if_transposed(graph, swapped) if made is swapped else None
        if user.target is not aten._to_copy.default or value is not outer:
            return None
        value = user
    return None


def _add_rows_first(graph: ShardedGraph, add: fx.Node) -> None:
    """A token's gradients from a gate's and an up projection then come back from their experts as one:

    (other + sum(routed_mm(a))) + sum(routed_mm(b))   becomes   other + sum(routed_mm(a) + routed_mm(b))
    """
    if not _adds_equals(add):
        return
    left, right = operands(add)
    other, left = operands(left) if _adds_equals(left) and len(left.users) == 1 else (None, left)
    first, second = sums = before_idle_views(left), before_idle_views(right)
    if any(each.target is not aten.sum.dim_IntList or each.kwargs or len(each.users) > 1 for each in sums):
        return
    (a,), (b,) = operands(first), operands(second)
    products = before_idle_views(a), before_idle_views(b)
    if any(each.target is not own.routed_mm.default for each in products) or not same_type(*products):
        return
    if products[0].args[2] is products[1].args[2] and same_type(a, b) and first.args[1:] == second.args[1:]:
        build = Builder(graph, add)
        rows = build.reshape(build.added(*products), shape_of(a))
        total = build.reshape(build.op(first.target, (rows, *first.args[1:]), shape_of(first)), shape_of(add))
        add.replace_all_uses_with(build.added(other, total) if other else total)


def _adds_equals(node: fx.Node) -> bool:
    is_plain = node.target is aten.add.Tensor and not node.kwargs
    return is_plain and [same_type(value, node) for value in operands(node)] == [True, True]
