"""Grouped products, as mixtures of experts call them, recorded as routed products.

Each row's expert is found from the offsets here. `passes/experts/sorts.py` then looks for the sort that made them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.ir.kernels import own


def _groups(ends: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's group, and whether it lies past the last one. Torch never reads such a row, or writes its result."""
    count = ends.shape[0]
    group = torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)
    return group.clamp(max=count - 1), (group >= count).unsqueeze(1)


def _product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    ids, is_past = _groups(ends, x.shape[0])
    return own.routed_mm(x, weights, ids).masked_fill(is_past, 0)


def _outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    ids, is_past = _groups(ends, a.shape[0])
    return own.routed_outer(a.masked_fill(is_past, 0), b.masked_fill(is_past, 0), ids, ends.shape[0])


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Torch's meta kernel takes bfloat16 only, and wants aligned strides, which a graph of values does not keep."""
    if not {a.ndim, b.ndim} <= {2, 3} or (offs is None) != (a.ndim == b.ndim == 3):
        raise RuntimeError("grouped_mm takes operands of 2 or 3 dims, and offs unless both have 3")
    if bias is not None or a.dtype != b.dtype or out_dtype not in (None, a.dtype):
        raise RuntimeError("grouped_mm takes no bias, and its operands and its result have one dtype")
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"grouped_mm cannot multiply {list(a.shape)} by {list(b.shape)}")
    if offs is None:
        return torch.bmm(a, b)
    if offs.ndim != 1 or offs.dtype != torch.int32 or any(x.ndim == 3 and x.shape[0] != offs.shape[0] for x in (a, b)):
        raise RuntimeError("grouped_mm takes offs of int32, with one element for each group")
    if a.ndim == 3:
        return _product(b.mT, a.mT, offs).mT.contiguous()
    return _product(a, b, offs) if b.ndim == 3 else _outer(a.mT, b, offs)


def _gradients(x: Tensor, weights: Tensor, ends: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return _product(grad, weights.mT, ends), _outer(x, grad, ends)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "aten::_grouped_mm": _grouped_mm,
    "transformers::grouped_mm_fallback": _product,
    "transformers::grouped_mm_fallback_backward": _gradients,
}


@functools.cache
def routed_form(op: Any) -> Callable[..., Any] | None:
    """What to record for an op that is a grouped product."""
    return _BY_NAME.get(op.name())


def without_chunked_sums() -> contextlib.AbstractContextManager[None]:
    """Transformers weighs the experts' results in chunks of tokens, to bound one device's memory.

    It counts the whole batch's tokens, so the graph would grow with the job, while a rank's share of them does not.
    """
    module = sys.modules.get("transformers.integrations.moe")
    weighted_sum = inspect.unwrap(getattr(module, "_weighted_sum", lambda: None))  # Another thread may be tracing.
    if "chunk_bytes" not in inspect.signature(weighted_sum).parameters:
        return contextlib.nullcontext()
    return torch_private.overridden(module, "_weighted_sum", functools.partial(weighted_sum, chunk_bytes=2**62))
