"""Find the traced tensors that the step left in the user's objects, and take them out again."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from autopar.trace.python.authors import Author
from autopar.trace.python.places import MISSING, Place, SequencePlace, joined, restore, snapshot
from autopar.trace.python.reach import Reach
from autopar.trace.python.stored import MAX_DEPTH, parts_of
from autopar.trace.python.values import LRU_CACHE, is_a, is_atom, same


@dataclasses.dataclass(frozen=True, eq=False)
class TensorWrite:
    """The step stored the traced tensor `new` at `path`, which held `old` (or MISSING) and holds it again."""

    path: str
    old: object
    new: torch.Tensor
    was_read: bool  # The step may have read `old`.
    is_buffer: bool
    place: Place
    key: object  # The entry holds the tensor, or a new container with it.


def stored_so_far(reach: Reach, is_traced: Callable[[torch.Tensor], bool]) -> list[torch.Tensor]:
    """The traced tensors that are in the user's objects now. They stay there."""
    found: dict[int, torch.Tensor] = {}
    places = (place for place in list(reach.places.values()) if place.origin is not Author.CORE)
    level = [new for place in places for new in place.changes().values()]
    for _ in range(MAX_DEPTH + 1):
        found |= {id(each): each for each in level if is_a(each, torch.Tensor) and is_traced(each)}
        fresh = {id(each): each for each in level if not is_atom(each) and id(each) not in reach.nodes}
        level = [part for each in fresh.values() for part in parts_of(each).values()]
    return list(found.values())


class Writes:
    """Finds and undoes the writes when it is made."""

    def __init__(self, reach: Reach, is_traced: Callable[[torch.Tensor], bool], failed: bool) -> None:
        self.tensors: list[TensorWrite] = []
        self._reach, self._is_traced = reach, is_traced
        self._replaced: set[int] = set()  # The ids of the old containers that gave way to new ones.
        self.old = reach.nodes.keys()
        """The ids of the objects that existed before the step."""
        places = [place for place in reach.places.values() if place.origin is not Author.CORE]
        changes = [(place, key, new) for place in places for key, new in place.changes().items()]
        self._written = {(place, key) for place, key, new in changes if self._record(place, key, new)}
        self._names = {(id(place.home), key) for place, key in self._written if not isinstance(place, SequencePlace)}
        self.changed: dict[Place, tuple[dict[Any, Any], list[object]]] = {}
        """What each changed place held after the step, and the keys that differ."""
        self._advanced: set[int] = set()
        undone: dict[Place, list[object]] = collections.defaultdict(list)
        for place, key, new in changes:
            if place not in self.changed:
                self.changed[place] = place.now(), []
            self.changed[place][1].append(key)
            is_moved = new is MISSING and (id(place.home), key) in self._names
            if (place, key) in self._written or is_moved or (failed and is_a(place.home, nn.Module)):
                undone[place].append(key)
            elif place.has_read(key) and not same(place.before.get(key, MISSING), new):
                self._advanced.add(id(place.home))
        self._undone = {place: (snapshot(place), keys) for place, keys in undone.items()}
        restore(undone.items())
        self._clear_lru_caches()

    @contextlib.contextmanager
    def redone(self, but: Collection[TensorWrite]) -> Iterator[None]:
        """For a while, put back what was taken out."""
        left_out = {(write.place, write.key) for write in but}
        later = [
            (after, [key for key in keys if (place, key) not in left_out])
            for place, (after, keys) in self._undone.items()
        ]
        present = [(snapshot(place), keys) for place, keys in later]
        restore(later)
        try:
            yield
        finally:
            restore(present)

    def is_gated(self, write: TensorWrite) -> bool:
        """Whether the step reads and changes a plain value beside it, so that the next may go another way."""
        return id(write.place.home) in self._advanced

    def may_store(self, place: Place) -> bool:
        """The parameters and submodules that a step makes do not become part of the model."""
        return not any(place is self._table(place, name) for name in ("_parameters", "_modules"))

    def other_names(self, write: TensorWrite) -> list[str]:
        """The entries that still hold `write.old`, if they are beside it or the step reads them."""
        return [
            joined(place.path, key)
            for place, key in self._holders.get(id(write.old), ())
            if (place, key) not in self._written and (place.home is write.place.home or place.has_read(key))
        ]

    @functools.cached_property
    def _holders(self) -> dict[int, list[tuple[Place, object]]]:
        found = collections.defaultdict(list)
        for place in self._reach.places.values():
            if place.origin is Author.USER and self._replaced.isdisjoint([id(place.storage), id(place.home)]):
                for key in (key for key, value in place.before.items() if is_a(value, torch.Tensor)):
                    found[id(place.before[key])].append((place, key))
        return found

    def _record(self, place: Place, key: object, new: object) -> bool:
        found = list(self._traced_in(new, place.before.get(key, MISSING), joined(place.path, key), set()))
        is_buffer = place is self._table(place, "_buffers")
        self.tensors += [TensorWrite(*each, place.has_read(key), is_buffer, place, key) for each in found]
        return bool(found)

    def _table(self, place: Place, name: str) -> Place | None:
        node = self._reach.nodes.get(id(place.home))
        return None if node is None else node.internals.get(name)

    def _traced_in(
        self, new: Any, old: object, path: str, seen: set[int], depth: int = MAX_DEPTH
    ) -> Iterator[tuple[str, object, torch.Tensor]]:
        """The traced tensors in a value, each with its path and the matching part of the old value."""
        if is_a(new, torch.Tensor):
            if self._is_traced(new):
                yield path, old, new
        elif depth and not is_atom(new) and id(new) not in self._reach.nodes and id(new) not in seen:
            seen.add(id(new))
            self._replaced.add(id(old))
            old_parts = parts_of(old)
            for key, part in parts_of(new).items():
                yield from self._traced_in(part, old_parts.get(key, old), joined(path, key), seen, depth - 1)

    def _clear_lru_caches(self) -> None:
        """They cannot be restored entry by entry, and a cleared one only computes again."""
        for node in self._reach.nodes.values():
            is_cache = type(node.value) is LRU_CACHE
            if is_cache and any(self._traced_in(gc.get_referents(node.value), None, "", set(), depth=4)):
                node.value.cache_clear()
