"""What runs where samples are loaded, in a worker or not: their random draws, and telling which tensors are rows."""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from autopar.errors import AutoparWarning, with_details
from autopar.tree import Tree, dotted

Paths = set[tuple[Any, ...]]


def random_state() -> list[Any]:
    """Of torch's, Python's and numpy's global generators, as values that a checkpoint can hold."""
    legacy: Any = np.random.get_state()
    return [torch.get_rng_state(), random.getstate(), (legacy[0], torch.from_numpy(legacy[1].view("i4")), *legacy[2:])]


def set_random_state(state: list[Any]) -> None:
    of_torch, (version, words, gauss), (kind, keys, *rest) = state
    torch.set_rng_state(of_torch)
    random.setstate((version, tuple(words), gauss))
    np.random.set_state((kind, keys.numpy().view("u4"), *rest))


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    before = random_state()
    try:
        yield
    finally:
        set_random_state(before)


class SeededSamples(list[int]):
    """The indices of one part. Reading each seeds the global generators for that sample.

    A random augmentation then depends only on the sample's place in the epoch, not on the mesh, the workers or a
    resume. Wrapping the dataset would do the same, but `get_worker_info().dataset` must stay the user's.
    """

    def __init__(self, indices: list[int], seeds: list[int]) -> None:
        super().__init__(indices)
        self._seeds = seeds

    def __iter__(self) -> Iterator[int]:
        for index, seed in zip(self[:], self._seeds):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield index

    def __reduce__(self) -> tuple[Any, ...]:
        return SeededSamples, (self[:], self._seeds)


class Collator:
    """Returns the user's batch, and the paths of those of its tensors that have a row for each sample.

    A table of 4 class weights looks like 4 rows. To tell them apart, the first samples are also collated twice over.
    """

    def __init__(self, collate: Callable[[Any], Any], split: bool) -> None:
        self._collate = collate
        self._fixed: Paths | None = None if split else set()

    def __call__(self, samples: Any) -> tuple[Any, Paths | None]:
        if not isinstance(samples, list | tuple):  # `__getitems__` has made a batch of them already.
            return self._collate(samples), None
        count, doubled = len(samples), None
        if self._fixed is None:
            self._fixed = set()
            with random_state_kept(), contextlib.suppress(Exception):
                doubled = Tree(self._collate([copy.deepcopy(sample) for sample in 2 * samples]))
        batch = self._collate(samples)
        tree = Tree(batch)
        rows = _with_rows(tree, count)
        if doubled is not None:
            self._fixed = rows - _with_rows(doubled, 2 * count)
            _warn_of_totals(tree, doubled)
        return batch, rows - self._fixed


def _with_rows(tree: Tree, count: int) -> Paths:
    return {path for path, tensor in zip(tree.paths, tree.tensors) if tensor.shape[:1] == (count,)}


def _warn_of_totals(tree: Tree, doubled: Tree) -> None:
    """Ranks whose parts have equal counts would pass the comparison of their calls, with the wrong count."""
    once, twice = _numbers(tree), _numbers(doubled)
    for path in (path for path, number in once.items() if number and twice.get(path) == 2 * number):
        message = with_details(
            f"the collator's \"{dotted(path)}\" adds up over the samples, so it counts only this rank's part",
            fix="compute it inside the loss, which sees the global batch",
        )
        warnings.warn(message, AutoparWarning, stacklevel=2)


def _numbers(tree: Tree) -> dict[tuple[Any, ...], float]:
    plain = {
        path: float(leaf[1]) for path, leaf in tree.signature if isinstance(leaf, tuple) and leaf[0] in (int, float)
    }
    return plain | {path: tensor.item() for path, tensor in zip(tree.paths, tree.tensors) if not tensor.ndim}
