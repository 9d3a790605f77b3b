"""Brings the ways in which a mixture of experts is written to one form."""

from __future__ import annotations

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph, operands, shape_of
from autopar.ir.kernels import own
from autopar.ir.records import type_of
from autopar.passes.experts.build import Builder
from autopar.passes.experts.indices import PERMUTATIONS, order_of
from autopar.passes.experts.lookups import Lookups
from autopar.passes.experts.sorts import remove_sorts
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
    for node in graph.calls(own.routed_mm.default) + graph.calls(own.routed_outer.default):
        for at, value in enumerate(operands(node)[:2]):
            node.update_arg(at, Builder(graph, node).reshape(_before_idle_views(value), shape_of(value)))
    rows = {shape_of(node)[0] for node in graph.calls(own.routed_mm.default)}
    for node in graph.calls(aten.clone.default):
        if _copies_tokens(node, rows):
            node.replace_all_uses_with(node.args[0])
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


def _before_idle_views(value: fx.Node) -> fx.Node:
    """The first value with the same elements in the same order. So forward and backward name the same rows alike."""
    while value.target in PERMUTATIONS or value.target is aten.reshape.default:
        source = value.all_input_nodes[0]
        if value.target in PERMUTATIONS:
            order = order_of(value)
            if source.target in PERMUTATIONS:
                source, order = source.all_input_nodes[0], [order_of(source)[dim] for dim in order]
            if (moved := [dim for dim in order if shape_of(source)[dim] != 1]) != sorted(moved):
                break
        value = source
    return value


def _copies_tokens(clone: fx.Node, rows: set[int]) -> bool:
    """As `repeat_interleave` does. The reshape after it copies anyway."""
    shape, is_merged = shape_of(clone), all(user.target is aten.reshape.default for user in clone.users)
    is_expanded = clone.all_input_nodes[0].target is aten.expand.default
    return is_expanded and is_merged and len(shape) == 3 and shape[0] * shape[1] in rows
