"""Ops that make a tensor from sizes alone. All of them become `full`, so that they depend on no other tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.rules.rule import REWRITES, Call, Rule, rewrite, rule

aten = torch.ops.aten


@rule(aten.full.default)
def full(call: Call) -> Rule:
    return Rule("-> ...", resize=lambda local: {"size": local.shape})


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default)
def ramp(call: Call) -> Rule:
    """Made whole and then sliced, which is how a shard learns its global indices."""
    return Rule("-> unsliced", whole=["unsliced"])


@rule(aten.scalar_tensor.default)
def scalar(call: Call) -> Rule:
    return Rule("-> ")


@rewrite(aten.full_like.default, aten.fill.Scalar)
def full_like(tensor: Tensor, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return new_full(tensor, tensor.shape, value, dtype)


@rewrite(aten.new_full.default)
def new_full(tensor: Tensor, size: Sequence[int], value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(size, value, dtype=dtype or tensor.dtype, device=tensor.device)


@rewrite(aten.fill.Tensor)
def fill(tensor: Tensor, value: Tensor) -> Tensor:
    return value.to(tensor.dtype).expand(tensor.shape).contiguous()


def _sized(value: int) -> Callable[..., Tensor]:
    def make(size: Sequence[int], *_: Any, dtype: torch.dtype | None = None, device: Any = None, **__: Any) -> Tensor:
        return torch.full(size, value, dtype=dtype or torch.get_default_dtype(), device=device)

    return make


def _filled(make: Callable[..., Tensor], leading: int, value: int) -> Callable[..., Tensor]:
    return lambda *args, **options: make(*args[:leading], value, **options)


# Memory that was never written holds zeros here: replicas must agree on it.
REWRITES.update(
    {
        **dict.fromkeys([aten.zeros.default, aten.empty.memory_format, aten.empty_strided.default], _sized(0)),
        **dict.fromkeys([aten.empty_permuted.default, aten._efficientzerotensor.default], _sized(0)),
        **dict.fromkeys([aten.zeros_like.default, aten.empty_like.default], _filled(full_like, 1, 0)),
        **dict.fromkeys([aten.new_zeros.default, aten.new_empty.default], _filled(new_full, 2, 0)),
        aten.new_empty_strided.default: _filled(new_full, 2, 0),
        aten.zero.default: _filled(full_like, 1, 0),
        aten.ones.default: _sized(1),
        aten.ones_like.default: _filled(full_like, 1, 1),
        aten.new_ones.default: _filled(new_full, 2, 1),
    }
)
