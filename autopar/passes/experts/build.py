"""Makes the few ops that the rewrites of this folder need, beside the op that they replace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import shape_of
from autopar.ir.records import origin_of, type_of
from autopar.ir.types import tensor_type

aten = torch.ops.aten


class Builder:
    """Adds ops just before `place`, with its origin. It leaves ops that change nothing to `simplify_ops`."""

    def __init__(self, graph: ShardedGraph, place: fx.Node) -> None:
        self._graph, self._place = graph, place

    def op(self, target: Any, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype | None = None) -> fx.Node:
        """By default its dtype is the first argument's."""
        made = tensor_type(tuple(shape), dtype or type_of(args[0]).dtype)
        with self._graph.fx.inserting_before(self._place):
            return self._graph.add(target, args, made, origin_of(self._place))

    def arange(self, count: int) -> fx.Node:
        made = self.op(aten.arange.default, (count,), (count,), torch.int64)
        made.kwargs = {"device": self._graph.device}
        return made

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        if type_of(x).dtype == dtype:
            return x
        made = self.op(aten._to_copy.default, (x,), shape_of(x), dtype)
        made.kwargs = {"dtype": dtype}
        return made

    def reshape(self, x: fx.Node, shape: Sequence[int]) -> fx.Node:
        return x if shape_of(x) == tuple(shape) else self.op(aten.reshape.default, (x, list(shape)), shape)

    def expand(self, x: fx.Node, shape: Sequence[int]) -> fx.Node:
        return x if shape_of(x) == tuple(shape) else self.op(aten.expand.default, (x, list(shape)), shape)

    def permute(self, x: fx.Node, order: Sequence[int]) -> fx.Node:
        if list(order) == sorted(order):
            return x
        return self.op(aten.permute.default, (x, list(order)), [shape_of(x)[dim] for dim in order])

    def transposed(self, table: fx.Node) -> fx.Node:
        experts, rows, columns = shape_of(table)
        return self.op(aten.transpose.int, (table, 1, 2), (experts, columns, rows))

    def sum(self, x: fx.Node, dims: Sequence[int]) -> fx.Node:
        shape = [size for dim, size in enumerate(shape_of(x)) if dim not in dims]
        return (
            self.cast(self.op(aten.sum.dim_IntList, (x, list(dims)), shape, _summed(x)), type_of(x).dtype)
            if dims
            else x
        )

    def added(self, base: fx.Node, term: fx.Node) -> fx.Node:
        return term if is_filled(base, 0) else self.op(aten.add.Tensor, (base, term), shape_of(base))


def _summed(x: fx.Node) -> torch.dtype:
    dtype = type_of(x).dtype
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.int64


def is_filled(value: Any, number: int) -> bool:
    """Whether every element is this number."""
    while isinstance(value, fx.Node) and value.target in _KEEP_A_FILLING:
        value = value.args[0]
    if isinstance(value, fx.Node) and value.target is aten.full.default:
        value = value.args[1]
    return type(value) in (int, float, bool) and value == number


_KEEP_A_FILLING = (aten.reshape.default, aten.expand.default, aten.clone.default, aten._to_copy.default)
