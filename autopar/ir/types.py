"""A value's type: a meta tensor with its shape and dtype, in which sizes may be symbols."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.layout import Shape
from autopar.layout.sizes import examples
from autopar.layout.substitution import Substitution


class VaryingType(Tensor):
    """A type with a `Size` in its shape. Its bytes are the example's, since they only ever decide cost."""

    __torch_function__ = torch_private.disabled_torch_function
    _shape: Shape

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self._shape

    def size(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def numel(self) -> int:
        return math.prod(self._shape)

    def __len__(self) -> int:
        return self._shape[0]

    def substituted(self, substitution: Substitution) -> Tensor:
        return tensor_type(substitution(self._shape), self.dtype)


@functools.lru_cache(maxsize=8192)
def tensor_type(shape: Shape, dtype: torch.dtype) -> Tensor:
    """A shared meta tensor: a shape and a dtype with no data."""
    with torch_private.no_modes():
        val = torch.empty(plain := examples(shape), dtype=dtype, device="meta")
        if plain != shape:
            val = val.as_subclass(VaryingType)
            val._shape = shape
    return val


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Of a contiguous tensor. The sizes may be symbols."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def example_type(val: Any) -> Any:
    """The type as the example has it, for decisions that change cost alone."""
    if isinstance(val, list):
        return list(map(example_type, val))
    return tensor_type(examples(val.shape), val.dtype) if isinstance(val, VaryingType) else val
