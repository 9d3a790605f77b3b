"""`shard_loader`: one device's batches, of which each rank loads only its own samples where that is the same."""

from __future__ import annotations

import itertools
import threading
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from autopar.errors import AutoparWarning, SpecError, with_details
from autopar.layout import Owners
from autopar.rank.containers import dotted
from autopar.rank.owners import held_ranges
from autopar.runtime.data import own_state
from autopar.runtime.data.fetching import Check, Fetcher, Request, loads_singly, start_worker, unchanged
from autopar.runtime.data.lineage import Lineage
from autopar.runtime.data.order import Drawn, Epoch, Order
from autopar.runtime.data.parts import as_part, data_position, join_parts, padding_of
from autopar.runtime.executors import Executor
from autopar.tree import Tree

Paths = set[tuple[Any, ...]]
_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_MAY_OVERRIDE = ("__init__", "__len__", "__setattr__", "check_worker_number_rationality")


class ShardedLoader:
    """Yields each of the loader's batches, or this data rank's part of it, in the order that rank 0 draws.

    Every rank iterates over it together. Its position does not depend on the mesh. Other attributes are the loader's.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        connect: Callable[[], Executor],
        around: Callable[[Iterator[Any]], Iterator[Any]],
        padding: tuple[Any, str],
        by_rows: bool | None,
    ) -> None:
        """`around` is the program's way to act between batches."""
        _check(loader, by_rows)
        self._loader, self._connect, self._padding, self._by_rows = loader, connect, padding, by_rows
        self._around, self._order = around, Order(loader)
        self._inner: DataLoader[Any] | None = None
        self._wanted, self._worker_seeds = _Wanted(), torch.Generator()
        self._checked_collator: object = None
        self._thread = threading.get_ident()
        self._rows: Paths | None = None
        """The paths of the tensors that are parts. None if every rank loads whole batches."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._loader, name, value)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        executor = self._connect()
        epoch, order = self._order.begin(executor)
        if self._loader.num_workers:  # The plain loader draws now, to give its workers a start.
            order = itertools.chain(list(itertools.islice(order, 1)), order)
        return self._around(self._batches(epoch, order, executor))

    def state_dict(self) -> dict[str, Any]:
        """The order of the running epoch, the position in it, and the state that orders later epochs."""
        return self._order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, on any mesh: the next iteration yields the rest of the saved epoch."""
        self._order.load_state_dict(state)

    def _batches(self, epoch: Epoch, order: Iterator[Drawn], executor: Executor) -> Iterator[Any]:
        # Another thread, such as a prefetcher, cannot talk to the other ranks while a step does.
        alone = len(executor.comms) == executor.mesh.size or threading.get_ident() != self._thread
        rank, ranks = data_position(executor.mesh, None if alone else executor.process_rank)
        ready: list[tuple[Drawn, Any]] = []
        if ranks > 1 and self._checked_collator is not self._loader.collate_fn and (first := next(order, None)):
            ready = self._choose_rows(epoch, first, rank, ranks, executor)
            order = order if ready else itertools.chain([first], order)
        rows, form = self._rows if ranks > 1 else None, None
        rank, ranks = (0, 1) if rows is None else (rank, ranks)
        for drawn, batch in itertools.chain(ready, self._loaded(epoch, order, rank, ranks, has_form=bool(ready))):
            if rows is not None:
                if batch is not None:
                    form = Tree(_without_rows(Tree(batch), rows))  # Now, as the user may change the batch.
                assert form is not None
                batch = batch if _share(len(drawn.indices), rank, ranks) else _without_rows(form, rows)
                origin = f"batch {drawn.number + 1} of a sharded loader's epoch #{epoch.seed % 2**16:04x}"
                batch = self._as_parts(Tree(batch), rows, len(drawn.indices), ranks, origin, executor)
            self._order.epoch, epoch.position, epoch.checksum = epoch, drawn.number + 1, drawn.checksum
            yield batch
        self._order.epoch = None

    def _as_parts(self, tree: Tree, rows: Paths, count: int, ranks: int, origin: str, executor: Executor) -> Any:
        """Mark this rank's rows of `count` samples. They are padded now, so that `x[:, -1]` is one device's."""
        own = {path: tensor for path, tensor in zip(tree.paths, tree.tensors) if path in rows}
        if self._padding[0] is not None or count < ranks:  # Only the other ranks know how long a row is.
            parts = [as_part(tensor, padding_of(self._padding, path), origin) for path, tensor in own.items()]
            joined: Any = join_parts(parts, [dotted(path) or "the batch" for path in own], executor)
            own = {path: each.rows for path, each in zip(own, joined)}
        # Rows of unlike length must be noticed even after `x.mean(1)`, so their shape begins the history.
        lineages = {path: Lineage(len(t), zlib.crc32(repr(t.shape[1:]).encode())) for path, t in own.items()}
        made = {path: as_part(tensor, None, origin, lineages[path]) for path, tensor in own.items()}
        return tree.rebuild([made.get(path, tensor) for path, tensor in zip(tree.paths, tree.tensors)])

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
                own = _share(len(drawn.indices), rank, ranks)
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
                **{name: getattr(loader, name) for name in _PASSED_ON},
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
            shares = [share for each in range(ranks) if (share := _share(count, each, ranks))]
            # Only two parts can tell a tensor of rows from a table that is as long.
            shares = shares if len(shares) > 1 else shares * 2
            check = Check(_request(epoch, first), shares, _share(count, rank, ranks) or [0], self._padding)
            ((batch, verdict),) = self._fetched(iter([check]), epoch.seed)
            with executor.call("the check of a sharded loader's first batch"):
                verdicts = executor.every_rank([verdict.wrong, verdict.unjoinable])
            wrong, unjoinable = (next(filter(None, each), None) for each in zip(*verdicts))
            if self._by_rows and wrong:
                raise SpecError(
                    f"by_rows=True, but the first batch differs when each rank collates its own samples: {wrong}",
                    fix="leave by_rows out, so that every rank collates the whole batch; or give the right pad values",
                )
            if self._by_rows and unjoinable:
                problem = f'every rank loads the whole batch, since "{unjoinable}" is no tensor and differs by sample'
                warnings.warn(with_details(problem, fix="collate only tensors"), AutoparWarning, stacklevel=3)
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


def _share(count: int, rank: int, ranks: int) -> list[int]:
    (owners,) = Owners.deal(count, [ranks])
    return [index for held in held_ranges(count, [(owners, rank)]) for index in held]


def _without_rows(tree: Tree, rows: Paths) -> Any:
    return tree.rebuild(
        [t.new_empty(0, *t.shape[1:]) if path in rows else t for path, t in zip(tree.paths, tree.tensors)]
    )


def _check(loader: Any, by_rows: Any) -> None:
    split_yourself = "split it by program.data_rank and program.data_size, and mark each batch with ap.local"
    if not isinstance(by_rows, bool | None):
        raise SpecError(f"by_rows is {by_rows!r:.60}", fix="True, False or None")
    if not isinstance(loader, DataLoader):
        raise SpecError(f"shard_loader takes a DataLoader, not {type(loader).__name__}", fix=split_yourself)
    for name, own in vars(DataLoader).items():
        must_stay = isinstance(own, FunctionType | property) and name not in _MAY_OVERRIDE
        if must_stay and (getattr(type(loader), name) is not own or name in vars(loader)):
            raise SpecError(
                f"{type(loader).__name__} has its own {name}, which shard_loader would not run",
                fix="move that work into the dataset, the collator or the loss, or pass its batches as they are",
            )
    if isinstance(loader.dataset, IterableDataset):
        raise SpecError("shard_loader needs a map-style dataset, but this one is a stream", fix=split_yourself)
    if loader.batch_sampler is None:
        raise SpecError("shard_loader needs a loader that makes batches", fix="batch_size=...")
    samplers = own_state.reachable({"": loader.batch_sampler}, without=loader.dataset).values()
    if any(isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 for sampler in samplers):
        raise SpecError(
            "a DistributedSampler would split the data twice", fix="the plain loader, with the global batch size"
        )
