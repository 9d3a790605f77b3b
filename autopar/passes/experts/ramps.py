"""What is left of a gather or a scatter once its index only counts."""

from __future__ import annotations

import math

import torch
from torch import fx

from autopar.ir.nodes import named_arguments, shape_of
from autopar.passes.experts.build import Builder
from autopar.passes.experts.indices import RowRamp, access_of, ramp_of

aten = torch.ops.aten


def count_of(value: fx.Node) -> int:
    return math.prod(shape_of(value))


def without_ramps(build: Builder, node: fx.Node) -> fx.Node | None:
    """An index that only counts makes copies of rows, or sums them. That is how a token reaches its experts."""
    access, shape = access_of(node), shape_of(node)
    if access is None:
        return _by_row_and_column(build, node) if is_flattening(node) else None
    table = shape if access.values else shape_of(access.table)  # type: ignore[arg-type]
    if (ramp := ramp_of(access.rows)) is None or ramp.length != table[0]:
        return None
    repeated = [(size, dim != 1) for dim, size in enumerate(ramp) if size != 1 or dim == 1]
    spread = [*(size for size, _ in repeated), *table[1:]]
    if access.values is None:
        rows = [*(1 if is_copy else size for size, is_copy in repeated), *table[1:]]
        return build.reshape(build.expand(build.reshape(access.table, rows), spread), shape)  # type: ignore[arg-type]
    if count_of(access.values) != math.prod(spread) or not (access.adds or ramp.is_plain):
        return None
    total = build.sum(build.reshape(access.values, spread), [dim for dim, (_, copy) in enumerate(repeated) if copy])
    return build.added(access.table, total) if access.adds and access.table else total


def is_flattening(node: fx.Node) -> bool:
    """Whether two indices run through all rows and columns, as in `gates[order // k, order % k]`."""
    if node.target not in (aten.index.Tensor, aten.index_put.default):
        return False
    given = named_arguments(node)
    if len(given["indices"]) != 2 or None in given["indices"] or len({*map(shape_of, given["indices"])}) > 1:
        return False
    rows, columns = shape_of(given["self"])[:2]
    return list(map(ramp_of, given["indices"])) == [RowRamp(1, rows, columns), RowRamp(rows, columns, 1)]


def _by_row_and_column(build: Builder, node: fx.Node) -> fx.Node | None:
    given = named_arguments(node)
    if node.target is aten.index.Tensor:
        return build.reshape(given["self"], shape_of(node))
    if count_of(given["values"]) != count_of(node):
        return None
    values = build.reshape(given["values"], shape_of(node))
    return build.added(given["self"], values) if given["accumulate"] else values
