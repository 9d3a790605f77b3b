"""Diagonals and triangles of matrices. A mask made from global indices finds them under any cut."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.rules.rule import Call, Rule, dims, lowering, notation, rewrite, rule

aten = torch.ops.aten

_MATRIX = ("rows", "columns")


def _offsets(rows: int, columns: int, device: torch.device) -> Tensor:
    """Each element's distance above the diagonal."""
    return torch.arange(columns, device=device) - torch.arange(rows, device=device).unsqueeze(1)


@rewrite(aten.tril.default)
def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(_offsets(x.shape[-2], x.shape[-1], x.device) > diagonal, 0)


@rewrite(aten.triu.default)
def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(_offsets(x.shape[-2], x.shape[-1], x.device) < diagonal, 0)


def _diagonal_dims(call: Call, rank: int) -> tuple[list[str], list[str]]:
    matrix = dims(rank, {call["dim1"] % rank: "rows", call["dim2"] % rank: "columns"})
    return matrix, [*(name for name in matrix if name not in _MATRIX), "_"]


@rule(aten.diagonal.default)
def diagonal(call: Call) -> Rule:
    matrix, line = _diagonal_dims(call, len(call.shape))
    return Rule(notation([matrix], [line]), lowered=_MATRIX, linear_in=(0,))


@lowering(aten.diagonal.default)
def diagonal_by_sums(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = x.shape[-2:]
    by_row = x.masked_fill(_offsets(rows, columns, x.device) != offset, 0).sum(-1)
    return by_row[..., max(0, -offset) : max(0, columns - offset)]


@rule(aten.diagonal_backward.default, aten.diag_embed.default)
def from_diagonal(call: Call) -> Rule:
    matrix, line = _diagonal_dims(call, len(call.result))
    resize = (lambda local: {"input_sizes": local.shape}) if "input_sizes" in call.arguments else None
    return Rule(notation([line], [matrix]), lowered=_MATRIX, linear_in=(0,), resize=resize)


@lowering(aten.diagonal_backward.default)
def diagonal_backward_by_mask(line: Tensor, sizes: Sequence[int], offset: int, dim1: int, dim2: int) -> Tensor:
    rows, columns = sizes[dim1], sizes[dim2]
    above = min(rows, max(0, -offset))
    by_row = aten.constant_pad_nd(line, [above, rows - above - line.shape[-1]]).unsqueeze(-1)
    matrix = torch.where(_offsets(rows, columns, line.device) == offset, by_row, line.new_zeros(()))
    return matrix.movedim((-2, -1), (dim1, dim2))


@lowering(aten.diag_embed.default)
def diag_embed_by_mask(line: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return diagonal_backward_by_mask(line, [line.shape[-1] + abs(offset)] * (line.ndim + 1), offset, dim1, dim2)


@rule(aten.diagonal_scatter.default)
def diagonal_scatter(call: Call) -> Rule:
    matrix, line = _diagonal_dims(call, len(call.shape))
    return Rule(notation([matrix, line], [matrix]), lowered=_MATRIX, additive=(0, 1))


@lowering(aten.diagonal_scatter.default)
def diagonal_scatter_by_mask(x: Tensor, line: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    flags = torch.ones_like(line, dtype=torch.bool)
    replaced, values = (diagonal_backward_by_mask(each, x.shape, offset, dim1, dim2) for each in (flags, line))
    return torch.where(replaced, values.to(x.dtype), x)
