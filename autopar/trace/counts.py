"""`bincount` as a sum with a static shape, which the rules cut by rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from autopar.errors import TraceError
from autopar.ir.bounds import is_below
from autopar.trace import source
from autopar.trace.checks import check_when_run
from autopar.trace.reads import Reader

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def bincount(
    read: Callable[[Tensor], fx.Node],
    reader: Reader,
    ids: Tensor,
    weights: Tensor | None = None,
    minlength: int = 0,
) -> Any:
    """NotImplemented if the prologue is to compute it, from tensors that are known before the step."""
    if ids.ndim != 1 or ids.dtype not in _INTEGERS or minlength < 0:
        raise RuntimeError("bincount takes one dim of integers that are not negative, and no negative minlength")
    if weights is not None and weights.shape != ids.shape:
        raise RuntimeError("bincount takes one weight for each id")
    if is_below(read(ids), minlength):
        return _sums(ids, weights, minlength)
    if not reader.obstacle(read(ids)):
        # Counts that the graph itself sums can be traced to their ids, as the offsets of a grouped product must be.
        if minlength and bool(((inside := ids.long().clamp(0, minlength - 1)) == ids).all()):
            return _sums(inside, weights, minlength)
        if weights is None or not reader.obstacle(read(weights)):
            return NotImplemented
        return _sums(ids, weights, ids.bincount(minlength=minlength).shape[0])
    if not minlength:
        return NotImplemented
    ids = ids.long()
    inside = ids.clamp(0, minlength - 1)
    check_when_run(
        (inside != ids).sum() == 0,
        TraceError,
        f"bincount at {source.here()[0]} got an id that is negative, or not below its minlength",
        why="that would change the result's length, which must be known before the step",
        fix="pass a minlength that is above every id",
    )
    return _sums(inside, weights, minlength)


def _sums(ids: Tensor, weights: Tensor | None, length: int) -> Tensor:
    if weights is None:
        weights = torch.ones_like(ids, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(length).scatter_add(0, ids.long(), weights)
