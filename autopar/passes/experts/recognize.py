"""Brings the ways in which a mixture of experts is written to one form."""

from __future__ import annotations

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph, shape_of
from autopar.ir.kernels import own
from autopar.ir.records import type_of
from autopar.passes.experts.build import Builder
from autopar.passes.experts.flatten import flatten_rows
from autopar.passes.experts.lookups import Lookups
from autopar.passes.experts.sorts import remove_sorts
from autopar.passes.experts.views import PERMUTATIONS, order_of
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
