"""Ops that read or write at positions held in a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.kernels import own
from autopar.rules.rule import Call, Rule, dims, last, lowering, notation, rule
from autopar.rules.scatter import from_front

aten = torch.ops.aten


@rule(aten.embedding.default)
def embedding(call: Call) -> Rule:
    return Rule("rows d, ... -> ... d", lowered=["rows"], linear_in=(0,))


@rule(aten.embedding_dense_backward.default)
def embedding_backward(call: Call) -> Rule:
    ids = dims(call["indices"].ndim)
    counted = ids if call["scale_grad_by_freq"] else []
    return Rule(notation([[*ids, "d"], ids], [["rows", "d"]]), lowered=["rows", *counted], linear_in=(0,))


@lowering(aten.embedding.default)
def embedding_by_lookup(weight: Tensor, ids: Tensor, *_: object) -> Tensor:
    return own.lookup(weight, ids, torch.arange(weight.shape[0], device=ids.device), weight.shape[0])


@lowering(aten.embedding_dense_backward.default)
def embedding_backward_by_lookup(grad: Tensor, ids: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    rows = torch.arange(count, device=ids.device)
    total = own.lookup_backward(grad, ids, rows, count)
    if by_frequency:
        total = total / own.lookup_backward(grad.new_ones(*ids.shape, 1), ids, rows, count).clamp(min=1)
    return total if padding < 0 else total.masked_fill((rows == padding).unsqueeze(1), 0)


@rule(own.lookup.default)
def lookup(call: Call) -> Rule:
    return Rule("rows d, ..., rows -> ... d", linear_in=(0,))


@rule(own.lookup_backward.default)
def lookup_backward(call: Call) -> Rule:
    return Rule("... d, ..., rows -> rows d", linear_in=(0,))


@rule(own.random_bits.default, own.row_hashes.default, own.column_hashes.default)
def random_bits(call: Call) -> Rule:
    names = dims(len(call.result))
    return Rule(notation([[], *([name] for name in names)], [names]))


def _indexed(call: Call, ndim: int) -> tuple[list[str], list[list[str]], list[str]] | None:
    """The dims of the indexed tensor, of each index, and of what they select."""
    indices = call["indices"]
    given = [index for index in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        return None
    *passing, rank = call.arguments.get("passing") or [*[0] * len(indices), max(index.ndim for index in given)]
    spread = [f"i{back}" for back in range(rank, 0, -1)]
    used = {dim: "_" for dim, index in enumerate(indices) if index is not None}
    used |= {dim: f"i{-back}" for dim, back in enumerate(passing) if back}
    source = dims(ndim, used)
    kept = [name for dim, name in enumerate(source) if dim not in used]
    # As in NumPy, the indices' dims take the place of adjacent indexed dims, and otherwise come first.
    at = min(used) if len(used) == max(used) - min(used) + 1 else 0
    return source, [last(spread, index) for index in indices], [*kept[:at], *spread, *kept[at:]]


def _table_dim(x: Tensor, indices: Sequence[Tensor | None]) -> int | None:
    """The dim along which `x[indices]` is an embedding, as when each token picks an expert's weights."""
    used = [dim for dim, index in enumerate(indices) if index is not None]
    return used[0] if len(used) == 1 and x.is_floating_point() and x.numel() else None


def _with_rows(call: Call, names: list[str]) -> list[str]:
    """Name the dim that a look-up can take cut. Returns the factors to lower for."""
    dim = None if "passing" in call.arguments else _table_dim(call["self"], call["indices"])
    if dim is None:
        return []
    names[dim] = "rows"
    return ["rows"]


def _row_ids(x: Tensor, indices: Sequence[Any], dim: int) -> tuple[Tensor, Tensor, int]:
    """The last arguments of a look-up."""
    ids, count = indices[dim], x.shape[dim]
    return from_front(ids, count), torch.arange(count, device=x.device), count


@rule(aten.index.Tensor, own.index_along.default)
def index(call: Call) -> Rule | None:
    if (found := _indexed(call, len(call.shape))) is None:
        return None
    source, indices, selected = found
    rows = _with_rows(call, source)
    return Rule(notation([source, *indices], [selected]), lowered=rows, linear_in=(0,))


@lowering(aten.index.Tensor)
def index_by_lookup(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    dim = _table_dim(x, indices)
    assert dim is not None
    table, (ids, rows, count) = x.movedim(dim, 0), _row_ids(x, indices, dim)
    found = own.lookup(table.reshape(count, -1), ids, rows, count).view((*ids.shape, *table.shape[1:]))
    return found.movedim(tuple(range(ids.ndim)), tuple(range(dim, dim + ids.ndim)))


@rule(aten.index_put.default, own.index_put_along.default)
def index_put(call: Call) -> Rule | None:
    if (found := _indexed(call, len(call.shape))) is None:
        return None
    target, indices, selected = found
    scattered = [name for name in selected if name not in target]
    if call["values"].ndim > len(selected):
        return None
    rows = _with_rows(call, target) if call["accumulate"] else []
    text = notation([target, *indices, last(selected, call["values"])], [target])
    return Rule(text, lowered=scattered + rows) if call["accumulate"] else Rule(text, whole=scattered)


@lowering(aten.index_put.default)
def index_put_by_sums(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    rank = max(index.ndim for index in indices if index is not None)
    if (dim := _table_dim(x, indices)) is not None:
        table, (ids, rows, count) = x.movedim(dim, 0), _row_ids(x, indices, dim)
        spread = values.expand((*x.shape[:dim], *ids.shape, *x.shape[dim + 1 :]))
        flat = spread.movedim(tuple(range(dim, dim + rank)), tuple(range(rank))).reshape(*ids.shape, table[0].numel())
        return x + own.lookup_backward(flat, ids, rows, count).view(table.shape).movedim(0, dim)
    return index_put_along_by_sums(x, indices, [*[0] * len(indices), rank], values, accumulate)


@lowering(own.index_put_along.default)
def index_put_along_by_sums(
    x: Tensor, indices: list[Tensor | None], passing: list[int], values: Tensor, accumulate: bool
) -> Tensor:
    return x + own.index_sum(x.shape, indices, passing, values)


@rule(own.index_sum.default)
def index_sum(call: Call) -> Rule:
    found = _indexed(call, len(call.result))
    assert found is not None
    target, indices, selected = found
    text = notation([*indices, last(selected, call["values"])], [target])
    return Rule(text, linear_in=(len(indices),), resize=lambda local: {"size": local.shape})
