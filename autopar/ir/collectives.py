"""The calls in a rank's program that reach beyond it. A collective is started, and later awaited."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx

from autopar.layout import Owners
from autopar.layout.layout import Reduction
from autopar.layout.shards import merge, take

Axes = tuple[str, ...]


class Comm(Protocol):
    """One rank's way to its peers."""

    transport: Any

    def group(self, axes: Axes) -> tuple[tuple[int, ...], int]:
        """The ranks that differ from this one only along `axes`, and its own position among them."""


class Started(NamedTuple):
    work: Any
    finish: Callable[[], Tensor]


@fx.node.has_side_effect
def wait(started: Started) -> Tensor:
    started.work.wait()
    return started.finish()


@fx.node.has_side_effect
def all_reduce(comm: Comm, x: Tensor, axes: Axes, op: Reduction = "sum") -> Started:
    """Overwrites `x`, if that is contiguous."""
    x = _dense(x)
    return Started(comm.transport.all_reduce(comm.group(axes)[0], x.view(-1), op), lambda: x)


@fx.node.has_side_effect
def all_gather(comm: Comm, x: Tensor, axes: Axes, dim: int, owners: Owners) -> Started:
    group, _ = comm.group(axes)
    out, sizes, finish = _receiver(x, x.shape, dim, owners, len(group))
    return Started(comm.transport.all_gather(group, out, _dense(x).view(-1), sizes), finish)


@fx.node.has_side_effect
def reduce_scatter(comm: Comm, x: Tensor, axes: Axes, dim: int, owners: Owners, op: Reduction = "sum") -> Started:
    group, me = comm.group(axes)
    pieces, sizes = _pieces(x, dim, owners, len(group))
    out = x.new_empty(_resized(x.shape, dim, owners.count(me)))
    return Started(comm.transport.reduce_scatter(group, out.view(-1), pieces, sizes, op), lambda: out)


@fx.node.has_side_effect
def all_to_all(
    comm: Comm, x: Tensor, axes: Axes, split_dim: int, split: Owners, join_dim: int, join: Owners
) -> Started:
    """Send each peer what `split` gives it, and merge what arrives by `join`. The two dims may be the same."""
    group, me = comm.group(axes)
    pieces, piece_sizes = _pieces(x, split_dim, split, len(group))
    out, sizes, finish = _receiver(x, _resized(x.shape, split_dim, split.count(me)), join_dim, join, len(group))
    return Started(comm.transport.all_to_all(group, out, pieces, sizes, piece_sizes), finish)


def slot(bucket: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
    """A value's place in a bucket."""
    return bucket[offset : offset + math.prod(shape)].view(shape)


@fx.node.has_side_effect
def optimizer_step(optimizer: Any, updates: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Update each named parameter from its gradient, in place."""
    optimizer.step(updates)


def _dense(x: Tensor) -> Tensor:
    return x.resolve_conj().resolve_neg().contiguous()


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [*shape[:dim], size, *shape[dim + 1 :]]


def _pieces(x: Tensor, dim: int, owners: Owners, count: int) -> tuple[Tensor, list[int]]:
    pieces = [take(x, dim, owners, owner).view(-1) for owner in range(count)]
    return torch.cat(pieces), [len(piece) for piece in pieces]


def _receiver(
    like: Tensor, shape: Sequence[int], dim: int, owners: Owners, count: int
) -> tuple[Tensor, list[int], Callable[[], Tensor]]:
    """A flat buffer for every owner's shard, their sizes, and how to make one tensor of them."""
    shapes = [_resized(shape, dim, owners.count(owner)) for owner in range(count)]
    sizes = [math.prod(each) for each in shapes]
    out = like.new_empty(sum(sizes))
    holders = [owner for owner, _ in owners.runs]
    if math.prod(shape[:dim]) == owners.repeat == 1 and holders == sorted(holders):
        return out, sizes, lambda: out.view(_resized(shape, dim, owners.size))
    return out, sizes, lambda: merge([flat.view(each) for flat, each in zip(out.split(sizes), shapes)], dim, owners)
