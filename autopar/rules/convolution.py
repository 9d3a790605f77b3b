"""Convolutions in any number of dims. A channel dim is the group, then the channel within it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.rules.batch_norm import per_channel
from autopar.rules.rule import Call, Rule, lowering, rewrite, rule

aten = torch.ops.aten


def _is_pointwise(call: Call, dim: int) -> bool:
    """Whether each position along a spatial dim depends on that position alone."""
    settings = [call[name][dim % len(call[name])] for name in ("stride", "padding", "output_padding")]
    return call["weight"].shape[2 + dim] == 1 and settings == [1, 0, 0]


def _convolution(call: Call, template: str, **facts: Any) -> Rule:
    rank = call["weight"].ndim - 2
    spatial = " ".join(f"s{dim}" if _is_pointwise(call, dim) else "_" for dim in range(rank))
    weight = ("(g i) o" if call["transposed"] else "(g o) i") + " _" * rank
    text = template.format(x=f"n (g i) {spatial}", weight=weight, y=f"n (g o) {spatial}")
    if call["groups"] == 1:
        return Rule(text.replace("(g ", "("), **facts)
    return Rule(text, sizes={"g": call["groups"]}, resize=lambda local: {"groups": local.size("g")}, **facts)


@rule(aten.convolution.default)
def convolution(call: Call) -> Rule:
    facts = {"linear_in": (0, 1)} if call["bias"] is None else {"lowered": ["i"]}
    return _convolution(call, "{x}, {weight}, (g o) -> {y}", **facts)


@lowering(aten.convolution.default)
def bias_after_convolution(x: Tensor, weight: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    return aten.convolution(x, weight, None, *settings) + per_channel(bias, x)


@rule(aten.convolution_backward.default)
def convolution_backward(call: Call) -> Rule:
    return _convolution(call, "{y}, {x}, {weight} -> {x}, {weight}, (g o)")


@rewrite(aten.convolution_backward.default)
def with_own_bias_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Sequence[int] | None, *rest: Any
) -> Any:
    """The bias's gradient has no input channels, so as a result of the kernel it would count as a sum over them."""
    *settings, wanted = rest
    if not wanted[2]:
        return NotImplemented
    grad_x, grad_weight, _ = aten.convolution_backward(grad, x, weight, None, *settings, [*wanted[:2], False])
    return grad_x, grad_weight, grad.sum([0, *range(2, grad.ndim)])
