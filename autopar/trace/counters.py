"""The Python numbers that a step carries on to the next, such as `self.steps += 1`, for checkpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from autopar.trace.python.origin import Origin
from autopar.trace.python.places import Place, SequencePlace, joined
from autopar.trace.python.values import is_atom
from autopar.trace.python.watch import Watcher


class Number(NamedTuple):
    """Where one is kept."""

    place: Place
    key: Any

    def get(self) -> Any:
        return self.place.get(self.key)

    def put(self, value: float) -> None:
        if isinstance(self.place, SequencePlace):
            self.place.storage[self.key] = value
        else:
            self.place.put(self.key, value)


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def carried_numbers(watcher: Watcher) -> dict[str, Number]:
    """By path. Call this while the trace's changes are in place.

    One that is only set along with a tensor or an object describes that cache, which a checkpoint lacks.
    """
    found, with_tensors = [], {id(write.place.home) for write in watcher.tensor_writes}
    for place in _users(watcher.places):
        changes = place.changes()
        if isinstance(place, SequencePlace) and len(place.storage) != len(place.before):
            continue
        has_cache = id(place.home) in with_tensors or not all(map(is_atom, changes.values()))
        for key, new in changes.items():
            is_carried = key in place.updated or (not has_cache and (key in place.read or place.read_whole))
            if is_carried and is_number(new) and is_number(place.before.get(key)):
                found.append(Number(place.guarded_part(()), key))
    seen, named = Counter[str](), {}
    for number in found:  # Two closures may each have a variable of one name.
        seen[path := joined(number.place.path, number.key)] += 1
        named[path if seen[path] == 1 else f"{path}#{seen[path]}"] = number
    return named


def reached_numbers(places: Iterable[Place]) -> dict[str, Number]:
    """All that have a path of their own."""
    found = [Number(place, key) for place in _users(places) for key, value in place.before.items() if is_number(value)]
    paths = [joined(number.place.path, number.key) for number in found]
    uses = Counter(paths)
    return {path: number for path, number in zip(paths, found) if uses[path] == 1}


def _users(places: Iterable[Place]) -> list[Place]:
    own = [place for place in places if place.origin is Origin.USER and not place.is_structure]
    return [place for place in own if not isinstance(place, SequencePlace) or type(place.storage) is list]
