"""Indexing with masks, in ops that the rules can cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.errors import TraceError
from autopar.rules.scatter import places_in_mask
from autopar.trace import source

aten = torch.ops.aten


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def index_by_masks(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """A mask's dims are merged into one, so that `hidden[labels != -100]` is a look-up in a table that may be cut."""
    positions: list[Tensor | None] = []
    for index in indices:
        if index is not None and is_mask(index):
            dim, end = len(positions), len(positions) + index.ndim
            if index.shape != x.shape[dim:end]:
                raise IndexError(f"a mask of shape {list(index.shape)} indexes dims of shape {list(x.shape[dim:end])}")
            x = x.reshape(*x.shape[:dim], index.numel(), *x.shape[end:])
            index = index.reshape(-1).nonzero().squeeze(1)
        positions.append(index)
    return aten.index.Tensor(x, positions)


def put_by_mask(x: Tensor, mask: Tensor, values: Tensor, accumulate: bool, reads: bool) -> Any:
    """`x[mask] = values`. Unless it `reads` the mask, the graph checks the count, so any mask will do."""
    rest = x.ndim - mask.ndim
    while values.ndim > rest and values.shape[0] == 1:
        values = values.squeeze(0)
    if values.ndim > rest + 1 or not (values.numel() and mask.ndim):
        return NotImplemented
    if values.ndim > rest:
        problem = f"the mask at {source.here()[0]} does not select as many elements as there are values for it"
        fits = mask.sum() == values.shape[0]
        if not reads:
            aten._assert_async.msg(fits, problem)
        elif not fits:
            raise TraceError(problem, fix="one value for each element that it selects, or one for all")
        places = places_in_mask(mask).clamp(max=values.shape[0] - 1)
        values = values.index_select(0, places.flatten()).view(*mask.shape, *values.shape[1:])
    return torch.where(mask.reshape(*mask.shape, *[1] * rest), x + values if accumulate else values, x)
