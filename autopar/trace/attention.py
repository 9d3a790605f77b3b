"""`scaled_dot_product_attention` as one device-neutral pair of ops, so that no device's kernel is baked in."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.errors import TraceError
from autopar.ir.kernels import own
from autopar.rank.kernels.attending import ScoreFunction, repeat_heads
from autopar.rank.kernels.blockwise import tiling_on
from autopar.rules.precision import widened


class Variant(NamedTuple):
    """All that an attention takes beside tensors."""

    scale: float
    causal: bool = False
    dropout: float = 0.0
    score: str = ""
    """A formula for what each score becomes."""
    has_ones: bool = False
    """Whether the values end in a column of ones, through which the log-sum-exp can get a gradient."""


class BlockAttention(torch.autograd.Function):
    """Gives the result and the log-sum-exp. `own_operands` are those of the formula for the scores.

    The mask and dropout's flags are whole tensors here. `causal.py` then finds their formulas.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        kept: Tensor | None,
        variant: Variant,
        *own_operands: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.variant, operands = variant, list(own_operands)
        ctx.keywords = ({"highest": 0} if variant.causal else {}) | ({"score": variant.score} if variant.score else {})
        if mask is not None:
            ctx.keywords["visible" if mask.dtype == torch.bool else "bias"] = f"x{len(operands)}"
            operands.append(mask)
        if kept is not None:
            ctx.keywords |= {"kept": f"x{len(operands)}", "dropout": variant.dropout}
            operands.append(kept)
        out, lse = own.attention(q, k, v, variant.scale, operands, **ctx.keywords)
        ctx.save_for_backward(q, k, v, mask, kept, out, lse, *operands)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_lse: Tensor) -> Any:
        q, k, v, mask, kept, out, lse, *operands = ctx.saved_tensors
        variant, needed = ctx.variant, ctx.needs_input_grad[6:]
        trained = [number for number, is_needed in enumerate(needed) if is_needed]
        if torch.is_grad_enabled():  # A gradient penalty differentiates this gradient again.
            if variant.has_ones:
                raise TraceError("attention's log-sum-exp has no second derivative", fix="do not ask for the lse")
            q, k, v = (x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in (q, k, v))
            operands = [x.view_as(x) for x in operands[: len(needed)]]
            change = ScoreFunction(variant.score, operands) if variant.score else None
            again = _by_products(q, k, v, mask, variant.dropout, variant.causal, variant.scale, kept, change)
            wanted = q, k, v, *(operands[number] for number in trained)
            grads = [*torch.autograd.grad(again, wanted, grad, create_graph=True, allow_unused=True)]
        else:
            if variant.has_ones:
                # A score's gradient is weight * (grad @ v - grad @ out + grad_lse). The ones give the last term.
                grad = torch.cat([grad[..., :-1], grad_lse.unsqueeze(-1).to(grad.dtype)], -1)
                out = F.pad(out[..., :-1], (0, 1))
            given = grad, q, k, v, out, lse, variant.scale, operands
            grads = [*own.attention_backward(*given, **ctx.keywords)]
            grads += own.attention_operand_gradients(*given, trained=trained, **ctx.keywords) if trained else []
        of_operands = dict(zip(trained, grads[3:]))
        return *grads[:3], None, None, None, *map(of_operands.get, range(len(needed)))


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
            # Torch runs other shapes as products, whose gradients differ for a row that a finite mask hides wholly.
            score = "" if mask is None or mask.dtype == torch.bool or _torch_fuses(q, k, v, enable_gqa) else "score"
            dims, (q, k, v) = max(q.ndim, k.ndim, v.ndim), _for_kernels(q, k, v)
            mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
            shape = *q.shape[:3], k.shape[2]
            kept = q.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout_p) if dropout_p else None
            out = BlockAttention.apply(q, k, v, mask, kept, Variant(scale, is_causal, float(dropout_p), score))[0]
            out = out if out.shape[3] == value.shape[-1] else out[..., : value.shape[-1]]
            return out if dims == 4 else out.reshape(out.shape[4 - dims :])
        if enable_gqa:
            k, v = repeat_heads(k, q.shape[-3]), repeat_heads(v, q.shape[-3])
        return _by_products(q, k, v, mask, dropout_p, is_causal, scale)


def _is_short(q: Tensor, k: Tensor) -> bool:
    """Then a CPU is faster if backward keeps dropout's weights than if it computes and draws them again."""
    tiling, scores = tiling_on(q.device), q.shape[-2] * k.shape[-2]
    return tiling.on_host and isinstance(scores, int) and scores <= (2 * tiling.shortest) ** 2


def _fusable(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether `_for_kernels` can give them the shapes that blocks and rings take."""
    if not all(2 + grouped <= x.ndim <= 4 and x.numel() for x in (q, k, v)):
        return False
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        return False
    (rows, heads), (key_rows, key_heads) = _rows_and_heads(q), _rows_and_heads(k)
    heads_fit = heads % key_heads == 0 if grouped else heads == key_heads or 1 in (heads, key_heads)
    if not heads_fit or not (rows == key_rows or 1 in (rows, key_rows)):
        return False
    scores = (*_planes(q, k), q.shape[-2], k.shape[-2])[-max(q.ndim, k.ndim) :]
    return mask is None or (not mask.requires_grad and torch.broadcast_shapes(mask.shape, scores) == scores)


def _torch_fuses(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    is_alike = q.ndim == k.ndim == 4 and q.shape[0] == k.shape[0] and q.shape[3] == v.shape[3]
    return is_alike and (grouped or q.shape[1] == k.shape[1])


def _rows_and_heads(x: Tensor) -> tuple[int, ...]:
    """A dim that is missing counts as 1."""
    return (1, 1, *x.shape)[-4:-2]


def _planes(q: Tensor, k: Tensor) -> list[int]:
    """The rows and heads of the scores."""
    return [of_k if of_q == 1 else of_q for of_q, of_k in zip(_rows_and_heads(q), _rows_and_heads(k))]


def _for_kernels(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """With 4 dims, the same rows and one head size. Columns of zeros change no score, and give zeros in the result."""
    (rows, heads), size = _planes(q, k), max(q.shape[-1], v.shape[-1])
    _, key_heads = _rows_and_heads(k)

    def fitted(x: Tensor, planes: tuple[int, int]) -> Tensor:
        x = x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))
        x = x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]
        return x if x.shape[:2] == planes else x.expand(*planes, -1, -1)

    return [fitted(q, (rows, heads)), fitted(k, (rows, key_heads)), fitted(v, (rows, key_heads))]


def _by_products(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    scale: float,
    kept: Tensor | None = None,
    change: ScoreFunction | None = None,
) -> Tensor:
    if q.ndim == k.ndim == 4 and q.shape[1] > k.shape[1] > 1:
        k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    scores = (widened(q) * scale) @ widened(k).transpose(-2, -1)
    scores = scores if change is None else change(scores)
    masks = [] if mask is None else [mask]
    if causal:
        keys, queries = (torch.arange(x.shape[-2], device=q.device) for x in (k, q))
        masks.append(keys <= queries.unsqueeze(1))
    for each in masks:
        scores = scores + (torch.where(each, q.new_zeros(()), -math.inf) if each.dtype == torch.bool else each)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    weights = F.dropout(weights, p) if kept is None else weights * kept / (1 - p)
    return (weights @ widened(v)).to(q.dtype)
