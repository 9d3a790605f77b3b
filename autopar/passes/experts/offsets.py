"""Finds the ids that a grouped product's offsets count."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar.ir.bounds import is_below
from autopar.ir.nodes import named_arguments, operands, producer, shape_of
from autopar.ir.records import type_of
from autopar.passes.experts.build import is_filled
from autopar.passes.experts.indices import (
    EXACT,
    RowRamp,
    access_of,
    is_integer,
    keeps_integers,
    ramp_of,
    unwrapped,
)
from autopar.passes.experts.views import PERMUTATIONS, order_of

aten = torch.ops.aten

SORTS = (aten.sort.default, aten.sort.stable)
_REARRANGE = (aten.reshape.default, *PERMUTATIONS)
_ADD_OR_DROP = (aten.slice.Tensor, aten.constant_pad_nd.default, aten.cat.default, aten.slice_scatter.default)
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


def counted_by(ends: fx.Node) -> Counted | None:
    """It may be the rest of a longer tensor, as of one that starts with a zero."""
    ends, skipped, _ = _source(ends, 0)
    is_summed = ends.target is aten.cumsum.default and type_of(ends).dtype in EXACT
    if is_summed:
        counts, left, adds_zeros = _source(ends.all_input_nodes[0], skipped)
        found = histogram_of(counts) if not left and adds_zeros else None
    elif ends.target is aten.sum.dim_IntList and not skipped:
        found = _compared(*_before_sums(ends), (aten.le.Tensor, aten.ge.Tensor))
    else:
        found = _searched(ends, skipped)
    return Counted(elements_of(found), not is_summed) if found and is_integer(elements_of(found)) else None


def _source(value: fx.Node, skipped: int) -> tuple[fx.Node, int, bool]:
    """`value[skipped:]` is the start of `source[left:]`. Returns those, and whether only zeros were put before it."""
    value = _uncast(value)
    given = named_arguments(value) if value.target in _ADD_OR_DROP else {}
    if value.target is aten.slice.Tensor and given["step"] == 1 and (start := given["start"] or 0) in (0, 1):
        source, left, adds_zeros = _source(given["self"], skipped + start)
        return source, left, adds_zeros and not start
    rest, first = _after_the_first(value, given) if skipped else (None, None)
    if rest is None:
        return value, skipped, True
    source, left, adds_zeros = _source(rest, skipped - 1)
    return source, left, adds_zeros and is_filled(first, 0)


def _after_the_first(value: fx.Node, given: dict[str, Any]) -> tuple[fx.Node | None, Any]:
    """If the op puts one element before a tensor: that tensor, and what the element is from."""
    if value.target is aten.constant_pad_nd.default and list(given["pad"]) == [1, 0]:
        return given["self"], given["value"]
    if value.target is aten.cat.default and len(given["tensors"]) == 2 and shape_of(given["tensors"][0]) == (1,):
        return given["tensors"][1], given["tensors"][0]
    is_assigned = value.target is aten.slice_scatter.default and (given["start"], given["step"]) == (1, 1)
    if is_assigned and shape_of(given["src"])[0] + 1 == shape_of(value)[0]:
        return given["src"], given["self"]
    return None, None


def _searched(ends: fx.Node, skipped: int) -> fx.Node | None:
    """`searchsorted(sorted_ids, arange(e), right=True)`, or from the left for the next ids."""
    if ends.target not in (aten.searchsorted.Tensor, aten.bucketize.Tensor) or len(operands(ends)) > 2:
        return None
    given = named_arguments(ends)
    ids, steps = given.get("sorted_sequence") or given["boundaries"], _uncast(given["self"])
    first = 0 if is_from_right(ends) else 1
    if steps.target is aten.add.Tensor and steps.args[1] == 1 and not steps.kwargs:
        steps, first = steps.all_input_nodes[0], first - 1
    if steps.target not in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        return None
    counts = (named_arguments(steps).get("start", 0), named_arguments(steps).get("step", 1)) == (first - skipped, 1)
    return ids if counts and _is_sorted(_uncast(ids)) else None


def is_from_right(search: fx.Node) -> bool:
    given = named_arguments(search)
    return bool(given["right"] or given.get("side") == "right")


def _is_sorted(value: fx.Node) -> bool:
    if (access := access_of(value)) and access.table and not access.values:
        sort, result = producer(unwrapped(access.rows))
        return is_ascending_sort(sort) and result == 1 and unwrapped(sort.all_input_nodes[0]) is unwrapped(access.table)
    sort, result = producer(value)
    return is_ascending_sort(sort) and result == 0


def histogram_of(counts: fx.Node) -> fx.Node | None:
    """The value in which each `e` occurs `counts[e]` times."""
    counts = _uncast(counts)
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
    return _stacked(counts) if counts.target is aten.cat.default else _marked_in(*_before_sums(counts))


def _stacked(counts: fx.Node) -> fx.Node | None:
    """`stack([(ids == e).sum() for e in range(experts)])`."""
    found = set()
    for expert, part in enumerate(operands(counts)):
        total = _uncast(part.all_input_nodes[0] if part.target is aten.reshape.default else part)
        marks = _uncast(total.all_input_nodes[0]) if total.target is aten.sum.default else total
        if marks is total or marks.target is not aten.eq.Scalar or marks.args[1] != expert:
            return None
        found.add(marks.all_input_nodes[0])
    return found.pop() if len(found) == 1 else None


def _before_sums(totals: fx.Node) -> tuple[fx.Node, int]:
    """What these are the sums of, over all its dims but one; and that dim."""
    value, dim = totals, 0
    while value.target in (aten.sum.dim_IntList, aten.reshape.default, *PERMUTATIONS):
        source = value.all_input_nodes[0]
        before, after = shape_of(source), shape_of(value)
        if value.target in PERMUTATIONS:
            kept = [order_of(value)[dim]]
        elif value.target is aten.reshape.default:
            places = (at for at, size in enumerate(before) if size == after[dim])
            kept = [at for at in places if math.prod(before[:at]) == math.prod(after[:dim])]
        else:
            gone = {each % len(before) for each in named_arguments(value)["dim"] or range(len(before))}
            left = [at for at in range(len(before)) if at not in gone or len(before) == len(after)]
            kept = [left[dim]] if left[dim] not in gone and type_of(value).dtype in EXACT else []
        if not kept:
            break
        value, dim = _uncast(source), kept[0]
    return value, dim


def _compared(marks: fx.Node, dim: int, tests: tuple[Any, Any]) -> fx.Node | None:
    """The ids of `test(ids, arange(e))`, or of the second test with its operands swapped."""
    back, sides = dim - len(shape_of(marks)), operands(marks)
    for test, (ids, steps) in zip(tests, (sides, sides[::-1]) if len(sides) == 2 else ()):
        along, across = (((1,) * -back + shape_of(each))[back] for each in (steps, ids))
        if marks.target is test and across == 1 and ramp_of(steps) == RowRamp(1, along, 1):
            return ids
    return None


def _marked_in(marks: fx.Node, dim: int) -> fx.Node | None:
    """The ids of a one-hot form."""
    if marks.target is aten._to_copy.default and operands(marks)[0].target is not aten.scatter_add.default:
        return _marked_in(operands(marks)[0], dim)  # Any type holds zeros and ones.
    if marks.target in (aten.scatter.value, aten.scatter.src, aten.scatter_add.default):
        zeros, along, ids, one = named_arguments(marks).values()
        if is_filled(zeros, 0) and is_filled(one, 1) and along % len(shape_of(marks)) == dim:
            is_last = dim == len(shape_of(marks)) - 1
            return ids if marks.target is aten.scatter_add.default or (is_last and _differ_in_each_row(ids)) else None
    return _compared(marks, dim, (aten.eq.Tensor, aten.eq.Tensor))


def _differ_in_each_row(ids: fx.Node) -> bool:
    node, result = producer(unwrapped(ids))
    if node.target is not aten.topk.default or not result:
        return shape_of(ids)[-1] == 1
    chosen = shape_of(unwrapped(ids))
    return named_arguments(node)["dim"] in (-1, len(chosen) - 1) and shape_of(ids)[-1] in (1, chosen[-1])
