"""What a replica's program calls to average weights with its peers.

Nothing here keeps state. Each call is a function of the weights, the caller's buffers and a `Round`, and does nothing
on a step that has none.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .collectives import Axes, Comm, Started
from .layouts import DATA_AXIS
from .transports.base import Group
from .transports.channels import FINISHED, Once

Ring = Mapping[str, tuple[Tensor, Tensor, Tensor]]
"""For each weight: its value at the last exchange, and copies of that of the left and the right neighbour."""

HEADER_BYTES = 16
"""A quantised message starts with its range, as two float64."""

_NOTHING = Started(FINISHED, lambda: None)


class Round(NamedTuple):
    """One exchange, as a rank sees it. Without a hierarchy, each replica is a host of its own."""

    number: int
    host: Group
    leaders: Group
    """The first rank of each host. Only they exchange."""
    position: int
    """Of this rank's host."""
    leads: bool


def wide(weight: Tensor) -> torch.dtype:
    """The dtype in which it is averaged."""
    return torch.promote_types(weight.dtype, torch.float32)


def round_at(comm: Comm, step: int, interval: int, hierarchical: bool) -> Round | None:
    if step % interval:
        return None
    group, me = comm.group((DATA_AXIS,))
    if not hierarchical:
        return Round(step // interval, (group[me],), group, me, leads=True)
    position, host = next((index, host) for index, host in enumerate(comm.hosts) if me in host)
    leaders = tuple(group[each[0]] for each in comm.hosts)
    return Round(step // interval, tuple(group[each] for each in host), leaders, position, me == host[0])


def partner(position: int, count: int, number: int) -> int:
    """Each of the first half meets each of the second in turn."""
    half = count // 2
    return (number + position) % half + half if position < half else (position - half - number) % half


def fill_bucket(turn: Round | None, bucket: Tensor, weights: Sequence[Tensor]) -> None:
    for slot, weight in zip(_slots(bucket, weights), weights) if turn else ():
        slot.copy_(weight)


def take_average(turn: Round | None, bucket: Tensor, weights: Sequence[Tensor]) -> None:
    for slot, weight in zip(_slots(bucket, weights), weights) if turn else ():
        weight.copy_(slot)


def average_on_host(comm: Comm, turn: Round | None, bucket: Tensor) -> Started:
    return _average(comm, turn.host, bucket) if turn else _NOTHING


def average_with_all(comm: Comm, turn: Round | None, bucket: Tensor) -> Started:
    return _average(comm, turn.leaders, bucket) if turn and turn.leads else _NOTHING


def average_with_one(comm: Comm, turn: Round | None, bucket: Tensor) -> Started:
    if not (turn and turn.leads and len(turn.leaders) > 1):
        return _NOTHING
    other, theirs = partner(turn.position, len(turn.leaders), turn.number), torch.empty_like(bucket)
    return Started(Once(*_swap(comm, turn, other, bucket, theirs)), lambda: bucket.add_(theirs).div_(2))


def share_on_host(comm: Comm, turn: Round | None, values: Tensor | None) -> Started:
    """Overwrite `values` with the leader's."""
    if turn is None or values is None or 1 in (len(turn.host), len(turn.leaders)):
        return _NOTHING
    return Started(comm.transport.broadcast(turn.host, values.view(-1), turn.host[0]), lambda: None)


def to_difference(turn: Round | None, bucket: Tensor, ring: Ring, names: Sequence[str]) -> None:
    """From the updated weights x to what the neighbours are sent: x + L/3 + R/3 - 5w/3."""
    if turn and len(turn.leaders) > 1:
        kept = [ring[name] for name in names]
        for slot, (own, left, right) in zip(_slots(bucket, [own for own, _, _ in kept]), kept):
            slot.add_(left / 3).add_(right / 3).sub_(5 * own / 3)


def find_ranges(comm: Comm, turn: Round | None, buckets: Sequence[Tensor | None], axes: Axes) -> Started:
    """Gives each bucket's negated minimum and its maximum, over all the replica's ranks. They differ along `axes`."""
    if not (turn and len(turn.leaders) > 1):
        return _NOTHING
    ranges = torch.full((len(buckets), 2), -math.inf, dtype=torch.float64, device=comm.device)
    for row, bucket in zip(ranges, buckets):
        if bucket is not None:
            low, high = _real(bucket).aminmax()
            row.copy_(torch.stack([-low, high]))
    works = [comm.transport.all_reduce(comm.group(axes)[0], ranges.view(-1), "max")] if axes else []
    return Started(Once(*works), lambda: ranges)


def send_round_ring(comm: Comm, turn: Round | None, bucket: Tensor, ranges: Tensor, index: int) -> Started:
    """Gives three rows of bytes: this host's quantised difference, and its left and right neighbour's."""
    if not (turn and len(turn.leaders) > 1):
        return _NOTHING
    messages = bucket.new_empty(3, HEADER_BYTES + _real(bucket).numel(), dtype=torch.uint8)
    if not turn.leads:
        return Started(FINISHED, lambda: messages)
    own, left, right = messages
    own[:HEADER_BYTES] = ranges[index].view(torch.uint8)
    low, unit = _scale(own, _real(bucket).dtype)
    # In a constant bucket the unit is 0.
    own[HEADER_BYTES:] = ((_real(bucket) - low) / unit).nan_to_num_(0).round_().clamp_(0, 255)
    me, count = turn.position, len(turn.leaders)
    if count == 2:  # One neighbour is on both sides.
        return Started(Once(*_swap(comm, turn, 1 - me, own, left)), lambda: messages[[0, 1, 1]])
    # Every rank takes its neighbours in rising order, so that even blocking sends would finish.
    sides = sorted([((me - 1) % count, left), ((me + 1) % count, right)], key=lambda side: side[0])
    works = [work for other, theirs in sides for work in _swap(comm, turn, other, own, theirs)]
    return Started(Once(*works), lambda: messages)


def add_differences(
    turn: Round | None, bucket: Tensor, messages: Tensor, ring: Ring, names: Sequence[str], weights: Sequence[Tensor]
) -> None:
    """The sender decodes its own message as its neighbours do, so their copies of its weights have the same bits."""
    if not (turn and len(turn.leaders) > 1):
        return take_average(turn, bucket, weights)
    for side, message in enumerate(messages):
        low, unit = _scale(message, _real(bucket).dtype)
        _real(bucket).copy_(message[HEADER_BYTES:]).mul_(unit).add_(low)
        for name, slot in zip(names, _slots(bucket, weights)):
            ring[name][side].add_(slot)
    for name, weight in zip(names, weights):
        weight.copy_(ring[name][0])


def overflow_together(comm: Comm, squared_norm: Tensor) -> Started:
    """Gives the norm, or NaN if any replica's has overflowed. They share a loss scale, so they skip the same steps."""
    poison = (squared_norm * 0).view(-1)
    work = comm.transport.all_reduce(comm.group((DATA_AXIS,))[0], poison, "sum")
    return Started(work, lambda: squared_norm + poison[0])


def _average(comm: Comm, group: Group, bucket: Tensor) -> Started:
    if len(group) == 1:
        return _NOTHING
    return Started(comm.transport.all_reduce(group, bucket, "sum"), lambda: bucket.div_(len(group)))


def _swap(comm: Comm, turn: Round, other: int, own: Tensor, theirs: Tensor) -> list[Any]:
    """NCCL runs a pair's messages in order, so one of the two must send first.

    gloo sends only once the receiver has said that it is ready. That word would queue behind a send that started
    earlier, and on a slow link the two directions would take turns.
    """
    starts = [(comm.transport.send, own), (comm.transport.recv, theirs)]
    ordered = starts if turn.position < other and not own.is_cpu else reversed(starts)
    return [start(turn.leaders, tensor, turn.leaders[other]) for start, tensor in ordered]


def _slots(bucket: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    return [flat.view(each.shape) for flat, each in zip(bucket.split([each.numel() for each in weights]), weights)]


def _real(bucket: Tensor) -> Tensor:
    return torch.view_as_real(bucket).view(-1) if bucket.is_complex() else bucket


def _scale(message: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The value of the byte 0, and the step from one byte to the next."""
    negated_low, high = message[:HEADER_BYTES].clone().view(torch.float64).to(dtype)
    return -negated_low, (high + negated_low) / 255
