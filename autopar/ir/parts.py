"""How results combine when parts of a batch run as batches of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from autopar.errors import PlanError


def filled_parts(samples: int, ranks: int, wanted: int) -> int:
    """How many of the wanted microbatches get a sample on some rank."""
    return next((count for count in range(wanted, 1, -1) if samples > (count - 1) * ranks), 1)


def part_sizes(rows: int, count: int) -> list[int]:
    """As `tensor_split` deals them."""
    return [rows // count + (index < rows % count) for index in range(count)]


def combination(result: Tensor, is_loss: bool) -> Literal["join", "mean", "sum"]:
    """It depends on no size, so a result that only happens to be as long as the batch is treated like any other."""
    if result.ndim and not is_loss:
        return "join"
    if result.dtype == torch.bool:
        raise PlanError(
            "the step returns a single bool for each part of the batch, and those cannot be combined",
            fix="flag.long() to count the parts where it holds, or flag[None] to get one for each part",
        )
    return "mean" if result.is_floating_point() or result.is_complex() else "sum"


def combine(values: Sequence[Tensor], shares: Sequence[float] | None, is_loss: bool) -> Tensor:
    """One result from each part's. `shares` are the weights of a mean, unless those are equal."""
    how = combination(values[0], is_loss)
    if how == "join":
        _check_joinable(values)
        return torch.cat(list(values))
    if how == "sum":
        return sum(values[1:], values[0])
    terms = [value * share for value, share in zip(values, shares or [1 / len(values)] * len(values))]
    return sum(terms[1:], terms[0])


def _check_joinable(values: Sequence[Tensor]) -> None:
    if len({value.shape[1:] for value in values}) > 1:
        shapes = " and ".join(dict.fromkeys(str(list(value.shape)) for value in values))
        raise PlanError(
            f"parts of the batch return a result as {shapes}, which cannot be joined along dim 0",
            fix="return it with its samples along dim 0",
        )
