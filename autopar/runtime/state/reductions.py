"""Reduces whole values from their shards: one collective for any number of them, and the same bits on all ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autopar.layout import Cut, GroupCut
from autopar.rank import collectives
from autopar.rank.owners import Owners
from autopar.runtime.executors import Executor, RankComm
from autopar.runtime.state.aliases import Store
from autopar.runtime.state.sharded import Arrangement
from autopar.torch_private import stand_ins

Local = Callable[[list[Tensor]], Sequence[Tensor]]
"""A number for each of a rank's shards, none of which is empty."""


def reduce_stores(
    what: str, stores: Sequence[Store], local: Local, neutral: float, combine: Callable[[Tensor], Tensor]
) -> Tensor:
    """A float64 for each of the stores, which are on the same ranks. `combine` reduces dim 0, which is by rank."""
    values = [store.read() for store in stores]
    executor, rows = values[0].executor, []
    for index, comm in enumerate(executor.comms):
        shards = [value.shards[index] for value in values]
        own = [at for at, store in enumerate(stores) if _counts(store.place, comm.rank) and shards[at].numel()]
        if len(own) == len(stores):
            rows.append(torch.stack(list(local(shards))).double())
            continue
        rows.append(torch.full((len(stores),), neutral, dtype=torch.float64, device=executor.device))
        if own:
            rows[-1][own] = torch.stack(list(local([shards[at] for at in own]))).double()
    more = f" and {len(stores) - 1} more" if len(stores) > 1 else ""
    return combine(from_all_ranks(executor, f'{what} of "{stores[0].name}"{more}', rows))


def from_all_ranks(executor: Executor, what: str, rows: Sequence[Tensor]) -> Tensor:
    """Every rank's row, given those of this process."""
    names, owners = tuple(executor.mesh.names), _one_each(executor.mesh.size)

    def gather(comm: RankComm, row: Tensor) -> collectives.Task:
        return (yield collectives.all_gather(comm, row[None], names, 0, owners))

    with executor.call(what):
        return executor.run(list(map(gather, executor.comms, rows)))[0]


def norms(stores: Sequence[Store], order: float, dtype: torch.dtype) -> list[Tensor]:
    """Of stores that are cut and on the same ranks. A gradient's siblings get theirs too, for a loop over them."""
    found = {store: store.norms[order] for store in stores if store.norms and order in store.norms}
    if missing := [store for store in stores if store not in found]:
        if len(stores) == 1:
            missing += [each for each in stores[0].siblings() if order not in (each.norms or ())]
        total = reduce_stores(
            f"the {order:g}-norm",
            missing,
            lambda shards: _local_norms(shards, order),
            math.inf if order < 0 else 0,
            lambda rows: torch.linalg.vector_norm(rows, order, 0) if order else rows.sum(0),
        )
        if len(missing) == len(stores) > 1:
            return list(total.to(dtype).unbind())
        for store, norm in zip(missing, total.unbind()):
            found[store] = norm
            if store.norms is not None:
                store.norms[order] = norm
    return [found[store].to(dtype, copy=True) for store in stores]


def _local_norms(shards: list[Tensor], order: float) -> Sequence[Tensor]:
    if any(dtype.itemsize < 4 for dtype in {shard.dtype for shard in shards}):  # One device rounds only the result.
        return [torch.linalg.vector_norm(x, order, dtype=torch.promote_types(x.dtype, torch.float32)) for x in shards]
    return stand_ins.norms_of(shards, order)


@functools.cache
def _counts(place: Arrangement, rank: int) -> bool:
    """Whether this is the first of the ranks that hold the same shard."""
    return all(
        at < cut.group if isinstance(cut, GroupCut) else isinstance(cut, Cut) or at == 0
        for cut, at in zip(place.layout, place.mesh.coordinates(rank))
    )


@functools.cache
def _one_each(count: int) -> Owners:
    return Owners.of((rank, 1) for rank in range(count))
