"""Losses. A mean is a sum over a denominator that counts the whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.rules.precision import widened
from autopar.rules.rule import REWRITES, Call, Rule, dims, lowering, notation, rule

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)

_NLL = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
_NLL_BACKWARD = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)


def _class_dim(scores: Tensor) -> int:
    return min(1, scores.ndim - 1)


def _nll_dims(call: Call) -> tuple[list[str], list[str], list[str]]:
    """Of the scores, the targets and the loss."""
    scores = dims(call["self"].ndim, {_class_dim(call["self"]): "class"})
    targets = [name for name in scores if name != "class"] or ["_"] * call["target"].ndim
    return scores, targets, targets if call["reduction"] == NONE and len(scores) > 1 else []


@rule(*_NLL)
def nll(call: Call) -> Rule:
    scores, targets, loss = _nll_dims(call)
    return Rule(notation([scores, targets, ["class"]], [loss, []]), lowered=["class"])


@rule(*_NLL_BACKWARD)
def nll_backward(call: Call) -> Rule:
    scores, targets, loss = _nll_dims(call)
    return Rule(notation([loss, scores, targets, ["class"], []], [scores]), lowered=["class"])


def _target_weights(target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """What each target counts for."""
    counted = target != ignored
    if weight is None:
        return counted
    return aten.embedding(weight.unsqueeze(1), target.long() * counted).squeeze(-1).masked_fill(~counted, 0)


def _with_own_denominator(op: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    """The denominator then needs only the targets, so its all-reduce starts before the forward pass."""

    def nll(scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
        if reduction != MEAN:
            return op(scores, target, weight, reduction, ignored)[0], scores.new_zeros(())
        count = _target_weights(target, weight, ignored).sum()
        total = widened(op(scores, target, weight, SUM if scores.element_size() > 2 else NONE, ignored)[0])
        return ((total.sum() if total.ndim else total) / count).to(scores.dtype), count.to(scores.dtype)

    return nll


REWRITES.update({op: _with_own_denominator(op) for op in _NLL})


@lowering(*_NLL)
def nll_by_lookup(scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    dim = _class_dim(scores)
    target = target.long() if scores.ndim > 1 else target.long().reshape(())
    classes = torch.arange(scores.shape[dim], device=scores.device)
    index = (target * (target != ignored)).unsqueeze(dim)
    picked = torch.ops.autopar.pick(scores, dim, index, classes, scores.shape[dim]).squeeze(dim)
    losses = -picked.masked_fill(target == ignored, 0) * _target_weights(target, weight, ignored)
    return losses if reduction == NONE else losses.sum(), scores.new_zeros(())


@lowering(*_NLL_BACKWARD)
def nll_backward_by_mask(
    grad: Tensor, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, count: Tensor
) -> Tensor:
    dim = _class_dim(scores)
    target = target.long() if scores.ndim > 1 else target.long().reshape(())
    classes = torch.arange(scores.shape[dim], device=scores.device).view(-1, *[1] * (scores.ndim - dim - 1))
    slopes = -(grad / count if reduction == MEAN else grad) * _target_weights(target, weight, ignored)
    slopes = slopes.masked_fill(target == ignored, 0)
    return torch.where(classes == target.unsqueeze(dim), slopes.unsqueeze(dim), 0)


@rule(torch.ops.autopar.ctc.default)
def ctc(call: Call) -> Rule:
    """Where a sample's targets start among joined ones depends on the lengths of all the samples before it."""
    padded = call["targets"].ndim == 2
    return Rule(f"_ n _, {'n _' if padded else '_'}, n, n -> n, _ n _", whole=[] if padded else ["n"])
