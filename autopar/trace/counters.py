"""The plain values that a step leaves in Python, for checkpoints: counters, flags, names and growing lists."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from autopar.trace.python.authors import Author
from autopar.trace.python.places import MISSING, DictPlace, Place, SequencePlace
from autopar.trace.python.stored import MAX_DEPTH, MAX_ELEMENTS
from autopar.trace.python.values import builtin_base, is_a, refill
from autopar.trace.python.watch import Watcher
from autopar.tree import SYMBOLIC_NUMBERS

Name = tuple[str, Any, int]
"""A place's path, a key, and which of the places that share both is meant. The key None stands for all of a list."""

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, *SYMBOLIC_NUMBERS)


class Entry(NamedTuple):
    """Where a value is kept."""

    place: Place
    key: Any

    @property
    def identity(self) -> object:
        return id(self.place.home), id(self.place.storage), self.key

    def get(self) -> list[Any]:
        """The value in a form that loads without running code, or nothing if it has none."""
        value: Any = list(self.place.now().values()) if self._is_whole else self.place.get(self.key)
        plain = value.name if is_a(value, enum.Enum) else _plain(value)
        return [] if plain is MISSING or is_a(plain, torch.Tensor) else [plain]

    def put(self, value: Any) -> None:
        if self._is_whole:
            refill(self.place.storage, value)
        else:
            old = self.place.get(self.key)
            self.place.put(self.key, type(old)[value] if is_a(old, enum.Enum) and type(value) is str else value)

    @property
    def _is_whole(self) -> bool:
        return self.key is None and isinstance(self.place, SequencePlace)


class Entries:
    """The entries of the user's places, by their names."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._by_path: dict[str, list[Place]] = defaultdict(list)
        for place in places:
            if place.origin is Author.USER and builtin_base(place.storage) not in (tuple, frozenset):
                self._by_path[place.path].append(place)

    def name(self, place: Place, key: object) -> Name:
        holders = self._holders(place.path, key)
        return place.path, key, holders.index(place) if place in holders else 0

    def find(self, name: Name) -> Entry | None:
        path, key, index = name
        # An attribute that the step has yet to make goes into the object's first table.
        holders = self._holders(path, key) or [p for p in self._by_path[path] if isinstance(p, DictPlace)][:1]
        return Entry(holders[index].guarded_part(()), key) if index < len(holders) else None

    def _holders(self, path: str, key: object) -> list[Place]:
        return [p for p in self._by_path[path] if key in p.before or (key is None and isinstance(p, SequencePlace))]


def written_entries(watcher: Watcher, cached: Collection[Place], sets_up: bool) -> dict[Name, Entry]:
    """What is set along with something that a checkpoint lacks describes that, and is left out unless it counts.

    Such things are the tensors `cached` or another object beside it, a new hook or layer, and what else `sets_up`.
    """
    changed = {place: each for place, each in watcher.writes.changed.items() if place.origin is Author.USER}
    with_tensors = {(write.place, write.key) for write in watcher.tensor_writes}
    # Of the entries with tensors, only a new container is kept here, as is the first list of a `defaultdict(list)`.
    left_out = {(place, key) for place, key in with_tensors if key in place.before or place in cached}
    with_cache = {id(place.home) for place in cached}
    for place, (after, keys) in changed.items():
        values = [after.get(key) for key in keys if (place, key) not in with_tensors]
        sets_up |= place.is_structure and bool(values)
        if any(not is_a(value, enum.Enum) and _plain(value) is MISSING for value in values):
            with_cache.add(id(place.home))
    entries, found = Entries(watcher.places), {}
    for place, (after, keys) in changed.items():
        keys = [key for key in keys if watcher.has_changed(place, key) and not place.is_structure]
        if keys and isinstance(place, SequencePlace) and not _keeps_its_form(place, after):
            keys = [None]
        for key in keys:
            is_state = key in place.updated or not (sets_up or id(place.home) in with_cache)
            if is_state and (place, key) not in left_out and _plain(key) is not MISSING:
                found[entries.name(place, key)] = Entry(place.guarded_part(()), key)
    return found


def _keeps_its_form(place: Place, after: Collection[object]) -> bool:
    """As a list does that only has its items replaced."""
    return is_a(place.storage, list) and len(after) == len(place.before) and not place.methods


def _plain(value: Any, depth: int = MAX_DEPTH) -> Any:
    """A copy made of builtin values and small tensors, or MISSING."""
    if type(value) in _PLAIN:
        return value
    if is_a(value, (np.number, np.bool_)):
        return value.item()
    if type(value) is torch.Tensor and value.numel() <= MAX_ELEMENTS and not value.requires_grad:
        return value
    if not depth or type(value) not in (list, tuple, set, dict):
        return MISSING
    parts = [_plain(each, depth - 1) for each in (value.items() if type(value) is dict else value)]
    return MISSING if any(each is MISSING for each in parts) else type(value)(parts)
