"""Turns a look-up of each row's weights, and the batched product with them, into the routed product."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from autopar.ir.bounds import bound
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import ROUTED, own
from autopar.ir.nodes import ancestors, named_arguments, operands, shape_of
from autopar.ir.records import input_of, type_of
from autopar.layout import Shape
from autopar.passes.experts.build import Builder
from autopar.passes.experts.indices import RowAccess, access_of, unwrapped
from autopar.passes.experts.views import KEEP_ELEMENTS, DimGroups, dims_after, dims_before, own_dims

aten = torch.ops.aten

_READS = (aten.index.Tensor, aten.index_select.default, aten.embedding.default)
_SUMS = (aten.index_put.default, aten.index_add.default, aten.embedding_dense_backward.default)
_VIEWS = (*KEEP_ELEMENTS, aten._to_copy.default)
_MOST_EXPERTS, _LEAST_ELEMENTS = 1024, 4096
"""A table of more and smaller matrices is faster to look up than to loop over."""


def flat_ids(build: Builder, index: fx.Node, wraps_at: int | None = None) -> fx.Node:
    """The same ops for the same index, so that `simplify_ops` leaves one node. An index may count from the end."""
    index = unwrapped(index)
    shape = [math.prod(shape_of(index))]
    ids = build.cast(build.reshape(index, shape), torch.int64)
    if wraps_at is None or bound(index) is not None:
        return ids
    is_negative = build.op(aten.lt.Scalar, (ids, 0), shape, torch.bool)
    return build.op(
        aten.where.self, (is_negative, build.op(aten.add.Tensor, (ids, wraps_at), shape), ids), shape, torch.int64
    )


class Lookups:
    def __init__(self, graph: ShardedGraph) -> None:
        self._graph = graph
        self._wraps: dict[tuple[fx.Node, int], bool] = {}
        """By the ids of each layer and its number of experts: whether they may count from the end."""
        self._tables: set[tuple[fx.Node, Shape]] = set()
        """The ids of each look-up that is now routed, and its table's shape."""

    def make_products(self) -> bool:
        """`bmm(x, w[ids])`, in whatever views. Returns whether there was one."""
        for node in (node for op in _READS for node in self._graph.calls(op)):
            if (read := access_of(node)) and read.table and _may_be_weights(read.table):
                rows = math.prod(shape_of(read.rows))
                for views in list(_matrices_of([node], rows)):
                    for product, at, dims in list(_products_of(views[-1], own_dims(shape_of(views[-1])))):
                        if product.users and _has_experts(read.table):
                            self._multiply(views, read, product, at, dims)
        return bool(self._wraps)

    def make_rows(self) -> None:
        """All else that is looked up by the ids of a routed product, such as a bias."""
        clamped = {}
        for node in self._graph.calls(own.routed_mm.default):
            ids, experts = unwrapped(node.args[2]), shape_of(node.args[1])[0]
            self._wraps.setdefault((ids, experts), False)
            if ids.target is aten.clamp.default and ids.args[1:] == (None, experts - 1):
                clamped[unwrapped(ids.all_input_nodes[0]), experts] = ids
        for node in (node for op in _READS for node in self._graph.calls(op) if node.users):
            if not (read := access_of(node)) or not read.table or not type_of(node).is_floating_point():
                continue
            if len(shape_of(read.table)) == 1 < len(shape_of(read.rows)):  # A router's factor for each of its gates.
                continue
            key = unwrapped(read.rows), shape_of(read.table)[0]
            if (key in self._wraps or key in clamped) and _has_experts(read.table):
                if clamp := clamped.get(key):
                    # The look-up fails for an id past the last expert, so the products need not allow for one.
                    for user in [user for user in clamp.users if user.target in ROUTED]:
                        user.replace_input_with(clamp, clamp.all_input_nodes[0])
                self._wraps.setdefault(key, False)
                self._tables.add((key[0], shape_of(read.table)))
                self._look_up(node, read.table, read.rows)

    def make_gradients(self) -> None:
        """Of those tables. Other sums by the ids, as for a balancing loss, stay as they are."""
        for node in (node for op in _SUMS for node in self._graph.calls(op)):
            write, shape = access_of(node), shape_of(node)
            if not write or not write.values or not write.adds or (unwrapped(write.rows), shape) not in self._tables:
                continue
            if type_of(node).is_floating_point() and shape_of(write.values) == (*shape_of(write.rows), *shape[1:]):
                build = Builder(self._graph, node)
                made = _summed(build, write.values, self._ids(build, write.rows, shape[0]), shape)
                node.replace_all_uses_with(build.added(write.table, made) if write.table else made)

    def _ids(self, build: Builder, index: fx.Node, experts: int) -> fx.Node:
        return flat_ids(build, index, experts if self._wraps[unwrapped(index), experts] else None)

    def _multiply(self, views: list[fx.Node], read: RowAccess, product: fx.Node, at: int, dims: DimGroups) -> None:
        assert read.table is not None
        build, sizes, x = Builder(self._graph, product), shape_of(views[-1]), operands(product)[-1 - at]
        batch, inner, outer = dims if at else (dims[0], dims[2], dims[1])
        *chosen, first, second = range(len(sizes))
        summed, kept = (first, second) if first in inner else (second, first)
        if shape_of(x)[2 - at] != 1 or summed not in inner or kept not in outer:
            return
        experts = shape_of(read.table)[0]
        self._wraps.setdefault((unwrapped(read.rows), experts), views[0].target is aten.index.Tensor)
        self._tables.add((unwrapped(read.rows), shape_of(table := read.table)))
        for view in views[1:]:
            if view.target is aten.slice.Tensor:
                whole = build.reshape(table, (experts, *shape_of(view.all_input_nodes[0])[-2:]))
                part = whole, _from_back(view, view.args[1]), *view.args[2:]
                table = build.op(view.target, part, (experts, *shape_of(view)[-2:]))
        table = build.reshape(table, (experts, *sizes[-2:]))
        for dtype in _casts_between(views[-1], operands(product)[at - 2]):
            table = build.cast(table, dtype)
        rows = _as_rows(build, x, batch + inner, summed, sizes)
        args = rows, table if summed == first else build.transposed(table), self._ids(build, read.rows, experts)
        y = build.op(own.routed_mm.default, args, (shape_of(rows)[0], sizes[kept]))
        present = [*(dim for dim in chosen if sizes[dim] != 1), kept]
        y = build.sum(
            build.reshape(y, [sizes[dim] for dim in present]), [present.index(d) for d in inner if d != summed]
        )
        left = [dim for dim in present if dim not in inner]
        y = build.reshape(build.permute(y, [left.index(dim) for dim in batch + outer]), shape_of(product))
        if product.target is aten.baddbmm.default:
            y = build.op(aten.add.Tensor, (y, product.args[0]), shape_of(y))
        product.replace_all_uses_with(y)

    def _look_up(self, node: fx.Node, table: fx.Node, index: fx.Node) -> None:
        build, (experts, *each) = Builder(self._graph, node), shape_of(table)
        ids = self._ids(build, index, experts)
        made = build.op(own.routed_rows.default, (table, ids), (*shape_of(ids), *each))
        node.replace_all_uses_with(build.reshape(made, shape_of(node)))


def _may_be_weights(table: fx.Node) -> bool:
    experts, *matrix = shape_of(table)
    is_worth = experts <= _MOST_EXPERTS or math.prod(matrix) >= _LEAST_ELEMENTS
    return bool(matrix) and type_of(table).is_floating_point() and is_worth


def _has_experts(table: fx.Node) -> bool:
    """A table that follows from the batch has the batch's rows, which stay cut."""
    return not any(node.op == "placeholder" and input_of(node).role == "batch" for node in ancestors([table]))


def _has_matrices(value: fx.Node, rows: int) -> bool:
    """Whether it is one matrix for each id."""
    return len(shape_of(value)) > 2 and math.prod(shape_of(value)[:-2]) == rows


def _from_back(value: fx.Node, dim: Any) -> int:
    return dim % len(shape_of(value)) - len(shape_of(value))


def _matrices_of(views: list[fx.Node], rows: int) -> Iterator[list[fx.Node]]:
    """A look-up, and the views of it that could as well be views of its table."""
    if has_matrices := _has_matrices(views[-1], rows):
        yield views
    for user in views[-1].users:
        is_part = has_matrices and user.target is aten.slice.Tensor and _from_back(user, user.args[1]) >= -2
        if is_part or (user.target is aten.reshape.default and _has_matrices(user, rows)):
            yield from _matrices_of([*views, user], rows)


def _products_of(
    value: fx.Node, dims: DimGroups, sizes: Sequence[int] = ()
) -> Iterator[tuple[fx.Node, int, DimGroups]]:
    """The batched products that take a view of `value`, and as which operand."""
    sizes = sizes or shape_of(value)
    for user in value.users:
        if user.target is aten.bmm.default or (user.target is aten.baddbmm.default and not user.kwargs):
            if user.args.count(value) == 1 and value in user.args[-2:]:
                yield user, user.args[-2:].index(value), dims
        elif user.target in _VIEWS and type_of(user).is_floating_point() and (after := dims_after(user, dims, sizes)):
            yield from _products_of(user, after, sizes)


def _casts_between(value: fx.Node, view: fx.Node) -> list[torch.dtype]:
    """Each of them may round, as when weights are trained for 8 bits."""
    return [] if view is value else [*_casts_between(value, view.all_input_nodes[0]), type_of(view).dtype]


def _as_rows(build: Builder, x: fx.Node, has: list[int], column: int, sizes: Sequence[int]) -> fx.Node:
    """One row for each id, from a value that runs over these dims of the looked-up weights."""
    wanted = [*(dim for dim in range(len(sizes) - 2) if sizes[dim] != 1), column]
    x = build.permute(build.reshape(x, [sizes[dim] for dim in has]), [has.index(dim) for dim in wanted if dim in has])
    x = build.expand(build.reshape(x, [sizes[dim] if dim in has else 1 for dim in wanted]), [sizes[d] for d in wanted])
    return build.reshape(x, (math.prod(sizes[:-2]), sizes[column]))


def _summed(build: Builder, values: fx.Node, ids: fx.Node, shape: Sequence[int]) -> fx.Node:
    """Each expert's sum of `values`. Those of a product's gradient are outer products, which need never exist."""
    if outer := _outer_of_matrices(build, values, ids, shape[0]):
        return build.reshape(build.cast(outer, type_of(values).dtype), shape)
    rows = build.reshape(values, (*shape_of(ids), *shape[1:]))
    return build.op(own.routed_sum.default, (rows, ids, shape[0]), shape)


def _outer_of_matrices(build: Builder, values: fx.Node, ids: fx.Node, experts: int) -> fx.Node | None:
    """The gradients of the views that `_matrices_of` finds."""
    sizes, (rows,) = shape_of(values), shape_of(ids)
    if _has_matrices(values, rows):
        shape = (experts, *sizes[-2:])
        if values.target is aten.cat.default and (dim := _from_back(values, named_arguments(values)["dim"])) >= -2:
            parts = [_summed(build, part, ids, (experts, *shape_of(part)[-2:])) for part in operands(values)]
            return build.op(aten.cat.default, (parts, dim), shape, type_of(values).dtype)
        if outer := _outer(build, values, own_dims(sizes), sizes, ids, shape):
            return outer
    is_reshaped = values.target is aten.reshape.default
    return _outer_of_matrices(build, values.all_input_nodes[0], ids, experts) if is_reshaped else None


def _outer(
    build: Builder, value: fx.Node, dims: DimGroups, sizes: Sequence[int], ids: fx.Node, shape: Sequence[int]
) -> fx.Node | None:
    if value.target is aten.add.Tensor and not value.kwargs and {*map(shape_of, operands(value))} == {shape_of(value)}:
        terms = [_outer(build, term, dims, sizes, ids, shape) for term in operands(value)]
        cast = [build.cast(term, type_of(value).dtype) for term in terms if term]
        return build.added(*cast) if len(cast) == 2 else None
    if value.target in _VIEWS and type_of(source := value.all_input_nodes[0]).is_floating_point():
        earlier = dims_before(value, dims, sizes)
        made = _outer(build, source, earlier, sizes, ids, shape) if earlier else None
        is_rounded = made and type_of(source).itemsize < min(type_of(made).itemsize, type_of(value).itemsize)
        return None if is_rounded else made  # Each row's own gradient goes through a narrower type.
    if value.target is not aten.bmm.default or shape_of(operands(value)[0])[2] != 1:
        return None
    first, second = len(sizes) - 2, len(sizes) - 1
    sides = list(zip(operands(value), dims[1:]))
    (left, in_left), (right, in_right) = sides if first in dims[1] else sides[::-1]
    if first not in in_left or second not in in_right:
        return None
    a, b = (
        _as_rows(build, left, dims[0] + in_left, first, sizes),
        _as_rows(build, right, dims[0] + in_right, second, sizes),
    )
    return build.op(own.routed_outer.default, (a, b, ids, shape[0]), shape)
