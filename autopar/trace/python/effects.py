"""What a step does to Python state when it runs: the plain values that it changes, and the tensors that it loses."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from autopar.trace.python.guards import Guards
from autopar.trace.python.origin import Origin
from autopar.trace.python.places import Address, Place, SequencePlace, joined, restore, snapshot
from autopar.trace.python.writes import TensorWrite
from autopar.tree import Tree


@dataclass(eq=False)
class Lost:
    """An entry in which a step that has run would have left a tensor."""

    place: Place
    """Keeps the address from being used again."""
    value: object
    """What it holds instead."""


_LOST: weakref.WeakValueDictionary[Address, Lost] = weakref.WeakValueDictionary()
"""Of all programs, as one may read what another stores."""


class Changes:
    """The plain values of a step that changes what it reads, as with `self.flip = not self.flip`.

    They are taken back after the trace and made when the step runs, so that compiling alone uses up no flag.
    """

    def __init__(self, places: Collection[Place]) -> None:
        guards = Guards(places)
        self.reason = guards.changed()
        """If there is one, the trace serves one call. Its guards may hold again, but only a trace changes values."""
        changed = [(place, [*place.changes()]) for place in places if self.reason and _can_be_taken_back(place)]
        changed = [(place, keys) for place, keys in changed if keys]
        self.are_made = False
        self._after = [(snapshot(place), keys) for place, keys in changed]
        restore(changed)
        if guards.changed():  # The step has also added a hook or a module, which it must not do twice.
            self.make()

    def make(self) -> None:
        restore(self._after)
        self._after, self.are_made = [], True


def _can_be_taken_back(place: Place) -> bool:
    is_log = isinstance(place, SequencePlace) and not (place.read or place.read_whole or place.read_size)
    return place.origin is Origin.USER and not (place.is_structure or is_log)


class Losses:
    """The tensors that a step stores but no program keeps, and whether it needs one that an earlier step has lost."""

    def __init__(
        self,
        places: Iterable[Place],
        touched: Iterable[object],
        lost: Collection[TensorWrite] = (),
        shifted: Iterable[tuple[Place, object]] = (),
    ) -> None:
        """`touched` are the user's tensors that the step reads. `shifted` entries miss a move within their sequence."""
        self._own = {(write.place.identity, write.key) for write in lost}
        self._entries = {*shifted, *((write.place, write.key) for write in lost)}
        self._touched = set(map(id, touched))
        self._places = {place.identity: place for place in places if place.origin is not Origin.CORE}

    def needed(self) -> str | None:
        """The path of a lost tensor that the step would read."""
        for (identity, key), lost in [*_LOST.items()] if _LOST else ():
            place = self._places.get(identity)
            if place is not None and place.has_read(key) and place.get(key) is lost.value:
                held = set(map(id, Tree(lost.value).tensors))
                # Of a step's own losses, its trace has shown that it overwrites them first.
                if held & self._touched or not (held or (identity, key) in self._own):
                    return joined(place.path, key)
        return None

    def note(self) -> dict[Address, Lost]:
        """Say that the step runs. Its losses are remembered while what this returns is alive."""
        losses = {(place.identity, key): Lost(place, place.get(key)) for place, key in self._entries}
        if losses:
            _LOST.update(losses)
        return losses
