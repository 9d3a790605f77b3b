"""Products in which each row has its own expert's weights. The kernels take the rows sorted by expert."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from . import fused, onednn_mm

_ALIGNMENT = 8
"""Of the GPU's grouped kernel, in elements of bfloat16."""
_MOST_GROUPS = 1023
_ONEDNN_STEP = 32
"""oneDNN compiles code for each new shape, which takes about as long as a product. So it gets multiples of this."""


class RowGroups:
    """How many rows each expert has, one after another."""

    def __init__(self, counts: Tensor, rows: int) -> None:
        self.counts, self.rows = counts, rows

    @functools.cached_property
    def lengths(self) -> list[int]:
        """This waits for a GPU."""
        return self.counts.tolist()

    @functools.cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)


class Sorting(RowGroups):
    """Puts rows in the order of their experts, and back. Rows of one expert keep their order."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        # An id that is out of range fails here. `bincount` would wait for a GPU.
        super().__init__(ids.new_zeros(experts).scatter_add_(0, ids, ids.new_ones(()).expand(ids.shape)), len(ids))
        self.order = ids.argsort(stable=True)
        self.places = inverse(self.order)


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def sort_rows(x: Tensor, sorting: Sorting, repeats: int = 0) -> Tensor:
    """With `repeats`, `x` is [tokens, 1, ...], and each token stands for so many rows: one for each of its experts."""
    return x.squeeze(1).index_select(0, sorting.order // repeats) if repeats else x.index_select(0, sorting.order)


def unsort_rows(x: Tensor, sorting: Sorting) -> Tensor:
    return x.index_select(0, sorting.places)


def is_one_kernel(dtype: torch.dtype, device: torch.device, shape: Sequence[int]) -> bool:
    """Whether a GPU multiplies all groups at once. Otherwise the host reads their lengths, and calls `mm` for each."""
    return suits_one_kernel(dtype, shape) and fused.has_grouped_mm(device)


def suits_one_kernel(dtype: torch.dtype, shape: Sequence[int]) -> bool:
    """`shape` is that of the rank's weights."""
    return dtype == torch.bfloat16 and shape[0] <= _MOST_GROUPS and all(side % _ALIGNMENT == 0 for side in shape[1:])


def grouped_mm(x: Tensor, weights: Tensor, groups: RowGroups, onednn_from: int | None = None) -> Tensor:
    """`x @ weights[e]` for the rows of each expert `e`. oneDNN takes those with at least `onednn_from` rows."""
    if not (x.numel() and weights.numel()):
        return x.new_zeros(x.shape[0], weights.shape[2])
    if is_one_kernel(x.dtype, x.device, weights.shape):
        dense = _aligned(weights.mT).mT if weights.mT.is_contiguous() else _aligned(weights)
        return fused.grouped_mm(_aligned(x), dense, groups.ends)
    out = x.new_empty(x.shape[0], weights.shape[2])
    for rows, weight, part in zip(x.split(groups.lengths), weights, out.split(groups.lengths)):
        if most := _for_onednn(rows.shape[0], onednn_from):
            onednn_mm(rows[:most], weight, out=part[:most])
            rows, part = rows[most:], part[most:]
        if rows.shape[0]:
            torch.mm(rows, weight, out=part)
    return out


def grouped_outer(
    a: Tensor, b: Tensor, groups: RowGroups, out: Tensor | None = None, onednn_from: int | None = None
) -> Tensor:
    """`a.t() @ b` over the rows of each expert: the gradient of its weights. One without rows gets zeros."""
    shape = len(groups.counts), a.shape[1], b.shape[1]
    if not (a.numel() and b.numel()):
        return a.new_zeros(shape) if out is None else out.zero_()
    if is_one_kernel(a.dtype, a.device, shape):
        # With the rows outermost in both operands, the kernel takes groups of any length.
        made = fused.grouped_mm(_aligned(a).t(), _aligned(b), groups.ends)
        if not fused.zeroes_empty_groups(a.device):
            made.masked_fill_(groups.counts.view(-1, 1, 1) == 0, 0)
        return made if out is None else out.copy_(made)
    out = a.new_empty(shape) if out is None else out
    for left, right, part in zip(a.t().split(groups.lengths, 1), b.split(groups.lengths), out):
        if most := _for_onednn(right.shape[0], onednn_from):
            product = onednn_mm(left[:, :most], right[:most])
            torch.addmm(product, left[:, most:], right[most:], out=part)
        else:
            torch.mm(left, right, out=part)
    return out


def _for_onednn(rows: int, fewest: int | None) -> int:
    return 0 if fewest is None or rows < fewest else rows - rows % _ONEDNN_STEP


def grouped_rows(table: Tensor, groups: RowGroups) -> Tensor:
    """`table[e]` for each row of each expert `e`, such as its bias."""
    return table.repeat_interleave(groups.counts, 0, output_size=groups.rows)


def grouped_sum(x: Tensor, groups: RowGroups) -> Tensor:
    """The sum of each expert's rows."""
    ids = torch.repeat_interleave(groups.counts, output_size=x.shape[0])
    return routed_sum(x, ids, len(groups.counts))


def _aligned(x: Tensor) -> Tensor:
    """The kernel checks even the stride of a dim of size 1, which `contiguous` leaves as it is."""
    flat = x.contiguous().view(-1)
    return (flat.clone() if flat.storage_offset() % _ALIGNMENT else flat).view(x.shape)


# The ops of the shared graph, for rows in any order. A rank's code sorts once, and calls the kernels above.


def routed_mm(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """`x[t] @ weights[ids[t]]` for each row `t`."""
    sorting = Sorting(ids, weights.shape[0])
    return unsort_rows(grouped_mm(sort_rows(x, sorting), weights, sorting), sorting)


def routed_outer(a: Tensor, b: Tensor, ids: Tensor, experts: int) -> Tensor:
    """For each expert, the sum of `outer(a[t], b[t])` over its rows."""
    sorting = Sorting(ids, experts)
    return grouped_outer(sort_rows(a, sorting), sort_rows(b, sorting), sorting)


def routed_rows(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids)


def routed_sum(x: Tensor, ids: Tensor, experts: int) -> Tensor:
    """As the gradient of `table[ids]` is summed on one device."""
    return x.new_zeros(experts, *x.shape[1:]).index_put_((ids,), x, accumulate=True)
