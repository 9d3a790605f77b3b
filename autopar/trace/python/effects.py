"""What a step does to Python state when it runs: the plain values that it changes, and the tensors that it loses."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from types import ModuleType

from autopar.trace.python.guards import Guards
from autopar.trace.python.origin import Origin
from autopar.trace.python.places import MISSING, Address, Place, SequencePlace, joined, restore, snapshot
from autopar.trace.python.probes import Probe
from autopar.trace.python.values import is_a, is_atom
from autopar.trace.python.writes import TensorWrite
from autopar.tree import Tree


@dataclass(eq=False)
class Lost:
    """An entry in which a step that has run would have left a tensor."""

    place: Place
    """Keeps the address from being used again."""
    value: object
    """What it holds instead."""
    unmoved: set[int]
    """The ids of tensors that are right in it all the same."""


_LOST: weakref.WeakValueDictionary[Address, Lost] = weakref.WeakValueDictionary()
"""Of all programs, as one may read what another stores."""


class Changes:
    """The plain values of a step that changes what it reads, as with `self.flip = not self.flip`.

    They are taken back after the trace and made whenever the step runs, so that compiling alone uses up no flag.
    """

    def __init__(self, places: Collection[Place], probes: Iterable[Probe]) -> None:
        guards = Guards(places, probes)
        self.reason = guards.changed()
        changed = [(place, keys) for place in places if self.reason and (keys := _state_changes(place))]
        self._after = [(snapshot(place), keys) for place, keys in changed]
        self._are_repeatable = all(_is_repeatable(place, key) for place, keys in changed for key in keys)
        self.are_spent = False
        """Whether they cannot be made again, so that the trace serves no further call."""
        restore(changed)
        if guards.changed():  # The step has also added a hook or changed an array, which cannot be taken back.
            self._are_repeatable = False
            self.make()

    def make(self) -> None:
        if not self.are_spent:
            restore(self._after)
        self.are_spent = not self._are_repeatable


def take_back(places: Iterable[Place]) -> None:
    """Undo all plain changes, after a run of the user's code that stands for no step."""
    restore([(place, [*place.changes()]) for place in places if place.origin is Origin.USER])


def _state_changes(place: Place) -> list[object]:
    """Not those of a log or a count that the step never reads. These happen when it is traced."""
    if place.origin is not Origin.USER or place.is_structure:
        return []
    if isinstance(place, SequencePlace):
        return [*place.changes()] if place.read or place.read_whole or place.read_size else []
    # A lazy import sets an attribute of its package, and would not do so again.
    keys = [key for key, new in place.changes().items() if not is_a(new, ModuleType)]
    return [key for key in keys if key not in place.updated or key in place.read or place.read_whole]


def _is_repeatable(place: Place, key: object) -> bool:
    """A new list would not be new the second time, and a sequence is restored all at once."""
    is_plain = (value := place.get(key)) is MISSING or is_atom(value)
    return is_plain and (place.read_whole or not isinstance(place, SequencePlace))


class Losses:
    """The tensors that a step stores but no program keeps, and whether it needs one that an earlier step has lost."""

    def __init__(
        self,
        places: Iterable[Place],
        touched: Iterable[object],
        lost: Collection[TensorWrite] = (),
        shifted: Iterable[tuple[Place, object]] = (),
        unmoved: Iterable[object] = (),
    ) -> None:
        """`touched` are the user's tensors that the step reads. `shifted` entries miss a move within their sequence.

        The step stores the `unmoved` tensors where they were, in a new container beside a lost one.
        """
        self._unmoved = set(map(id, unmoved))
        self._own = {(write.place.identity, write.key) for write in lost}
        self._entries = {*shifted, *((write.place, write.key) for write in lost)}
        self._touched = set(map(id, touched))
        self._places = {place.identity: place for place in places if place.origin is not Origin.CORE}

    def needed(self) -> str | None:
        """The path of a lost tensor that the step would read."""
        for (identity, key), lost in [*_LOST.items()] if _LOST else ():
            place = self._places.get(identity)
            if place is not None and place.has_read(key) and place.get(key) is lost.value:
                held = set(map(id, Tree(lost.value).tensors)) - lost.unmoved
                # Of a step's own losses, its trace has shown that it overwrites them first.
                if held & self._touched or not (held or (identity, key) in self._own):
                    return joined(place.path, key)
        return None

    def note(self) -> dict[Address, Lost]:
        """Say that the step runs. Its losses are remembered while what this returns is alive."""
        losses = {(place.identity, key): Lost(place, place.get(key), self._unmoved) for place, key in self._entries}
        if losses:
            _LOST.update(losses)
        return losses
