"""What every sharded loader does: it gives one device's batches, or this data rank's part of each."""

from __future__ import annotations

import abc
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, IterDataPipe

from autopar.errors import AutoparWarning, SpecError, with_details
from autopar.layout import Owners
from autopar.rank.containers import dotted
from autopar.rank.owners import held_ranges
from autopar.runtime.data import own_state
from autopar.runtime.data.lineage import Lineage
from autopar.runtime.data.parts import as_part, data_position, join_parts, padding_of
from autopar.runtime.executors import Executor
from autopar.tree import Tree

Paths = set[tuple[Any, ...]]
PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_MAY_OVERRIDE = ("__init__", "__len__", "__setattr__", "check_worker_number_rationality")


class ShardedLoader(abc.ABC):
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
        own_batch: bool,
    ) -> None:
        """`around` is the program's way to act between batches. A wrapped module's ranks each take an `own_batch`."""
        _check(loader, by_rows)
        if own_batch and (by_rows is False or padding[0] is not None):
            raise SpecError(
                "each data rank of a wrapped module collates a batch of its own, so none is loaded whole or padded",
                fix="leave out by_rows and pad",
            )
        self._loader, self._connect, self._padding, self._by_rows = loader, connect, padding, by_rows
        self._around, self._own_batch, self._thread = around, own_batch, threading.get_ident()
        self._start()

    @abc.abstractmethod
    def _start(self) -> None: ...

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position in the running epoch, and the state that this and later epochs follow from."""

    @abc.abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, on any mesh: the next iteration yields the rest of the saved epoch."""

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

    def _can_talk(self) -> bool:
        """Another thread, such as a prefetcher, cannot talk to the other ranks while a step does."""
        return threading.get_ident() == self._thread

    def _position(self, executor: Executor) -> tuple[int, int]:
        alone = len(executor.comms) == executor.mesh.size or not (self._own_batch or self._can_talk())
        return data_position(executor.mesh, None if alone else executor.process_rank)

    def _report(self, wrong: str | None, unjoinable: str | None) -> None:
        """What the check of a first batch has found."""
        if self._by_rows and wrong:
            raise SpecError(
                f"by_rows=True, but the first batch differs when each rank collates its own samples: {wrong}",
                fix="leave by_rows out, so that every rank collates the whole batch; or give the right pad values",
            )
        if self._by_rows and unjoinable:
            problem = f'every rank loads the whole batch, since "{unjoinable}" is no tensor and differs by sample'
            warnings.warn(with_details(problem, fix="collate only tensors"), AutoparWarning, stacklevel=4)

    def _warn_of_repeats(self, count: int, ranks: int) -> None:
        if self._own_batch and count < ranks:
            problem = f"a batch has samples for only {count} of the {ranks} data ranks, so the others repeat one"
            warnings.warn(with_details(problem, fix="drop_last=True, or a larger batch"), AutoparWarning, stacklevel=4)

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


def share_of(count: int, rank: int, ranks: int) -> list[int]:
    (owners,) = Owners.deal(count, [ranks])
    return [index for held in held_ranges(count, [(owners, rank)]) for index in held]


def own_share(count: int, rank: int, ranks: int) -> list[int]:
    """Never empty, as with a `DistributedSampler`: the mean of no rows is NaN, and every rank must join backward."""
    return [rank % count] if count < ranks else share_of(count, rank, ranks)


def without_rows(tree: Tree, rows: Paths) -> Any:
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
    if isinstance(loader.dataset, IterDataPipe):
        raise SpecError("shard_loader cannot seed and split a DataPipe as its loader does", fix="an IterableDataset")
    if loader.batch_sampler is None and not isinstance(loader.dataset, IterableDataset):
        raise SpecError("shard_loader needs a loader that makes batches", fix="batch_size=...")
    samplers = own_state.reachable({"": loader.batch_sampler}, without=loader.dataset).values()
    if any(isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 for sampler in samplers):
        raise SpecError(
            "a DistributedSampler would split the data twice", fix="the plain loader, with the global batch size"
        )
