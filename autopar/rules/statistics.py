"""Reductions that become sums and maxima when a reduced dim is cut: variances, norms and logsumexp."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autopar.rules.precision import widened
from autopar.rules.reductions import reduced_dims, reduction
from autopar.rules.rule import Call, Rule, lowering, rule

aten = torch.ops.aten


@rule(
    aten.var.correction,
    aten.std.correction,
    aten.var_mean.correction,
    aten.std_mean.correction,
    aten.linalg_vector_norm.default,
    aten.logsumexp.default,
)
def statistic(call: Call) -> Rule:
    text, gone = reduction(call)
    return Rule(text, lowered=gone)


@rule(aten.prod.default, aten.prod.dim_int)
def product(call: Call) -> Rule:
    text, gone = reduction(call)
    return Rule(text, whole=gone)


def _squares(x: Tensor) -> Tensor:
    return x.abs().square() if x.is_complex() else x * x


@lowering(aten.var.correction, aten.var_mean.correction)
def variance_by_sums(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    gone, x = reduced_dims(x.ndim, dim), widened(x)
    freedom = math.prod(x.shape[index] for index in gone) - (1 if correction is None else correction)
    mean = x.mean(gone, keepdim=True)
    return _squares(x - mean).sum(gone) / max(0, freedom), mean


@lowering(aten.std.correction, aten.std_mean.correction)
def deviation_by_sums(*args: Any, **options: Any) -> Any:
    variance, mean = variance_by_sums(*args, **options)
    return variance.sqrt(), mean


@lowering(aten.linalg_vector_norm.default)
def norm_by_sums(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    gone, x = reduced_dims(x.ndim, dim), widened(x.to(dtype or x.dtype))
    if order == 2:
        return _squares(x).sum(gone).sqrt()
    if math.isinf(order):
        return x.abs().amax(gone) if order > 0 else x.abs().amin(gone)
    return (x != 0).sum(gone) if order == 0 else x.abs().pow(order).sum(gone).pow(1 / order)


@lowering(aten.logsumexp.default)
def logsumexp_by_sums(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    gone, x = reduced_dims(x.ndim, dim), widened(x)
    shift = (x.real if x.is_complex() else x).amax(gone, keepdim=True)
    shift = shift.masked_fill(shift.abs() == math.inf, 0)
    return (x - shift).exp().sum(gone, keepdim=True).log() + shift
