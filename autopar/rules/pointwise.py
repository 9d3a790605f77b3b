"""Ops that act on each element alone. One that torch tags as pointwise needs no entry here."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar.rules.rule import Call, Rule, notation, rewrite, rule

aten = torch.ops.aten


def _elementwise(call: Call, **facts: Any) -> Rule:
    return Rule(notation([["..."]] * len(call.inputs), [["..."]] * len(call.outputs)), **facts)


@rule(
    aten._conj.default,
    aten._conj_physical.default,
    aten._neg_view.default,
    aten._prelu_kernel.default,
    aten._prelu_kernel_backward.default,
    aten.complex.default,
    aten.elu_backward.default,
    aten.floor_divide.default,
    aten.floor_divide.Scalar,
    aten.hardsigmoid_backward.default,
    aten.hardshrink_backward.default,
    aten.hardswish.default,
    aten.hardswish_backward.default,
    aten.hardtanh_backward.default,
    aten.leaky_relu.default,
    aten.leaky_relu_backward.default,
    aten.mish_backward.default,
    aten.polar.default,
    aten.rsub.Tensor,
    aten.silu_backward.default,
    aten.softplus_backward.default,
    aten.softshrink_backward.default,
)
def pointwise(call: Call) -> Rule:
    return _elementwise(call)


@rule(aten.add.Tensor, aten.sub.Tensor)
def add(call: Call) -> Rule:
    return _elementwise(call, additive=(0, 1))


@rule(aten.mul.Tensor)
def mul(call: Call) -> Rule:
    return _elementwise(call, linear_in=(0, 1))


@rule(
    *(aten.neg.default, aten.mul.Scalar, aten.div.Scalar, aten.div.Tensor, aten.native_dropout_backward.default),
    *(aten.clone.default, aten.contiguous.default),
)
def scale(call: Call) -> Rule:
    return _elementwise(call, linear_in=(0,))


@rule(aten._to_copy.default)
def cast(call: Call) -> Rule:
    exact = all(tensor is not None and tensor.is_floating_point() for tensor in (*call.inputs, *call.outputs))
    return _elementwise(call, linear_in=(0,) if exact else ())


@rewrite(aten.copy_.default, aten.copy.default)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """A copy does not depend on what it overwrites."""
    if not isinstance(source, Tensor):
        return torch.full_like(target, source)
    return source.to(target.dtype).expand(target.shape).contiguous()


@rewrite(aten.masked_fill.Tensor)
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """The kernel takes the value to the host first."""
    return torch.where(mask, value.to(x.dtype), x)
