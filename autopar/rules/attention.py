"""Attention, with as many or fewer key-value heads than query heads."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autopar.rules.rule import Call, Rule, lowering, rule

own = torch.ops.autopar

_QUERIES, _KEYS, _ROWS = "b (kv group) s _", "b kv _ _", "b (kv group) s"
_MASK = "b (kv group) s _"


def _lowered(call: Call) -> list[str]:
    grouped = 1 < call["k"].shape[1] < call["q"].shape[1]
    return (["kv group"] if grouped else []) + (["s"] if call["causal"] else [])


@rule(own.attention.default)
def attention(call: Call) -> Rule:
    return Rule(f"{_QUERIES}, {_KEYS}, {_KEYS}, {_MASK} -> {_QUERIES}, {_ROWS}", lowered=_lowered(call))


@rule(own.attention_backward.default)
def attention_backward(call: Call) -> Rule:
    inputs = f"{_QUERIES}, {_QUERIES}, {_KEYS}, {_KEYS}, {_MASK}, {_QUERIES}, {_ROWS}"
    return Rule(f"{inputs} -> {_QUERIES}, {_KEYS}, {_KEYS}", lowered=_lowered(call))


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Give each query head its own copy of its key-value head."""
    if x.shape[-3] == heads:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)


def causal_mask(q: Tensor, k: Tensor) -> Tensor:
    """The additive causal mask, from global positions."""
    future = torch.arange(k.shape[-2], device=q.device) > torch.arange(q.shape[-2], device=q.device).unsqueeze(1)
    return torch.where(future, -math.inf, q.new_zeros(()))


def _spelled_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> tuple[Any, ...]:
    if causal:
        mask = causal_mask(q, k)[None, None] if mask is None else mask + causal_mask(q, k)
    return q, repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1]), mask


@lowering(own.attention.default)
def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Any:
    return own.attention(*_spelled_out(q, k, v, mask, causal), False, scale)


@lowering(own.attention_backward.default)
def plain_attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Any:
    out, saved, causal, scale = rest
    grad_q, *shared = own.attention_backward(grad, *_spelled_out(q, k, v, mask, causal), out, saved, False, scale)
    if k.shape[1] != q.shape[1]:
        shared = [each.unflatten(1, (k.shape[1], -1)).sum(2) for each in shared]
    return grad_q, *shared
