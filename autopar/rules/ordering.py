"""Ops that sort, rank, search or reorder along a dim."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar.rules.reductions import reduced_dims, reduction
from autopar.rules.rule import Call, Rule, dims, lowering, notation, rule

aten = torch.ops.aten


@rule(aten.sort.default, aten.sort.stable, aten.topk.default)
def sort(call: Call) -> Rule:
    names = dims(len(call.shape), {call.dim(): "_"})
    return Rule(notation([names], [names, names]))


@rule(aten.flip.default, aten.roll.default)
def reorder(call: Call) -> Rule:
    names = dims(len(call.shape), dict.fromkeys(reduced_dims(len(call.shape), call["dims"]), "_"))
    return Rule(notation([names], [names]), linear_in=(0,))


@rule(
    aten.kthvalue.default,
    aten.median.default,
    aten.median.dim,
    aten.mode.default,
    aten.nanmedian.default,
    aten.nanmedian.dim,
)
def order_statistic(call: Call) -> Rule:
    text, gone = reduction(call)
    return Rule(text, whole=gone)


@rule(aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default)
def extremum_with_index(call: Call) -> Rule:
    text, gone = reduction(call)
    return Rule(text, lowered=gone)


def _first_at(extremum: Any, x: Tensor, dim: int | None) -> tuple[Tensor, Tensor]:
    """The extremum and its first index. NaN beats every number."""
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim % x.ndim)
    best = extremum(x, dim, keepdim=True)
    positions = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
    return best, torch.where((x == best) | (x != x), positions, x.shape[dim]).amin(dim)


@lowering(aten.max.dim)
def max_by_maxima(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _first_at(torch.amax, x, dim)


@lowering(aten.min.dim)
def min_by_minima(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _first_at(torch.amin, x, dim)


@lowering(aten.argmax.default)
def argmax_by_maxima(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first_at(torch.amax, x, dim)[1]


@lowering(aten.argmin.default)
def argmin_by_minima(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first_at(torch.amin, x, dim)[1]


@rule(aten.isin.Tensor_Tensor, aten.bucketize.Tensor)
def search_in_table(call: Call) -> Rule:
    table = ["_"] * getattr(call.inputs[1], "ndim", 0)
    return Rule(notation([["..."], table], [["..."]]), contiguous=True)


@rule(aten.searchsorted.Tensor)
def searchsorted(call: Call) -> Rule:
    return Rule("_, ..., _ -> ..." if len(call.shape) == 1 else "... _, ... v, ... _ -> ... v", contiguous=True)


@rule(aten.histc.default)
def histogram(call: Call) -> Rule | None:
    """With no range given, the bins depend on all the values."""
    return None if call["min"] == call["max"] else Rule("... -> _")
