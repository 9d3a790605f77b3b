"""Find the traced tensors that the step left in the user's objects, and take them out again."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from autopar.trace.python.origin import Origin
from autopar.trace.python.places import MISSING, Place, SequencePlace, joined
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
    read_back: bool = False  # The step may have read `new` from there, as from a cache.


class Writes:
    """Finds and undoes the writes when it is made."""

    def __init__(self, reach: Reach, is_traced: Callable[[torch.Tensor], bool], failed: bool) -> None:
        self.tensors: list[TensorWrite] = []
        self._reach, self._is_traced = reach, is_traced
        self._homes: dict[TensorWrite, int] = {}
        self._companions: dict[int, list[tuple[Place, object, object]]] = collections.defaultdict(list)
        places = [place for place in reach.places.values() if place.origin is not Origin.CORE]
        changes = [(place, key, new) for place in places for key, new in place.changes().items()]
        written = {(place, key) for place, key, new in changes if self._record(place, key, new)}
        caches = {home for write, home in self._homes.items() if write.was_read or write.read_back}
        names = {(id(place.home), key) for place, key in written if not isinstance(place, SequencePlace)}
        buffered = {home for write, home in self._homes.items() if write.is_buffer}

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
        self._undone = [(_snapshot(place), keys) for place, keys in undone.items()]
        _restore(undone.items())
        self._clear_lru_caches()

    @contextlib.contextmanager
    def redone(self) -> Iterator[None]:
        present = [(_snapshot(place), keys) for place, keys in self._undone]
        _restore(self._undone)
        try:
            yield
        finally:
            _restore(present)

    @property
    def changes_companions(self) -> bool:
        changes = (change for each in self._companions.values() for change in each)
        return not all(same(place.before.get(key, MISSING), new) for place, key, new in changes)

    def keep_companions(self, write: TensorWrite) -> None:
        for place, key, new in self._companions.pop(self._homes[write], ()):
            place.put(key, new)

    def _record(self, place: Place, key: object, new: object) -> bool:
        found = list(self._traced_in(new, place.before.get(key, MISSING), joined(place.path, key), set()))
        is_counted = place.read_size and key not in place.before  # As by `if len(queue) == 3:`
        was_read = place.read_whole or is_counted or key in place.read or key in place.updated
        is_buffer = place is self._table(place, "_buffers")
        for path, old, tensor in found:
            write = TensorWrite(path, old, tensor, was_read, is_buffer, place.read_whole or key in place.read_back)
            self.tensors.append(write)
            self._homes[write] = id(place.home)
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
            old_parts = _parts(old)
            for key, part in _parts(new).items():
                yield from self._traced_in(part, old_parts.get(key, old), joined(path, key), seen, depth - 1)

    def _clear_lru_caches(self) -> None:
        """They cannot be restored entry by entry, and a cleared one only computes again."""
        for node in self._reach.nodes.values():
            is_cache = type(node.value) is _LRU_CACHE
            if is_cache and any(self._traced_in(gc.get_referents(node.value), None, "", set(), depth=4)):
                node.value.cache_clear()


def _snapshot(place: Place) -> Place:
    """The same place, which restores the values that it has now."""
    later = copy.copy(place)
    later.before = place.now()
    return later


def _restore(entries: Iterable[tuple[Place, list[object]]]) -> None:
    for place, keys in entries:
        for key in keys[:1] if isinstance(place, SequencePlace) else keys:  # A sequence is restored all at once.
            place.restore(key)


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
