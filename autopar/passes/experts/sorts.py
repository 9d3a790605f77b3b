"""Pushes the sort of a mixture of experts through row-wise ops, until it meets its inverse.

A sorted value is written as `index_select(unsorted, order)`. An op that treats all rows alike takes the unsorted
operands, and the `index_select` moves behind it. So the graph is exact at every step, and a sort that cannot be pushed
all the way merely stays.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.bounds import bound, is_below
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import ROUTED, own
from autopar.ir.nodes import ancestors, named_arguments, operands, producer, results, set_operands, shape_of
from autopar.ir.records import DrawnUnsorted, attach, origin_of, set_val, type_of, val_of
from autopar.ir.traits import traits
from autopar.passes.experts.build import Builder, is_filled
from autopar.passes.experts.indices import SCATTERS, RowAccess, RowRamp, access_of, ramp_of, unwrapped
from autopar.passes.experts.lookups import flat_ids
from autopar.passes.experts.offsets import (
    Counted,
    counted_by,
    elements_of,
    histogram_of,
    is_ascending_sort,
    is_from_right,
)
from autopar.passes.experts.ramps import count_of, is_flattening, without_ramps
from autopar.passes.experts.rowwise import treats_alike
from autopar.rules.facts import Dims, Facts
from autopar.rules.lookup import Rulebook

aten = torch.ops.aten


class Sorted(NamedTuple):
    """A value is `source` with one dim in the order of a sort."""

    source: fx.Node
    dim: int
    order: fx.Node


def remove_sorts(graph: ShardedGraph) -> None:
    """Those whose groups a grouped product takes."""
    sorts: dict[fx.Node, list[fx.Node]] = {}
    for sort in filter(is_ascending_sort, sorted(graph.calls(aten.sort.default) + graph.calls(aten.sort.stable))):
        sorts.setdefault(elements_of(sort.all_input_nodes[0]), []).append(sort)
    pusher = _Pusher(graph)
    for groups, counted in _groups(graph):
        # To sort by some ids is also to sort by what they are clamped to.
        clamp = counted.ids if counted.ids not in sorts and counted.ids.target is aten.clamp.default else None
        key = elements_of(clamp.all_input_nodes[0]) if clamp else counted.ids
        found = [sort for sort in sorts.get(key, ()) if sort < groups]
        if found and shape_of(found[0].all_input_nodes[0]) == shape_of(groups):
            limits = [(named_arguments(clamp)["min"], named_arguments(clamp)["max"])] if clamp else []
            if counted.takes_negatives and bound(counted.ids) is None:
                limits.append((0, None))
            pusher.start(found, groups, limits)
    pusher.run()


def _groups(graph: ShardedGraph) -> Iterator[tuple[fx.Node, Counted]]:
    """The ops that give each sorted row its expert, with the ids that they count."""
    for node in _searches(graph):
        if counted := counted_by(node.all_input_nodes[0]):
            yield node, counted
    for node in graph.calls(aten.repeat_interleave.Tensor):  # As for `bias.repeat_interleave(counts, 0)`.
        (counts,) = operands(node)
        ids = histogram_of(counts) if type_of(node).dtype == torch.int64 else None
        if ids and is_below(elements_of(ids), shape_of(counts)[0]):
            yield node, Counted(elements_of(ids), takes_negatives=False)


def _searches(graph: ShardedGraph) -> list[fx.Node]:
    """The ops with which `trace/grouped.py` finds each row's group, one for all products that have the same offsets."""
    first: dict[tuple[fx.Node, RowRamp], fx.Node] = {}
    for node in graph.calls(aten.searchsorted.Tensor):
        ends, rows, *sorter = operands(node)
        ramp, experts = ramp_of(rows), shape_of(ends)[0]
        if not ramp or not ramp.is_plain or sorter or not is_from_right(node) or len(shape_of(ends)) > 1:
            continue
        limits = [(aten.clamp.default, (node, None, experts - 1)), (aten.ge.Scalar, (node, experts))]
        is_for_products = any(later.target in ROUTED for user in node.users for later in user.users)
        if is_for_products and all((user.target, user.args) in limits for user in node.users):
            same = first.setdefault((ends, ramp), node)
            if same is not node:
                node.replace_all_uses_with(same)
    return list(first.values())


class _Pusher:
    def __init__(self, graph: ShardedGraph) -> None:
        self._graph, self._rulebook = graph, Rulebook()
        self._sorted: dict[fx.Node, Sorted] = {}
        self._orders: dict[fx.Node, fx.Node] = {}
        """By what was sorted."""
        self._inverses: dict[fx.Node, fx.Node] = {}
        """The values that hold each row's place in an order, and that order."""

    def start(self, sorts: list[fx.Node], groups: fx.Node, limits: list[tuple[int | None, int | None]]) -> None:
        """`groups` holds what these sort, in order and clamped to `limits`, up to the number of experts."""
        (experts,) = shape_of(operands(groups)[0])
        key, build = unwrapped(sorts[0].all_input_nodes[0]), Builder(self._graph, groups)
        if key not in self._orders:
            self._orders[key] = self._one_order([sort for sort in sorts if unwrapped(sort.all_input_nodes[0]) is key])
        ids = flat_ids(build, key)
        for limit in limits:
            ids = build.op(aten.clamp.default, (ids, *limit), shape_of(ids))
        if groups.target is aten.searchsorted.Tensor and is_below(ids, experts):
            for user in list(groups.users):
                if user.target is aten.clamp.default:
                    user.replace_all_uses_with(groups)
                else:
                    _drop_fills(user)
        groups.replace_all_uses_with(self._in_order(build, Sorted(ids, 0, self._orders[key])))

    def _one_order(self, sorts: list[fx.Node]) -> fx.Node:
        """A sort that need not be stable may as well be."""
        first, build = sorts[0], Builder(self._graph, sorts[0])
        shape = shape_of(first.all_input_nodes[0])
        stable = build.op(aten.sort.stable, first.args[:1], shape)
        stable.kwargs = {"stable": True}
        order = build.op(operator.getitem, (stable, 1), shape, torch.int64)
        set_val(stable, val_of(first))
        self._sorted[order] = Sorted(build.arange(shape[0]), 0, order)
        for sort in sorts:
            for position, value in results(sort):
                values = Sorted(sort.all_input_nodes[0], 0, order)
                value.replace_all_uses_with(order if position else self._in_order(Builder(self._graph, sort), values))
        return order

    def _in_order(self, build: Builder, value: Sorted) -> fx.Node:
        made = build.op(aten.index_select.default, value, shape_of(value.source))
        self._sorted[made] = value
        return made

    def run(self) -> None:
        for node in list(self._graph.fx.nodes) if self._orders else ():
            self._visit(node)

    def _visit(self, node: fx.Node) -> None:
        if node.op != "call_function" or node in self._sorted or node.target is operator.getitem:
            return
        if self._inverses and (access := access_of(node)) and unwrapped(access.rows) in self._inverses:
            self._by_inverse(node, access, self._inverses[unwrapped(access.rows)])
        elif any(value in self._sorted for value in node.all_input_nodes) and not self._inverts(node):
            for value in operands(node):
                if value in self._sorted and self._push(node, value):
                    break

    def _order_in(self, index: fx.Node) -> fx.Node | None:
        """The order that a value holds, in whatever type."""
        known = self._sorted.get(index) or self._sorted.get(unwrapped(index))
        return known.order if known and (ramp := ramp_of(known.source)) and ramp.is_plain else None

    def _inverts(self, node: fx.Node) -> bool:
        """Notes `order.argsort()`, and `places[order] = arange(n)`."""
        if is_ascending_sort(node) and (order := self._order_in(node.all_input_nodes[0])):
            self._inverses.update({value: order for position, value in results(node) if position})
            return True
        access = access_of(node)
        if not access or not access.values or not (order := self._order_in(access.rows)):
            return False
        counts = ramp_of(access.values) == RowRamp(1, shape_of(order)[0], 1) and shape_of(node) == shape_of(order)
        if counts and (not access.adds or is_filled(access.table, 0)):
            self._inverses[node] = order
        return node in self._inverses

    def _by_inverse(self, node: fx.Node, access: RowAccess, order: fx.Node) -> None:
        """Reading by the inverse undoes the sort, and writing by it sorts."""
        build = Builder(self._graph, node)
        if access.values is None:
            known = self._sorted.get(access.table)  # type: ignore[arg-type]
            if known and known[1:] == (0, order):
                node.replace_all_uses_with(build.reshape(known.source, shape_of(node)))
            return
        is_whole = shape_of(node)[:1] == shape_of(order) and count_of(access.values) == count_of(node)
        if is_whole and (not access.adds or access.table is None or is_filled(access.table, 0)):
            rows = build.reshape(access.values, shape_of(node))
            node.replace_all_uses_with(self._in_order(build, Sorted(rows, 0, order)))

    def _push(self, node: fx.Node, value: fx.Node) -> bool:
        """Let the op take unsorted operands, if it treats the sorted dim of `value` row by row."""
        facts, given, (_, dim, order) = self._rulebook(node), operands(node), self._sorted[value]
        if _ends_the_step(node) or facts.fallback or len(names := facts.operands[given.index(value)][dim]) != 1:
            return False
        if (found := _dims_of(facts, names[0])) is None:
            return False
        before, after = found
        scatters = node.target in SCATTERS and after == [None]
        if not scatters and not treats_alike(node, facts, names[0]):
            return False
        for each, at in zip(given, before):
            if at is not None and each not in self._sorted:
                self._draw_in_order(each, at, order)
        given, unsorted = operands(node), []
        for each, at in zip(given, before):
            known = self._sorted.get(each)
            if at is None or self._is_same_along(each, at):
                unsorted.append(each)
            elif known and known[1:] == (at, order):
                unsorted.append(known.source)
            else:
                return False
        set_operands(node, unsorted)
        if scatters and not _writes_in_any_order(node):
            set_operands(node, given)
            return False
        for position, result in results(node) if val_of(node) is not None else ():
            plain = without_ramps(Builder(self._graph, node), node) if result is node else None
            if (at := after[position]) is not None:
                self._sort_again(result, Sorted(plain or result, at, order))
            elif plain:
                node.replace_all_uses_with(plain)
        return True

    def _sort_again(self, value: fx.Node, form: Sorted) -> None:
        """What reads `value` gets this in its place."""
        readers, made = list(value.users), self._in_order(Builder(self._graph, value), form)
        value.append(made)
        for reader in readers:
            if reader is not made:
                reader.replace_input_with(value, made)

    def _along(self, value: fx.Node, dim: int) -> list[tuple[fx.Node, int]] | None:
        """The operands of a value's op that have this dim, if it is made from them row by row."""
        node, position = producer(value)
        if node.op != "call_function" or traits(node).impure or (facts := self._rulebook(node)).fallback:
            return None
        names = facts.results[position][dim]
        if len(names) != 1 or (found := _dims_of(facts, names[0])) is None or not treats_alike(node, facts, names[0]):
            return None
        return [(each, at) for each, at in zip(operands(node), found[0]) if at is not None]

    def _sources(self, value: fx.Node, dim: int, order: fx.Node | None = None) -> set[tuple[fx.Node, int]] | None:
        """The random draws that a value's rows differ by. None if they differ by anything else."""
        found, waiting, seen = set(), [(value, dim)], set()
        while waiting:
            if (item := waiting.pop()) in seen:
                continue
            seen.add(item)
            if item[0].target is own.random_bits.default and order and item[0] > order:
                found.add(item)
            elif item[0] in self._sorted or (along := self._along(*item)) is None:
                return None
            else:
                waiting += along
        return found

    def _is_same_along(self, value: fx.Node, dim: int) -> bool:
        """As zeros are, or the gradient of a sum."""
        return self._sources(value, dim) is not None

    def _draw_in_order(self, value: fx.Node, dim: int, order: fx.Node) -> None:
        """Dropout's draws are independent, so it may as well draw for each row at its place before the sort."""
        if drawn := self._sources(value, dim, order):
            first = min(bits for bits, _ in drawn)
            between = ancestors([value], lambda node: node.all_input_nodes if node > first else ())
            for bits, at in sorted(drawn):
                attach(bits, DrawnUnsorted(at, origin_of(order).source))
                self._sort_again(bits, Sorted(bits, at, order))
            for node in sorted(between):
                if node > first:
                    self._visit(node)


def _ends_the_step(node: fx.Node) -> bool:
    return node.target in (ops.mark, ops.like) and any(traits(user).sink for user in node.users)


def _writes_in_any_order(node: fx.Node) -> bool:
    """Of two rows that are written to one place, the last would count."""
    if access := access_of(node):
        return access.adds or bool((ramp := ramp_of(access.rows)) and ramp.is_plain)
    return node.target is aten.index_put.default and (named_arguments(node)["accumulate"] or is_flattening(node))


def _dims_of(facts: Facts, factor: str) -> tuple[list[int | None], list[int | None]] | None:
    """Which dim of each operand and result is this factor. None if it is only a part of one."""

    def dim_in(dims: Dims) -> int | None:
        return dims.index((factor,)) if (factor,) in dims else None

    if any(factor in dim and len(dim) > 1 for dims in (*facts.operands, *facts.results) for dim in dims):
        return None
    return list(map(dim_in, facts.operands)), list(map(dim_in, facts.results))


def _drop_fills(mask: fx.Node) -> None:
    """For a mask that selects nothing."""
    for user in list(mask.users):
        if user.target is aten.reshape.default:
            _drop_fills(user)
        elif user.target is aten.masked_fill.Scalar and shape_of(user) == shape_of(user.all_input_nodes[0]):
            user.replace_all_uses_with(user.all_input_nodes[0])
