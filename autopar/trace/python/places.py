"""Places that hold values: dicts (attributes and globals too), sequences, cells, slots and classes.

Each keeps a shallow snapshot from before the trace, and marks of what the trace did with it.
"""

from __future__ import annotations

import copy
import gc
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from operator import is_
from typing import Any

from autopar.trace.python.authors import Author
from autopar.trace.python.values import SETS, builtin_base, class_dict, items_of, refill


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING: Any = _Missing()


def joined(path: str, key: object) -> str:
    name = str(key) if type(key) in (str, int) else f"<{type(key).__name__}>"
    return f"{path}.{name}" if path else name


class Place:
    """A table of values by key. `home` is the object, function or globals that it is a part of."""

    def __init__(self, storage: Any, path: str, origin: Author, home: object) -> None:
        self.storage, self.path, self.origin, self.home = storage, path, origin, home
        self.before = self.now()
        self.read: set[object] = set()  # The value from before the trace was read.
        self.stored: set[object] = set()  # Overwritten, so later reads say nothing about the old value.
        self.assigned: set[object] = set()  # Likewise, at any time in the trace.
        self.updated: set[object] = set()  # Added to, as by `+=`.
        self.targets: set[object] = set()  # A line that ran may have stored to them.
        self.methods: set[str] = set()  # Those that only write, such as "append"; "[]=" and "+=" for unknown keys.
        self.rewritten: dict[object, object] = {}  # The outline of a stored value that is as good as the old one.
        self.pinned: Container[int] = ()  # The ids of the objects that the step changes. No equal one will do.
        self.read_whole = False
        self.read_size = False
        self.is_counted = False  # By `len`, as in `if len(queue) == 3`.
        self.is_structure = False  # A module's submodules, tensors or hooks: guarded whole, read or not.

    def has_read(self, key: object) -> bool:
        """Whether the trace may depend on what this entry held before it, or on its absence."""
        return (
            self.read_whole or key in self.read or key in self.updated or (self.is_counted and key not in self.before)
        )

    def is_unchanged(self, key: object) -> bool:
        return self.get(key) is self.before.get(key, MISSING)

    def guarded_part(self, keys: Iterable[object]) -> Place:
        """The same place, with a snapshot that keeps no other entry alive."""
        part = copy.copy(self)
        part.before = {key: self.before[key] for key in keys if key in self.before}
        return part

    def now(self) -> dict[Any, Any]:
        raise NotImplementedError

    def get(self, key: Any) -> Any:
        return self.now().get(key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        """Set one entry, or delete it if `value` is MISSING."""
        raise NotImplementedError

    def restore(self, key: Any) -> None:
        self.put(key, self.before.get(key, MISSING))

    def changes(self) -> dict[Any, Any]:
        """The entries that are not the snapshot's, with MISSING for deleted ones."""
        now, before = self.now(), self.before
        if len(now) == len(before) and all(map(is_, now, before)) and all(map(is_, now.values(), before.values())):
            return {}
        return {key: new for key in {**before, **now} if (new := now.get(key, MISSING)) is not before.get(key, MISSING)}


class DictPlace(Place):
    def now(self) -> dict[Any, Any]:
        return dict(self.storage) if type(self.storage) in (dict, OrderedDict) else items_of(self.storage)

    def get(self, key: Any) -> Any:
        return dict.get(self.storage, key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        base = builtin_base(self.storage)
        if value is not MISSING:
            base.__setitem__(self.storage, key, value)
        elif dict.__contains__(self.storage, key):
            base.__delitem__(self.storage, key)


class SequencePlace(Place):
    """A list, tuple, deque or set."""

    def now(self) -> dict[Any, Any]:
        return items_of(self.storage)

    def get(self, key: Any) -> Any:
        base = builtin_base(self.storage)
        if base in SETS:
            return super().get(key)
        return base.__getitem__(self.storage, key) if key < base.__len__(self.storage) else MISSING

    def put(self, key: Any, value: Any) -> None:
        builtin_base(self.storage).__setitem__(self.storage, key, value)

    def restore(self, key: Any) -> None:
        # An insertion moves the other items, so one index cannot be restored alone.
        refill(self.storage, self.before.values())


class CellPlace(Place):
    """One variable of a closure."""

    def __init__(self, storage: Any, name: str, origin: Author, home: object) -> None:
        self.name = name
        super().__init__(storage, "", origin, home)

    def now(self) -> dict[Any, Any]:
        return {self.name: self.get(self.name)}

    def get(self, key: Any) -> Any:
        try:
            return self.storage.cell_contents
        except ValueError:
            return MISSING

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.storage.cell_contents
        else:
            self.storage.cell_contents = value


class SlotsPlace(Place):
    """The `__slots__` of `home`. The storage is their descriptors, by name."""

    def now(self) -> dict[Any, Any]:
        return {name: self.get(name) for name in self.storage}

    def get(self, key: Any) -> Any:
        try:
            return self.storage[key].__get__(self.home)
        except (KeyError, AttributeError):
            return MISSING

    def put(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self.storage[key].__set__(self.home, value)
        elif self.get(key) is not MISSING:
            self.storage[key].__delete__(self.home)


class ClassPlace(DictPlace):
    """The attributes of the class `home`."""

    def __init__(self, cls: type, origin: Author) -> None:
        (names,) = gc.get_referents(class_dict(cls))  # The dict behind the proxy, which guards read faster.
        super().__init__(names, type.__getattribute__(cls, "__name__"), origin, cls)

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            type.__delattr__(self.home, key)
        else:
            type.__setattr__(self.home, key, value)


def snapshot(place: Place) -> Place:
    """The same place, which restores the values that it has now."""
    later = copy.copy(place)
    later.before = place.now()
    return later


def restore(entries: Iterable[tuple[Place, Sequence[object]]]) -> None:
    for place, keys in entries:
        for key in keys[:1] if isinstance(place, SequencePlace) else keys:  # A sequence is restored all at once.
            place.restore(key)
