"""What runs where samples are loaded, in a worker or not: their random draws, and the check of a first batch."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, StackDataset, Subset, get_worker_info

from autopar.rank.containers import dotted, leaves
from autopar.runtime.data import own_state
from autopar.runtime.data.order import mix
from autopar.runtime.data.own_state import random_state_kept
from autopar.runtime.data.parts import padded, padding_of
from autopar.tree import Tree


@dataclass
class Request:
    """Samples to load and collate, whose draws follow from the epoch's seed and their places in it."""

    indices: list[int]
    seed: int
    places: Sequence[int]
    resumed: Any = None
    """What the worker kept in the saved run."""

    def part(self, rows: Sequence[int]) -> Request:
        return Request([self.indices[row] for row in rows], self.seed, [self.places[row] for row in rows])

    def seed_of(self, row: int) -> int:
        return mix(self.seed, self.places[row])


@dataclass
class Check:
    """Asks whether the `shares` of a batch's rows, each collated alone, join to the whole batch."""

    whole: Request
    shares: list[list[int]]
    own: list[int]
    """The rows whose batch is wanted in any case."""
    padding: tuple[Any, str]


@dataclass
class Verdict:
    rows: set[tuple[Any, ...]] = field(default_factory=set)
    """The paths of the tensors that have rows for each sample. The others are the same in every part."""
    wrong: str | None = None
    """What shows that the samples are not treated alone."""
    unjoinable: str | None = None
    """What differs between the parts, but is no tensor."""


class Fetcher(Dataset[Any]):
    """The dataset of the loader that does the work. Its keys are requests, and each item has a whole batch."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], start_worker: Callable[[int], None] | None) -> None:
        self.dataset, self.collate, self.start_worker = dataset, collate, start_worker
        self._objects: dict[str, Any] = {}
        self._counters: set[str] | None = None
        """The integers that have grown with each sample, or with each batch. Any other may be the key of a cache."""

    def __getitem__(self, request: Request | Check) -> tuple[Any, Any]:
        """The batch, and a check's verdict or what is kept after it: a worker's generators, and counters."""
        if isinstance(request, Check):
            with random_state_kept():
                return self._checked(request)
        if not request.indices:
            return None, None
        batch, counts = self._resumed(request) if request.resumed else self._counted(request)
        self._counters = set(counts) if self._counters is None else self._counters & counts.keys()
        states = own_state.states_of(self._objects) if get_worker_info() else {}
        return batch, [states, {key: counts[key] for key in self._counters}]

    def _counted(self, request: Request) -> tuple[Any, dict[str, int]]:
        """The batch, and the integers that have grown by its size, or in the collator by one."""
        before, batch = own_state.integers_of(self._objects or self._reached()), self._batch(request)
        self._objects = self._objects or self._reached()
        return batch, {
            key: value
            for key, value in own_state.integers_of(self._objects).items()
            if value - before.get(key, value) == (len(request.indices) if key.startswith("dataset") else 1)
        }

    def _resumed(self, request: Request) -> tuple[Any, dict[str, int]]:
        """A trial comes first, since a collator such as Hugging Face's makes a new generator at its first call.

        It also tells a counter from the position in a file, which jumps to where it belongs and must not be set.
        """
        states, saved = request.resumed
        own_state.restore(self._reached(), states, {})
        states, before = own_state.states_of(self._reached()), own_state.integers_of(self._reached())
        batch, counts = self._counted(request)
        counters = {key: value for key, value in saved.items() if key in counts}
        if not states and counters.items() <= before.items():
            return batch, counts
        own_state.restore(self._objects, states, counters)
        return self._counted(request)

    def _reached(self) -> dict[str, Any]:
        return own_state.loading_objects(self.dataset, self.collate)

    def _batch(self, request: Request) -> Any:
        with random_state_kept():
            return self.collate(self._samples(request))

    def _samples(self, request: Request) -> Any:
        """A random augmentation depends only on the sample's seed, not on the mesh, the workers or a resume."""
        indices = _SeededSamples(request)
        if not loads_singly(self.dataset):
            seed_all(request.seed_of(0))
            return self.dataset.__getitems__(indices)
        if load_many := getattr(self.dataset, "__getitems__", None):
            return [load_many([index])[0] for index in indices]
        return [self.dataset[index] for index in indices]

    def _checked(self, check: Check) -> tuple[Any, Verdict]:
        samples = self._samples(check.whole) if loads_singly(self.dataset) else None

        def batch_of(rows: Sequence[int]) -> Any:
            if samples is None:
                return self._batch(check.whole.part(rows))
            seed_all(check.whole.seed_of(rows[-1]))
            return self.collate([copied(samples[row]) for row in rows])  # A collator may change its samples.

        whole = batch_of([row for share in check.shares for row in share])
        parts = [(len(share), batch_of(share)) for share in check.shares]
        return batch_of(check.own), compared(whole, parts, check.padding)


def start_worker(number: int) -> None:
    """`get_worker_info().dataset` must be the user's."""
    info: Any = get_worker_info()
    fetcher = info.dataset
    object.__setattr__(info, "dataset", fetcher.dataset)
    if fetcher.start_worker is not None:
        fetcher.start_worker(number)


def unchanged(batch: Any) -> Any:
    return batch


def loads_singly(dataset: Any) -> bool:
    """Whether no code but torch's sees a batch's indices together. A `__getitems__` may do what a collator does."""
    load_many = getattr(dataset, "__getitems__", None)
    if getattr(load_many, "__func__", None) is Subset.__getitems__:
        return loads_singly(dataset.dataset)
    if getattr(load_many, "__func__", None) is StackDataset.__getitems__:
        return all(map(loads_singly, dataset.datasets.values() if type(dataset.datasets) is dict else dataset.datasets))
    return not load_many


class _SeededSamples(list[int]):
    """Reading an index seeds the global generators for that sample, and otherwise on each pass over the list."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.indices)
        self._seeds, self._passes = list(map(request.seed_of, range(len(self)))), 0

    def __iter__(self) -> Iterator[int]:
        earlier, self._passes = self._passes, self._passes + 1
        for index, seed in zip(self[:], self._seeds):
            seed_all(mix(seed, earlier) if earlier else seed)
            yield index


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def copied(sample: Any) -> Any:
    """`deepcopy` alone would copy all of the dataset's tensor for a view of one row."""
    return copy.deepcopy(sample, {id(tensor): tensor.clone() for tensor in Tree(sample).tensors})


def compared(whole: Any, parts: Sequence[tuple[int, Any]], padding: tuple[Any, str]) -> Verdict:
    tree, verdict = Tree(whole), Verdict()
    trees, counts = [Tree(part) for _, part in parts], [count for count, _ in parts]
    values = dict(leaves(whole))
    for (_, part), each in zip(parts, trees):
        if each.paths == tree.paths and _without_tensors(each) == _without_tensors(tree):
            continue
        others = dict(leaves(part))
        for name in (name for name in values if others.keys() == values.keys() and isinstance(values[name], Number)):
            if others[name] != values[name]:
                return Verdict(wrong=f'"{name}" is {values[name]} in the whole batch, but {others[name]} in a part')
        differing = (path for path, kind in _without_tensors(tree).items() ^ _without_tensors(each).items())
        return Verdict(unjoinable=min(map(dotted, differing), default="") or "the batch")
    for index, (path, tensor) in enumerate(zip(tree.paths, tree.tensors)):
        pieces = [each.tensors[index] for each in trees]
        if all(_same(piece, tensor) for piece in pieces):
            continue
        if problem := _misfit(tensor, pieces, counts, padding_of(padding, path)):
            return Verdict(wrong=f'"{dotted(path) or "the batch"}" {problem}')
        verdict.rows.add(path)
    return verdict


def _without_tensors(tree: Tree) -> dict[tuple[Any, ...], Any]:
    tensors = set(tree.paths)
    return {path: None if path in tensors else described for path, described in tree.signature}


def _misfit(whole: Tensor, pieces: Sequence[Tensor], counts: Sequence[int], padding: Any) -> str | None:
    each = len(whole) // sum(counts) if whole.ndim else 0
    if not each or any(x.shape[:1] != (count * each,) or x.ndim != whole.ndim for x, count in zip(pieces, counts)):
        return "depends on the samples, but has not equally many rows for each"
    row = tuple(map(max, zip(*(piece.shape[1:] for piece in pieces))))
    if padding is None and any(piece.shape[1:] != row for piece in pieces):
        return "has rows of another length in each part, and pad= has no value for it"
    if whole.layout != torch.strided or not _same(torch.cat([padded(piece, row, padding) for piece in pieces]), whole):
        return "is not the same when the parts are joined"
    return None


def _same(first: Tensor, second: Tensor) -> bool:
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except AssertionError:
        return False
    return True
