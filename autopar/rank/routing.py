"""Takes rows to the ranks that have their experts, and back. None is dropped or padded, so only a call knows how many.

A rank sorts its rows by expert and sends them. They arrive by sender and then by expert, and are regrouped by expert.
A transport that takes pieces puts them in that order as they come.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .collectives import Axes, Comm, Started
from .kernels.experts import RowGroups, Sorting, inverse, sort_rows, unsort_rows
from .owners import Owners
from .transports.base import Pieces
from .transports.pieces import as_pieces


class Routing(RowGroups):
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
        self._arrived, self._runs = arrived, [count for counts in zip(*by_sender) for count in counts]

    @functools.cached_property
    def regroup(self) -> Tensor | None:
        """From the senders' order to the experts'. None if they are the same."""
        senders, held = self._arrived.shape
        if held < 2:
            return None
        experts = torch.arange(held, device=self._arrived.device).repeat(senders)
        return experts.repeat_interleave(self._arrived.flatten(), output_size=self.rows).argsort(stable=True)

    @functools.cached_property
    def ungroup(self) -> Tensor | None:
        return None if self.regroup is None else inverse(self.regroup)

    def by_sender(self, x: Tensor) -> list[Pieces]:
        """Where each sender's rows are, among those that are sorted by expert."""
        runs, senders = x.view(-1).split(_sizes(self._runs, x)) if self._runs else (), len(self.sent)
        return [runs[sender::senders] or [x.view(-1)] for sender in range(senders)]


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
    group, rows = comm.group(axes)[0], sort_rows(x, routing.sorting, repeats)
    out, sent = rows.new_empty(routing.rows, *rows.shape[1:]), _sizes(routing.sent, rows)
    if comm.transport.takes_pieces(group):
        work = comm.transport.swap_pieces(group, routing.by_sender(out), as_pieces(rows.view(-1), sent))
        return Started(work, lambda: out)
    work = comm.transport.all_to_all(group, out.view(-1), rows.view(-1), _sizes(routing.received, rows), sent)
    return Started(work, lambda: _reordered(out, routing.regroup))


def combine(comm: Comm, x: Tensor, axes: Axes, routing: Routing) -> Started:
    """Gives this rank's own rows, in their first order."""
    group, back = comm.group(axes)[0], _sizes(routing.sent, x)
    in_pieces, out = comm.transport.takes_pieces(group), x.new_empty(routing.sorting.rows, *x.shape[1:])
    rows = (x if in_pieces else _reordered(x, routing.ungroup)).resolve_conj().resolve_neg().contiguous()
    if in_pieces:
        work = comm.transport.swap_pieces(group, as_pieces(out.view(-1), back), routing.by_sender(rows))
    else:
        work = comm.transport.all_to_all(group, out.view(-1), rows.view(-1), back, _sizes(routing.received, x))
    return Started(work, lambda: unsort_rows(out, routing.sorting))


def rows_of(x: Tensor | Routing) -> int:
    return x.shape[0] if isinstance(x, Tensor) else x.rows


def _sizes(counts: Sequence[int], like: Tensor) -> list[int]:
    width = math.prod(like.shape[1:])
    return [rows * width for rows in counts]


def _reordered(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else x.index_select(0, order)


@functools.lru_cache(maxsize=64)
def _turns(experts: Owners, device: torch.device) -> Tensor | None:
    """Each expert's place when they are sorted by owner. None if they are already."""
    owners = [owner for owner, start, stop in experts.spans() for _ in range(start, stop)]
    with torch.inference_mode(False):
        return None if owners == sorted(owners) else inverse(torch.tensor(owners).argsort(stable=True)).to(device)
