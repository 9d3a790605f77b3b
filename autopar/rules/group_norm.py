"""Group norm, and the fused forms of RMS norm and weight norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.rules.batch_norm import per_channel
from autopar.rules.norms import normalised
from autopar.rules.precision import has_narrow_statistics, typed_like, widen_all, widened
from autopar.rules.rule import Call, Local, Rule, dims, lowering, rewrite, rule

aten = torch.ops.aten


def _grouped(call: Call, template: str) -> Rule:
    spatial = dims(len(call.shape) - 2)

    def resize(local: Local) -> dict[str, Any]:
        return {"N": local.size("n"), "C": local.size("g") * local.size("c"), "group": local.size("g")}

    text = template.format(x=" ".join(["n (g c)", *spatial]))
    return Rule(text, lowered=["c", *spatial], contiguous=True, resize=resize)


@rule(aten.native_group_norm.default)
def group_norm(call: Call) -> Rule:
    return _grouped(call, "{x}, (g c), (g c) -> {x}, n g, n g")


@rule(aten.native_group_norm_backward.default)
def group_norm_backward(call: Call) -> Rule:
    return _grouped(call, "{x}, {x}, n g, n g, (g c) -> {x}, (g c), (g c)")


@rewrite(aten.native_group_norm.default)
def group_norm_in_one_dtype(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    if not has_narrow_statistics(x):
        return NotImplemented
    traced = aten.native_group_norm(x, weight, bias, *sizes)
    return typed_like(aten.native_group_norm(*widen_all(x, weight, bias), *sizes), traced)


@rewrite(aten.native_group_norm_backward.default)
def group_norm_backward_in_one_dtype(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, *rest: Any) -> Any:
    if not has_narrow_statistics(x):
        return NotImplemented
    traced = aten.native_group_norm_backward(grad, x, mean, rstd, *rest)
    # The saved mean was rounded to 16 bits, which is too coarse to centre a group with.
    mean = _group_mean(_in_groups(x, mean.shape[1])).reshape(mean.shape)
    return typed_like(aten.native_group_norm_backward(*widen_all(grad, x, mean, rstd, rest[0]), *rest[1:]), traced)


def _in_groups(x: Tensor, groups: int) -> Tensor:
    return widened(x).unflatten(1, (groups, x.shape[1] // groups))


def _group_mean(grouped: Tensor) -> Tensor:
    return grouped.mean(list(range(2, grouped.ndim)), keepdim=True)


@lowering(aten.native_group_norm.default)
def group_norm_by_sums(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    groups, eps = rest[-2:]
    grouped = _in_groups(x, groups)
    mean = _group_mean(grouped)
    centred = grouped - mean
    rstd = (_group_mean(centred * centred) + eps).rsqrt()
    out = (centred * rstd).reshape(x.shape)
    out = out if weight is None else out * per_channel(weight, x)
    return out if bias is None else out + per_channel(bias, x), mean, rstd


@lowering(aten.native_group_norm_backward.default)
def group_norm_backward_by_sums(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *_: Any
) -> Any:
    groups, over = mean.shape[1], [0, *range(2, x.ndim)]
    mean, rstd = (each.reshape(*each.shape, *[1] * (x.ndim - 1)) for each in (mean, rstd))
    grad, unit = widened(grad), (_in_groups(x, groups) - mean) * rstd
    scaled = _in_groups(grad if weight is None else grad * per_channel(weight, x), groups)
    grad_x = rstd * (scaled - _group_mean(scaled) - unit * _group_mean(scaled * unit))
    return grad_x, (grad * unit.reshape(x.shape)).sum(over), grad.sum(over)


@rule(aten._fused_rms_norm.default)
def rms_norm(call: Call) -> Rule:
    """Only a trace for a GPU has this op and its backward."""
    names, row, statistic = normalised(call)
    return Rule(f"... {row}, {row} -> ... {row}, {statistic}", lowered=names)


@rule(aten._fused_rms_norm_backward.default)
def rms_norm_backward(call: Call) -> Rule:
    names, row, statistic = normalised(call)
    return Rule(f"... {row}, ... {row}, {statistic}, {row} -> ... {row}, {row}", lowered=names)


@lowering(aten._fused_rms_norm.default)
def rms_norm_by_sums(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    x = widened(x)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = ((x * x).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x * rstd if weight is None else x * rstd * weight, rstd


@lowering(aten._fused_rms_norm_backward.default)
def rms_norm_backward_by_sums(
    grad: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, wanted: Sequence[bool]
) -> Any:
    grad, unit = widened(grad), widened(x) * rstd
    scaled = grad if weight is None else grad * weight
    along = (scaled * unit).sum(list(range(-len(shape), 0)), keepdim=True) / math.prod(shape)
    grad_weight = (grad * unit).sum_to_size(shape)
    return (rstd * (scaled - unit * along)).to(x.dtype), grad_weight.to(x.dtype)


@rewrite(aten._weight_norm_interface.default)
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    traced = aten._weight_norm_interface(v, g, dim)
    norms = widened(v).square().sum_to_size(g.shape).sqrt()
    return typed_like([v * (g / norms), norms.reshape(traced[1].shape)], traced)


@rewrite(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    norms = widened(norms).reshape(g.shape)
    grad_g = (widened(grad) * v).sum_to_size(g.shape) / norms
    return (g / norms * (grad - v * (grad_g / norms))).to(v.dtype), grad_g.to(g.dtype)
