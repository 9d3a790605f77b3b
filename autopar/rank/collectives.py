"""The calls in a rank's program that reach beyond it. A collective is started, and later awaited."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .flat import EqualParts, copy_all, equal_parts
from .layouts import Cut, Layout, Reduction
from .owners import Owners
from .shards import local_owners, merge, take
from .transports.base import Group
from .transports.channels import Once

Axes = tuple[str, ...]
Cuts = Sequence[tuple[int, Owners]]


class Comm:
    """One rank's way to its peers."""

    transport: Any
    hosts: tuple[tuple[int, ...], ...] = ()
    """The coordinates on the data axis, by host."""

    def __init__(self, rank: int, device: torch.device, groups_along: Callable[[Axes], Iterable[Group]]) -> None:
        self.rank, self.device, self._groups_along = rank, device, groups_along
        self._groups: dict[Axes, tuple[Group, int]] = {}

    def group(self, axes: Axes) -> tuple[Group, int]:
        """The ranks that differ from this one only along `axes`, and its own position among them."""
        if axes not in self._groups:
            group = next(group for group in self._groups_along(axes) if self.rank in group)
            self._groups[axes] = group, group.index(self.rank)
        return self._groups[axes]


class Started(NamedTuple):
    work: Any
    finish: Callable[[], Any]


Task = Generator[Started, Tensor, Any]
"""Work that yields each collective that it has to wait for, and is sent its result."""


class Paused(NamedTuple):
    """What a task yields after forward. It is then sent the gradients of the results."""

    results: list[Any]
    written: list[Any]


def pause(results: list[Any], written: list[Any]) -> Any:
    """Hand forward's results to the user's code. Those that only backward computes are None."""
    return Paused(results, written)


def wait(started: Started) -> Any:
    started.work.wait()
    return started.finish()


def finish(task: Task) -> Any:
    """Run a rank that takes no turns with others, so that it can block in each wait."""
    try:
        started = next(task)
        while True:
            started = task.send(wait(started))
    except StopIteration as stop:
        return stop.value


def gather_whole(comm: Comm, shard: Tensor, layout: Layout, names: Sequence[str], coordinates: Sequence[int]) -> Task:
    """Undo every cut of a tensor, for the rank at `coordinates` on the axes with these names."""
    for axis, cut in reversed([*enumerate(layout)]):
        if isinstance(cut, Cut):
            owners = local_owners(cut, layout[:axis], coordinates)
            shard = yield all_gather(comm, shard, (cut.peers(names[axis]),), cut.dim, owners)
    return shard


def all_reduce(comm: Comm, x: Tensor, axes: Axes, op: Reduction = "sum") -> Started:
    """Overwrites `x`, if that is contiguous."""
    x = _dense(x)
    return Started(comm.transport.all_reduce(comm.group(axes)[0], x.view(-1), op), lambda: x)


def all_gather(comm: Comm, x: Tensor, axes: Axes, dim: int, owners: Owners) -> Started:
    group, _ = comm.group(axes)
    out, sizes, finish = _receiver(x, x.shape, dim, owners, len(group))
    return Started(comm.transport.all_gather(group, out, _dense(x).view(-1), sizes), finish)


def all_gather_many(
    comm: Comm,
    shards: Sequence[Tensor],
    axes: Axes,
    cuts: Cuts,
    into: Sequence[Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> Started:
    """One gather for several tensors, which may be written `into` tensors that the shards are views of.

    With a `dtype`, each shard is cast as it is copied into the message.
    """
    group, me = comm.group(axes)
    first, dtype = shards[0], dtype or shards[0].dtype
    shapes = [_resized(x.shape, dim, owners.size) for x, (dim, owners) in zip(shards, cuts)]

    def allocated() -> list[Tensor]:
        return list(into or [first.new_empty(shape, dtype=dtype) for shape in shapes])

    if comm.transport.takes_pieces(group) and (lengths := _flat_lengths(shapes, cuts, len(group))):
        places = _split(wholes := allocated(), lengths)
        own: Sequence[Tensor] = [_dense(x).view(-1) for x in shards]
        if any(x.dtype != dtype for x in shards):
            copy_all(places[me], own)
            own = places[me]
        return Started(comm.transport.gather_pieces(group, places, own), lambda: wholes)
    parts = _parts(shapes, cuts, len(group), dtype)
    sizes = [parts.length] * len(group)
    if parts.is_one_tensor and first.dtype == dtype:
        wholes = allocated()
        return Started(
            comm.transport.all_gather(group, wholes[0].view(-1), _dense(first).view(-1), sizes), lambda: wholes
        )
    message = first.new_empty(sum(sizes), dtype=dtype)
    part = message[me * parts.length : (me + 1) * parts.length]
    copy_all(parts.shards(part, me, [x.shape for x in shards]), shards)

    def finish() -> list[Tensor]:
        if parts.is_one_tensor:
            return [message.view(shapes[0])]
        parts.part(message, wholes := allocated())
        return wholes

    return Started(comm.transport.all_gather(group, message, part, sizes), finish)


def reduce_scatter(comm: Comm, x: Tensor, axes: Axes, dim: int, owners: Owners, op: Reduction = "sum") -> Started:
    """May overwrite `x`."""
    work, finish = reduce_scatter_many(comm, [x], axes, [(dim, owners)], op)
    return Started(work, lambda: finish()[0])


def reduce_scatter_many(comm: Comm, values: Sequence[Tensor], axes: Axes, cuts: Cuts, op: Reduction = "sum") -> Started:
    """One reduce-scatter for several tensors. May overwrite them."""
    group, me = comm.group(axes)
    shapes = [_resized(x.shape, dim, owners.count(me)) for x, (dim, owners) in zip(values, cuts)]
    wholes, dense = [x.shape for x in values], [*map(_dense, values)]
    if comm.transport.takes_pieces(group) and (lengths := _flat_lengths(wholes, cuts, len(group))):
        own = [each[me] for each in lengths]
        out = values[0].new_empty(sum(own))
        work = comm.transport.reduce_pieces(group, out, _split(dense, lengths), op)
        return Started(work, lambda: list(map(Tensor.view, out.split_with_sizes(own), shapes)))
    parts = _parts(wholes, cuts, len(group), values[0].dtype)
    out = values[0].new_empty(parts.length)
    work = comm.transport.reduce_scatter(group, out, parts.join(dense), [parts.length] * len(group), op)
    return Started(work, lambda: parts.shards(out, me, shapes))


def all_to_all(
    comm: Comm, x: Tensor, axes: Axes, split_dim: int, split: Owners, join_dim: int, join: Owners
) -> Started:
    """Send each peer what `split` gives it, and merge what arrives by `join`. The two dims may be the same."""
    group, me = comm.group(axes)
    pieces, piece_sizes = _pieces(x, split_dim, split, len(group))
    out, sizes, finish = _receiver(x, _resized(x.shape, split_dim, split.count(me)), join_dim, join, len(group))
    return Started(comm.transport.all_to_all(group, out, pieces, sizes, piece_sizes), finish)


def send(comm: Comm, values: Sequence[Tensor], axes: Axes, to: int) -> Started:
    """To the peer whose coordinate is `to`."""
    group, _ = comm.group(axes)
    return Started(Once(*[comm.transport.send(group, _dense(x).view(-1), group[to]) for x in values]), lambda: None)


def recv(comm: Comm, types: Sequence[tuple[Sequence[int], torch.dtype]], axes: Axes, source: int) -> Started:
    """Tensors of these shapes and dtypes, from the peer whose coordinate is `source`."""
    group, _ = comm.group(axes)
    values = [torch.empty(shape, dtype=dtype, device=comm.device) for shape, dtype in types]
    return Started(Once(*[comm.transport.recv(group, x.view(-1), group[source]) for x in values]), lambda: values)


def broadcast(comm: Comm, x: Tensor | tuple[Sequence[int], torch.dtype], axes: Axes, source: int) -> Started:
    """A copy of the tensor that the peer at `source` passes. The others pass its shape and dtype."""
    group, _ = comm.group(axes)
    out = _dense(x).clone() if isinstance(x, Tensor) else torch.empty(x[0], dtype=x[1], device=comm.device)
    return Started(comm.transport.broadcast(group, out.view(-1), group[source]), lambda: out)


def slot(bucket: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
    """A value's place in a bucket."""
    return bucket[offset : offset + math.prod(shape)].view(shape)


def sum_of_squares(values: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """On CUDA, the tensors of one dtype share a kernel."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for x in values:
        if x.numel():
            by_dtype.setdefault(x.dtype, []).append(x)
    norms: list[Tensor] = []
    for own, alike in by_dtype.items():
        norms += torch.ops.aten._foreach_norm.Scalar(alike, 2, torch.promote_types(own, dtype))
    return torch.stack(norms).square().sum() if norms else values[0].new_zeros((), dtype=dtype)


def optimizer_step(
    optimizer: Any, updates: Mapping[str, tuple[Tensor, Tensor]], squared_norm: Tensor | None = None
) -> None:
    """Update each named parameter from its gradient, in place. The norm is for clipping and the loss scale."""
    optimizer.step(updates, squared_norm)


def _dense(x: Tensor) -> Tensor:
    return (x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x).contiguous()


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [*shape[:dim], size, *shape[dim + 1 :]]


def is_in_order(shape: Sequence[int], dim: int, owners: Owners) -> bool:
    """Whether the owners' shards, one after another, are the tensor's own memory."""
    holders = [owner for owner, _ in owners.runs]
    return math.prod(shape[:dim]) == owners.repeat == 1 and holders == sorted(holders)


def _flat_lengths(shapes: Sequence[Sequence[int]], cuts: Cuts, count: int) -> list[list[int]] | None:
    """How many elements of each tensor each owner has, if all of them are in order."""
    lengths = [_lengths(tuple(shape), dim, owners, count) for shape, (dim, owners) in zip(shapes, cuts)]
    return lengths if all(lengths) else None


@functools.lru_cache(maxsize=4096)
def _lengths(shape: tuple[int, ...], dim: int, owners: Owners, count: int) -> list[int]:
    rest = math.prod(shape[dim + 1 :])
    return [owners.count(owner) * rest for owner in range(count)] if is_in_order(shape, dim, owners) else []


def _split(values: Iterable[Tensor], lengths: Sequence[list[int]]) -> list[tuple[Tensor, ...]]:
    """For each owner, a flat view of its piece of each tensor."""
    return list(zip(*(x.view(-1).split_with_sizes(each) for x, each in zip(values, lengths))))


def _parts(shapes: Sequence[Sequence[int]], cuts: Cuts, count: int, dtype: torch.dtype) -> EqualParts:
    return equal_parts(tuple((tuple(shape), *cut) for shape, cut in zip(shapes, cuts)), count, dtype.itemsize)


def _pieces(x: Tensor, dim: int, owners: Owners, count: int) -> tuple[Tensor, list[int]]:
    """One flat tensor with all that belongs to the first owner, then to the second, and so on; and their sizes."""
    sizes = [math.prod(_resized(x.shape, dim, owners.count(owner))) for owner in range(count)]
    if is_in_order(x.shape, dim, owners):
        return _dense(x).view(-1), sizes
    return torch.cat([take(x, dim, owners, owner).view(-1) for owner in range(count)]), sizes


def _receiver(
    like: Tensor, shape: Sequence[int], dim: int, owners: Owners, count: int
) -> tuple[Tensor, list[int], Callable[[], Tensor]]:
    """A flat buffer for every owner's shard, their sizes, and how to make one tensor of them."""
    shapes = [_resized(shape, dim, owners.count(owner)) for owner in range(count)]
    sizes = [math.prod(each) for each in shapes]
    out = like.new_empty(sum(sizes))
    if is_in_order(shape, dim, owners):
        return out, sizes, lambda: out.view(_resized(shape, dim, owners.size))
    return out, sizes, lambda: merge([flat.view(each) for flat, each in zip(out.split(sizes), shapes)], dim, owners)
