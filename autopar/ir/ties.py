"""Finds the values whose last bits decide a comparison, so that other code must not compute them again."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch
from torch import Tensor, fx

from autopar.ir import ops
from autopar.ir.records import val_of
from autopar.ir.traits import is_view
from autopar.rank.shards import take

aten = torch.ops.aten

_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_STEPS = {aten.sign, aten.sgn, aten.threshold_backward, aten.hardtanh_backward, aten.leaky_relu_backward}
"""Each compares its last tensor with a number."""
_RELATIONS = {aten.sub, aten.div}
_EXACT = {aten._to_copy, aten.clone, aten.abs, aten.neg, aten.relu, operator.getitem, ops.mark, take}


def compared_values(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The ops that last rounded what is compared with another tensor, as in `x == x.amax()` or `relu(x - kth)`.

    Such a tie is no accident, and a copy of `x` that is rounded another way would miss it.
    """
    waiting: list[fx.Node] = []
    for node in nodes:
        if _kind(node) in _COMPARISONS | _STEPS and (floats := _floats(node)):
            is_pair = _kind(node) in _COMPARISONS and len(floats) == 2
            waiting += floats if is_pair else filter(_relates, [_rounded_by(floats[-1])])
    found = set[fx.Node]()
    while waiting:
        if (value := _rounded_by(waiting.pop())) not in found:
            found.add(value)
            waiting += _floats(value) if _relates(value) else []
    return found


def _rounded_by(value: fx.Node) -> fx.Node:
    while is_view(value) or _kind(value) in _EXACT:
        value = value.all_input_nodes[0]
    return value


def _relates(node: fx.Node) -> bool:
    return _kind(node) in _RELATIONS and len(_floats(node)) == 2


def _floats(node: fx.Node) -> list[fx.Node]:
    vals = ((arg, val_of(arg)) for arg in node.args if isinstance(arg, fx.Node))
    return [arg for arg, val in vals if isinstance(val, Tensor) and val.is_floating_point()]


def _kind(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", node.target)
