"""Takes rows to the ranks that have their experts, and back. None is dropped or padded, so only a call knows how many.

A rank sorts its rows by expert and sends them. They arrive by sender and then by expert, and are regrouped by expert.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .collectives import Axes, Comm, Started
from .kernels.experts import Groups, Sorting, inverse, sort_rows, unsort_rows
from .owners import Owners


class Routing(Groups):
    """One layer's way for its rows, in forward and backward. Its groups are those of the rank's own experts."""

    def __init__(self, sorting: Sorting, shares: Sequence[int], arrived: Tensor) -> None:
        """Each rank has its `share` of the experts. `arrived` counts each sender's rows for each of this rank's."""
        senders, held = arrived.shape
        counts = iter(torch.cat([sorting.counts, arrived.flatten()]).tolist())  # The layer's one wait for a GPU.
        self.sent = [sum(itertools.islice(counts, share)) for share in shares]
        by_sender = [list(itertools.islice(counts, held)) for _ in range(senders)]
        self.received = list(map(sum, by_sender))
        super().__init__(arrived.sum(0), sum(self.received))
        self.sorting, self.lengths = sorting, list(map(sum, zip(*by_sender)))
        self.regroup: Tensor | None = None
        self.ungroup: Tensor | None = None
        if held > 1:
            experts = torch.arange(held, device=arrived.device).repeat(senders)
            labels = experts.repeat_interleave(arrived.flatten(), output_size=self.rows)
            self.regroup = labels.argsort(stable=True)
            self.ungroup = inverse(self.regroup)


def route(comm: Comm, ids: Tensor, axes: Axes, experts: Owners) -> Started:
    """Tell each peer how many rows it will get for each of its experts. Gives a `Routing`."""
    group, me = comm.group(axes)
    shares, turns = [experts.count(owner) for owner in range(len(group))], _turns(experts, ids.device)
    sorting = Sorting(ids if turns is None else turns.index_select(0, ids), experts.size)
    arrived = ids.new_empty(len(group), shares[me])
    work = comm.transport.all_to_all(group, arrived.view(-1), sorting.counts, [shares[me]] * len(group), shares)
    return Started(work, lambda: Routing(sorting, shares, arrived))


def dispatch(comm: Comm, x: Tensor, axes: Axes, routing: Routing, repeats: int = 0) -> Started:
    """Gives the rows of this rank's experts, sorted by expert. `repeats` is that of `sort_rows`."""
    rows = sort_rows(x, routing.sorting, repeats)
    return _swap(comm, rows, axes, routing.sent, routing.received, lambda out: _reordered(out, routing.regroup))


def combine(comm: Comm, x: Tensor, axes: Axes, routing: Routing) -> Started:
    """Gives this rank's own rows, in their first order."""
    rows = _reordered(x, routing.ungroup).resolve_conj().resolve_neg().contiguous()
    return _swap(comm, rows, axes, routing.received, routing.sent, lambda out: unsort_rows(out, routing.sorting))


def rows_of(x: Tensor | Routing) -> int:
    return x.shape[0] if isinstance(x, Tensor) else x.rows


def _swap(
    comm: Comm, x: Tensor, axes: Axes, sent: list[int], received: list[int], finish: Callable[[Tensor], Tensor]
) -> Started:
    width, out = math.prod(x.shape[1:]), x.new_empty(sum(received), *x.shape[1:])
    sizes = ([rows * width for rows in each] for each in (received, sent))
    work = comm.transport.all_to_all(comm.group(axes)[0], out.view(-1), x.view(-1), *sizes)
    return Started(work, lambda: finish(out))


def _reordered(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else x.index_select(0, order)


@functools.lru_cache(maxsize=64)
def _turns(experts: Owners, device: torch.device) -> Tensor | None:
    """Each expert's place when they are sorted by owner. None if they are already."""
    owners = [owner for owner, start, stop in experts.spans() for _ in range(start, stop)]
    with torch.inference_mode(False):
        return None if owners == sorted(owners) else inverse(torch.tensor(owners).argsort(stable=True)).to(device)
