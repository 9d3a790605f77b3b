"""What runs where a stream is read, in a worker or not: it makes the plain loader's batches, or a rank's share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from autopar.errors import SpecError
from autopar.rank.containers import leaves
from autopar.runtime.checkpoint.values import from_bytes, to_bytes
from autopar.runtime.data import own_state
from autopar.runtime.data.fetching import Verdict, compared, copied, seed_all
from autopar.runtime.data.loader import own_share, share_of, without_rows
from autopar.runtime.data.order import mix
from autopar.runtime.data.stream.digests import digest
from autopar.runtime.data.stream.kept import StreamMemory
from autopar.tree import Tree


@dataclass(frozen=True)
class Split:
    """Which samples of each batch this process is to collate."""

    rank: int
    ranks: int
    own_batch: bool
    padding: tuple[Any, str]


@dataclass
class Read:
    """What is known of one batch."""

    count: int
    samples: int
    """The digest of all ranks' samples, which does not depend on the mesh."""
    whole: int = 0
    """The digest of the collated batch, if every rank has all of it."""
    verdict: Verdict = field(default_factory=Verdict)
    """It has `rows` if the batch is a part."""


@dataclass
class WorkerState:
    """Persistent workers send it before and after each epoch. One item from each leaves the order of the rest alone."""

    worker: int
    saved: bytes
    is_start: bool


class StreamReader(IterableDataset[Any]):
    """The dataset of the loader that does the work. Each item has a batch, so workers take turns as they would."""

    def __init__(self, loader: DataLoader[Any], kept: StreamMemory, split: Split, resumed: dict[int, bytes]) -> None:
        self.dataset, self.start_worker = loader.dataset, loader.worker_init_fn
        self.collate: Callable[[Any], Any] = loader.collate_fn
        self.split, self.epoch, self.number = split, 0, 0
        """The last is that of the next batch."""
        self._size, self._drop_last, self._persists = loader.batch_size, loader.drop_last, loader.persistent_workers
        self._kept, self._resumed = kept, resumed
        self._verdict: Verdict | None = None

    def __iter__(self) -> Iterator[tuple[Any, Read | WorkerState]]:
        info = get_worker_info()
        if info is None or not self._persists:
            return self._batches(iter(self.dataset))
        if saved := self._resumed.pop(info.id, None):
            random_state, kept, self.epoch, seed = from_bytes(saved)
            own_state.set_random_state(random_state)
            self._kept.restore(kept)
            object.__setattr__(info, "seed", seed)
        return self._between_states(info)

    def _between_states(self, info: Any) -> Iterator[tuple[Any, Read | WorkerState]]:
        def state(is_start: bool) -> WorkerState:
            saved = [own_state.random_state(), self._kept.now(), self.epoch, info.seed]
            return WorkerState(info.id, to_bytes(saved), is_start)

        yield None, state(True)
        self.epoch, self.number = self.epoch + 1, 0
        yield from self._batches(iter(self.dataset))
        yield None, state(False)

    def _batches(self, stream: Iterator[Any]) -> Iterator[tuple[Any, Read]]:
        if self._size is None:
            yield from map(self._from_batch, stream)
            return
        while (samples := list(itertools.islice(stream, self._size))) and not (
            self._drop_last and len(samples) < self._size
        ):
            is_last = len(samples) < self._size
            yield self._from_samples(samples)
            if is_last:
                return

    def _from_batch(self, item: Any) -> tuple[Any, Read]:
        read, batch = Read(self.split.ranks, digest(item)), self.collate(item)
        read.whole = digest(batch)
        if self.split.own_batch and self.split.ranks > 1:
            tree, read.count = Tree(batch), _rows_in(batch)
            own = own_share(read.count, self.split.rank, self.split.ranks)
            batch = tree.rebuild([each[own] if each.ndim else each for each in tree.tensors])
        return batch, read

    def _from_samples(self, samples: list[Any]) -> tuple[Any, Read]:
        split, read = self.split, Read(len(samples), digest(samples))
        self.number += 1
        if split.own_batch:
            with own_state.random_state_kept():  # The ranks' collators draw apart, but their streams must not.
                seed_all(
                    mix(
                        mix(int(torch.randint(2**62, (), device="cpu")), self.epoch),
                        self.number * split.ranks + split.rank,
                    )
                )
                return self.collate([samples[row] for row in own_share(len(samples), split.rank, split.ranks)]), read
        if split.ranks > 1 and self._verdict is None:
            batch, self._verdict = self._checked(samples)
        elif not (self._verdict and self._verdict.rows):
            batch = self.collate(samples)
        read.verdict = self._verdict or read.verdict
        if not read.verdict.rows:
            read.whole = digest(batch)
            return batch, read
        own = share_of(len(samples), split.rank, split.ranks)
        batch = self.collate([samples[row] for row in own or [0]])
        return batch if own else without_rows(Tree(batch), read.verdict.rows), read

    def _checked(self, samples: list[Any]) -> tuple[Any, Verdict]:
        """The whole batch, and whether its shares join to it. A collator that draws must see all samples."""

        def batch_of(rows: Sequence[int]) -> Any:
            return self.collate([copied(samples[row]) for row in rows])  # A collator may change its samples.

        before, count, ranks = digest(own_state.random_state()), len(samples), self.split.ranks
        batch = batch_of(range(count))
        if digest(own_state.random_state()) != before or own_state.states_of(own_state.reachable({"": self.collate})):
            return batch, Verdict()
        shares, whole = [share for each in range(ranks) if (share := share_of(count, each, ranks))], batch
        if len(shares) == 1:  # Only two parts can tell a tensor of rows from a table that is as long.
            shares, whole = shares * 2, batch_of(shares[0] * 2)
        verdict = compared(whole, [(len(share), batch_of(share)) for share in shares], self.split.padding)
        return batch, verdict


def _rows_in(batch: Any) -> int:
    counts = {len(each) for each in Tree(batch).tensors if each.ndim}
    others = [(path, value) for path, value in leaves(batch) if not torch.is_tensor(value)]
    has_other_rows = any(isinstance(v, np.ndarray) or path.rpartition(".")[2].isdigit() for path, v in others)
    if len(counts) != 1 or 0 in counts or has_other_rows:
        raise SpecError(
            "with batch_size=None, a wrapped module's batch is cut along dim 0, so it must be tensors of one length",
            fix="yield samples and give the loader a batch_size, or split the stream by program.data_rank",
        )
    return counts.pop()
