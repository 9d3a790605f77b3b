"""Group norm. A channel dim is the group, then the channel within it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar.rules.batch_norm import per_channel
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
