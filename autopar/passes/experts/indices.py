"""One description for the many ways to read or write rows by an index, and for indices that only count."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar.ir.bounds import is_below
from autopar.ir.nodes import named_arguments, shape_of
from autopar.ir.records import type_of
from autopar.layout.sizes import Size

aten = torch.ops.aten

_WIDE = (torch.int64, torch.int32)
EXACT = (*_WIDE, torch.float64, torch.float32)


class RowAccess(NamedTuple):
    """`table[rows]`, or with `values`: `table[rows] = values`, or `+=` if it `adds`."""

    table: fx.Node | None
    """None: zeros."""
    rows: fx.Node
    values: fx.Node | None = None
    adds: bool = False


class RowRamp(NamedTuple):
    """An index that counts up to `length`, `outer` times over, and repeats each number `inner` times."""

    outer: int
    length: int
    inner: int

    @property
    def is_plain(self) -> bool:
        return self.outer == self.inner == 1


def keeps_integers(node: fx.Node) -> bool:
    """Whether the op is a copy, or a cast to a type that holds any id and any count."""
    if node.target is not aten._to_copy.default:
        return node.target is aten.clone.default
    dtype = type_of(node).dtype
    return dtype in EXACT or (is_integer(node) and is_below(node.all_input_nodes[0], torch.iinfo(dtype).max + 1))


def is_integer(value: fx.Node) -> bool:
    dtype = type_of(value).dtype
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def unwrapped(value: fx.Node) -> fx.Node:
    """The first value that has the same integers in the same order, in whatever shape."""
    first = value
    while value.target is aten.reshape.default or keeps_integers(value):
        value = value.all_input_nodes[0]
        first = value if is_integer(value) else first
    return first


def access_of(node: fx.Node) -> RowAccess | None:
    """If the op reads or writes whole rows, along the first dim."""
    if node.target not in _ACCESSES:
        return None
    given = named_arguments(node)
    if node.target is aten.embedding.default:
        return RowAccess(given["weight"], given["indices"])
    if node.target is aten.embedding_dense_backward.default:
        is_plain = given["padding_idx"] < 0 and not given["scale_grad_by_freq"]
        return RowAccess(None, given["indices"], given["grad_output"], adds=True) if is_plain else None
    table, values = given["self"], next((given[name] for name in ("values", "source", "src") if name in given), None)
    if "indices" in given:
        index = given["indices"][0] if len(given["indices"]) == 1 else None
    elif not shape_of(table) or given["dim"] % len(shape_of(table)):
        return None
    else:
        index = _column(given["index"], table) if node.target in _BY_ELEMENT else given["index"]
    if index is None or type_of(index).dtype not in _WIDE or given.get("alpha", 1) != 1:
        return None
    if node.target is aten.scatter_reduce.two and (given["reduce"] != "sum" or not given["include_self"]):
        return None
    return RowAccess(table, index, values, node.target in _ADDING or given.get("accumulate", False))


_BY_ELEMENT = {aten.gather.default, aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two}
_ADDING = {aten.index_add.default, aten.scatter_add.default, aten.scatter_reduce.two}
SCATTERS = {*_ADDING, aten.scatter.src, aten.index_put.default, aten.index_copy.default}
SCATTERS |= {aten.embedding_dense_backward.default}
_ACCESSES = {*SCATTERS, aten.gather.default, aten.index.Tensor, aten.index_select.default, aten.embedding.default}


def _column(index: fx.Node, table: fx.Node) -> fx.Node | None:
    """One number for each row, if that is all that an index for each element holds."""
    rows, *rest = shape_of(index)
    if tuple(rest) != shape_of(table)[1:]:
        return None
    while math.prod(shape_of(index := unwrapped(index))) != rows:
        if index.target is not aten.expand.default:
            return None
        outer, _ = _repeats(index) or (0, 0)
        index = index.all_input_nodes[0]
        if outer != 1 or math.prod(shape_of(index)) % rows:
            return None
    return index


def _repeats(expand: fx.Node) -> tuple[int, int] | None:
    """How often it repeats all of its operand, and each element, if it does nothing else."""
    after, before = shape_of(expand), shape_of(expand.all_input_nodes[0])
    padded = (1,) * (len(after) - len(before)) + before
    kept = [dim for dim, size in enumerate(padded) if size != 1]
    start, stop = (kept[0], kept[-1] + 1) if kept else (0, 0)
    return (math.prod(after[:start]), math.prod(after[stop:])) if padded[start:stop] == after[start:stop] else None


def ramp_of(index: fx.Node) -> RowRamp | None:
    """As `arange(n) // k` and `arange(t).repeat_interleave(k)` are."""
    node = unwrapped(index)
    if type_of(node).dtype not in _WIDE:
        return None
    if node.target in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        given = named_arguments(node)
        return RowRamp(1, shape_of(node)[0], 1) if (given.get("start", 0), given.get("step", 1)) == (0, 1) else None
    if node.target not in _RAMP_OPS or (ramp := ramp_of(node.all_input_nodes[0])) is None:
        return None
    if node.target is aten.expand.default:
        repeats = _repeats(node)
        return repeats and RowRamp(ramp.outer * repeats[0], ramp.length, ramp.inner * repeats[1])
    by: Any = node.args[1]
    if type(by) not in (int, Size) or by < 1 or ramp.length % by:
        return None
    if node.target in (aten.remainder.Scalar, aten.fmod.Scalar):
        return RowRamp(ramp.outer * (ramp.length // by), by, ramp.inner)
    return RowRamp(ramp.outer, ramp.length // by, ramp.inner * by)


_RAMP_OPS = {aten.expand.default, aten.remainder.Scalar, aten.fmod.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode}
_RAMP_OPS |= {aten.floor_divide.default, aten.floor_divide.Scalar}
