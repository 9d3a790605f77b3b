"""What an operand of a mask's formula is known to hold: positions, one number, or a number for each diagonal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.instances import answer
from autopar.ir.kernels import own
from autopar.ir.nodes import ancestors, result_types, shape_of
from autopar.ir.records import type_of
from autopar.layout.sizes import Size, example
from autopar.trace import constants
from autopar.trace.masks import COPIES, dtype_of, is_matrix

aten = torch.ops.aten

POSITION_DTYPES = (torch.int32, torch.int64)
_CHEAP_ELEMENTS = 2**23
_LARGEST_POSITION = 2**29
"""No difference of two positions overflows."""
_MOST_BREAKS = 4
_SHIFTS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}


class Ramp(NamedTuple):
    """So many times the query's position, the key's and a number that is not known, plus `start`."""

    query: int
    key: int
    unknown: int
    start: int

    def plus(self, other: Ramp, sign: int) -> Ramp:
        return Ramp(*(mine + sign * its for mine, its in zip(self, other)))


class ByDistance(NamedTuple):
    """A function of `key - query`. It takes its next value at each of `breaks`."""

    breaks: Sequence[int]
    values: Tensor
    """With no dims, for an operand that has none."""


def by_distance(breaks: Sequence[int], values: Tensor) -> ByDistance:
    """Without the breaks at which nothing changes."""
    if not values.ndim:
        return ByDistance([], values)
    changes = (values[1:] != values[:-1]).nonzero().flatten().tolist()
    return ByDistance([breaks[at] for at in changes], values[[0, *(at + 1 for at in changes)]])


def known_operand(graph: ShardedGraph, node: fx.Node) -> Ramp | ByDistance | None:
    """Its ops are asked first, as that needs no guard, and then its values if it is a constant."""
    shape, dtype, source = shape_of(node), dtype_of(node), _before_views(node)
    if source.target in (aten.full.default, aten.scalar_tensor.default):
        value: Any = source.args[source.target is aten.full.default]
        if isinstance(value, Size):
            return Ramp(0, 0, 0, value) if dtype in POSITION_DTYPES and isinstance(value.example, int) else None  # type: ignore[arg-type]
        return ByDistance([], torch.full([1] if shape else [], value, dtype=dtype, device="cpu"))
    is_line = shape[:2] == (1, 1) and shape[2:].count(1) == 1
    if is_line and (start := first_position(node)) is not None:
        return Ramp(int(shape[2] != 1), int(shape[3] != 1), 0, start)
    varies = any(isinstance(size, Size) for size in shape)
    if (varies and is_matrix(node)) or not constants.is_constant(node) or not _is_cheap(node):
        return None
    found = answer(graph, [node], _from_values, graph.sizes is not None, says="a mask is made of positions")
    if found is None or isinstance(found, Ramp):
        return found
    breaks, values = found
    return ByDistance(breaks, torch.tensor(values if shape else values[0], dtype=dtype, device="cpu"))


def _from_values(graph: ShardedGraph, nodes: Sequence[fx.Node], sizes_vary: bool) -> Any:
    """Where sizes vary, only what is unlikely to change with them is an answer."""
    with torch_private.no_modes():
        values: Any = constants.evaluate(nodes[0], graph)
        values = values.cpu()[(None,) * (4 - values.ndim)]
        first = values[0, 0]
        start = first[0, 0].item()
        if not (values == first).all():
            return None
        if 1 not in first.shape:
            if not first[1:, 1:].equal(first[:-1, :-1]):
                return None
            found = by_distance(range(2 - len(first), first.shape[1]), torch.cat([first[1:, 0].flip(0), first[0]]))
            return (tuple(found.breaks), tuple(found.values.tolist())) if len(found.breaks) <= _MOST_BREAKS else None
        if sizes_vary and start not in (0, 1):
            return None
        if (first == first[0, 0]).all():
            return (), (start,)
        counts = (
            first.dtype in POSITION_DTYPES and abs(start) < _LARGEST_POSITION and first.flatten().diff().eq(1).all()
        )
        return Ramp(int(len(first) > 1), int(len(first) == 1), 0, start) if counts else None


def _is_cheap(node: fx.Node) -> bool:
    """A row may be made from a whole mask, as `mask.any(-1)` is. A literal exists already."""
    made = (each for each in ancestors([node]) if _before_views(each).op != "get_attr")
    return all(val is None or example(val.numel()) <= _CHEAP_ELEMENTS for each in made for val in result_types(each))


def _before_views(node: fx.Node) -> fx.Node:
    while node.target in (*COPIES, aten.reshape.default, aten.expand.default, aten.permute.default, aten.slice.Tensor):
        node = node.all_input_nodes[0]
    return node


def _long_dims(node: fx.Node) -> list[int]:
    return [size for size in shape_of(node) if size != 1]


def first_position(node: fx.Node) -> int | None:
    """If its ops show that it counts up in steps of 1 along its only dim: from where."""
    op: Any = node.target
    if torch_private.schema(op) is None or dtype_of(node) not in POSITION_DTYPES or len(_long_dims(node)) != 1:
        return None
    args: Any = torch_private.flat_arguments(op, node.args, node.kwargs)
    shift = None
    if op is aten.arange.default:
        return 0
    if op is aten.arange.start or (op is aten.arange.start_step and args[2] == 1):
        return args[0] if _is_position(args[0]) else None
    if op in (*COPIES, aten.reshape.default, aten.permute.default, aten.expand.default, aten._to_copy.default):
        shift = 0
    elif op in _SHIFTS and (found := before_shifts(node))[0] is not node:
        args, shift = found, found[1]
    elif op is aten.slice.Tensor and args[4] == 1 and (args[2] or 0) >= 0:
        shift = args[2] or 0
    start = None if shift is None else first_position(args[0])
    return None if start is None or shift is None else start + shift


def before_shifts(node: Any) -> tuple[fx.Node, int]:
    """The `x` and the `n` of `x + n`."""
    shift = 0
    while node.target in _SHIFTS and len(node.args) == 2 and not node.kwargs and _is_position(node.args[1]):
        node, shift = node.args[0], shift + _SHIFTS[node.target] * node.args[1]
    return node, shift


def _is_position(number: Any) -> bool:
    return type(example(number)) is int and abs(example(number)) < _LARGEST_POSITION


def same_elements(node: fx.Node) -> Any:
    """The `x` of [batch, length] or [1, length], if this is `x[:, None, :, None]` or `x[:, None, None, :]`."""
    shape = shape_of(node)
    if len(shape) != 4 or shape[1] != 1 or shape[2:].count(1) != 1:
        return None
    wanted = shape[0], shape[2] * shape[3]
    while node.target in (*COPIES, aten.reshape.default) and _long_dims(node.all_input_nodes[0]) == _long_dims(node):
        node = node.all_input_nodes[0]
        if shape_of(node) == wanted:
            return _before_rows(node)
    if node.target is own.index_along.default and shape_of(node.all_input_nodes[0]) == wanted:
        args: Any = node.args
        rows, positions, _ = args[2]
        if positions and (wanted[0] == 1 or 0 > positions > rows != 0) and _long_dims(args[0]) == _long_dims(node):
            return _before_rows(args[0])
    return None


def _before_rows(node: fx.Node) -> fx.Node:
    """Without a copy, or a repeat of one row."""
    while node.target in (*COPIES, aten.expand.default):
        source = node.all_input_nodes[0]
        if len(shape_of(source)) != 2 or shape_of(source)[1] != shape_of(node)[1]:
            break
        node = source
    return node


def packed_positions(left: Any, right: Any) -> fx.Node | None:
    """The `ids`, if these are a query's and a key's `(ids.diff(prepend=...) != 1).cumsum(-1)`, a document's number."""
    if not (isinstance(left, fx.Node) and isinstance(right, fx.Node)) or shape_of(left)[2:] == shape_of(right)[2:]:
        return None
    numbers: Any = same_elements(left)
    if numbers is None or numbers is not same_elements(right) or numbers.target is not aten.cumsum.default:
        return None
    is_new: Any
    is_new, dim = numbers.args[:2]
    if dim not in (1, -1) or dtype_of(numbers) not in POSITION_DTYPES:
        return None
    if is_new.target is not aten.ne.Scalar or is_new.args[1] != 1:
        return None
    steps = is_new.args[0]
    if steps.target is not aten.sub.Tensor or steps.kwargs or len(ends := steps.all_input_nodes) != 2:
        return None
    if any(end.target is not aten.slice.Tensor for end in ends):
        return None
    later, earlier = (torch_private.flat_arguments(end.target, end.args, {}) for end in ends)
    joined = later[0]
    are_neighbours = joined is earlier[0] and (later[2], earlier[2] or 0, later[4], earlier[4]) == (1, 0, 1, 1)
    if not are_neighbours or joined.target is not aten.cat.default or len(joined.args[0]) != 2:
        return None
    before, ids = joined.args[0]
    fits = shape_of(ids) == shape_of(ends[0]) == shape_of(ends[1]) and shape_of(before) == (shape_of(ids)[0], 1)
    is_along = all(dim in (1, -1) for dim in (later[1], earlier[1], *(joined.args[1:] or [0])))
    return _before_rows(ids) if fits and is_along and type_of(joined).dtype in POSITION_DTYPES else None
