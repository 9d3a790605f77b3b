"""Views and in-place writes, said with values alone.

A write to a view is carried back to the tensor that owns the memory, and the other views are made again when
they are next read:

    row = x[0]; row += 1; y = x * 2     becomes     x1 = select_scatter(x, x[0] + 1, 0, 0); y = x1 * 2
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from autopar.errors import TraceError
from autopar.ir.nodes import shape_of
from autopar.ir.types import dense_strides, tensor_type

aten = torch.ops.aten


class Writer(Protocol):
    def add(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any: ...
    def inline(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any: ...


@dataclass(frozen=True)
class View:
    """A view op with all its arguments but the tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor

    def of(self, base: fx.Node, writer: Writer) -> fx.Node:
        return writer.add(self.op, (base, *self.args), self.kwargs, self.result)

    def put_back(self, base: Tensor, part: Tensor) -> Tensor:
        """`base` with this view of it replaced by `part`."""
        if self.op in _INVERSES:
            return _INVERSES[self.op](base, part, *self.args, **self.kwargs)
        positions = self.op(torch.arange(base.numel(), device=base.device).view(base.shape), *self.args, **self.kwargs)
        return base.flatten().index_put((positions.flatten(),), part.flatten()).view(base.shape)


_INVERSES: dict[Any, Callable[..., Tensor]] = {
    aten.reshape.default: lambda base, part, shape: part.reshape(base.shape),
    aten.alias.default: lambda base, part: part,
    aten.t.default: lambda base, part: part.t(),
    aten.transpose.int: lambda base, part, first, second: part.transpose(first, second),
    aten.permute.default: lambda base, part, dims: part.movedim(tuple(range(part.ndim)), tuple(dims)),
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
    aten.view.dtype: lambda base, part, dtype: part.view(base.dtype),
    aten.view_as_real.default: lambda base, part: torch.complex(part[..., 0], part[..., 1]),
    aten.view_as_complex.default: lambda base, part: torch.view_as_real(part),
    aten._conj.default: lambda base, part: part.conj(),
    aten._neg_view.default: lambda base, part: -part,
}


class Alias:
    """A tensor's present value. It owns its memory, or is a view of another alias."""

    def __init__(self, value: fx.Node, strides: Sequence[int] = (), base: tuple[Alias, View] | None = None) -> None:
        self.value = self.first_value = value
        self._strides = strides
        self._base = base
        self._base_value = base[0].value if base else None

    @property
    def root(self) -> Alias:
        return self._base[0].root if self._base else self

    def read(self, writer: Writer) -> fx.Node:
        if self._base:
            base, view = self._base
            if base.read(writer) is not self._base_value:
                self.value, self._base_value = view.of(base.value, writer), base.value
        return self.value

    def write(self, value: fx.Node, writer: Writer) -> None:
        if self._base:
            base, view = self._base
            base.write(writer.inline(view.put_back, base.read(writer), value), writer)
            self._base_value = base.value
        self.value = value

    def view(self, view: View, writer: Writer) -> Alias:
        return Alias(view.of(self.read(writer), writer), base=(self, view))

    def strided(self, result: Tensor, strides: Sequence[int], offset: int, writer: Writer) -> Alias:
        """`as_strided`, which reads the root's elements in the order that they had in memory when traced."""
        root = self.root
        shape = shape_of(root.value)
        order, stored, dense = _in_memory(shape, root._strides)
        count = math.prod(shape)
        if count and not dense:
            raise TraceError("as_strided reads memory that has gaps", fix="call .contiguous() first")
        ordered = root.view(View(aten.permute.default, (order,), {}, tensor_type(stored, result.dtype)), writer)
        new_order, new_stored, new_dense = _in_memory(result.shape, strides)
        if new_dense and not offset and result.numel() == count:
            # It only regroups and reorders dims, as torch's pooling does for channels-last input, so cuts pass through.
            regroup = View(aten.reshape.default, (list(new_stored),), {}, tensor_type(new_stored, result.dtype))
            back = [new_order.index(dim) for dim in range(result.ndim)]
            return ordered.view(regroup, writer).view(View(aten.permute.default, (back,), {}, result), writer)
        flat = ordered.view(View(aten.reshape.default, ([count],), {}, tensor_type((count,), result.dtype)), writer)
        where = (list(result.shape), list(strides), offset)
        return flat.view(View(torch.ops.autopar.strided.default, where, {}, result), writer)


def _in_memory(shape: Sequence[int], strides: Sequence[int]) -> tuple[list[int], tuple[int, ...], bool]:
    """The dims from the outermost in memory, their sizes, and whether they leave no gap and no overlap."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    stored = tuple(shape[dim] for dim in order)
    return order, stored, all(shape[d] < 2 or strides[d] == dense for d, dense in zip(order, dense_strides(stored)))
