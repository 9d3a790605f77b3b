"""Fused kernels compute 16-bit operands in 32 bits. What is written in their place must do so too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """In the precision in which fused kernels accumulate."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def widen_all(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else widened(tensor) for tensor in tensors]


def typed_like(values: Sequence[Tensor], types: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if like is None else value.to(like.dtype) for value, like in zip(values, types)]


def has_narrow_statistics(x: Tensor) -> bool:
    """The trace is told that the CPU kernel saves 16-bit statistics for 16-bit rows, even where it does not."""
    return x.device.type == "cpu" and x.element_size() < 4
