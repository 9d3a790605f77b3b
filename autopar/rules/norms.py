"""Softmax, layer norm, RMS norm and weight norm. The fused kernel stays unless the normalised dim is cut."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.rules.precision import typed_like, widened
from autopar.rules.reductions import along
from autopar.rules.rule import Call, Rule, dims, lowering, rewrite, rule

aten = torch.ops.aten


@rule(
    aten._softmax.default,
    aten._safe_softmax.default,
    aten._log_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
)
def softmax(call: Call) -> Rule:
    return Rule(along(call), lowered=["along"])


def _shifted(x: Tensor, dim: int) -> Tensor:
    return widened(x) - widened(x).amax(dim, keepdim=True)


@lowering(aten._softmax.default)
def softmax_by_sums(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = _shifted(x, dim).exp()
    return (powers / powers.sum(dim, keepdim=True)).to(torch.float32 if half_to_float else x.dtype)


@lowering(aten._safe_softmax.default)
def safe_softmax_by_sums(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    return softmax_by_sums(x, dim, False).masked_fill(widened(x).amax(dim, keepdim=True) == -torch.inf, 0)


@lowering(aten._log_softmax.default)
def log_softmax_by_sums(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(x, dim)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(torch.float32 if half_to_float else x.dtype)


@lowering(aten._softmax_backward_data.default)
def softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad, out = widened(grad), widened(out)
    return (out * (grad - (grad * out).sum(dim, keepdim=True))).to(dtype)


@lowering(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad, out = widened(grad), widened(out)
    return (grad - out.exp() * grad.sum(dim, keepdim=True)).to(dtype)


def _normalised(call: Call) -> tuple[list[str], str, str]:
    """The normalised factors, their notation, and that of a statistic over them."""
    names = dims(len(call["normalized_shape"]))
    return names, " ".join(names), "... " + "() " * len(names)


@rule(aten.native_layer_norm.default)
def layer_norm(call: Call) -> Rule:
    names, row, statistic = _normalised(call)
    return Rule(f"... {row}, {row}, {row} -> ... {row}, {statistic}, {statistic}", lowered=names)


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(call: Call) -> Rule:
    names, row, statistic = _normalised(call)
    inputs = f"... {row}, ... {row}, {statistic}, {statistic}, {row}, {row}"
    return Rule(f"{inputs} -> ... {row}, {row}, {row}", lowered=names)


def _is_mixed(x: Tensor, *parameters: Tensor | None) -> bool:
    return any(each is not None and each.dtype != x.dtype for each in parameters)


@rewrite(aten.native_layer_norm.default)
def layer_norm_in_one_dtype(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    """With 16-bit rows and 32-bit weights, the kernel's statistics do not have the dtype that the trace is told."""
    if not _is_mixed(x, weight, bias):
        return NotImplemented
    traced = aten.native_layer_norm(x, shape, weight, bias, eps)
    return typed_like(aten.native_layer_norm(widened(x), shape, weight, bias, eps), traced)


@rewrite(aten.native_layer_norm_backward.default)
def layer_norm_backward_in_one_dtype(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, rstd: Tensor, weight: Any, bias: Any, wanted: Any
) -> Any:
    if not _is_mixed(x, weight, bias):
        return NotImplemented
    traced = aten.native_layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted)
    # The saved mean was rounded to 16 bits, which is too coarse to centre a row with.
    mean = widened(x).mean(list(range(-len(shape), 0)), keepdim=True)
    made = aten.native_layer_norm_backward(widened(grad), widened(x), shape, mean, widened(rstd), weight, bias, wanted)
    return typed_like(made, traced)


@lowering(aten.native_layer_norm.default)
def layer_norm_by_sums(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    row = list(range(-len(shape), 0))
    mean = widened(x).mean(row, keepdim=True)
    centred = widened(x) - mean
    rstd = ((centred * centred).mean(row, keepdim=True) + eps).rsqrt()
    out = centred * rstd
    out = out if weight is None else out * weight
    return out if bias is None else out + bias, mean, rstd


@lowering(aten.native_layer_norm_backward.default)
def layer_norm_backward_by_sums(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    row = list(range(-len(shape), 0))
    grad, unit = widened(grad), (widened(x) - mean) * rstd
    scaled = grad if weight is None else grad * weight
    grad_x = rstd * (scaled - scaled.mean(row, keepdim=True) - unit * (scaled * unit).mean(row, keepdim=True))
    return grad_x, (grad * unit).sum_to_size(shape), grad.sum_to_size(shape)


@rule(aten._fused_rms_norm.default)
def rms_norm(call: Call) -> Rule:
    """Only a trace for a GPU has this op and its backward."""
    names, row, statistic = _normalised(call)
    return Rule(f"... {row}, {row} -> ... {row}, {statistic}", lowered=names)


@rule(aten._fused_rms_norm_backward.default)
def rms_norm_backward(call: Call) -> Rule:
    names, row, statistic = _normalised(call)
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
