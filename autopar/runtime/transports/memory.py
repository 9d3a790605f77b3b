"""Collectives between ranks that all live in this process."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.runtime.transports.base import Group, Reduction

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class Meeting:
    """One collective. The last member to start it carries it out for all."""

    def __init__(self, run: Callable[..., None], group: Group) -> None:
        self.run, self.group = run, group
        self.arrived: dict[int, tuple[Any, ...]] = {}
        self.done = False

    def wait(self) -> None:
        assert self.done, "the executor resumes a rank only when its collective is done"


class MemoryTransport:
    """One rank's end. All ranks share `meetings`."""

    def __init__(self, rank: int, meetings: dict[tuple[Group, int], Meeting], device: torch.device) -> None:
        self._rank, self._meetings, self._device = rank, meetings, device
        self._started: Counter[Group] = Counter()

    def buffer(self, group: Group, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(numel, dtype=dtype, device=self._device)

    def all_reduce(self, group: Group, tensor: Tensor, op: Reduction) -> Meeting:
        return self._join(group, _all_reduce, tensor, op)

    def all_gather(self, group: Group, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Meeting:
        return self._join(group, _all_to_all, out.split(list(sizes)), [part] * len(group))

    def reduce_scatter(self, group: Group, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Meeting:
        return self._join(group, _reduce_scatter, out, whole.split(list(sizes)), op)

    def all_to_all(
        self, group: Group, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]
    ) -> Meeting:
        return self._join(group, _all_to_all, out.split(list(out_sizes)), pieces.split(list(piece_sizes)))

    def _join(self, group: Group, run: Callable[..., None], *arguments: Any) -> Meeting:
        key = (group, self._started[group])
        self._started[group] += 1
        meeting = self._meetings.setdefault(key, Meeting(run, group))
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
    total = functools.reduce(_COMBINE[ops[0]], tensors)
    for tensor in tensors:
        _put(tensor, total)


def _reduce_scatter(outs: Sequence[Tensor], pieces: Sequence[Sequence[Tensor]], ops: Sequence[Reduction]) -> None:
    for out, terms in zip(outs, zip(*pieces)):
        _put(out, functools.reduce(_COMBINE[ops[0]], terms))


def _all_to_all(outs: Sequence[Sequence[Tensor]], pieces: Sequence[Sequence[Tensor]]) -> None:
    for places, sent in zip(outs, zip(*pieces)):
        for place, piece in zip(places, sent):
            _put(place, piece)
