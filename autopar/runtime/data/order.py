"""Which samples make each batch: what rank 0's sampler draws, when the plain loader would draw it."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import operator
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import data

from autopar.errors import CheckpointError, SpecError
from autopar.runtime.data import own_state
from autopar.runtime.data.own_state import random_state, random_state_kept, set_random_state
from autopar.runtime.executors import Executor

STATE_VERSION = 2
_FIXED_AT_FIRST_DRAW = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, range, tuple),
)
_NO_SAMPLERS = (data.Dataset, data.DataLoader, torch.nn.Module)
_LARGEST_TABLE = 2**24


class Drawn(NamedTuple):
    """One global batch."""

    number: int
    indices: list[int]
    place: int
    """That of its first sample. Each place in an epoch has a seed of its own."""
    checksum: int
    """Of the epoch's indices up to here, if it has no table."""


@dataclass
class Epoch:
    seed: int
    table: torch.Tensor | None = None
    """If it was drawn at once: its seed, its number of batches, their sizes, and then all their indices."""
    start: dict[str, Any] | None = None
    """Otherwise, the state from which the sampler draws it again."""
    position: int = 0
    checksum: int = 0


class Order:
    """Every rank draws as the plain loader would, so that their generators stay in step. Rank 0's draw counts."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._loader = loader
        self.epoch: Epoch | None = None
        self.fetchers: dict[int, Any] = {}
        """What each worker, or else this process, kept after the latest batch of its own that was used."""
        self.to_resume: dict[int, Any] = {}
        """The loaded ones that have not reached their worker yet."""
        self._resuming = False
        self._seed: int | None = None
        self._seeds_first = False
        """Whether an epoch's seed is drawn before its sampler starts, as in a run that began with format 1."""
        self._random_state: list[Any] | None = None
        """The global generators as the latest draw left them."""
        self._numbers_at_first = {key: own_state.as_bytes(value) for key, value in self._numbers().items()}

    def begin(self, executor: Executor) -> tuple[Epoch, Iterator[Drawn]]:
        """The next epoch, or the rest of a loaded one."""
        saved, self._resuming = self.epoch if self._resuming else None, False
        if saved is None and self._loader.num_workers and not self._loader.persistent_workers:
            self.fetchers, self.to_resume = {}, {}  # New workers copy this process's dataset.
        if saved is not None and saved.table is not None:
            epoch = Epoch(saved.seed, saved.table, position=saved.position)
            self.epoch = epoch
            return epoch, _rows_of(saved.table, saved.position)
        start, is_first = self._sampling_state(), self._random_state is None
        with self._own_random_state(is_first):
            seed, batches = self._open()
        with executor.call(f"iter(shard_loader({_length(self._loader.dataset)} samples))"):
            self._seed = executor.every_rank(seed)[0]
        self.epoch = epoch = Epoch(self._seed, start=start)
        if saved is not None and saved.start is not None:
            epoch.position, epoch.checksum = saved.position, saved.checksum
            self._random_state = saved.start.get("at_first_draw", self._random_state)
        draw = self._draw_at_once if self._is_fixed() and not epoch.position else self._draw_lazily
        return epoch, draw(epoch, batches, is_first, executor)

    def _open(self) -> tuple[int, Iterator[Any]]:
        """The calls and draws of `iter(loader)`, in their order."""
        loader, sampler = self._loader, self._loader.batch_sampler
        assert sampler is not None
        if loader.persistent_workers and self._seed is not None:
            return mix(self._seed, 0), iter(sampler)
        batches = None if self._seeds_first else iter(sampler)
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        return seed, iter(sampler) if batches is None or loader.num_workers else batches

    def _is_fixed(self) -> bool:
        """Another sampler may never end, or may look at how training goes."""
        batches: Any = self._loader.batch_sampler
        if type(batches) is not data.BatchSampler or type(batches.sampler) not in _FIXED_AT_FIRST_DRAW:
            return False
        length = _length(batches.sampler)
        return length is not None and length <= _LARGEST_TABLE

    def _draw_at_once(self, epoch: Epoch, drawn: Iterator[Any], is_first: bool, executor: Executor) -> Iterator[Drawn]:
        with self._own_random_state(is_first):
            batches = list(map(_indices, drawn))
        table = torch.tensor([epoch.seed, len(batches), *map(len, batches), *itertools.chain(*batches)])
        with executor.call("the order of a sharded loader's epoch"):
            length = executor.every_rank(len(table))[0]
            table = executor.from_rank(table if len(table) == length else table.new_empty(length), 0).cpu()
        epoch.table, epoch.start = table, None
        yield from _rows_of(table, 0)

    def _draw_lazily(self, epoch: Epoch, drawn: Iterator[Any], is_first: bool, executor: Executor) -> Iterator[Drawn]:
        assert epoch.start is not None
        epoch.start["at_first_draw"] = random_state() if is_first else self._random_state
        place, checksum = 2 + (_length(self._loader.batch_sampler) or 0), 0
        if epoch.position:
            with self._own_random_state(False):
                for skipped in map(_indices, itertools.islice(drawn, epoch.position)):
                    place, checksum = place + len(skipped), _summed(skipped, checksum)
            with executor.call("resuming a sharded loader"):
                place, checksum = executor.every_rank([place, checksum])[0]
            if checksum != epoch.checksum:
                raise CheckpointError(
                    f"the sampler does not repeat the first {epoch.position} batches of the saved epoch",
                    fix="call its set_epoch as the saved run did; if it follows the training, save between epochs",
                )
        for number in itertools.count(epoch.position):
            with self._own_random_state(is_first and not number):
                own = next(map(_indices, drawn), None)
            with executor.call(f"drawing batch {number + 1} of a sharded loader"):
                indices = executor.every_rank(own if executor.process_rank == 0 else None)[0]
            if indices is None:
                return
            checksum = _summed(indices, checksum)
            yield Drawn(number, indices, place, checksum)
            place += len(indices)

    @contextlib.contextmanager
    def _own_random_state(self, is_first: bool) -> Iterator[None]:
        """Go on from the last draw: one in between, which a resumed run would miss, must not change the order."""
        with contextlib.ExitStack() as stack:
            if not is_first and self._random_state is not None:
                stack.enter_context(random_state_kept())
                set_random_state(self._random_state)
            yield
            self._random_state = random_state()

    def state_dict(self) -> dict[str, Any]:
        epoch = self.epoch
        return {
            "version": STATE_VERSION,
            "samples": _length(self._loader.dataset),
            "epoch": epoch and epoch.table,
            "running": epoch is not None,
            "position": epoch.position if epoch else 0,
            "checksum": epoch.checksum if epoch else 0,
            "seeds_first": self._seeds_first,
            "fetchers": dict(self.fetchers),
            "loading": self.loading_states(),
            **(epoch.start if epoch and epoch.start else self._sampling_state()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = self._checked(state)
        own_state.restore(self._samplers() | self._loaders(), state["loading"] | state["sampling"], state["numbers"])
        self.fetchers, self.to_resume = dict(state["fetchers"]), dict(state["fetchers"])
        for generator, saved in zip(self._generators(), state["generators"]):
            generator.set_state(saved)
        self._seed, self._seeds_first, self._random_state = state["seed"], state["seeds_first"], state["random"]
        self.epoch, self._resuming = None, True
        if (table := state["epoch"]) is not None:
            self.epoch = Epoch(int(table[0]), table, position=state["position"])
        elif state["running"]:
            start = {key: state[key] for key in [*self._sampling_state(), "at_first_draw"] if key in state}
            self.epoch = Epoch(0, None, start, state["position"], state["checksum"])

    def _checked(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """In the present format."""
        own, version = self.state_dict(), state.get("version") if isinstance(state, Mapping) else None
        if version is not None and "stream" in state:
            raise CheckpointError("the state is that of a stream, but this dataset is none", fix=own_state.AS_SAVED)
        if isinstance(version, int) and version > STATE_VERSION:
            raise CheckpointError(f"the loader's state has the newer version {version}", fix="upgrade autopar")
        if version == 1:  # It always has the table of a running epoch.
            added = {"running": False, "checksum": 0, "seeds_first": True, "loading": {}, "sampling": {}, "numbers": {}}
            state = {**added, "fetchers": {}, **state}
        if not isinstance(version, int) or not own.keys() - {"at_first_draw"} <= state.keys():
            raise CheckpointError("this is not the state of a sharded loader", fix="what its state_dict() returned")
        if state["samples"] != own["samples"] or len(state["generators"]) != len(own["generators"]):
            raise CheckpointError(
                f"the state is that of another loader: it had {state['samples']} samples and {len(state['generators'])}"
                f" generators, and this one has {own['samples']} and {len(own['generators'])}",
                fix=own_state.AS_SAVED,
            )
        return state

    def _sampling_state(self) -> dict[str, Any]:
        """All that the next epoch's order follows from."""
        known, at_first = self._generators(), self._numbers_at_first
        others = {path: each for path, each in own_state.generators_of(self._samplers()).items() if each not in known}
        return {
            "seed": self._seed,
            "random": self._random_state or random_state(),
            "generators": [generator.get_state() for generator in known],
            "sampling": {path: own_state.state_of(each) for path, each in others.items()},
            "numbers": {key: v for key, v in self._numbers().items() if own_state.as_bytes(v) != at_first.get(key)},
        }

    def _samplers(self) -> dict[str, Any]:
        return own_state.reachable({"batch_sampler": self._loader.batch_sampler}, without=self._loader.dataset)

    def _numbers(self) -> dict[str, Any]:
        """Those of samplers within samplers, and not of a trainer or a model that one looks at. Torch's change none."""
        samplers: dict[str, Any] = {"": None}
        for path, each in self._samplers().items():
            is_sampler = hasattr(each, "__iter__") and not isinstance(each, _NO_SAMPLERS)
            if is_sampler and path.rpartition(".")[0] in samplers:
                samplers[path] = each
        foreign = {
            path: each
            for path, each in samplers.items()
            if type(each) not in (data.BatchSampler, *_FIXED_AT_FIRST_DRAW)
        }
        return own_state.numbers_of(foreign, without=self._loader.dataset)

    def _generators(self) -> list[torch.Generator]:
        loader, batches = self._loader, self._loader.batch_sampler
        holders = (loader, loader.sampler, batches, getattr(batches, "sampler", None))
        found = (getattr(holder, "generator", None) for holder in holders)
        return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())

    def loading_states(self) -> dict[str, Any]:
        """Of the generators that the dataset and the collator keep for themselves."""
        return own_state.states_of(self._loaders())

    def _loaders(self) -> dict[str, Any]:
        return own_state.loading_objects(self._loader.dataset, self._loader.collate_fn)


def mix(seed: int, place: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {place}".encode(), digest_size=7).digest(), "little")


def _rows_of(table: torch.Tensor, first: int) -> Iterator[Drawn]:
    count = int(table[1])
    bounds = list(itertools.accumulate(table[2 : 2 + count].tolist(), initial=2 + count))
    for number in range(first, count):
        yield Drawn(number, table[bounds[number] : bounds[number + 1]].tolist(), bounds[number], 0)


def _indices(batch: Any) -> list[int]:
    try:
        indices = list(map(operator.index, batch))
    except TypeError:
        problem = "the loader's sampler yields keys that are not integers"
        raise SpecError(problem, fix="ap.local for your own split") from None
    if not indices:
        raise SpecError("the loader's sampler yields an empty batch", fix="at least one sample in each")
    return indices


def _summed(indices: list[int], checksum: int) -> int:
    return zlib.crc32(repr(indices).encode(), checksum)


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, OverflowError, NotImplementedError):
        return None
