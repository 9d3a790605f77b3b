"""Follows the dims of a value through the reshapes and permutations that `einsum` and `matmul` put around a product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from autopar.ir.nodes import shape_of

aten = torch.ops.aten

PERMUTATIONS = (aten.permute.default, aten.transpose.int, aten.t.default)
KEEP_ELEMENTS = (*PERMUTATIONS, aten.reshape.default, aten.clone.default)

DimGroups = list[list[int]]
"""For each dim of a view: the dims of another value that it runs over. Those of size 1 are left out."""


def order_of(view: fx.Node) -> list[int]:
    """The dim of its operand that each of its dims is."""
    order = list(range(len(shape_of(view))))
    given: Any = view.args
    if view.target is aten.permute.default:
        return [order[dim] for dim in given[1]]
    if view.target is aten.transpose.int and order:
        order[given[1]], order[given[2]] = order[given[2]], order[given[1]]
    return order[::-1] if view.target is aten.t.default else order


def own_dims(shape: Sequence[int]) -> DimGroups:
    return [[dim] if size != 1 else [] for dim, size in enumerate(shape)]


def dims_after(view: fx.Node, dims: DimGroups, sizes: Sequence[int]) -> DimGroups | None:
    """From those of the view's operand. `sizes` is the other value's shape."""
    if view.target is aten.reshape.default:
        return _regrouped(dims, sizes, shape_of(view))
    return [dims[dim] for dim in order_of(view)]


def dims_before(view: fx.Node, dims: DimGroups, sizes: Sequence[int]) -> DimGroups | None:
    """Those of the view's operand."""
    if view.target is aten.reshape.default:
        return _regrouped(dims, sizes, shape_of(view.all_input_nodes[0]))
    return [dims[order_of(view).index(dim)] for dim in range(len(dims))]


def _regrouped(dims: DimGroups, sizes: Sequence[int], shape: Sequence[int]) -> DimGroups | None:
    """After a reshape, unless it splits one of the other value's dims."""
    waiting, made = [each for dim in dims for each in dim], []
    for size in shape:
        taken: list[int] = []
        while math.prod(sizes[each] for each in taken) != size:
            if not waiting:
                return None
            taken.append(waiting.pop(0))
        made.append(taken)
    return made


def before_idle_views(value: fx.Node) -> fx.Node:
    """The first value with the same elements in the same order."""
    first, dims = value, own_dims(shape_of(value))
    while value.target in KEEP_ELEMENTS:
        earlier, source = dims_before(value, dims, shape_of(first)), value.all_input_nodes[0]
        if earlier is None and value is not first:
            break
        value, dims = source, earlier or []
        if (order := [each for dim in dims for each in dim]) == sorted(order):
            first, dims = value, own_dims(shape_of(value))
    return first
