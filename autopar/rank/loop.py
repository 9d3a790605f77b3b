"""What a rank's program calls to carry values between the pieces of its loop over microbatches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .owners import Owners
from .shards import merge

Totals = dict[str, Any]
"""What the microbatches so far have given, by name."""


def bundle(values: Sequence[Any]) -> list[Any]:
    """Values for a piece, as one argument."""
    return list(values)


def drain(bundled: list[Any]) -> list[Any]:
    """Take the values out of a bundle, so that each is freed at its last use."""
    values = bundled[:]
    bundled.clear()
    return values


def new_totals() -> Totals:
    return {}


def accumulate(totals: Totals, name: str, term: Tensor, op: str = "sum", out: Tensor | None = None) -> None:
    """Add a term to its total, in at least float32. The total lives in `out`, or else in the first term's memory."""
    total = totals.get(name)
    if total is None and out is not None:
        totals[name] = out.copy_(term)
    elif total is None:
        is_narrow = term.is_floating_point() and term.itemsize < 4
        totals[name] = (term.float() if is_narrow else term).resolve_conj().resolve_neg().contiguous()
    elif op == "sum":
        total.add_(term)
    else:
        (torch.maximum if op == "max" else torch.minimum)(total, term.to(total.dtype), out=total)


def accumulate_product(totals: Totals, name: str, a: Tensor, b: Tensor, out: Tensor | None = None) -> None:
    """`accumulate` for the term `a @ b`, which then needs no memory of its own."""
    if name in totals:
        totals[name].addmm_(a, b)
    else:
        totals[name] = torch.mm(a, b, out=out)


def total(totals: Totals, name: str, dtype: torch.dtype) -> Tensor:
    return totals.pop(name).to(dtype)


def collect(totals: Totals, name: str, rows: Tensor, microbatch: int) -> None:
    """A view, such as of each row's first token, must not keep all of its microbatch's tensor."""
    is_part = rows.untyped_storage().nbytes() > rows.nbytes
    totals.setdefault(name, {})[microbatch] = rows.clone() if is_part else rows


def collected(totals: Totals, name: str, dim: int, owners: Owners) -> Tensor:
    """The microbatches' rows, in the batch's order."""
    return merge([rows for _, rows in sorted(totals.pop(name).items())], dim, owners)


def carry(totals: Totals, name: str, value: Tensor) -> None:
    """Hand a state's next value to the next microbatch."""
    totals[name] = value


def carried(totals: Totals, name: str, first: Tensor) -> Tensor:
    return totals.get(name, first)
