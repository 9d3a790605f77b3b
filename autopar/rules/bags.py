"""What embedding tables do beyond a look-up, written as look-ups so that the vocabulary may stay cut."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar.rules.rule import rewrite
from autopar.rules.scatter import named

aten = torch.ops.aten
SUM, MEAN, MAX = range(3)


@rewrite(aten.embedding_renorm_.default)
def renorm(weight: Tensor, ids: Tensor, most: float, order: float) -> Tensor:
    norms = torch.linalg.vector_norm(weight, order, 1, keepdim=True)
    too_long = named(ids, weight.shape[0]).unsqueeze(1) & (norms > most)
    return torch.where(too_long, weight * (most / (norms + 1e-7)), weight)


def _bags(ids: Tensor, offsets: Tensor, count: int, padding: int) -> tuple[Tensor, Tensor]:
    """The bag of each id, and a column that says which ids are in none."""
    positions = torch.arange(ids.shape[0], dtype=offsets.dtype, device=ids.device)
    bags = torch.bucketize(positions, offsets, right=True) - 1
    return bags.clamp(max=count - 1), ((ids == padding) | (bags >= count)).unsqueeze(1)


def _sizes(bags: Tensor, left_out: Tensor, count: int) -> Tensor:
    return bags.new_zeros(count, 1).index_add(0, bags, (~left_out).long()).clamp(min=1)


@rewrite(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    scales: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    count = offsets.shape[0] - has_last_offset
    if mode == MAX or by_frequency or not count:
        return NotImplemented
    bags, left_out = _bags(ids, offsets, count, padding)
    rows = aten.embedding(weight, ids)
    rows = rows if scales is None else rows * scales.unsqueeze(1)
    total = rows.new_zeros(count, rows.shape[1]).index_add(0, bags, rows.masked_fill(left_out, 0))
    # The other results serve only the kernel's own backward, and nothing reads them here.
    return (total / _sizes(bags, left_out, count) if mode == MEAN else total,)


@rewrite(aten._embedding_bag_backward.default)
def embedding_bag_backward(grad: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Any:
    rows, by_frequency, mode, _, scales = rest[3:8]
    padding = rest[8] if len(rest) > 8 else -1
    if mode == MAX or by_frequency or not grad.shape[0]:
        return NotImplemented
    bags, left_out = _bags(ids, offsets, grad.shape[0], padding)
    slopes = (grad / _sizes(bags, left_out, grad.shape[0]) if mode == MEAN else grad).index_select(0, bags)
    slopes = slopes if scales is None else slopes * scales.unsqueeze(1)
    return aten.embedding_dense_backward(slopes.masked_fill(left_out, 0), ids, rows, -1, False)


@rewrite(aten._embedding_bag_per_sample_weights_backward.default)
def scales_backward(
    grad: Tensor, weight: Tensor, ids: Tensor, offsets: Tensor, saved: Tensor, mode: int, padding: int = -1
) -> Tensor:
    bags, left_out = _bags(ids, offsets, grad.shape[0], padding)
    return (grad.index_select(0, bags) * aten.embedding(weight, ids)).masked_fill(left_out, 0).sum(1)
