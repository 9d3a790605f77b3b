"""Batch norm, and so instance norm. Its statistics are the whole batch's, however that is cut."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autopar.rules.precision import has_narrow_statistics, typed_like, widen_all, widened
from autopar.rules.rule import Call, Rule, dims, lowering, notation, rewrite, rule

aten = torch.ops.aten


def _channels(tensor: Tensor | None) -> list[str]:
    """In eval mode the saved statistics may be empty."""
    return ["c" if tensor is not None and tensor.numel() else "_"]


@rule(aten.native_batch_norm.default)
def batch_norm(call: Call) -> Rule:
    x = dims(len(call.shape), {1: "c"})
    text = notation([x, *[["c"]] * 4], [x, *map(_channels, call.outputs[1:])])
    return Rule(text, lowered=[name for name in x if name != "c" and call["training"]])


@rule(aten.native_batch_norm_backward.default)
def batch_norm_backward(call: Call) -> Rule:
    x = dims(len(call.shape), {1: "c"})
    text = notation([x, x, *map(_channels, call.inputs[2:])], [x, ["c"], ["c"]])
    return Rule(text, lowered=[name for name in x if name != "c" and call["train"]])


def _samples(x: Tensor) -> tuple[list[int], int]:
    """The dims that a channel's statistics run over, and how many elements that is."""
    over = [dim for dim in range(x.ndim) if dim != 1]
    return over, math.prod(x.shape[dim] for dim in over)


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """Shaped to broadcast along dim 1 of `x`."""
    return vector.reshape(len(vector), *[1] * (x.ndim - 2))


def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and 1 / deviation. Squaring before centring would save a reduction, but loses the digits."""
    over, count = _samples(x)
    mean = x.sum(over) / count
    centred = x - per_channel(mean, x)
    return mean, ((centred * centred).sum(over) / count + eps).rsqrt()


@rewrite(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def with_explicit_update(
    x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> Any:
    """The kernel writes the running statistics although its schema does not say so. Here they are plain writes."""
    running = (None, None) if training else (running_mean, running_var)
    given = widen_all(x, weight, bias, *running) if has_narrow_statistics(x) else [x, weight, bias, *running]
    out, mean, rstd = aten.native_batch_norm(*given, training, 0.0, eps)
    if training and running_mean is not None:
        count = _samples(x)[1]
        variance, unbias = (rstd.pow(-2) - eps).clamp(min=0), count / (count - 1) if count > 1 else math.nan
        running_mean.copy_((widened(running_mean) * (1 - momentum)).add(mean, alpha=momentum))
        running_var.copy_((widened(running_var) * (1 - momentum)).add(variance, alpha=momentum * unbias))
    if not training and mean.numel():  # As results of the kernel these would count as sums over a cut batch.
        mean, rstd = widened(running_mean), (widened(running_var) + eps).rsqrt()
    elif not training:
        mean, rstd = mean.new_zeros(0), rstd.new_zeros(0)
    return [value.to(x.dtype) for value in (out, mean, rstd)] if has_narrow_statistics(x) else (out, mean, rstd)


@rewrite(aten._native_batch_norm_legit.no_stats)
def without_statistics(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    return aten.native_batch_norm(x, weight, bias, None, None, *settings)


@rewrite(aten._native_batch_norm_legit_no_training.default)
def in_eval_mode(*given: Any) -> Any:
    return aten.native_batch_norm(*given[:5], False, *given[5:])


@rewrite(aten._native_batch_norm_legit_functional.default)
def returning_statistics(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, *settings: Any) -> Any:
    running = mean.clone(), var.clone()
    return *aten.native_batch_norm(x, weight, bias, *running, *settings), *running


@rewrite(aten._batch_norm_with_update.default)
def in_training_mode(*given: Any) -> Any:
    return *aten.native_batch_norm(*given[:5], True, *given[5:]), given[0].new_zeros(0, dtype=torch.uint8)


@rewrite(aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
def without_vendor(x: Tensor, *rest: Any) -> Any:
    """The trace turns these libraries off, so only a direct call gets here."""
    out, *saved = aten.native_batch_norm(x, *rest)
    training = rest[4]
    return out, *(each if training else each.new_zeros(0) for each in saved), x.new_zeros(0, dtype=torch.uint8)


@rewrite(aten.cudnn_batch_norm_backward.default, aten.miopen_batch_norm_backward.default)
def backward_without_vendor(x: Tensor, grad: Tensor, *rest: Any) -> Any:
    return aten.native_batch_norm_backward(grad, x, *rest[:5], True, rest[5], [True] * 3)


@rewrite(aten.batch_norm_backward.default)
def without_workspace(*given: Any) -> Any:
    return aten.native_batch_norm_backward(*given[:-1])


@rewrite(aten.native_batch_norm_backward.default)
def backward_in_one_dtype(grad: Tensor, x: Tensor, *rest: Any) -> Any:
    if not has_narrow_statistics(x):
        return NotImplemented
    *vectors, training, eps, wanted = rest
    traced = aten.native_batch_norm_backward(grad, x, *rest)
    given = widen_all(grad, x, *vectors)
    if training:  # The saved mean was rounded to 16 bits, which is too coarse to centre a channel with.
        given[-2:] = _statistics(widened(x), eps)
    return typed_like(aten.native_batch_norm_backward(*given, training, eps, wanted), traced)


@lowering(aten.native_batch_norm.default)
def batch_norm_by_sums(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    x = widened(x)
    mean, rstd = _statistics(x, eps=rest[-1])
    out = (x - per_channel(mean, x)) * per_channel(rstd if weight is None else rstd * weight, x)
    return out if bias is None else out + per_channel(bias, x), mean, rstd


@lowering(aten.native_batch_norm_backward.default)
def batch_norm_backward_by_sums(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    mean, rstd = rest[2:4]
    over, count = _samples(x)
    grad, centred = widened(grad), widened(x) - per_channel(mean, x)
    # Stacked, the two sums share one reduction.
    total, moment = torch.stack([grad.sum(over), (grad * centred).sum(over)]).unbind()
    slope = grad - per_channel(total / count, x) - centred * per_channel(moment * rstd * rstd / count, x)
    return slope * per_channel(rstd if weight is None else rstd * weight, x), moment * rstd, total
