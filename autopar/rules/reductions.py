"""Sums, means and extrema, and ops that run along one dim."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.rules.precision import widened
from autopar.rules.rule import Call, Rule, dims, lowering, notation, rule

aten = torch.ops.aten


def reduced_dims(rank: int, dim: int | Sequence[int] | None) -> list[int]:
    """The dims that a reduction's `dim` argument names, counted from the front. None or [] names all."""
    named = [dim] if isinstance(dim, int) else dim or range(rank)
    return [index % rank for index in named] if rank else []


def reduction(call: Call) -> tuple[str, list[str]]:
    """The notation of an op that reduces its input over `dim`, and the factors that it reduces."""
    names = dims(len(call.shape))
    gone = [names[dim] for dim in reduced_dims(len(names), call.arguments.get("dim"))]
    result = ["()" if name in gone else name for name in names if name not in gone or call.arguments.get("keepdim")]
    return notation([names], [result] * len(call.outputs)), gone


def along(call: Call) -> str:
    """The notation of an op whose tensors all have one shape, and that mixes values along `dim`, called "along"."""
    names = dims(len(call.shape), {call.dim(): "along"})
    return notation([names] * len(call.inputs), [names] * len(call.outputs))


@rule(aten.sum.default, aten.sum.dim_IntList)
def sum_(call: Call) -> Rule:
    return Rule(reduction(call)[0], linear_in=(0,) if call["dtype"] is None else ())


@rule(aten.nansum.default, aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def nonlinear_sum(call: Call) -> Rule:
    return Rule(reduction(call)[0])


@rule(aten.mean.default, aten.mean.dim)
def mean(call: Call) -> Rule:
    text, gone = reduction(call)
    return Rule(text, lowered=gone, linear_in=(0,))


@lowering(aten.mean.default, aten.mean.dim)
def mean_as_sum(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    gone = reduced_dims(x.ndim, dim)
    total = widened(x.to(dtype or x.dtype)).sum(gone, keepdim)
    return (total / math.prod(x.shape[index] for index in gone)).to(dtype or x.dtype)


@rule(aten.amax.default, aten.max.default)
def maximum(call: Call) -> Rule:
    return Rule(reduction(call)[0], reduce="max")


@rule(aten.amin.default, aten.min.default)
def minimum(call: Call) -> Rule:
    return Rule(reduction(call)[0], reduce="min")


def _logical(call: Call) -> str:
    """Unlike other reductions, `any` and `all` over no dims reduce nothing."""
    return "... -> ..." if call.arguments.get("dim") in ([], ()) else reduction(call)[0]


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def any_(call: Call) -> Rule:
    return Rule(_logical(call), reduce="max")


@rule(aten.all.default, aten.all.dim, aten.all.dims)
def all_(call: Call) -> Rule:
    return Rule(_logical(call), reduce="min")


@rule(aten.cumsum.default, aten.cumprod.default, aten.cummax.default, aten.cummin.default, aten.logcumsumexp.default)
def cumulative(call: Call) -> Rule:
    return Rule(along(call), whole=["along"])
