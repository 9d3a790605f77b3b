"""Removes what the trace left that computes nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import same_type, shape_of
from autopar.ir.records import detach, type_of, val_of
from autopar.ir.traits import op_traits
from autopar.rank import kernels
from autopar.rules.facts import Facts

aten = torch.ops.aten

_IDENTITY_IF_SAME_TYPE = {
    aten.alias.default,
    aten.reshape.default,
    aten.expand.default,
    aten.slice.Tensor,
    aten.slice_backward.default,
    aten._to_copy.default,
}
_IDENTITY_WITH_ONE = {aten.pow.Tensor_Scalar, aten.mul.Tensor, aten.mul.Scalar}
"""The gradient of a square, as in every RMS norm, has a power of 1."""
_OWN_INVERSES = {aten.t.default, aten.transpose.int}
_DEFAULT_OPTIONS = {"layout": torch.strided, "pin_memory": False, "non_blocking": False, "dtype": None}


def simplify_ops(graph: ShardedGraph) -> ShardedGraph:
    """Drop unused values, ops that change nothing, and repeats of a computation.

    Expects no layouts yet. Afterwards q, k and v share one view of their input, so that one reshard serves all three:
        mm(t(t(w)), reshape(reshape(x)))   becomes   mm(w, reshape(x))
    """
    graph.remove_unused()
    computed: dict[Any, fx.Node] = {}
    for node in graph.fx.nodes:
        if node.op != "call_function":
            continue
        if not _DEFAULT_OPTIONS.keys().isdisjoint(node.kwargs):
            node.kwargs = {key: v for key, v in node.kwargs.items() if _DEFAULT_OPTIONS.get(key, ...) is not v}
        same = _folded(node)
        # A tensor made from sizes alone is cheap, and each use may want it in another layout. Sharing it would also
        # tie dims that only happen to be equally long, such as the batch's and a weight's.
        is_filled = node.target is aten.expand.default and not shape_of(node.all_input_nodes[0])
        shared = (node.all_input_nodes and not is_filled) or getattr(val_of(node), "ndim", 1) == 0
        if same is node and shared and not _is_impure(node):
            same = computed.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if same is not node:
            node.replace_all_uses_with(same)
    graph.remove_unused()
    return graph


def _is_impure(node: fx.Node) -> bool:
    """An op that writes its arguments is itself an argument, of `on_copies`."""
    called: Any = node.args[0] if node.target is kernels.on_copies else node.target
    return op_traits(called).impure


def _folded(node: fx.Node) -> fx.Node:
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node):
        return node
    if node.target is source.target and node.target in _OWN_INVERSES and node.args[1:] == source.args[1:]:
        return source.all_input_nodes[0]
    if node.target is source.target is aten.reshape.default:
        source = source.all_input_nodes[0]
        node.update_arg(0, source)
        detach(node, Facts)
    is_by_one = node.target in _IDENTITY_WITH_ONE and type(node.args[1]) in (int, float) and node.args[1] == 1
    is_identity = node.target in _IDENTITY_IF_SAME_TYPE or (is_by_one and not type_of(node).is_complex())
    return source if is_identity and same_type(source, node) else node
