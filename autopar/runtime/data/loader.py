"""`shard_loader`: a DataLoader of which each rank loads only its own samples."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from autopar.errors import CheckpointError, SpecError
from autopar.layout import Owners
from autopar.layout.owners import held_ranges
from autopar.runtime.data.fetching import Collator, SeededSamples, random_state, random_state_kept, set_random_state
from autopar.runtime.data.parts import Part, data_position, emptied, mark_parts
from autopar.runtime.executors import Executor
from autopar.tree import Tree

STATE_VERSION = 1
_PASSED_ON = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class ShardedLoader:
    """Yields this data rank's part of each of the loader's batches, in the order that rank 0 draws.

    Every rank iterates over it together. Its position does not depend on the mesh.
    """

    def __init__(self, loader: DataLoader[Any], connect: Callable[[], Executor], padding: tuple[Any, str]) -> None:
        _check(loader)
        self.dataset, self.sampler, self.batch_size = loader.dataset, loader.sampler, loader.batch_size
        self._loader, self._connect, self._padding = loader, connect, padding
        self.around: Callable[[Iterator[Any]], Iterator[Any]] = iter
        """The program's way to act between batches."""
        self._inner: DataLoader[Any] | None = None
        self._wanted, self._worker_seeds = _Wanted(), torch.Generator()
        self._epoch: torch.Tensor | None = None
        """While an epoch runs: its seed, its number of batches, their sizes, and then all their indices."""
        self._position = 0
        self._resuming = False
        self._seed: int | None = None
        self._random_state: list[Any] | None = None
        """The global generators as the latest shuffle left them."""

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self.around(self._batches())

    def _batches(self) -> Iterator[Any]:
        executor = self._connect()
        if not self._resuming or self._epoch is None:
            self._epoch, self._position = self._draw_epoch(executor), 0
        self._resuming = False
        epoch, first = self._epoch, self._position
        seed, count = epoch[:2].tolist()
        bounds = list(itertools.accumulate(epoch[2 : 2 + count].tolist(), initial=2 + count))
        alone = len(executor.comms) == executor.mesh.size
        rank, ranks = data_position(executor.mesh, None if alone else executor.process_rank)

        def parts() -> Iterator[tuple[int, list[int], list[int]]]:
            """Each batch's number, this rank's places in `epoch`, and those that it loads."""
            for number in range(first, count):
                own = _share(bounds[number], bounds[number + 1], rank, ranks)
                # A rank that gets no sample still needs the form of a batch: the last one's, or else one sample's.
                yield number, own, own or ([bounds[number]] if number == first else [])

        self._wanted.parts = (
            SeededSamples(epoch[places].tolist(), [_mix(seed, place) for place in places])
            for _, _, places in parts()
            if places
        )
        self._worker_seeds.manual_seed(seed ^ rank)
        loaded, form = iter(self._loader_of_parts(ranks)), None
        for number, own, fetched in parts():
            origin = f"batch {number + 1} of a sharded loader's epoch #{seed % 2**16:04x}"
            if fetched:
                with random_state_kept():
                    batch, rows = next(loaded)
                batch = mark_parts(batch, len(fetched) if rows is None else rows, self._padding, origin)
                form = Tree(_without_rows(Tree(batch), origin))  # Now, as the user may change the batch.
            assert form is not None
            self._epoch, self._position = epoch, number + 1
            yield batch if own else _without_rows(form, origin)
        self._epoch = None

    def state_dict(self) -> dict[str, Any]:
        """The order of the running epoch, the position in it, and the random state that orders later epochs."""
        return {
            "version": STATE_VERSION,
            "samples": len(self.dataset),  # type: ignore[arg-type]
            "epoch": self._epoch,
            "position": self._position,
            "seed": self._seed,
            "generators": [generator.get_state() for generator in self._generators()],
            "random": self._random_state or random_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, on any mesh: the next iteration yields the rest of the saved epoch."""
        own = self.state_dict()
        if not isinstance(state, Mapping) or not own.keys() <= state.keys():
            raise CheckpointError("this is not the state of a sharded loader", fix="what its state_dict() returned")
        if state["version"] > STATE_VERSION:
            raise CheckpointError(f"the loader's state has the newer version {state['version']}", fix="upgrade autopar")
        if state["samples"] != own["samples"] or len(state["generators"]) != len(own["generators"]):
            raise CheckpointError(
                f"the state is that of another loader: it had {state['samples']} samples and {len(state['generators'])}"
                f" generators, and this one has {own['samples']} and {len(own['generators'])}",
                fix="build the loader as the saved run did",
            )
        for generator, saved in zip(self._generators(), state["generators"]):
            generator.set_state(saved)
        self._epoch, self._position, self._seed = state["epoch"], state["position"], state["seed"]
        self._random_state, self._resuming = state["random"], True

    def _loader_of_parts(self, ranks: int) -> DataLoader[Any]:
        if self._inner is None:
            self._inner = DataLoader(
                self.dataset,
                batch_sampler=self._wanted,
                collate_fn=Collator(self._loader.collate_fn, split=ranks > 1),
                generator=self._worker_seeds,
                **{name: getattr(self._loader, name) for name in _PASSED_ON},
            )
        return self._inner

    def _generators(self) -> list[torch.Generator]:
        loader, batches = self._loader, self._loader.batch_sampler
        holders = (loader, loader.sampler, batches, getattr(batches, "sampler", None))
        found = (getattr(holder, "generator", None) for holder in holders)
        return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())

    def _draw_epoch(self, executor: Executor) -> torch.Tensor:
        """Every rank draws as the plain loader would, so that their generators stay in step. Rank 0's draw counts."""
        loader = self._loader
        with self._own_random_state():
            if loader.persistent_workers and self._seed is not None:
                seed = _mix(self._seed, 0)
            else:
                seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
            batches = [list(batch) for batch in loader.batch_sampler or ()]
        indices = [index.item() if isinstance(index, torch.Tensor) else index for batch in batches for index in batch]
        if not all(isinstance(index, Integral) for index in indices):
            raise SpecError("the loader's sampler yields keys that are not integers", fix="ap.local for your own split")
        if not all(batches):
            raise SpecError("the loader's sampler yields an empty batch", fix="at least one sample in each")
        epoch = torch.tensor([seed, len(batches), *map(len, batches), *indices], dtype=torch.int64)
        with executor.call(f"iter(shard_loader({len(self.dataset)} samples))"):  # type: ignore[arg-type]
            length = executor.every_rank(len(epoch))[0]
            epoch = executor.from_rank(epoch if len(epoch) == length else epoch.new_empty(length), 0).cpu()
        self._seed = int(epoch[0])
        return epoch

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """Go on from the last shuffle: a draw in between, which a resumed run would miss, must not change the order."""
        with contextlib.ExitStack() as stack:
            if self._random_state is not None:
                stack.enter_context(random_state_kept())
                set_random_state(self._random_state)
            yield
            self._random_state = random_state()


class _Wanted:
    """The batch sampler of the loader of parts. Each iteration over it keeps to the parts that it began with."""

    parts: Iterator[SeededSamples]

    def __iter__(self) -> Iterator[SeededSamples]:
        return self.parts


def _mix(seed: int, place: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {place}".encode(), digest_size=7).digest(), "little")


def _share(start: int, stop: int, rank: int, ranks: int) -> list[int]:
    (owners,) = Owners.deal(stop - start, [ranks])
    return [start + index for held in held_ranges(stop - start, [(owners, rank)]) for index in held]


def _without_rows(tree: Tree, origin: str) -> Any:
    return tree.rebuild([emptied(tensor, origin) if isinstance(tensor, Part) else tensor for tensor in tree.tensors])


def _check(loader: Any) -> None:
    split_yourself = "split it by program.data_rank and program.data_size, and mark each batch with ap.local"
    if not isinstance(loader, DataLoader):
        raise SpecError(f"shard_loader takes a DataLoader, not {type(loader).__name__}", fix=split_yourself)
    if isinstance(loader.dataset, IterableDataset):
        raise SpecError("shard_loader needs a map-style dataset, but this one is a stream", fix=split_yourself)
    if loader.batch_sampler is None or not hasattr(loader.batch_sampler, "__len__"):
        raise SpecError("shard_loader needs a loader that makes a known number of batches", fix="batch_size=...")
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    if any(isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 for sampler in samplers):
        raise SpecError(
            "a DistributedSampler would split the data twice", fix="the plain loader, with the global batch size"
        )
