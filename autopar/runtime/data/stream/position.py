"""Where in its stream a loader is, and the way back there."""

from __future__ import annotations

import contextlib
import copy
import itertools
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from autopar.errors import CheckpointError
from autopar.runtime.checkpoint.values import from_bytes, to_bytes, to_checked_bytes
from autopar.runtime.data import own_state
from autopar.runtime.data.fetching import seed_all, start_worker, unchanged
from autopar.runtime.data.loader import PASSED_ON
from autopar.runtime.data.own_state import random_state, random_state_kept, set_random_state
from autopar.runtime.data.stream.digests import digest
from autopar.runtime.data.stream.kept import StreamMemory, forget_loaded_state, has_exact_state
from autopar.runtime.data.stream.reading import Read, Split, StreamReader, WorkerState
from autopar.runtime.executors import Executor

STATE_VERSION = 3
Batches = Iterator[tuple[Any, Read]]


@dataclass
class Pass:
    """One epoch of a stream."""

    start: dict[str, Any]
    """All that its batches follow from."""
    position: int = 0
    checksum: int = 0
    shortcut: dict[str, Any] | None = None
    """The dataset's own state from before the latest batch, and that batch's digest, by which it is checked."""


class StreamPosition:
    """The stream has global generators of its own, which begin as rank 0's. So it repeats, whatever the loop draws."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._kept = loader, StreamMemory(loader.dataset, loader.collate_fn)
        self.running: Pass | None = None
        self._resuming, self._epochs = False, 0
        self._random: list[Any] | None = None
        self._workers: dict[int, bytes] = {}
        self._inner: DataLoader[Any] | None = None
        self._is_unread = False
        """Whether an epoch has begun whose workers have not been asked for anything."""
        self._early: Iterator[Any] | None = None
        """Their items, if a save has had to ask."""

    def begin(self) -> Pass:
        """The next epoch, or a loaded one."""
        saved, self._resuming = self.running if self._resuming else None, False
        self.running, self._is_unread, self._early = saved or Pass(self._start()), True, None
        return self.running

    def take_generators(self, epoch: Pass, executor: Executor | None) -> None:
        """Only at the first batch, as two streams that are zipped would else draw the same numbers."""
        if self._random is not None:
            return
        generator = self._loader.generator
        states: list[Any] = [random_state(), generator and generator.get_state()]
        if executor is not None:
            with executor.call("the start of a sharded stream"):
                sent = executor.every_rank(None if executor.process_rank else to_bytes(states).hex())[0]
            states = from_bytes(bytes.fromhex(sent))
        self._random = states[0]
        if generator is not None:
            generator.set_state(states[1])
        epoch.start = self._start()

    def batches(self, epoch: Pass, split: Split) -> Batches:
        """The rest of the epoch. Call `advance` for each batch that is used."""
        self._epochs = epoch.start["epochs"] + 1
        if epoch.shortcut and (rest := self._by_shortcut(epoch, epoch.shortcut, split)):
            yield from rest
            return
        rest, checksum = self._opened(epoch, split, 0), 0
        for _, read in itertools.islice(rest, epoch.position):
            checksum = _summed(read, checksum)
        if checksum != epoch.checksum:
            raise CheckpointError(
                f"the stream does not repeat the first {epoch.position} batches of the saved epoch",
                fix="give it the same data, seed and set_epoch as the saved run; or resume between epochs",
            )
        yield from rest

    def advance(self, epoch: Pass, read: Read) -> None:
        self.running, epoch.position, epoch.checksum = epoch, epoch.position + 1, _summed(read, epoch.checksum)

    def _by_shortcut(self, epoch: Pass, shortcut: Mapping[str, Any], split: Split) -> Batches | None:
        """None if the dataset's state does not lead to the batch that followed it, as when it counts after `yield`."""
        dataset: Any = self._loader.dataset
        if not has_exact_state(dataset):
            return None
        fresh, kept, before = _state_of(dataset), self._kept.now(), self._random
        dataset.load_state_dict(copy.deepcopy(shortcut["dataset"]))
        rest = self._opened(epoch, split, epoch.position - 1)
        first = next(rest, None)
        is_exact = first is not None and first[1].samples == shortcut["samples"]
        if not is_exact:
            dataset.load_state_dict(fresh)
            self._kept.restore(kept)
            self._random = before
            if self._loader.generator is not None:
                self._loader.generator.set_state(epoch.start["generator"])
        forget_loaded_state(dataset)
        return rest if is_exact else None

    def _opened(self, epoch: Pass, split: Split, first: int) -> Batches:
        loader, dataset = self._loader, self._loader.dataset
        old, inner = self._inner, self._inner_for(epoch, split, first)
        items = self._early if self._early is not None and inner is old else self._items_of(inner)
        self._is_unread, self._early = False, None
        # Workers read ahead of the loop. Draws and a collator's state are no part of the dataset's.
        is_exact = not loader.num_workers and has_exact_state(dataset)
        unchanged_rest = self._beside_dataset() if is_exact else None
        for number in itertools.count(first):
            state = _state_of(dataset) if is_exact and number > first else None
            with contextlib.nullcontext() if loader.num_workers else self._own_random_state():
                batch, read = next(items, (None, None))
            if read is None:
                return
            if isinstance(read, WorkerState):
                self._workers[read.worker] = read.saved
                if read.is_start:
                    epoch.start["workers"][read.worker] = read.saved
                continue
            is_exact = is_exact and self._beside_dataset() == unchanged_rest
            if number >= epoch.position:
                epoch.shortcut = {"dataset": state, "samples": read.samples} if is_exact and state else None
            yield batch, read

    def _items_of(self, inner: DataLoader[Any]) -> Iterator[Any]:
        with self._own_random_state(draws_seed=True):
            return iter(inner)

    def _ask_workers(self, epoch: Pass, inner: DataLoader[Any]) -> None:
        """Persistent ones have not said where a `break` has left them. They do so first in their next epoch."""
        items, self._is_unread = self._items_of(inner), False
        first = list(itertools.islice(items, inner.num_workers))
        epoch.start["workers"].update({read.worker: read.saved for _, read in first if isinstance(read, WorkerState)})
        self._early = itertools.chain(first, items)

    def _beside_dataset(self) -> int:
        collator = own_state.reachable({"": self._loader.collate_fn})
        return digest([self._random, own_state.states_of(collator), own_state.integers_of(collator)])

    def _inner_for(self, epoch: Pass, split: Split, first: int) -> DataLoader[Any]:
        loader, old = self._loader, self._inner
        if old is not None and isinstance(old.dataset, StreamReader) and old.dataset.split == split:
            return old
        reader = StreamReader(loader, self._kept, split, dict(epoch.start["workers"]))
        reader.epoch, reader.number = epoch.start["epochs"], first
        inner = DataLoader(
            reader,
            batch_size=None,
            collate_fn=unchanged,
            worker_init_fn=start_worker,
            generator=loader.generator,
            **{name: getattr(loader, name) for name in PASSED_ON},
        )
        self._inner = inner if loader.persistent_workers else None
        return inner

    @contextlib.contextmanager
    def _own_random_state(self, draws_seed: bool = False) -> Iterator[None]:
        """Where the stream draws what the loop would draw next, the loop's generator moves on to other numbers."""
        assert self._random is not None
        before, outside = self._random, random_state()
        with random_state_kept():
            set_random_state(before)
            yield
            self._random = after = random_state()
        shared = [digest(own) == digest(was) != digest(now) for own, was, now in zip(outside, before, after)]
        if any(shared):
            if not draws_seed:
                seed_all(digest(after))
            moved = after if draws_seed else random_state()
            set_random_state([new if is_shared else old for is_shared, new, old in zip(shared, moved, outside)])

    def _start(self) -> dict[str, Any]:
        dataset, generator = self._loader.dataset, self._loader.generator
        set_epoch = getattr(dataset, "epoch", None) if hasattr(dataset, "set_epoch") else None
        return {
            "epochs": self._epochs,
            "random": self._random or random_state(),
            "generator": generator and generator.get_state(),
            "kept": self._kept.changes(),
            "workers": dict(self._workers),
            "set_epoch": set_epoch if type(set_epoch) is int else None,
        }

    def _form(self) -> dict[str, Any]:
        """What decides which samples make a batch."""
        loader = self._loader
        names = ("batch_size", "drop_last", "num_workers", "persistent_workers")
        return {name: getattr(loader, name) for name in names} | {"generator": loader.generator is not None}

    def state_dict(self) -> dict[str, Any]:
        epoch = self.running or Pass(self._start())
        if self._is_unread and self._inner is not None:
            self._ask_workers(epoch, self._inner)
        try:
            shortcut = from_bytes(to_checked_bytes(epoch.shortcut, "the dataset's state"))
        except CheckpointError:  # No checkpoint can hold it, and a replay does not need it.
            shortcut = None
        return {
            "version": STATE_VERSION,
            "stream": self._form(),
            "start": copy.deepcopy(epoch.start),
            "position": epoch.position,
            "checksum": epoch.checksum,
            "shortcut": shortcut,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state)
        start, loader = copy.deepcopy(state["start"]), self._loader
        self._kept.go_back_to(start["kept"])
        if start["set_epoch"] is not None:
            loader.dataset.set_epoch(start["set_epoch"])  # type: ignore[attr-defined]
        if loader.generator is not None:
            loader.generator.set_state(start["generator"])
        self._random, self._epochs, self._workers = start["random"], start["epochs"], dict(start["workers"])
        self._inner, self._early, self._resuming = None, None, True
        self.running = (
            Pass(start, state["position"], state["checksum"], state["shortcut"]) if state["position"] else None
        )

    def _check(self, state: Mapping[str, Any]) -> None:
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > STATE_VERSION:
            raise CheckpointError(f"the loader's state has the newer version {version}", fix="upgrade autopar")
        if version != STATE_VERSION or not {"stream", "start", "position", "checksum", "shortcut"} <= state.keys():
            raise CheckpointError("this is not the state of a sharded stream", fix="what its state_dict() returned")
        for name, own in self._form().items():
            if (saved := state["stream"].get(name)) != own:
                raise CheckpointError(
                    f"the saved loader had {name}={saved}, and with {own} the stream makes other batches",
                    fix=own_state.AS_SAVED,
                )


def _state_of(dataset: Any) -> Any:
    """None if it cannot be had. The plain loader never asks, and a replay does without."""
    try:
        return copy.deepcopy(dataset.state_dict())
    except Exception:
        return None


def _summed(read: Read, checksum: int) -> int:
    return zlib.crc32(read.samples.to_bytes(4, "little"), checksum)
