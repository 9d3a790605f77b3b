"""`scaled_dot_product_attention` as one device-neutral pair of ops, so that no device's kernel is baked in."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.errors import TraceError
from autopar.ir.kernels import own
from autopar.rank.kernels.attending import repeat_heads
from autopar.rank.kernels.blockwise import tiling_on
from autopar.rules.precision import widened


class _Attention(torch.autograd.Function):
    """The mask and dropout's flags are whole tensors here. `causal.py` then finds their formulas."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
        ctx.options = p, causal, scale = options
        operands, ctx.keywords = [], {"highest": 0} if causal else {}
        if mask is not None:
            operands.append(mask)
            ctx.keywords["visible" if mask.dtype == torch.bool else "bias"] = "x0"
        if p:
            ctx.keywords |= {"kept": f"x{len(operands)}", "dropout": p}
            operands.append(q.new_empty((*q.shape[:3], k.shape[2]), dtype=torch.bool).bernoulli_(1 - p))
        out, lse = own.attention(q, k, v, scale, operands, **ctx.keywords)
        ctx.save_for_backward(q, k, v, mask, out, lse, *operands)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, mask, out, lse, *operands = ctx.saved_tensors
        p, causal, scale = ctx.options
        if torch.is_grad_enabled():  # A gradient penalty differentiates this gradient again.
            q, k, v = (x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in (q, k, v))
            again = _by_products(q, k, v, mask, p, causal, scale, operands[-1] if p else None)
            return *torch.autograd.grad(again, (q, k, v), grad, create_graph=True), *[None] * 4
        return *own.attention_backward(grad, q, k, v, out, lse, scale, operands, **ctx.keywords), *[None] * 4


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    q, k, v, mask, device = query, key, value, attn_mask, query.device.type
    if torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (q, k, v))
        mask = mask if mask is None or mask.dtype == torch.bool else mask.to(q.dtype)
    if not q.dtype == k.dtype == v.dtype:
        raise TraceError(f"attention got {q.dtype}, {k.dtype} and {v.dtype}", fix="one dtype for query, key and value")
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.clone()  # Torch does not keep this one for backward, so the step may change it.
    elif mask is not None:
        # A float32 mask stays so beside 16-bit queries, where its least value would round to -inf.
        mask = mask.to(torch.promote_types(q.dtype, mask.dtype) if mask.dtype == torch.float32 else q.dtype)
    with torch.autocast(device, enabled=False):
        if _fusable(q, k, v, mask, enable_gqa) and (not dropout_p or (0 < dropout_p < 1 and not _is_short(q, k))):
            mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
            return _Attention.apply(q, k, v, mask, float(dropout_p), is_causal, scale)
        if enable_gqa:
            k, v = repeat_heads(k, q.shape[-3]), repeat_heads(v, q.shape[-3])
        return _by_products(q, k, v, mask, dropout_p, is_causal, scale)


def _is_short(q: Tensor, k: Tensor) -> bool:
    """Then a CPU is faster if backward keeps dropout's weights than if it computes and draws them again."""
    tiling, scores = tiling_on(q.device), q.shape[2] * k.shape[2]
    return tiling.on_host and isinstance(scores, int) and scores <= (2 * tiling.shortest) ** 2


def _fusable(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    if q.ndim != 4 or k.shape != v.shape or k.ndim != 4 or not (q.numel() and k.numel()):
        return False
    heads_fit = q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1]
    scores = (*q.shape[:-1], k.shape[2])
    mask_fits = mask is None or (not mask.requires_grad and torch.broadcast_shapes(mask.shape, scores) == scores)
    return heads_fit and mask_fits and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])


def _by_products(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    scale: float,
    kept: Tensor | None = None,
) -> Tensor:
    if q.ndim == k.ndim == 4 and q.shape[1] > k.shape[1] > 1:
        k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    scores = (widened(q) * scale) @ widened(k).transpose(-2, -1)
    masks = [] if mask is None else [mask]
    if causal:
        keys, queries = (torch.arange(x.shape[-2], device=q.device) for x in (k, q))
        masks.append(keys <= queries.unsqueeze(1))
    for each in masks:
        scores = scores + (torch.where(each, q.new_zeros(()), -math.inf) if each.dtype == torch.bool else each)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    weights = F.dropout(weights, p) if kept is None else weights * kept / (1 - p)
    return (weights @ widened(v)).to(q.dtype)
