"""Attention, with as many or fewer key-value heads than query heads."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autopar.ir.kernels import own
from autopar.rank.kernels.attending import repeat_heads
from autopar.rules.rule import Call, Rule, lowering, rule

_QUERIES, _KEYS, _ROWS = "b (kv group) s _", "b kv _ _", "b (kv group) s"
_MASK = "b (kv group) s _"


def _is_grouped(q: Tensor, k: Tensor) -> bool:
    return 1 < k.shape[1] < q.shape[1]


def _lowered(call: Call) -> list[str]:
    return (["kv group"] if _is_grouped(call["q"], call["k"]) else []) + (["s"] if call["causal"] else [])


@rule(own.attention.default)
def attention(call: Call) -> Rule:
    return Rule(f"{_QUERIES}, {_KEYS}, {_KEYS}, {_MASK} -> {_QUERIES}, {_ROWS}", lowered=_lowered(call))


@rule(own.attention_backward.default)
def attention_backward(call: Call) -> Rule:
    inputs = f"{_QUERIES}, {_QUERIES}, {_KEYS}, {_KEYS}, {_MASK}, {_QUERIES}, {_ROWS}"
    return Rule(f"{inputs} -> {_QUERIES}, {_KEYS}, {_KEYS}", lowered=_lowered(call))


def causal_mask(q: Tensor, k: Tensor) -> Tensor:
    """The additive causal mask, from global positions."""
    future = torch.arange(k.shape[-2], device=q.device) > torch.arange(q.shape[-2], device=q.device).unsqueeze(1)
    return torch.where(future, -math.inf, q.new_zeros(()))


def _spelled_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> tuple[Any, ...]:
    """One thing at a time, so that a cut through a group of heads does not cost the causal kernel."""
    if _is_grouped(q, k):
        return q, repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1]), mask, causal
    return q, k, v, causal_mask(q, k)[None, None] if mask is None else mask + causal_mask(q, k), False


@lowering(own.attention.default)
def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Any:
    return own.attention(*_spelled_out(q, k, v, mask, causal), scale)


@lowering(own.attention_backward.default)
def plain_attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Any:
    out, saved, causal, scale = rest
    *operands, causal = _spelled_out(q, k, v, mask, causal)
    grad_q, *shared = own.attention_backward(grad, *operands, out, saved, causal, scale)
    if _is_grouped(q, k):
        shared = [each.unflatten(1, (k.shape[1], -1)).sum(2) for each in shared]
    return grad_q, *shared
