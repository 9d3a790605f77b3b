"""Finds the ids that a grouped product's offsets count."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from autopar.ir.bounds import is_below
from autopar.ir.graph import named_arguments, producer, shape_of
from autopar.ir.records import type_of
from autopar.passes.experts.build import is_filled
from autopar.passes.experts.indices import EXACT, RowRamp, access_of, is_integer, keeps_integers, ramp_of, unwrapped

aten = torch.ops.aten

SORTS = (aten.sort.default, aten.sort.stable)
_REARRANGE = (aten.reshape.default, aten.t.default, aten.transpose.int, aten.permute.default)
_ADD_OR_DROP = (aten.slice.Tensor, aten.constant_pad_nd.default, aten.cat.default)
_MOST_BINS = 2048
"""Up to here, `histc` puts each integer into its own bin whatever float32 rounds."""


def is_ascending_sort(node: fx.Node) -> bool:
    """Of one dim."""
    if node.target not in SORTS:
        return False
    return len(shape_of(node.all_input_nodes[0])) == 1 and not named_arguments(node)["descending"]


def elements_of(value: fx.Node) -> fx.Node:
    """The first value that has the same integers, in whatever order."""
    first = value
    while source := _rearranged(value):
        value = source
        first = value if is_integer(value) else first
    return first


def _rearranged(value: fx.Node) -> fx.Node | None:
    node, result = producer(value)
    if node.target in _REARRANGE or keeps_integers(node) or (node.target in SORTS and not result):
        return node.all_input_nodes[0]
    if (access := access_of(node)) and access.table and not access.values and _reorders(access.rows, node):
        return access.table if shape_of(access.table) == shape_of(node) else None
    return None


def _reorders(index: fx.Node, read: fx.Node) -> bool:
    node, result = producer(unwrapped(index))
    return node.target in SORTS and result == 1 and shape_of(node.all_input_nodes[0]) == shape_of(read)[:1]


def _uncast(value: fx.Node) -> fx.Node:
    while keeps_integers(value):
        value = value.all_input_nodes[0]
    return value


class Counted(NamedTuple):
    """`ends[e]` of these are at most `e`."""

    ids: fx.Node
    takes_negatives: bool
    """If not, a negative id would give rows to the wrong experts on one device. Here it is an error."""


def counted_by(ends: fx.Node, skipped: int = 0) -> Counted | None:
    """Its first elements may be `skipped`, as when it starts with a zero."""
    ends = _front(ends)
    given = named_arguments(ends) if ends.target in _ADD_OR_DROP else {}
    if ends.target is aten.slice.Tensor:
        return counted_by(given["self"], skipped + 1) if (given["start"], given["step"]) == (1, 1) else None
    if ends.target is aten.constant_pad_nd.default:
        return counted_by(given["self"], skipped - 1) if skipped and list(given["pad"]) == [1, 0] else None
    if ends.target is aten.cat.default:
        first, *rest = given["tensors"]
        return counted_by(rest[0], skipped - 1) if skipped and len(rest) == 1 and shape_of(first) == (1,) else None
    is_summed = ends.target is aten.cumsum.default and type_of(ends).dtype in EXACT and not skipped
    found = _histogram_of(_front(ends.all_input_nodes[0])) if is_summed else _searched(ends, skipped)
    return Counted(elements_of(found), not is_summed) if found and is_integer(elements_of(found)) else None


def _front(value: fx.Node) -> fx.Node:
    """What this is the start of, as when a last bin counts the rows that no expert gets."""
    value = _uncast(value)
    while value.target is aten.slice.Tensor and not named_arguments(value)["start"] and value.args[4:] in ((), (1,)):
        value = _uncast(value.all_input_nodes[0])
    return value


def _searched(ends: fx.Node, skipped: int) -> fx.Node | None:
    """`searchsorted(sorted_ids, arange(e), right=True)`, or from the left for the next ids."""
    if ends.target is not aten.searchsorted.Tensor or (given := named_arguments(ends))["sorter"] is not None:
        return None
    steps, first = _uncast(given["self"]), 0 if is_from_right(ends) else 1
    if steps.target is aten.add.Tensor and steps.args[1] == 1 and not steps.kwargs:
        steps, first = steps.all_input_nodes[0], first - 1
    if steps.target not in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        return None
    counts = (named_arguments(steps).get("start", 0), named_arguments(steps).get("step", 1)) == (first - skipped, 1)
    return given["sorted_sequence"] if counts and _is_sorted(_uncast(given["sorted_sequence"])) else None


def is_from_right(search: fx.Node) -> bool:
    given = named_arguments(search)
    return bool(given["right"] or given["side"] == "right")


def _is_sorted(value: fx.Node) -> bool:
    if (access := access_of(value)) and access.table and not access.values:
        sort, result = producer(unwrapped(access.rows))
        return is_ascending_sort(sort) and result == 1 and unwrapped(sort.all_input_nodes[0]) is unwrapped(access.table)
    sort, result = producer(value)
    return is_ascending_sort(sort) and result == 0


def _histogram_of(counts: fx.Node) -> fx.Node | None:
    """The value in which each `e` occurs `counts[e]` times."""
    (bins,) = shape_of(counts)
    if type_of(counts).dtype not in EXACT:
        return None
    if counts.target is aten.histc.default:
        given = named_arguments(counts)
        ids = elements_of(given["self"])
        # The last bin also takes `max` itself, and with `min == max` the one bin takes everything.
        is_exact = given["max"] == bins - 1 > 0 or (given["max"] in (bins - 1, bins) and is_below(ids, bins))
        return ids if given["min"] == 0 and is_exact and bins <= _MOST_BINS else None
    if (access := access_of(counts)) and access.adds:
        return access.rows if is_filled(access.table, 0) and is_filled(access.values, 1) else None
    return _marked_in(counts)


def _marked_in(counts: fx.Node) -> fx.Node | None:
    """For sums of a one-hot form over all dims but its last."""
    marks = counts
    while marks.target in (aten.sum.dim_IntList, aten.reshape.default) and type_of(marks).dtype in EXACT:
        source = _uncast(marks.all_input_nodes[0])
        dims: Any = marks.args[1] if marks.target is aten.sum.dim_IntList else [-2]
        if shape_of(source)[-1:] != shape_of(counts) or not dims or {-1, len(shape_of(source)) - 1} & set(dims):
            return None
        marks = source
    if marks.target is aten.eq.Tensor:
        for ids, steps in (marks.all_input_nodes, marks.all_input_nodes[::-1]) * (len(marks.all_input_nodes) == 2):
            is_along = shape_of(steps)[-1:] == shape_of(counts) and shape_of(ids)[-1:] == (1,)
            if is_along and ramp_of(steps) == RowRamp(1, shape_of(counts)[0], 1):
                return ids
    if marks.target in (aten.scatter.value, aten.scatter.src, aten.scatter_add.default):
        zeros, dim, ids, one = named_arguments(marks).values()
        if is_filled(zeros, 0) and is_filled(one, 1) and dim in (-1, len(shape_of(marks)) - 1):
            return ids if marks.target is aten.scatter_add.default or _differ_in_each_row(ids) else None
    return None


def _differ_in_each_row(ids: fx.Node) -> bool:
    node, result = producer(unwrapped(ids))
    if node.target is not aten.topk.default or not result:
        return shape_of(ids)[-1] == 1
    chosen = shape_of(unwrapped(ids))
    return named_arguments(node)["dim"] in (-1, len(chosen) - 1) and shape_of(ids)[-1] in (1, chosen[-1])
