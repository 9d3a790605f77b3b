"""Follow one access through the live objects, and mark the places that it reads."""

from __future__ import annotations

import contextvars
import operator
import threading
import types
from collections.abc import Iterable
from typing import Any

import torch

from autopar.trace.python.accesses import ANY, LOOKUPS, ComputedKey, PathStep, Use
from autopar.trace.python.authors import Author
from autopar.trace.python.places import MISSING, ClassPlace, DictPlace, Place
from autopar.trace.python.probes import Probes, context_value, form, local_values
from autopar.trace.python.reach import HOOKS, MEMBERS, Node, Reach, wrapped_parts
from autopar.trace.python.sealed import is_sealed, sealed_state
from autopar.trace.python.values import (
    BOUND,
    SEQUENCES,
    builtin_base,
    instance_dict,
    is_a,
    is_array,
    is_atom,
    special,
    unproxied,
)
from autopar.trace.python.volatile import Volatile

Entry = tuple[Place, object]

_UNKNOWN = object()  # A value that only running code could give, such as a property's.
_FORM = ("shape", "ndim", "size", "dtype")
_WRITE_ONLY_METHODS = frozenset(["append", "appendleft", "extend", "insert", "add", "update", "clear"])


class AccessTracker:
    """A `trail` is the entries that one access passes through: the global `cfg`, then its item "scale"."""

    def __init__(self, reach: Reach, volatile: Volatile) -> None:
        self.reach, self.volatile, self.probes = reach, volatile, Probes()
        # An access whose owner is not known, as in `make().eps`, may be to any object that was handed around.
        self.loose: dict[tuple[tuple[PathStep, ...], Use, bool], None] = {}
        self.escaped: dict[int, Node] = {}
        self.stored_names: set[object] = set()  # By stores whose owner is not known.
        self.tensor_names: set[object] = set()  # The Python attributes that any tensor was asked for.
        self.user_frame: types.FrameType | None = None
        self._classes: set[Place] = set()

    def escape(self, value: Any) -> None:
        """The value goes where it cannot be followed: all of a container may be read, and a module called."""
        node = self.reach.find(value)
        if node is None or id(value) in self.escaped:
            return
        self.escaped[id(value)] = node
        if node.internals:
            self._read_structure(node)
        elif is_array(value):
            self.probes.add_array(value, node.path)
        elif type(value) is types.BuiltinMethodType:
            owner = value.__self__
            if value.__name__ not in (*_WRITE_ONLY_METHODS, "__setitem__"):
                self.escape(owner)
            elif (found := self.reach.find(owner)) is not None and found.items is not None:
                found.items.methods.add(value.__name__)
        elif type(value) is not property:
            for _, part in wrapped_parts(value, node.path):
                self.escape(part)
        if node.items is not None:
            self._read_whole(node.items)
        self._read_class(node)

    def _read_class(self, node: Node) -> None:
        """Python itself looks up special methods, such as `__call__`."""
        if node.attributes and not is_a(node.value, (type, types.ModuleType, types.FunctionType)):
            self.probes.add(type, node.value, f"the class of {node.path or 'the model'}")
            for place in self.reach.class_places(type(node.value)):
                if place.origin is Author.USER and place not in self._classes:
                    self._classes.add(place)
                    place.read.update(name for name in ("__call__", *place.before) if _is_special(place, name))

    def tensor_place(self, tensor: object, step: PathStep) -> Place | None:
        """Where this step finds an attribute that the user has set on a tensor, or might set."""
        is_own = not step.is_item and type(step.key) is str and special(torch.Tensor, step.key) is None
        if is_own or type(step.key) is ComputedKey:
            self.tensor_names.update([] if step.is_item else [step.key])
        return self.reach.tensor_attributes(tensor) if is_own else None

    def _probe(self, value: Any, node: Node, step: PathStep) -> bool:
        """Whether this step goes into an object that is no table."""
        if is_array(value) and not step.is_item and step.key in _FORM:
            self.probes.add(form, value, node.path)
        elif is_array(value):
            self.probes.add_array(value, node.path, step.key if step.is_item else None)
        elif type(value) is contextvars.ContextVar:
            self.probes.add(context_value, value, node.path)
        elif is_a(value, threading.local) and self.user_frame is not None:
            self.probes.add(local_values, value, node.path)
        return is_array(value)

    def follow(self, value: Any, steps: list[PathStep], use: Use, trail: list[Entry]) -> list[Entry]:
        """Mark the entries on the way from `value` along `steps`. Returns those that a store would overwrite."""
        last = 0  # Where the last step's entries start in `trail`.
        for index, step in enumerate(steps):
            last, value = len(trail), unproxied(value)
            if is_a(value, torch.Tensor) and (place := self.tensor_place(value, step)):
                value = self.take(place, step.key, trail)
                continue
            if is_atom(value) or is_a(value, torch.Tensor) or value is MISSING:
                break
            node = self.reach.find(value)
            self._note_use(value, node)
            if use is Use.MEMBER and index == len(steps) - 1:
                if not (
                    is_a(value, dict) and _has_builtin(value, "__contains__") and _has_builtin(value, "__getitem__")
                ):
                    break
                use = Use.LINK
            if node is not None and self._probe(value, node, step):
                value, use = _UNKNOWN, Use.READ
                break
            is_written = use in (Use.STORE, Use.UPDATE) and index == len(steps) - 1
            if node is not None and node.internals:
                self.escape(value)
            if step.is_item:
                value = self._item(value, node, step.key, trail, use if is_written else Use.READ)
            elif step.key in LOOKUPS and index + 1 < len(steps) and _has_builtin(value, step.key):
                if step.key == "setdefault" and node is not None and node.items is not None:
                    node.items.methods.add("setdefault")
                continue
            elif step.key in _WRITE_ONLY_METHODS and _has_builtin(value, step.key):
                if node is not None and node.items is not None:
                    node.items.methods.add(str(step.key))
                self._mark_read(trail)
                return []
            else:
                value = self._attribute(value, node, step.key, trail, is_written)
            if value is _UNKNOWN and index + 1 < len(steps):
                self.add_loose(steps[index + 1 :], use)
                last = len(trail)
                break
        if use in (Use.STORE, Use.UPDATE) and not (use is Use.UPDATE and is_a(value, torch.Tensor)):
            node = self.reach.find(value)  # `log += [h]` changes a list in place, so it needs a snapshot.
            self._mark_read(trail[:last])  # A later step must store into the same object.
            if use is Use.STORE:
                return trail[last:]
            if node is not None and node.items is not None:
                node.items.methods.add("extend")
                self._mark_read(trail[last:])
            for place, key in trail[last:]:
                (place.targets if key in place.stored else place.updated).add(key)
            return []
        for place, key in trail[last:] if use is Use.CHANGE else ():
            place.targets.add(key)
        self._mark_read(trail)
        if not is_atom(value):
            node = self.reach.find(value)
            self._note_use(value, node)
            if use is Use.SIZE and node is not None and node.items is not None:
                node.items.read_size = node.items.is_counted = True
            elif use is Use.SIZE and node is not None and is_array(value):
                self.probes.add(form, value, node.path)
            elif value is operator.attrgetter or type(value) is operator.attrgetter:
                self.add_loose([PathStep(False, ANY, True)], Use.READ)
            elif use is not Use.LINK:
                self.escape(value)
        return []

    @staticmethod
    def _mark_read(trail: list[Entry]) -> None:
        for place, key in trail:
            if key not in place.stored:
                place.read.add(key)

    def _item(self, owner: Any, node: Node | None, key: object, trail: list[Entry], use: Use) -> object:
        is_index = is_a(owner, SEQUENCES) and type(key) is int and key >= 0
        is_known_key = is_a(owner, dict) and type(key) is not ComputedKey
        is_direct = (is_index or is_known_key) and _has_builtin(owner, "__getitem__")
        if is_direct and node is not None and node.items is not None:
            value = self.take(node.items, key, trail)
            return _UNKNOWN if value is MISSING else value  # `get` and defaultdict give something else.
        if use is Use.READ:
            self.escape(owner)
        elif node is not None and node.items is not None:
            node.items.methods.add("+=" if use is Use.UPDATE else "[]=")
        return _UNKNOWN

    def _attribute(self, owner: Any, node: Node | None, name: Any, trail: list[Entry], is_written: bool) -> object:
        if node is None and name in (names := instance_dict(owner) or {}):
            return names[name]
        own = [] if node is None else node.attributes
        if node is not None:
            self._read_class(node)
        if name == "__dict__" and own and type(own[0]) is DictPlace:
            return self.reach.add_table(own[0])
        if type(name) is ComputedKey or name in ("__dict__", "__reduce_ex__"):  # The last is how `copy` reads.
            self._read_attributes(owner, own, name.prefix if type(name) is ComputedKey else "")
            return _UNKNOWN
        if is_a(owner, dict) and node is not None and node.items is not None and name in node.items.before:
            own = [*own, node.items]  # A dict whose items are its attributes too.
        for place in own:
            if not isinstance(place, ClassPlace) and place.get(name) is not MISSING:
                return self.take(place, name, trail)
        if is_written and not is_a(owner, type):
            trail += [(place, name) for place in own]
        else:
            trail += [(place, name) for place in own[:1] if not isinstance(place, ClassPlace)]
        value = MISSING
        for place in own if is_a(owner, type) else self.reach.class_places(type(owner)):
            if (value := self.take(place, name, trail)) is not MISSING:
                break
        if is_written and not is_a(owner, type):
            # The store goes to the instance; only `+=` also reads the class's value.
            trail[:] = [entry for entry in trail if entry[1] != name or not isinstance(entry[0], ClassPlace)]
            return value
        if value is MISSING:
            if _forwards(owner):
                self.add_loose([PathStep(False, name)], Use.READ)
        elif special(type(value), "__get__") is None:
            return value
        else:
            self._note_use(value, self.reach.find(value))
        if not is_a(value, (types.FunctionType, property)) or (node is not None and node.items is not None):
            self.escape(owner)
        return _UNKNOWN

    def take(self, place: Place, key: object, trail: list[Entry]) -> object:
        if place.origin is not Author.CORE:
            trail.append((place, key))
            self.reach.add_entry(place, key)
        elif _is_patchable(place, key):
            trail.append((place, key))
        return place.get(key)

    def _read_attributes(self, owner: object, own: list[Place], prefix: str) -> None:
        """Any attribute whose name has this prefix may have been read, even one that is absent."""
        for place in own:
            place.read_size = type(place) is DictPlace
        for place in [*own, *self.reach.class_places(type(owner))]:
            for name in place.before if place.origin is Author.USER else ():
                if type(name) is str and name.startswith(prefix) and not name.startswith("__"):
                    place.read.add(name)
                    self.reach.add_entry(place, name)
                    self.escape(place.before[name])

    def _read_whole(self, place: Place) -> None:
        if place.read_whole:
            return
        place.read_whole = True
        for key, value in place.before.items():
            if not is_atom(value):
                self.reach.add_entry(place, key)
                self._note_use(value, self.reach.nodes.get(id(value)))
                self.escape(value)

    def _read_structure(self, module: Node) -> None:
        """What nn.Module's own code reads, in a call or in `parameters()`."""
        names = module.attributes[0]
        trail: list[Entry] = []
        self._attribute(module.value, module, "forward", trail, is_written=False)
        for place, key in trail:
            place.read.add(key)
        for name in (*MEMBERS, *HOOKS):
            if (table := module.internals.get(name)) is not None:
                table.is_structure = True
                if table.before:
                    names.read.add(name)  # Deleting from a Sequential gives it a new table.
                for member in table.before.values():
                    self.escape(member)

    def _note_use(self, value: Any, node: Node | None) -> None:
        if self.user_frame is not None and (node is not None or callable(value)):
            line = f"{self.user_frame.f_code.co_filename}:{self.user_frame.f_lineno}"
            if not self.volatile.note_use(value, node.path if node else None, line) and node is not None:
                owner = value.__self__ if type(value) in BOUND else value
                if is_sealed(type(owner)):
                    self.probes.add(sealed_state, owner, node.path)

    def add_loose(self, steps: Iterable[PathStep], use: Use) -> None:
        remaining = list(steps)
        while remaining and remaining[0].is_item:  # A container that was handed around is read whole already.
            del remaining[0]
        if remaining and use in (Use.STORE, Use.CHANGE, Use.UPDATE):
            self.stored_names.add(remaining[-1].key)
        if remaining and use is not Use.STORE:
            # The user's `getattr(make(), name, None)` concerns every object, even one that lacks the name.
            is_vague = self.user_frame is not None and (remaining[0].may_be_absent or remaining[0].key == "__dict__")
            self.loose[tuple(remaining), use, is_vague] = None


def _is_patchable(place: Place, key: object) -> bool:
    """Of the core's own entries, functions and settings are guarded. Its tables and streams change by themselves."""
    value = place.before.get(key, MISSING)
    return callable(value) or (is_atom(value) and place.path.startswith("torch"))


def _is_special(place: Place, name: str) -> bool:
    return name == "__call__" or (name.startswith("__") and is_a(place.before[name], types.FunctionType))


def _has_builtin(owner: Any, method: Any) -> bool:
    """Whether this is a container whose method is the builtin one."""
    found = builtin_base(owner) and special(type(owner), method)
    return is_a(found, (types.MethodDescriptorType, types.WrapperDescriptorType))


def _forwards(owner: Any) -> bool:
    """Whether a `__getattr__` may fetch an absent attribute from another object."""
    return (found := special(type(owner), "__getattr__")) is not None and found is not torch.nn.Module.__getattr__
