"""`shard_loader`: a DataLoader of which each rank loads only its own samples."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from autopar.errors import CheckpointError, SpecError
from autopar.layout import Owners
from autopar.layout.owners import held_ranges
from autopar.runtime.data.parts import Part, as_part, data_position, mark_parts
from autopar.runtime.executors import Executor
from autopar.tree import Tree

STATE_VERSION = 1
_PASSED_ON = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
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
        self._own_samples: list[list[int]] = []
        self._worker_seeds = torch.Generator()
        options = {name: getattr(loader, name) for name in _PASSED_ON}
        self._inner = DataLoader(
            loader.dataset, batch_sampler=self._own_samples, generator=self._worker_seeds, **options
        )
        self._epoch: torch.Tensor | None = None
        """While an epoch runs: its workers' seed, its number of batches, their sizes, and then all their indices."""
        self._position = self._epochs_drawn = 0
        self._resuming = False
        self._torch_state: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        executor = self._connect()
        if not self._resuming or self._epoch is None:
            self._epoch, self._position = self._draw_epoch(executor), 0
        self._resuming = False
        seed, count, *rest = self._epoch.tolist()
        bounds = list(itertools.pairwise(itertools.accumulate(rest[:count], initial=count)))[self._position :]
        alone = len(executor.comms) == executor.mesh.size
        rank, ranks = data_position(executor.mesh, None if alone else executor.process_rank)
        own = [_share(rest[start:stop], rank, ranks) for start, stop in bounds]
        # A rank that gets no sample still needs the form of a batch: the last one's, or else that of one sample.
        wanted = [samples or ([] if index else rest[bounds[0][0] :][:1]) for index, samples in enumerate(own)]
        self._own_samples[:] = filter(None, wanted)
        self._worker_seeds.manual_seed(seed ^ rank)
        loaded, batch = iter(self._inner), None
        for samples, fetched in zip(own, wanted):
            batch = mark_parts(next(loaded), len(fetched), self._padding) if fetched else batch
            self._position += 1
            yield batch if samples else _without_rows(batch)
        self._epoch = None

    def state_dict(self) -> dict[str, Any]:
        """The order of the running epoch, the position in it, and the random state that orders later epochs."""
        return {
            "version": STATE_VERSION,
            "samples": len(self.dataset),  # type: ignore[arg-type]
            "epoch": self._epoch,
            "position": self._position,
            "epochs_drawn": self._epochs_drawn,
            "generators": [generator.get_state() for generator in self._generators()],
            "torch": torch.get_rng_state() if self._torch_state is None else self._torch_state,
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
        self._epoch, self._position, self._epochs_drawn = state["epoch"], state["position"], state["epochs_drawn"]
        self._torch_state, self._resuming = state["torch"], True

    def _generators(self) -> list[torch.Generator]:
        loader, batches = self._loader, self._loader.batch_sampler
        holders = (loader, loader.sampler, batches, getattr(batches, "sampler", None))
        found = (getattr(holder, "generator", None) for holder in holders)
        return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())

    def _draw_epoch(self, executor: Executor) -> torch.Tensor:
        """Every rank draws as the plain loader would, so that their generators stay in step. Rank 0's draw counts."""
        loader = self._loader
        with self._resumed_generator():
            again = loader.persistent_workers and self._epochs_drawn
            seed = (
                self._epochs_drawn
                if again
                else int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
            )
            batches = [list(batch) for batch in loader.batch_sampler or ()]
        self._epochs_drawn += 1
        indices = [index.item() if isinstance(index, torch.Tensor) else index for batch in batches for index in batch]
        if not all(isinstance(index, Integral) for index in indices):
            raise SpecError("the loader's sampler yields keys that are not integers", fix="ap.local for your own split")
        epoch = torch.tensor([seed, len(batches), *map(len, batches), *indices], dtype=torch.int64)
        with executor.call("iter(shard_loader(...))"):
            length = executor.every_rank(len(epoch))[0]
            return executor.from_rank(epoch if len(epoch) == length else epoch.new_empty(length), 0).cpu()

    @contextlib.contextmanager
    def _resumed_generator(self) -> Iterator[None]:
        """After a resume, shuffle from torch's generator as the saved run had it, but leave the user's alone."""
        if self._torch_state is None:
            yield
            return
        with torch.random.fork_rng([]):
            torch.set_rng_state(self._torch_state)
            yield
            self._torch_state = torch.get_rng_state()


def _share(samples: list[int], rank: int, ranks: int) -> list[int]:
    (owners,) = Owners.deal(len(samples), [ranks])
    return [samples[index] for held in held_ranges(len(samples), [(owners, rank)]) for index in held]


def _without_rows(batch: Any) -> Any:
    tree = Tree(batch)
    return tree.rebuild([as_part(t[:0], t.padding) if isinstance(t, Part) else t for t in tree.tensors])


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
