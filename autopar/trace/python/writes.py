"""Find the traced tensors that the step left in the user's objects, and take them out again."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from autopar.trace.python.origin import Origin
from autopar.trace.python.places import MISSING, Address, Place, SequencePlace, joined, restore, snapshot
from autopar.trace.python.reach import Reach, is_opaque, slots_of
from autopar.trace.python.values import instance_dict, is_a, is_atom, items_of, same

MAX_DEPTH = 6  # Of fresh containers and objects around a tensor.
_LRU_CACHE = type(functools.lru_cache(len))


@dataclasses.dataclass(frozen=True, eq=False)
class TensorWrite:
    """The step stored the traced tensor `new` at `path`, which held `old` (or MISSING) and holds it again."""

    path: str
    old: object
    new: torch.Tensor
    was_read: bool  # The step may have read `old`.
    is_buffer: bool
    read_back: bool  # The step may have read `new` from there, as from a cache.
    place: Place
    key: object  # The entry holds the tensor, or a new container with it.


class Writes:
    """Finds and undoes the writes when it is made."""

    def __init__(self, reach: Reach, is_traced: Callable[[torch.Tensor], bool], failed: bool) -> None:
        self.tensors: list[TensorWrite] = []
        self._reach, self._is_traced = reach, is_traced
        self._replaced: set[int] = set()  # The ids of the old containers that gave way to new ones.
        self._kept: set[tuple[Place, object]] = set()
        self._companions: dict[int, list[tuple[Place, object, object]]] = collections.defaultdict(list)
        places = [place for place in reach.places.values() if place.origin is not Origin.CORE]
        changes = [(place, key, new) for place in places for key, new in place.changes().items()]
        written = {(place, key) for place, key, new in changes if self._record(place, key, new)}
        caches = {id(write.place.home) for write in self.tensors if write.was_read or write.read_back}
        names = {(id(place.home), key) for place, key in written if not isinstance(place, SequencePlace)}
        buffered = {id(write.place.home) for write in self.tensors if write.is_buffer}

        def is_undone(place: Place, key: object, new: object) -> bool:
            return (
                (place, key) in written
                or (failed and is_a(place.home, nn.Module))
                or (new is MISSING and (id(place.home), key) in names)  # nn.Module moved the name to another table.
                or (id(place.home) in buffered and place is self._table(place, "_non_persistent_buffers_set"))
            )

        def is_companion(place: Place, key: object) -> bool:
            """`self.cached_len = n` describes the cache. A counter does not, and must go on counting."""
            return id(place.home) in caches and key not in place.updated and not isinstance(place, SequencePlace)

        undone: dict[Place, list[object]] = collections.defaultdict(list)
        for place, key, new in changes:
            if is_undone(place, key, new):
                undone[place].append(key)
            elif is_companion(place, key):
                self._companions[id(place.home)].append((place, key, new))
                undone[place].append(key)
        self._undone = {place: (snapshot(place), keys) for place, keys in undone.items()}
        self._written = written
        self.advanced = {
            (place.identity, key)
            for place, key, new in changes
            if place.has_read(key) and not same(place.before.get(key, MISSING), new)
        }
        """The entries that the step read, and gave another value."""
        restore(undone.items())
        self._clear_lru_caches()

    @contextlib.contextmanager
    def redone(self, but: Collection[TensorWrite]) -> Iterator[None]:
        """For a while, put back what was taken out."""
        left_out = {(write.place, write.key) for write in but} | self._kept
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

    @property
    def companions(self) -> set[Address]:
        """The plain values that were taken out together with tensors."""
        return {(place.identity, key) for each in self._companions.values() for place, key, _ in each}

    def shifted_by(self, write: TensorWrite) -> list[object]:
        """The other keys that were restored with this write's sequence, as when `append` pushes a full deque along."""
        if not isinstance(place := write.place, SequencePlace):
            return []
        return [key for key in self._undone[place][0].changes() if (place, key) not in self._written]

    def keep_companions(self, write: TensorWrite) -> None:
        """Say that this write is no cache, so the plain values stored with it must stay.

        After `if not self.ready: self.mean = h.mean(); self.ready = True`, the next call then compiles again.
        """
        for place, key, new in self._companions.pop(id(write.place.home), ()):
            place.put(key, new)
            self._kept.add((place, key))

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
            if place.origin is Origin.USER and self._replaced.isdisjoint([id(place.storage), id(place.home)]):
                for key in (key for key, value in place.before.items() if is_a(value, torch.Tensor)):
                    found[id(place.before[key])].append((place, key))
        return found

    def _record(self, place: Place, key: object, new: object) -> bool:
        found = list(self._traced_in(new, place.before.get(key, MISSING), joined(place.path, key), set()))
        is_buffer, read_back = place is self._table(place, "_buffers"), place.read_whole or key in place.read_back
        self.tensors += [TensorWrite(*each, place.has_read(key), is_buffer, read_back, place, key) for each in found]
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
            old_parts = _parts(old)
            for key, part in _parts(new).items():
                yield from self._traced_in(part, old_parts.get(key, old), joined(path, key), seen, depth - 1)

    def _clear_lru_caches(self) -> None:
        """They cannot be restored entry by entry, and a cleared one only computes again."""
        for node in self._reach.nodes.values():
            is_cache = type(node.value) is _LRU_CACHE
            if is_cache and any(self._traced_in(gc.get_referents(node.value), None, "", set(), depth=4)):
                node.value.cache_clear()


def _parts(value: object) -> dict[Any, Any]:
    if is_a(value, (torch.Tensor, type, types.ModuleType)) or is_opaque(value):
        return {}
    slots = {}
    for name, slot in slots_of(type(value)).items():
        try:
            slots[name] = slot.__get__(value)
        except AttributeError:
            continue
    return {**slots, **(instance_dict(value) or {}), **items_of(value)}
