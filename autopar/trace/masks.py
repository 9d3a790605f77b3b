"""Proves from the graph that a mask is the same along each diagonal, and finds its value on each.

A mask that is made of positions, as `keys <= queries[:, None]` is, never has to exist for this. Rows and columns of
constants are computed and looked at; each op on a whole matrix is done on its first column and row alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir.graph import ShardedGraph, ancestors, result_types, shape_of
from autopar.ir.records import type_of
from autopar.ir.traits import op_traits
from autopar.rules.lookup import rule_for
from autopar.rules.pointwise import pointwise
from autopar.trace import constants

aten = torch.ops.aten

Size = tuple[int, int]
"""The numbers of queries and keys."""

_COMPARISONS = {packet.Tensor for packet in (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne)}
_VIEWS = {aten.alias.default, aten.expand.default, aten.reshape.default, aten.slice.Tensor, aten.select.int}
_CHEAP_ELEMENTS = 2**23
_LARGEST_POSITION = 2**30
"""No difference of two positions overflows."""


@dataclass(frozen=True)
class _Diagonals:
    """Every matrix of a tensor, broadcast to the mask's size."""

    starts: Tensor
    """The first element of each diagonal: up the first column, and then along the first row."""
    step: int = 0
    """What is added from one element of a diagonal to the next. Only positions have one."""


class Masks:
    """What is known of a graph's masks. Layers share theirs."""

    def __init__(self, graph: ShardedGraph) -> None:
        self._graph = graph
        self._known: dict[tuple[fx.Node, Size], _Diagonals | None] = {}

    def diagonals(self, mask: fx.Node, size: Size) -> Tensor | None:
        """The value on each diagonal, from the lowest; None where that cannot be proved to be all there is to it."""
        if not constants.is_constant(mask):
            return None
        with torch_private.no_modes():
            found = self._of(mask, size)
        return None if found is None or found.step else found.starts

    def _of(self, node: fx.Node, size: Size) -> _Diagonals | None:
        if (node, size) not in self._known:
            self._known[node, size] = self._derive(node, size) if type_of(node).numel() else None
        return self._known[node, size]

    def _derive(self, node: fx.Node, size: Size) -> _Diagonals | None:
        op: Any = node.target
        if op is aten.full.default:
            return _from_values(op([], *node.args[1:], **_on_host(node.kwargs)), size)
        if node.op == "get_attr" or (1 in _matrix(node) and _is_cheap(node)):
            return _from_values(constants.evaluate(node, self._graph), size)  # type: ignore[arg-type]
        if op in _VIEWS and _keeps_matrices(node):
            return self._of(node.all_input_nodes[0], size)
        if op is aten.slice.Tensor and _matrix(node) == size:
            return self._cropped(node, size)
        if _swaps_matrix_dims(node):
            found = self._of(node.all_input_nodes[0], (size[1], size[0]))
            return found and _Diagonals(found.starts.flip(0), found.step)
        is_pointwise = op_traits(op).pointwise or rule_for(op) is pointwise
        return self._pointwise(node, size) if is_pointwise or op is aten._to_copy.default else None

    def _cropped(self, node: fx.Node, size: Size) -> _Diagonals | None:
        source, dim, start, stop, step = torch_private.flat_arguments(node.target, node.args, {})
        found, shape = self._of(source, _matrix(source)), shape_of(source)
        if found is None or found.step or step != 1:
            return None
        start, stop, _ = slice(start, stop).indices(shape[dim])
        lowest = start if dim % len(shape) == len(shape) - 1 else shape[dim] - stop
        return _Diagonals(found.starts[lowest : lowest + sum(size) - 1])

    def _pointwise(self, node: fx.Node, size: Size) -> _Diagonals | None:
        known = {value: found for value in node.all_input_nodes if (found := self._of(value, size))}
        if len(known) < len(node.all_input_nodes):
            return None
        if any(found.step for found in known.values()):
            # Two positions advance together, so their difference stays.
            relates = node.target in _COMPARISONS or (node.target is aten.sub.Tensor and not node.kwargs)
            if not (relates and all(isinstance(arg, fx.Node) and known[arg].step for arg in node.args)):
                return None

        def starts(value: fx.Node) -> Tensor:
            """A tensor with no dims has less say in the result's dtype."""
            return known[value].starts if shape_of(value) else known[value].starts[0]

        op: Any = node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), starts)
        return _Diagonals(op(*args, **_on_host(kwargs)).expand(sum(size) - 1))


def _on_host(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: "cpu" if name == "device" else value for name, value in options.items() if name != "memory_format"}


def _from_values(values: Tensor, size: Size) -> _Diagonals | None:
    values = torch.atleast_2d(values.cpu())
    first = values[(0,) * (values.ndim - 2)]
    if not (values == first).all():
        return None
    later = first[tuple(slice(1 if count > 1 else 0, None) for count in first.shape)]
    earlier = first[: len(later), : later.shape[1]]
    step = 0 if later.equal(earlier) else 1
    if step:
        is_position = first.dtype in (torch.int32, torch.int64) and first.double().abs().max() < _LARGEST_POSITION
        if not (is_position and (later - earlier == 1).all()):
            return None
    matrix = first.expand(size)
    return _Diagonals(torch.cat([matrix[1:, 0].flip(0), matrix[0]]), step)


def _matrix(node: fx.Node) -> Size:
    *_, rows, columns = 1, 1, *shape_of(node)
    return rows, columns


def _is_cheap(node: fx.Node) -> bool:
    """A row may be made from a whole mask, as `mask.any(-1)` is."""
    most = max(_CHEAP_ELEMENTS, 2 * type_of(node).numel())
    return all(val is None or val.numel() <= most for each in ancestors([node]) for val in result_types(each))


def _keeps_matrices(node: fx.Node) -> bool:
    """Whether a view only repeats, regroups or picks whole matrices."""
    source, args = node.all_input_nodes[0], cast(Any, node.args)
    if node.target is aten.select.int and args[1] % (rank := len(shape_of(source))) >= rank - 2:
        return False
    return node.target is aten.expand.default or _matrix(node) == _matrix(source)


def _swaps_matrix_dims(node: fx.Node) -> bool:
    rank, dims = len(shape_of(node)), cast(Any, node.args[1:]) or (0, 1)
    swaps = node.target in (aten.t.default, aten.transpose.int) and rank > 1
    return swaps and {dim % rank for dim in dims} == {rank - 2, rank - 1}
