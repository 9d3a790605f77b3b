"""Each input of a graph is a value of its own, so a change to one could not reach another in the same memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from autopar import torch_private
from autopar.errors import TraceError
from autopar.ir.records import Input


def refuse_overlaps(tensors: Mapping[Input, Tensor], changing: Collection[Input]) -> None:
    """Raise if one of the `changing` tensors has an element in common with any other."""
    with torch_private.no_torch_function():
        by_storage: dict[object, list[Input]] = defaultdict(list)
        for described, tensor in tensors.items():
            if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.numel() and not tensor.is_meta:
                by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append(described)
        pairs = ((a, b) for group in by_storage.values() for a in group if a in changing for b in group if b is not a)
        for changed, other in pairs:
            if _overlap(tensors[changed], tensors[other]):
                raise TraceError(
                    f'"{changed.name}" changes in a step, and shares its memory with "{other.name}"',
                    fix="tie weights by using one parameter, as in head.weight = embed.weight; otherwise clone() one",
                )


def _overlap(first: Tensor, second: Tensor) -> bool:
    (start, stop), (other_start, other_stop) = _span(first), _span(second)
    if max(start, other_start) >= min(stop, other_stop):
        return False
    if first.itemsize != second.itemsize or (first.is_contiguous() and second.is_contiguous()):
        return True
    # Two columns of a matrix span the same bytes, and have no element in common.
    used = torch.zeros(max(stop, other_stop) // first.itemsize, dtype=torch.bool, device="cpu")
    mine, theirs = (used.as_strided(t.shape, t.stride(), t.storage_offset()) for t in (first, second))
    mine.fill_(True)
    return bool(theirs.any())


def _span(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return start * tensor.itemsize, (last + 1) * tensor.itemsize
