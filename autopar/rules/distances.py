"""Distances and losses that compare two tensors, and the activations that come with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.rules.losses import MEAN, NONE, SUM
from autopar.rules.precision import widened
from autopar.rules.rule import LOWERINGS, Call, Rule, dims, last, notation, rewrite, rule

aten = torch.ops.aten

_NAMES = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")
_FORWARD = [aten.binary_cross_entropy_with_logits.default, *(getattr(aten, name).default for name in _NAMES)]
_BACKWARD = [getattr(aten, f"{name}_backward").default for name in _NAMES]


@rule(*_FORWARD, *_BACKWARD)
def elementwise_loss(call: Call) -> Rule | None:
    if call["self"].shape != call["target"].shape:
        return None
    names = dims(call["self"].ndim)
    text = notation([last(names, tensor) for tensor in call.inputs], [last(names, call.outputs[0])])
    return Rule(text, lowered=names if call["reduction"] == MEAN else [])


def _with_reduction(op: Any, reduction: int, args: Any, kwargs: Any) -> Tensor:
    given = zip(torch_private.arguments(op), torch_private.flat_arguments(op, args, kwargs))
    return op(*(reduction if argument.name == "reduction" else value for argument, value in given))


def _mean_as_sum(op: Any) -> Callable[..., Tensor]:
    def lowered(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.element_size() > 2:
            return _with_reduction(op, SUM, (x, *args), kwargs) / x.numel()
        return widened(_with_reduction(op, NONE, (x, *args), kwargs)).mean()  # A 16-bit sum could overflow.

    return lowered


def _slope_of_sum(op: Any) -> Callable[..., Tensor]:
    def lowered(grad: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.element_size() > 2:
            return _with_reduction(op, SUM, (grad / x.numel(), x, *args), kwargs)
        wide = [widened(each) if isinstance(each, Tensor) else each for each in (grad, x, *args)]
        return lowered(*wide, **kwargs)  # A 16-bit share of the gradient could underflow.

    return lowered


LOWERINGS.update({op: _mean_as_sum(op) for op in _FORWARD} | {op: _slope_of_sum(op) for op in _BACKWARD})


@rewrite(aten.dist.default)
def dist(x: Tensor, other: Tensor, order: float = 2) -> Tensor:
    return torch.linalg.vector_norm(x - other, order)


@rule(aten._cdist_forward.default, aten._euclidean_dist.default)
def all_pairs(call: Call) -> Rule:
    return Rule("... m _, ... n _ -> ... m n")


@rule(aten._cdist_backward.default)
def all_pairs_backward(call: Call) -> Rule:
    return Rule("... m n, ... m d, ... n d, ... m n -> ... m d", contiguous=True)


@rule(aten.log_sigmoid_forward.default, aten.log_sigmoid_backward.default)
def log_sigmoid(call: Call) -> Rule:
    """Accelerators leave the saved buffer empty."""

    def entry(tensor: Tensor | None) -> list[str]:
        return ["..." if getattr(tensor, "shape", ()) == call.shape else "_"]

    return Rule(notation(map(entry, call.inputs), map(entry, call.outputs)))


@rewrite(aten.log_sigmoid_forward.default)
def log_sigmoid_without_buffer(x: Tensor) -> tuple[Tensor, Tensor]:
    """As a result of the kernel, an empty buffer would count as a sum over every cut dim."""
    out, buffer = aten.log_sigmoid_forward(x)
    return out, buffer if buffer.numel() else buffer.new_zeros(buffer.shape)


@rule(aten.glu.default, aten.glu_backward.default)
def glu(call: Call) -> Rule:
    both, half = (dims(len(call.shape), {call.dim(): name}) for name in ("(_halves gated)", "gated"))
    return Rule(notation([both], [half]) if call.op is aten.glu.default else notation([half, both], [both]))
