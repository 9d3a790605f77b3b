"""What a step does to Python's state. It is taken back after the trace, and done again whenever the step runs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import is_
from types import ModuleType
from typing import Any

from autopar.trace.python.authors import Author
from autopar.trace.python.guards import Guards
from autopar.trace.python.places import MISSING, Place, SequencePlace, joined, restore
from autopar.trace.python.stored import Template, outline, template
from autopar.trace.python.values import SETS, builtin_base, extend, is_a, is_atom, refill, same
from autopar.trace.python.watch import Watcher
from autopar.tree import SYMBOLIC_NUMBERS

Tensors = Mapping[int, Any]
"""A run's tensors and numbers, by the ids of the traced ones."""
Effect = Callable[[Tensors], object]


class Changes:
    """So compiling alone uses up no flag, and a counter counts steps.

    A value that the step stores is stored again. A number that it only adds to, and a list that it only appends to,
    grow from what they hold then. Any other change that depends on the old value counts as a read of it.
    """

    def __init__(self, watcher: Watcher, fixed: Tensors, varying: Collection[int], repeats: int = 1) -> None:
        """`fixed` has the user's own tensor for each traced one that stands for it.

        The `varying` ones are new at each run. The graph runs the traced code `repeats` times.
        """
        self._fixed, self._effects = fixed, list[Effect]()
        self._is_repeatable = True
        self.amounts: list[Any] = []
        """The symbolic numbers that the step adds to plain ones."""
        writes, taken_back = watcher.writes, []
        held: dict[Place, dict[object, list[int]]] = collections.defaultdict(dict)
        for write in writes.tensors:
            held[write.place].setdefault(write.key, []).append(id(write.new))
        pinned: set[int] = set()
        self._doubts: dict[tuple[int, object], tuple[Place, object]] = {}
        """Entries that did not change, though the step may have stored to them, with their values."""
        self._spared: set[tuple[int, object]] = set()
        for place in watcher.places:
            place.pinned, count = pinned, len(self._effects)
            after, changed = writes.changed.get(place, (place.before, ()))
            plain = [key for key in changed if _is_state(place, after.get(key)) and watcher.has_changed(place, key)]
            taken_back.append((place, plain))
            keys = [key for key in plain if key not in held.get(place, ())]
            for key, found in held.get(place, {}).items():
                is_new = any(each in varying for each in found)
                if is_new or not _is_as_before(place, key, template(after[key], writes.old)(fixed)):
                    keys += [key] if writes.may_store(place) else []
            if isinstance(place, SequencePlace):
                moves = any(each not in varying for found in held.get(place, {}).values() for each in found)
                if keys or (place.methods and _is_state(place, None)):
                    self._add_sequence(place, list(after.values()), writes.old, moves, repeats)
            else:
                again = [key for key in place.assigned if key not in changed and _is_state(place, None)]
                self._add_entries(place, after, [*keys, *again], writes.old, held.get(place, ()), repeats)
            self._add_doubts(place, watcher, {*changed, *place.assigned, *place.updated})
            if len(self._effects) > count:
                pinned.update((id(place.storage), id(place.home)))
        guards = Guards(watcher.places, watcher.probes)
        self.reason = guards.changed()
        """How the step changes what it reads, if it does."""
        restore(taken_back)
        self.are_spent = guards.changed() is not None
        """Whether the trace serves no further call, as when the step has added a hook or changed an array."""

    def make(self, tensors: Tensors) -> None:
        tensors = {**self._fixed, **tensors} if self._fixed else tensors
        for effect in self._effects:
            effect(tensors)
        self.are_spent |= not self._is_repeatable

    def doubt(self) -> str | None:
        """Whether the step would overwrite a value that it has not met, only another trace can tell."""
        for (_, key), (place, old) in self._doubts.items():
            if (new := place.get(key)) is not old and not same(old, new):
                return f"{joined(place.path, key)} changed, and the step may store to it"
        return None

    def settle(self, earlier: Changes) -> None:
        """`earlier` holds but for its doubts. A step that leaves two values of an entry alone does not store to it."""
        self._spared = earlier._spared | {
            name
            for name, (_, value) in self._doubts.items()
            if name in earlier._doubts and not same(earlier._doubts[name][1], value)
        }
        self._doubts = {name: doubt for name, doubt in self._doubts.items() if name not in self._spared}

    def add(self, effect: Callable[[], object]) -> None:
        self._effects.append(lambda tensors: effect())

    def _add_doubts(self, place: Place, watcher: Watcher, certain: Collection[object]) -> None:
        if _is_state(place, None) and not place.read_whole and (keys := watcher.may_have_stored(place)):
            part = place.guarded_part(())
            for key in (key for key in keys if key in place.before and key not in certain and key not in place.read):
                self._doubts[id(place.storage), key] = part, place.before[key]

    def _add_entries(
        self, place: Place, after: dict[Any, Any], keys: list[Any], old: Any, held: Collection[object], repeats: int
    ) -> None:
        part = place.guarded_part(()) if keys or place.methods else place
        if "clear" in place.methods and _is_state(place, None) and not place.read_whole:
            self._effects.append(lambda tensors: builtin_base(part.storage).clear(part.storage))
            keys = list(after)
        order = {key: index for index, key in enumerate(after)} if keys else {}
        for key in sorted(keys, key=lambda key: order.get(key, -1)):
            before, new = place.before.get(key, MISSING), after.get(key, MISSING)
            if key in place.updated or ("+=" in place.methods and key not in place.assigned):
                is_number = type(before) in (int, float) and type(new) in (int, float, *SYMBOLIC_NUMBERS)
                if is_number and not (key in place.read or place.read_whole or "[]=" in place.methods):
                    amount = (new - before) * repeats
                    self.amounts += [amount] if is_a(amount, SYMBOLIC_NUMBERS) else []
                    self._effects.append(functools.partial(_add, part, key, amount))
                    continue
                place.read.add(key)
            # A new object would not be new the second time.
            is_plain = new is MISSING or is_atom(new) or key in held or id(new) in old or builtin_base(new)
            self._is_repeatable &= bool(is_plain) or not place.has_read(key)
            self._effects.append(functools.partial(_put, part, key, template(new, old)))

    def _add_sequence(self, place: Place, after: list[object], old: Any, moves: bool, repeats: int) -> None:
        storage, before, base = place.storage, list(place.before.values()), builtin_base(place.storage)
        if base in SETS:
            tail = [each for each in after if id(each) not in place.before]
        else:
            tail = after[next(n for n in range(len(before), -1, -1) if _overlaps(before, after, n, storage)) :]
        # What was added cannot be told from a set that had it, or from a full deque that drops an equal value.
        drops = len(after) == getattr(storage, "maxlen", None) and any(map(is_atom, after))
        place.read_whole |= bool(before) and (drops or base in SETS) and "clear" not in place.methods
        if place.methods and place.methods <= {"append", "extend", "add", "update", "+="} - _counts(place):
            if not (moves or place.read_whole):
                added = [template(each, old) for each in tail] * repeats
                self._effects.append(lambda tensors: extend(storage, [each(tensors) for each in added]))
                return
        elif not place.methods and len(before) == len(after) and not (place.read_whole or base in SETS):
            place.read_size = True
            keys = [key for key, new in enumerate(after) if new is not before[key] or key in place.assigned]
            self._add_entries(place, dict(enumerate(after)), keys, old, keys, repeats)
            return
        place.read_whole |= "clear" not in place.methods
        members = [template(each, old) for each in after]

        self._effects.append(lambda tensors: refill(storage, [each(tensors) for each in members]))


def take_back(watcher: Watcher) -> None:
    """Undo all plain changes, after a run of the user's code that stands for no step."""
    places: Iterable[Place] = (place for place in watcher.places if place.origin is Author.USER)
    restore([(place, [key for key in place.changes() if watcher.has_changed(place, key)]) for place in places])


def _is_state(place: Place, new: object) -> bool:
    """A library's caches stay. A lazy import sets an attribute of its package, and would not do so again."""
    return place.origin is Author.USER and not place.is_structure and not is_a(new, ModuleType)


def _counts(place: Place) -> set[str]:
    """Stores to single items, which appending would miss."""
    return place.methods if place.updated or place.assigned else set()


def _overlaps(before: list[object], after: list[object], count: int, storage: object) -> bool:
    """Whether `after` starts with the last `count` of `before`. Only a full deque drops any."""
    is_full = len(after) == getattr(storage, "maxlen", None)
    if is_full and count == len(after):
        return False
    return count == 0 or (count <= len(after) and all(map(is_, before[len(before) - count :], after)))


def _is_as_before(place: Place, key: object, new: object) -> bool:
    return outline(new, lambda tensor: False) == outline(place.before.get(key, MISSING), lambda tensor: False)


def _put(place: Place, key: object, value: Template, tensors: Tensors) -> None:
    place.put(key, value(tensors))


def _add(place: Place, key: object, amount: Any, tensors: Tensors) -> None:
    now, amount = place.get(key), tensors.get(id(amount), amount)
    place.put(key, amount if now is MISSING else now + amount)
