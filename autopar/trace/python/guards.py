"""Check, before each step, that the Python values that the trace read are still the same."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
from itertools import chain, compress, repeat
from operator import call, is_not, ne
from typing import Any

from autopar.trace.python.authors import Author
from autopar.trace.python.places import MISSING, DictPlace, Place, joined
from autopar.trace.python.probes import Probe
from autopar.trace.python.stored import holds, is_delivered, outline
from autopar.trace.python.values import SETS, builtin_base, same, shown


class Guards:
    """Flat lists, compared by identity inside `map`. Only what is not identical is looked at in Python."""

    def __init__(self, places: Iterable[Place], probes: Iterable[Probe] = (), always: str | None = None) -> None:
        self.always = always
        self._probes = list(probes)
        self._readers, self._subjects, self._probed = ([probe[at] for probe in self._probes] for at in range(3))
        self._dict_entries: list[tuple[Place, Any]] = []
        self._other_entries: list[tuple[Place, Any, object]] = []
        self._empty: list[Place] = []  # Most are hook tables.
        self._viewed: list[Place] = []  # One for each live view in `_views`.
        self._views: list[Collection[object]] = []
        self._view_owners: list[Place] = []  # One for each member of a view.
        self._members: list[object] = []
        self._sized: list[tuple[Place, int]] = []
        self._others: list[Place] = []
        for place in places:
            self._add(place)
        self._dicts = [place.storage for place, _ in self._dict_entries]
        self._keys = [key for _, key in self._dict_entries]
        self._values = [place.before.get(key, MISSING) for place, key in self._dict_entries]
        self._empty_storages = [place.storage for place in self._empty]
        self._sizes = [len(place.before) for place in self._viewed]

    def changed(self) -> str | None:
        """None while the graph is still valid; otherwise what changed, such as "scale changed from 1.0 to 2.0"."""
        if self.always is not None:
            return self.always
        now = map(dict.get, self._dicts, self._keys, repeat(MISSING))
        for place, key in compress(self._dict_entries, map(is_not, now, self._values)):
            if change := _entry_change(place, key, place.get(key)):
                return change
        for place, key, old in self._other_entries:
            if (new := place.get(key)) is not old and (change := _entry_change(place, key, new)):
                return change
        for place, had in self._sized:
            if (size := builtin_base(place.storage).__len__(place.storage)) != had:
                return f"{place.path or 'the model'} has {size} entries, and had {had}"
        probed: list[object] = list(map(call, self._readers, self._subjects))  # type: ignore[arg-type]
        for probe, new in compress(zip(self._probes, probed), map(is_not, probed, self._probed)):
            if not same(probe.value, new):
                return _described(probe.path, probe.value, new, "changed")
        suspects = chain(
            compress(self._empty, self._empty_storages),
            compress(self._viewed, map(ne, map(len, self._views), self._sizes)),
            compress(self._view_owners, map(is_not, chain.from_iterable(self._views), self._members)),
            self._others,
        )
        checked = None
        for place in suspects:
            if place is not checked and (change := _whole_change(place)):
                return change
            checked = place
        return None

    def _add(self, place: Place) -> None:
        keys: Collection[object] = place.read
        is_whole, is_sized = place.read_whole or place.is_structure, place.read_size
        if not (keys or is_whole or is_sized):
            return
        if place.origin is not Author.USER:
            # What a library changed by itself during the trace is a cache or a warn-once flag.
            keys = [key for key in (place.before if is_whole else keys) if place.is_unchanged(key)]
            if (is_whole or is_sized) and (place.origin is Author.CORE or place.changes()):
                is_whole = is_sized = False
        if is_whole:
            self._add_whole(place)
            return
        size, place = len(place.before), place.guarded_part(keys)
        if is_sized:
            self._sized.append((place, size))
        if isinstance(place, DictPlace):
            self._dict_entries += [(place, key) for key in keys]
        else:
            self._other_entries += [(place, key, place.before.get(key, MISSING)) for key in keys]

    def _add_whole(self, place: Place) -> None:
        storage, before = place.storage, place.before
        views: list[tuple[Collection[object], Collection[object]]]
        if type(storage) is tuple:
            return
        if isinstance(place, DictPlace) and type(storage) in (dict, collections.OrderedDict):
            views = [(storage, before), (storage.values(), before.values())]
        elif type(storage) in (list, collections.deque, set):
            views = [(storage, before.values())]
        else:
            self._others.append(place)
            return
        if not before:
            self._empty.append(place)
            return
        for view, members in views:
            self._viewed.append(place)
            self._views.append(view)
            self._view_owners += [place] * len(members)
            self._members += members


def _entry_change(place: Place, key: object, new: object) -> str | None:
    # An old container may stand for its snapshot: whatever was read from it has guards of its own.
    old = place.before.get(key, MISSING)
    if old is new or (same(old, new) and not holds(old, place.pinned)):
        return None
    if key in place.rewritten and outline(new, is_delivered) == place.rewritten[key]:
        return None
    path = joined(place.path, key)
    if old is MISSING or new is MISSING:
        return f"{path} was {'added' if old is MISSING else 'removed'}"
    return _described(path, old, new, "was replaced")


def _described(path: str, old: object, new: object, otherwise: str) -> str:
    """Only numbers and flags are quoted from outside Python: a variable or a file may hold a secret."""
    is_quoted = otherwise != "changed" or isinstance(old, int)
    before, after = shown(old), shown(new)
    return f"{path} changed from {before} to {after}" if before and after and is_quoted else f"{path} {otherwise}"


def _whole_change(place: Place) -> str | None:
    now = place.now()
    if builtin_base(place.storage) in SETS:
        return None if same(set(place.before.values()), set(now.values())) else f"{place.path} changed"
    for key in {**place.before, **now}:
        if change := _entry_change(place, key, now.get(key, MISSING)):
            return change
    keys = [key for key in now if key in place.before]  # Any other is one that the step overwrites.
    return None if same(list(place.before), keys) else f"the order of {place.path} changed"
