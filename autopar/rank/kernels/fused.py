"""The calls of torch's fused kernels, each in one form for all of its kind. They check and copy nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.cuda.jiterator import _create_jit_fn
from torch.nn.attention import SDPBackend

from ..torch_private import no_modes

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]


def attention_backend(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> SDPBackend:
    """The kernel that torch would train with on this GPU, if `k` had as many heads as `q`. The tensors may be fake."""
    flags = torch.backends.cuda
    enabled = flags.cudnn_sdp_enabled(), flags.flash_sdp_enabled(), flags.mem_efficient_sdp_enabled()
    settings = *enabled, *torch._C._get_sdp_priority_order(), torch.are_deterministic_algorithms_enabled()
    shapes = q.shape, (*q.shape[:2], *k.shape[2:]), None if mask is None else (*mask.shape[:3], k.shape[2])
    return _attention_backend(shapes, q.dtype, q.device, causal, settings)


@functools.lru_cache(maxsize=256)
def _attention_backend(
    shapes: Sequence[Sequence[int] | None], dtype: torch.dtype, device: torch.device, causal: bool, settings: object
) -> SDPBackend:
    if device.type != "cuda" or not torch.cuda.is_available():
        return SDPBackend.MATH

    def stand_in(shape: Sequence[int], trained: bool) -> Tensor:
        return torch.empty(shape[-1], dtype=dtype, device=device, requires_grad=trained).expand(shape)

    with no_modes(), torch.inference_mode(False), torch.enable_grad():
        q, k, mask = (None if shape is None else stand_in(shape, at < 2) for at, shape in enumerate(shapes))
        return SDPBackend(torch._fused_sdp_choice(q, k, k, mask, 0.0, causal))  # type: ignore[arg-type]


# Attention on [batch, heads, length, size]. Forward also gives each query's log-sum-exp, as [batch, heads, length].
# Backward takes the state of the generator for dropout, which it does not read at a rate of 0.


def cpu_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Pair:
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return op(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)


def cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> Triple:
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return op(grad, q, k, v, out, lse, 0.0, causal, attn_mask=mask, scale=scale)


def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Pair:
    op = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    out, lse = op(q, k, v, mask, True, 0.0, causal, False, scale=scale)[:2]
    return out, lse.reshape(q.shape[:3])


def cudnn_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> Triple:
    op = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
    unread, lengths = q.new_empty((), dtype=torch.int64), (None, None, q.shape[2], k.shape[2])
    lse = lse.contiguous().unsqueeze(-1)
    return op(grad, q, k, v, out, lse, unread, unread, mask, *lengths, 0.0, causal, scale=scale)


def flash_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Pair:
    assert mask is None
    return torch.ops.aten._scaled_dot_product_flash_attention.default(q, k, v, 0.0, causal, False, scale=scale)[:2]


def flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> Triple:
    op = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
    seed, offset = (q.new_empty(shape, dtype=torch.int64 if torch.version.hip else torch.uint64) for shape in ([2], []))
    lengths = None, None, q.shape[2], k.shape[2]
    return op(grad, q, k, v, out, lse.contiguous(), *lengths, 0.0, causal, seed, offset, scale=scale)


def efficient_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Pair:
    op = torch.ops.aten._scaled_dot_product_efficient_attention.default
    out, lse = op(q, k, v, mask, True, 0.0, causal, scale=scale)[:2]
    return out, lse[..., : q.shape[2]]


def efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> Triple:
    op = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
    unread, missing = q.new_empty((), dtype=torch.int64), 0 if torch.version.hip else -q.shape[2] % 32
    lse = (F.pad(lse, (0, missing), value=torch.inf) if missing else lse).contiguous()  # It reads 32 rows at a time.
    wanted = [True, True, True, False]
    return op(grad, q, k, v, mask, out, lse, unread, unread, 0.0, wanted, causal, scale=scale)[:3]


# Batch norm


def best_batch_norm(x: Tensor, *rest: Any) -> Triple:
    """`native_batch_norm`, on cuDNN where `F.batch_norm` would be. The rest of its results holds only in training."""
    return torch.ops.aten._batch_norm_impl_index.default(x, *rest, torch.backends.cudnn.enabled)[:3]


def suits_cudnn_backward(x: Tensor, weight: Tensor, eps: float) -> bool:
    """Whether `F.batch_norm` would train on cuDNN, and that then needs no more from forward than the statistics."""
    if not (x.is_cuda and torch.cuda.is_available()):
        return False
    backend = torch._C._select_batch_norm_backend(x, weight, weight, weight, weight, True, eps)
    if backend != torch._C._BatchNormBackend.Cudnn or not x.is_contiguous(memory_format=suggest_memory_format(x)):  # type: ignore[attr-defined]
        return False
    return not torch._C._get_cudnn_batch_norm_reserve_space_size(x, True)  # type: ignore[attr-defined]


def cudnn_batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor, eps: float
) -> Triple:
    grad, reserve = grad.contiguous(memory_format=suggest_memory_format(x)), x.new_empty(0, dtype=torch.uint8)
    weight, mean, rstd = weight.contiguous(), mean.contiguous(), rstd.contiguous()
    return torch.ops.aten.cudnn_batch_norm_backward.default(x, grad, weight, None, None, mean, rstd, eps, reserve)


# Kernels of our own


@functools.cache
def elementwise_kernel(source: str) -> Callable[..., Tensor]:
    """One CUDA kernel from a C++ template for one element. NVRTC compiles it at its first call. Operands broadcast."""
    return _create_jit_fn(source)


# Matrix products


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


@functools.cache
def has_grouped_mm(device: torch.device) -> bool:
    """On other GPUs torch's op reads the offsets to the host, and loops. A plan for absent GPUs takes them as new."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return device.type == "cuda"
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)


@functools.cache
def zeroes_empty_groups(device: torch.device) -> bool:
    """After the H100, a product over no rows is whatever was in the accumulator (pytorch/pytorch#172439)."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] == 9


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch.ops.aten._grouped_mm.default(a, b, ends)
