"""Runs attention on the device's fused pair of kernels, and fits the operands to what that pair needs.

Every pair saves the same log-sum-exp for backward, so the graph is the same for all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..torch_private import with_autograd
from . import formulas, fused

_ALIGNMENT = 16
"""A GPU's kernels read rows in pieces of so many bytes."""


class _Kernels(NamedTuple):
    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Attention on [batch, heads, length, size], with an additive mask. Also gives each row's log-sum-exp."""
    if q.device.type == "cpu":
        q, k, v = _dense_rows(q, k, v)
        return fused.cpu_forward(q, k, v, mask, causal, scale)
    return attend_on_gpu(q, k, v, mask, causal, scale)


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    if q.device.type == "cpu":
        grad, q, k, v, out = _dense_rows(grad, q, k, v, out)
        return fused.cpu_backward(grad, q, k, v, mask, out, lse, causal, scale)
    return attend_backward_on_gpu(grad, q, k, v, mask, out, lse, causal, scale)


def attend_on_gpu(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    pair, operands, mask, causal = _fitted(q, k, v, mask, causal)
    out, lse = pair.forward(*operands, mask, causal, scale)
    return _unpadded(out, v), lse


def attend_backward_on_gpu(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    pair, operands, mask, causal = _fitted(q, k, v, mask, causal)
    # The efficient kernel assumes this order, and cuDNN reuses the plan of an earlier call whatever the order is.
    grad, out = (_by_position(_padded(x)) for x in (grad, out))
    grad_q, grad_k, grad_v = pair.backward(grad, *operands, mask, out, lse, causal, scale)
    if grad_k.shape[1] != k.shape[1]:
        grad_k, grad_v = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (grad_k, grad_v))
    return _unpadded(grad_q, q), _unpadded(grad_k, k), _unpadded(grad_v, v)


def _fitted(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
) -> tuple[_Kernels, list[Tensor], Tensor | None, bool]:
    """The pair for this call, and the arguments that its two kernels share."""
    if causal and mask is not None:  # Not every kernel takes both.
        mask, causal = torch.where(_future(q, k), -math.inf, mask), False
    q, k, v = map(_padded, (q, k, v))
    # No fused kernel adds a float32 mask to the scores of 16-bit queries.
    is_mixed = mask is not None and mask.dtype != q.dtype
    backend = SDPBackend.MATH if is_mixed else fused.attention_backend(q, k, mask, causal)
    if backend == SDPBackend.FLASH_ATTENTION:
        return _Kernels(fused.flash_forward, fused.flash_backward), [*map(_aligned, (q, k, v))], mask, causal
    if backend == SDPBackend.CUDNN_ATTENTION:
        if mask is not None:  # As torch does, since cuDNN gives NaN for a row that is all -inf.
            mask = mask.expand(-1, -1, -1, k.shape[2]).nan_to_num(math.nan, math.inf, -65504.0).contiguous()
        q = q if q.stride(1) <= q.stride(2) else _by_position(q)  # Its result takes the order of q.
        return _Kernels(fused.cudnn_forward, fused.cudnn_backward), [*map(_aligned, (q, k, v))], mask, causal
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        k, v = (repeat_heads(x, q.shape[1]) for x in (k, v))
        mask = None if mask is None else _aligned_mask(mask, k.shape[2]).expand(*q.shape[:3], -1)
        return _Kernels(fused.efficient_forward, fused.efficient_backward), [*map(_aligned, (q, k, v))], mask, causal
    return _Kernels(by_products, backward_by_products), [q, k, v], mask, causal


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Give each query head its own copy of its key-value head."""
    if x.shape[-3] == heads:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]


def _future(q: Tensor, k: Tensor) -> Tensor:
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)


def _padded(x: Tensor) -> Tensor:
    """Zeros at the end of each head change no score."""
    missing = -x.shape[-1] % (_ALIGNMENT // x.itemsize)
    return F.pad(x, (0, missing)) if missing else x


def _unpadded(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape[-1] == like.shape[-1] else x[..., : like.shape[-1]]


def _is_aligned(x: Tensor, count: int) -> bool:
    *outer, inner = x.stride()
    return inner == 1 and not any(step % count for step in (*outer, x.storage_offset()))


def _aligned(x: Tensor) -> Tensor:
    return x if _is_aligned(x, _ALIGNMENT // x.itemsize) and 0 not in x.stride() else _copy_by_position(x)


def _by_position(x: Tensor) -> Tensor:
    """Dense, with the heads inside the positions, as a projection leaves them."""
    fits = x.transpose(1, 2).is_contiguous() and _is_aligned(x, _ALIGNMENT // x.itemsize)
    return x if fits else _copy_by_position(x)


def _copy_by_position(x: Tensor) -> Tensor:
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def _aligned_mask(mask: Tensor, keys: int) -> Tensor:
    """Each row starts at a multiple of 8 elements."""
    mask = mask.expand(-1, -1, -1, keys)
    if _is_aligned(mask, 8):
        return mask
    return torch.cat([mask, mask.new_zeros(*mask.shape[:3], 8 - keys % 8)], 3).contiguous()[..., :keys]


# Where no fused kernel fits, as in float64 on a GPU, for the weights that dropout has `kept`, or for changed scores.


def _in_groups(x: Tensor, k: Tensor) -> Tensor:
    """The queries of all heads that share a key-value head, as those of one head."""
    return x.reshape(*k.shape[:2], -1, x.shape[3])


class ScoreFunction(NamedTuple):
    """Changes a block's scores, before the mask is added."""

    formula: str
    operands: Sequence[Tensor]
    """The parts that this block reads."""
    totals: Mapping[int, Tensor] = {}
    """By an operand's number: where backward adds its gradient."""

    def __call__(self, scores: Tensor) -> Tensor:
        return formulas.evaluate(self.formula, self.operands, [slice(None)] * 4, scores).to(scores).expand_as(scores)

    def with_backward(self, scores: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The new scores, and a function from their gradient to that of the old ones."""
        with with_autograd():
            scores, *operands = (x.clone() if x.is_inference() else x.detach() for x in (scores, *self.operands))
            leaves = [x.requires_grad_() for x in (scores, *(operands[number] for number in self.totals))]
            changed = self._replace(operands=operands)(scores)

        def backward(grad: Tensor) -> Tensor:
            if not changed.requires_grad:
                return torch.zeros_like(grad)
            with with_autograd():
                first, *terms = torch.autograd.grad(changed, leaves, grad, materialize_grads=True)
            for total, term in zip(self.totals.values(), terms):
                total.add_(term)
            return first

        return changed.detach(), backward


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    return (_in_groups(q * scale, k) @ k.mT).view(*q.shape[:3], -1)


def _hidden(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """There a function of the scores may give anything, as `log(query - key)` does."""
    hidden = _future(q, k) if causal else q.new_zeros((), dtype=torch.bool)
    return hidden if mask is None else hidden | (mask == -math.inf)


def _weights(scores: Tensor, mask: Tensor | None, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
    """The softmax, and each row's log-sum-exp. It overwrites `scores`."""
    scores = scores if mask is None else scores.add_(mask)
    scores = scores if hidden is None else scores.masked_fill_(hidden, -math.inf)
    top, weights = scores.amax(-1), scores.softmax(-1)
    lse = top - weights.amax(-1).log()
    if mask is None and hidden is None:
        return weights, lse
    is_blind = top == -math.inf
    return weights.masked_fill_(is_blind.unsqueeze(-1), 0), lse.masked_fill_(is_blind, -math.inf)


def _in_32_bits(*tensors: Tensor) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def by_products(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    kept: Tensor | None = None,
    change: ScoreFunction | None = None,
) -> tuple[Tensor, Tensor]:
    """The result has the dtype of `v`. With `change`, which may hide keys itself, a blind row's log-sum-exp is -inf."""
    dtype, (q, k, v) = v.dtype, _in_32_bits(q, k, v)
    if change is None:
        weights, lse = _weights(_scores(q, k, scale), mask, _future(q, k) if causal else None)
        lse = lse.nan_to_num(math.nan, math.inf, 0)
    else:
        weights, lse = _weights(_copy(change(_scores(q, k, scale))), mask, _hidden(q, k, mask, causal))
    out = _in_groups(weights if kept is None else weights.mul_(kept), k) @ v
    return out.view(q.shape).to(dtype), lse


def backward_by_products(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
    kept: Tensor | None = None,
    change: ScoreFunction | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, (grad, q, k, v) = v.dtype, _in_32_bits(grad, q, k, v)
    if change is None:
        weights, own_lse = _weights(_scores(q, k, scale), mask, _future(q, k) if causal else None)
    else:
        (changed, through_change), hidden = change.with_backward(_scores(q, k, scale)), _hidden(q, k, mask, causal)
        weights, own_lse = _weights(_copy(changed), mask, hidden)
    grad = grad * (own_lse - lse).exp().unsqueeze(-1)  # These keys' share of each row.
    means = _in_groups((grad * out).sum(-1, keepdim=True), k)
    left, weights, grad = (_in_groups(x, k) for x in (weights if kept is None else weights * kept, weights, grad))
    slopes = (grad @ v.mT).mul_(left).addcmul_(weights, means, value=-1)
    if change is not None:
        slopes = _in_groups(through_change(slopes.view(changed.shape)).masked_fill(hidden, 0), k)
    grad_q, grad_k = (slopes @ k).view(q.shape) * scale, slopes.mT @ _in_groups(q, k) * scale
    return grad_q.to(dtype), grad_k.to(dtype), (left.mT @ grad).to(dtype)
