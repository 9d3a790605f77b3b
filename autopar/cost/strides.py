"""The order of a value's elements in memory, which decides whether a reshape is free or a copy."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.ir.kernels import own
from autopar.ir.traits import op_traits

aten = torch.ops.aten

_ATTENTION = {own.attention.default, own.attention_backward.default}


@functools.lru_cache(maxsize=8192)
def _strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with torch_private.no_modes():
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


class Strides:
    """Follows meta tensors through ops. Equal ones are one object, so that their ids can serve as keys."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Tensor, Any]] = {}

    def viewed(self, op: Any, tensor: Tensor, rest: tuple[Any, ...]) -> Tensor | list[Tensor] | None:
        """The result of a view op, or None if it has to copy."""
        key = op, id(tensor), rest
        if key not in self._known:
            self._known[key] = tensor, _viewed(op, tensor, rest)
        return self._known[key][1]

    def computed(self, op: Any, val: Tensor, operands: list[Tensor]) -> Tensor:
        """A new tensor. A pointwise op keeps the order of its first operand that is as large."""
        if op in _ATTENTION and val.ndim == 4:
            _, heads, length, size = val.shape
            return _strided(val.shape, (length * heads * size, size, heads * size, 1), val.dtype)
        for tensor in operands if _keeps_order(op) else ():
            if tensor is val:
                break
            if tensor.shape == val.shape and 0 not in tensor.stride():
                return val if tensor.is_contiguous() else _dense_like(val.shape, tensor.stride(), val.dtype)
        return val


@functools.cache
def _keeps_order(op: Any) -> bool:
    return op is not aten.clone.default and (op is aten._to_copy.default or op_traits(op).pointwise)


@functools.lru_cache(maxsize=8192)
def _dense_like(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    dense, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape) - 1, -1, -1), key=strides.__getitem__):
        dense[dim], step = step, step * shape[dim]
    return _strided(shape, tuple(dense), dtype)


def _viewed(op: Any, tensor: Tensor, rest: tuple[Any, ...]) -> Tensor | list[Tensor] | None:
    if op is aten.contiguous.default:
        return tensor if tensor.is_contiguous() else None
    try:
        with torch_private.no_modes():
            made = tensor.view(*rest) if op is aten.reshape.default else op(tensor, *rest)
    except RuntimeError:
        return None
    if isinstance(made, Tensor):
        return _strided(made.shape, made.stride(), made.dtype)
    return [_strided(each.shape, each.stride(), each.dtype) for each in made]
