"""A sharded loader over a map-style dataset: rank 0 draws the indices, and each rank loads what it needs."""

from __future__ import annotations

import itertools
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from autopar.runtime.data import own_state
from autopar.runtime.data.fetching import Check, Fetcher, Request, loads_singly, start_worker, unchanged
from autopar.runtime.data.loader import PASSED_ON, Paths, ShardedLoader, own_share, share_of, without_rows
from autopar.runtime.data.order import Drawn, Epoch, Order
from autopar.runtime.executors import Executor
from autopar.tree import Tree


class IndexedLoader(ShardedLoader):
    def _start(self) -> None:
        self._order = Order(self._loader)
        self._inner: DataLoader[Any] | None = None
        self._wanted, self._worker_seeds = _Wanted(), torch.Generator()
        self._checked_collator: object = None
        self._rows: Paths | None = None
        """The paths of the tensors that are parts. None if every rank loads whole batches."""

    def __iter__(self) -> Iterator[Any]:
        executor = self._connect()
        epoch, order = self._order.begin(executor)
        if self._loader.num_workers:  # The plain loader draws now, to give its workers a start.
            order = itertools.chain(list(itertools.islice(order, 1)), order)
        return self._around(self._batches(epoch, order, executor))

    def state_dict(self) -> dict[str, Any]:
        return self._order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._order.load_state_dict(state)

    def _batches(self, epoch: Epoch, order: Iterator[Drawn], executor: Executor) -> Iterator[Any]:
        rank, ranks = self._position(executor)
        ready: list[tuple[Drawn, Any]] = []
        makes_parts = ranks > 1 and not self._own_batch
        if makes_parts and self._checked_collator is not self._loader.collate_fn and (first := next(order, None)):
            ready = self._choose_rows(epoch, first, rank, ranks, executor)
            order = order if ready else itertools.chain([first], order)
        rows, form = self._rows if makes_parts else None, None
        rank, ranks = (0, 1) if rows is None and not self._own_batch else (rank, ranks)
        for drawn, batch in itertools.chain(ready, self._loaded(epoch, order, rank, ranks, has_form=bool(ready))):
            if rows is not None:
                if batch is not None:
                    form = Tree(without_rows(Tree(batch), rows))  # Now, as the user may change the batch.
                assert form is not None
                batch = batch if share_of(len(drawn.indices), rank, ranks) else without_rows(form, rows)
                origin = f"batch {drawn.number + 1} of a sharded loader's epoch #{epoch.seed % 2**16:04x}"
                batch = self._as_parts(Tree(batch), rows, len(drawn.indices), ranks, origin, executor)
            self._warn_of_repeats(len(drawn.indices), ranks)
            self._order.epoch, epoch.position, epoch.checksum = epoch, drawn.number + 1, drawn.checksum
            yield batch
        self._order.epoch = None

    def _loaded(
        self, epoch: Epoch, order: Iterator[Drawn], rank: int, ranks: int, has_form: bool
    ) -> Iterator[tuple[Drawn, Any]]:
        """A rank that gets no sample still needs the form of a batch: the last one's (None), or else one sample's."""
        asked: deque[Drawn | None] = deque()
        workers = self._loader.num_workers or 1

        def requests() -> Iterator[Request]:
            for count, drawn in enumerate(order):
                for _ in range(
                    0 if count else drawn.number % workers
                ):  # Each worker gets the batches that it would have.
                    asked.append(None)
                    yield Request([], 0, [])
                asked.append(drawn)
                own = (own_share if self._own_batch else share_of)(len(drawn.indices), rank, ranks)
                request = _request(epoch, drawn).part(own or ([] if count or has_form else [0]))
                request.resumed = self._order.to_resume.pop(drawn.number % workers, None) if own else None
                yield request

        for batch, kept in self._fetched(requests(), epoch.seed ^ rank):
            if (drawn := asked.popleft()) is not None:
                if kept is not None:
                    self._order.fetchers[drawn.number % workers] = kept
                yield drawn, batch

    def _fetched(self, requests: Iterator[Request | Check], seed: int) -> Iterator[Any]:
        loader = self._loader
        if self._inner is None or not loader.persistent_workers:
            self._inner = DataLoader(
                Fetcher(loader.dataset, loader.collate_fn, loader.worker_init_fn),
                batch_size=None,
                sampler=self._wanted,
                collate_fn=unchanged,
                worker_init_fn=start_worker,
                generator=self._worker_seeds,
                **{name: getattr(loader, name) for name in PASSED_ON},
            )
        self._wanted.requests = requests
        self._worker_seeds.manual_seed(seed)
        return iter(self._inner)

    def _choose_rows(
        self, epoch: Epoch, first: Drawn, rank: int, ranks: int, executor: Executor
    ) -> list[tuple[Drawn, Any]]:
        """Decide whether ranks load only their own samples. If so, this rank's first part is loaded on the way."""
        self._rows, ready = None, []
        if self._may_split(executor):
            count = len(first.indices)
            shares = [share for each in range(ranks) if (share := share_of(count, each, ranks))]
            # Only two parts can tell a tensor of rows from a table that is as long.
            shares = shares if len(shares) > 1 else shares * 2
            check = Check(_request(epoch, first), shares, share_of(count, rank, ranks) or [0], self._padding)
            ((batch, verdict),) = self._fetched(iter([check]), epoch.seed)
            with executor.call("the check of a sharded loader's first batch"):
                verdicts = executor.every_rank([verdict.wrong, verdict.unjoinable])
            wrong, unjoinable = (next(filter(None, each), None) for each in zip(*verdicts))
            self._report(wrong, unjoinable)
            if not (wrong or unjoinable):
                self._rows, ready = verdict.rows, [(first, batch)]
        self._checked_collator = self._loader.collate_fn
        return ready

    def _may_split(self, executor: Executor) -> bool:
        loader = self._loader
        if self._by_rows is False:
            return False
        if self._by_rows is None and not (loader.collate_fn is default_collate and loads_singly(loader.dataset)):
            return False
        # Ranks that have seeded a generator alike would draw the same noise for different samples.
        states = self._order.loading_states().values()
        with executor.call("comparing a sharded loader's generators"):
            by_rank = executor.every_rank([zlib.crc32(own_state.as_bytes(state)) for state in states])
        return not by_rank[0] or any(each != by_rank[0] for each in by_rank)


class _Wanted:
    """The sampler of the loader that does the work. Each iteration over it keeps to the requests that it began with."""

    requests: Iterator[Request | Check]

    def __iter__(self) -> Iterator[Request | Check]:
        return self.requests


def _request(epoch: Epoch, drawn: Drawn) -> Request:
    return Request(drawn.indices, epoch.seed, range(drawn.place, drawn.place + len(drawn.indices)))
