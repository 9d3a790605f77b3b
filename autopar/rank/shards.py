"""Taking a rank's shard out of a tensor, and putting shards back together in their original order."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .layouts import Cut, Layout, claims, with_placement
from .owners import Owners, restrict


def take(tensor: Tensor, dim: int, owners: Owners, owner: int) -> Tensor:
    """The indices of `dim` that belong to `owner`, contiguous; a view of `tensor` where that needs no copy."""
    if owners.repeat > 1:
        return take(_in_periods(tensor, dim, owners), dim + 1, Owners(owners.runs), owner).flatten(dim, dim + 1)
    pieces = [tensor.narrow(dim, start, stop - start) for start, stop in owners.ranges.get(owner, ())]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces or [tensor.narrow(dim, 0, 0)], dim)).contiguous()


def merge(shards: Sequence[Tensor], dim: int, owners: Owners, out: Tensor | None = None) -> Tensor:
    """The inverse of `take`, from every owner's shard."""
    if owners.repeat > 1:
        periods = [_in_periods(shard, dim, owners) for shard in shards]
        target = None if out is None else _in_periods(out, dim, owners)
        return merge(periods, dim + 1, Owners(owners.runs), target).flatten(dim, dim + 1)
    pieces, used = [], [0] * len(shards)
    for owner, length in owners.runs:
        shard = shards[owner]
        pieces.append(shard if shard.shape[dim] == length else shard.narrow(dim, used[owner], length))
        used[owner] += length
    return torch.cat(pieces or list(shards), dim, out=out)


def _in_periods(tensor: Tensor, dim: int, owners: Owners) -> Tensor:
    return tensor.unflatten(dim, (owners.repeat, tensor.shape[dim] // owners.repeat))


def local_owners(cut: Cut, others: Layout, coordinates: Sequence[int]) -> Owners:
    """The owners under `cut` of the indices that a rank holds under `others`."""
    return restrict(cut.owners, claims(others, cut.dim, coordinates))


def shard_of(tensor: Tensor, layout: Layout, coordinates: Sequence[int], held: Layout | None = None) -> Tensor:
    """What the rank at `coordinates` holds of a whole tensor, or of its shard under some of the same cuts."""
    held = held or (None,) * len(layout)
    for axis, cut in enumerate(layout):
        if isinstance(cut, Cut) and held[axis] is None:
            tensor = take(tensor, cut.dim, local_owners(cut, held, coordinates), cut.owner_at(coordinates[axis]))
            held = with_placement(held, axis, cut)
    return tensor.contiguous()
