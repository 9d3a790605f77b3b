"""Collectives and messages between ranks that all live in this process."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.rank.transports.base import Group, Reduction
from autopar.rank.transports.pieces import COMBINE


class LocalCollective:
    """One collective or message. The last member to start it carries it out for all."""

    def __init__(self, run: Callable[..., None], group: Group) -> None:
        self.run, self.group = run, group
        self.arrived: dict[int, tuple[Any, ...]] = {}
        self.done = False

    def wait(self) -> None:
        assert self.done, "the executor resumes a rank only when its collective is done"


class MemoryTransport:
    """One rank's end. All ranks share `meetings`."""

    can_be_captured = True

    def __init__(self, rank: int, meetings: dict[tuple[Hashable, int], LocalCollective], device: torch.device) -> None:
        self._rank, self._meetings, self._device = rank, meetings, device
        self._started: Counter[Hashable] = Counter()

    def buffer(self, group: Group, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(numel, dtype=dtype, device=self._device)

    def takes_pieces(self, group: Group) -> bool:
        return False

    def all_reduce(self, group: Group, tensor: Tensor, op: Reduction) -> LocalCollective:
        return self._join(group, _all_reduce, tensor, op)

    def all_gather(self, group: Group, out: Tensor, part: Tensor, sizes: Sequence[int]) -> LocalCollective:
        return self._join(group, _all_gather, out, part, sizes)

    def reduce_scatter(
        self, group: Group, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction
    ) -> LocalCollective:
        return self._join(group, _reduce_scatter, out, whole, sizes, op)

    def all_to_all(
        self, group: Group, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]
    ) -> LocalCollective:
        return self._join(group, _all_to_all, out.split(list(out_sizes)), pieces.split(list(piece_sizes)))

    def broadcast(self, group: Group, tensor: Tensor, source: int) -> LocalCollective:
        return self._join(group, _broadcast, tensor, group.index(source))

    def send(self, group: Group, tensor: Tensor, peer: int) -> LocalCollective:
        """Done only once the receive has started, so that a schedule that relies on buffering shows as a cycle."""
        return self._join_pair(group, (self._rank, peer), tensor)

    def recv(self, group: Group, tensor: Tensor, peer: int) -> LocalCollective:
        return self._join_pair(group, (peer, self._rank), tensor)

    def _join_pair(self, group: Group, pair: Group, tensor: Tensor) -> LocalCollective:
        assert len(set(pair).intersection(group)) == 2, f"{pair} are not two members of {group}"
        return self._join(pair, _broadcast, tensor, 0, within=group)

    def _join(self, group: Group, run: Callable[..., None], *arguments: Any, within: Group = ()) -> LocalCollective:
        """Each direction between two ranks `within` a group has an order of its own."""
        order = (group, within)
        key = (order, self._started[order])
        self._started[order] += 1
        meeting = self._meetings.setdefault(key, LocalCollective(run, group))
        assert meeting.run is run, f"the ranks {group} start different collectives"
        meeting.arrived[self._rank] = arguments
        if len(meeting.arrived) == len(group):
            del self._meetings[key]
            run(*zip(*(meeting.arrived.pop(rank) for rank in group)))
            meeting.done = True
        return meeting


def _put(out: Tensor, value: Tensor) -> None:
    assert (out.shape, out.dtype) == (value.shape, value.dtype), "the members of a collective disagree on its size"
    out.copy_(value)


def _all_reduce(tensors: Sequence[Tensor], ops: Sequence[Reduction]) -> None:
    total = functools.reduce(COMBINE[ops[0]], tensors)
    for tensor in tensors:
        _put(tensor, total)


def _all_gather(outs: Sequence[Tensor], parts: Sequence[Tensor], sizes: Sequence[Sequence[int]]) -> None:
    """Fills one member's result and copies that, so the number of calls grows with the group and not its square."""
    for place, part in zip(outs[0].split(_agreed(sizes)), parts):
        _put(place, part)
    _broadcast(outs, [0])


def _reduce_scatter(
    outs: Sequence[Tensor], wholes: Sequence[Tensor], sizes: Sequence[Sequence[int]], ops: Sequence[Reduction]
) -> None:
    total = functools.reduce(COMBINE[ops[0]], wholes)
    for out, piece in zip(outs, total.split(_agreed(sizes))):
        _put(out, piece)


def _agreed(sizes: Sequence[Sequence[int]]) -> list[int]:
    first = list(sizes[0])
    assert all(list(each) == first for each in sizes), "the members of a collective disagree on its size"
    return first


def _broadcast(tensors: Sequence[Tensor], sources: Sequence[int]) -> None:
    for member, tensor in enumerate(tensors):
        if member != sources[0]:
            _put(tensor, tensors[sources[0]])


def _all_to_all(outs: Sequence[Sequence[Tensor]], pieces: Sequence[Sequence[Tensor]]) -> None:
    for places, sent in zip(outs, zip(*pieces)):
        for place, piece in zip(places, sent):
            _put(place, piece)
