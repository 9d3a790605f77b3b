"""Where the accesses of each executed line start, and what they may have read or stored."""

from __future__ import annotations

import importlib.util
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from autopar.trace.python.accesses import ANY, Access, ComputedKey, PathStep, Use, Variable
from autopar.trace.python.authors import Author, origin_of_file
from autopar.trace.python.places import MISSING, Place
from autopar.trace.python.probes import CODE, DEFAULTS, KEYWORD_DEFAULTS
from autopar.trace.python.reach import Reach
from autopar.trace.python.trails import AccessTracker, Entry
from autopar.trace.python.values import (
    instance_dict,
    is_a,
    is_atom,
    is_plain_key,
    special,
)
from autopar.trace.python.volatile import Volatile
from autopar.tree import SYMBOLIC_NUMBERS


class Reads:
    def __init__(self, reach: Reach, volatile: Volatile) -> None:
        self.reach, self.trails = reach, AccessTracker(reach, volatile)
        self._imports: set[tuple[str, Access]] = set()
        self.type_of_symbol: str | None = None
        """Where the step calls `type` beside a symbolic number, which cannot pass for a plain one there."""
        self._codes: dict[int, types.CodeType] = {}
        self._followed: dict[tuple[int, ...], object] = {}  # Keeps alive the objects whose ids are its keys.

    def run_line(self, frame: types.FrameType, accesses: list[Access]) -> list[Entry]:
        """Mark what a line that is about to run reads. Returns the entries that it is certain to overwrite."""
        is_users = origin_of_file(frame.f_code.co_filename) is Author.USER
        self.trails.user_frame = frame if is_users else None
        variables = frame.f_locals
        stores: list[Entry] = []
        for access in accesses:
            scope, name, steps, use, _, keys = access
            root = variables.get(name) if scope == "local" else None
            if name == "type" and scope == "global" and _has_symbol(frame, variables, accesses):
                self.type_of_symbol = f"the step asks for a size's type at {frame.f_code.co_filename}:{frame.f_lineno}"
            if scope == "local" and id(root) not in self.reach.nodes:
                if is_atom(root) or self._is_plain_tensor(root, steps) or not (steps or callable(root)):
                    continue
            elif not is_users and scope != "cell" and use is not Use.STORE:
                # Libraries repeat the same reads in every layer. Only the user's code is followed each time.
                visit = (id(access), id(root), *[id(variables.get(key)) for key in keys])
                if visit in self._followed:
                    continue
                self._followed[visit] = (access, [variables.get(key) for key in keys])
            trail: list[Entry] = []
            if scope == "global":
                place = self.reach.globals_place(frame.f_globals)
                if name not in place.storage and use is not Use.STORE:
                    continue
                value = self.trails.take(place, name, trail)
            elif scope == "globals":
                value = self.reach.add_table(self.reach.globals_place(frame.f_globals))
            elif scope == "unknown":
                self.trails.add_loose([self._resolved(step, variables) for step in steps], use)
                continue
            elif scope == "import":
                self._imports.add((frame.f_globals.get("__package__") or "", access))
                continue
            else:
                value = variables.get(name, MISSING)
                # A frame does not say which closure it runs, so any whose cell has this value counts.
                for cell in self.reach.cells.get((id(frame.f_code), name), ()) if scope == "cell" else ():
                    if cell.get(name) is value:
                        trail.append((cell, cell.name))
                if not trail and (is_atom(value) or self._is_plain_tensor(value, steps)):
                    continue
            targets = self.trails.follow(value, [self._resolved(step, variables) for step in steps], use, trail)
            for place, key in targets:
                place.targets.add(key)
                if key in place.updated:  # Whether it ends as a sum or as this value may depend on what it held.
                    place.read.add(key)
            if access.certain_from == frame.f_lasti:
                stores += targets
        self.trails.user_frame = None
        return stores

    def has_changed(self, place: Place, key: object) -> bool:
        """Whether the step may have changed this entry. Otherwise another thread has."""
        if key in place.targets or key in place.updated or place.methods or place.read_whole:
            return True
        if key not in place.before and key in place.read and special(type(place.storage), "__missing__"):
            return True  # Reading a `defaultdict` has made the entry.
        return (self._is_named(key) or is_a(place.home, torch.nn.Module)) and self._was_handed_around(place)

    def may_have_stored(self, place: Place) -> list[object]:
        """The entries to which the step may have stored, though no line is certain to."""
        if not place.methods.isdisjoint(("update", "[]=", "__setitem__")):
            return list(place.before)
        keys = list(place.targets)
        if self.trails.stored_names and place.storage is instance_dict(place.home) and self._was_handed_around(place):
            keys += [key for key in place.before if type(key) is str and self._is_named(key)]
        return keys

    def _was_handed_around(self, place: Place) -> bool:
        return id(place.home) in self.trails.escaped or is_a(place.home, torch.Tensor)

    def _is_named(self, key: object) -> bool:
        """Whether a store whose owner is not known may have had this key."""
        prefixes = tuple(name.prefix for name in self.trails.stored_names if type(name) is ComputedKey)
        return key in self.trails.stored_names or (key if type(key) is str else "").startswith(prefixes)

    def run_code(self, code: types.CodeType) -> None:
        self._codes[id(code)] = code

    def finish(self) -> None:
        """Mark what the accesses with unknown owners may have read."""
        for fn in (fn for key in self._codes for fn in self.reach.functions.get(key, ())):
            self.trails.probes.add(CODE, fn, f"the code of {fn.__qualname__}")
            if fn.__defaults__:
                self.trails.probes.add(DEFAULTS, fn, f"the defaults of {fn.__qualname__}")
            if fn.__kwdefaults__:
                self.trails.probes.add(KEYWORD_DEFAULTS, fn, f"the defaults of {fn.__qualname__}")
                self.reach.add(fn.__kwdefaults__, f"{fn.__qualname__}.__kwdefaults__")
                self.trails.escape(fn.__kwdefaults__)
        for place in self.reach.places.values():
            place.stored.clear()  # When those accesses ran is not known either.
        for package, access in self._imports:
            if package or not access.name.startswith("."):
                module = sys.modules.get(importlib.util.resolve_name(access.name, package))
                self.trails.follow(module, list(access.steps), access.use, [])
        done: set[tuple[object, int]] = set()
        progress = -1
        while progress != len(done):
            progress = len(done)
            loose = list(self.trails.loose)
            for node in list(self.trails.escaped.values()):
                if node.origin is not Author.USER or not node.attributes or node.attributes[0].origin is Author.CORE:
                    continue
                places = [*node.attributes, *self.reach.class_places(type(node.value))]
                names = set().union(*(place.before for place in places if place.origin is not Author.CORE))
                for index, (steps, use, is_vague) in enumerate(loose):
                    if (steps[0].key in names or is_vague) and (index, id(node)) not in done:
                        done.add((index, id(node)))
                        self.trails.follow(node.value, list(steps), use, [])

    def _is_plain_tensor(self, value: object, steps: tuple[PathStep, ...]) -> bool:
        return is_a(value, torch.Tensor) and not (steps and self.trails.tensor_place(value, steps[0]))

    @staticmethod
    def _resolved(step: PathStep, variables: Mapping[str, object]) -> PathStep:
        key = step.key
        if type(key) in (str, ComputedKey):
            return step
        if type(key) is Variable:
            key = variables.get(key.name, ANY)
        return step._replace(key=key if is_plain_key(key) else ANY)


def _has_symbol(frame: types.FrameType, variables: Mapping[str, Any], accesses: list[Access]) -> bool:
    """Whether a line outside torch uses a symbolic number, a sequence with one, or the sizes of a tensor."""
    values: list[Any] = []
    for access in accesses if origin_of_file(frame.f_code.co_filename) is not Author.CORE else ():
        value: Any = variables.get(access.name)
        if is_a(value, torch.Tensor) and access.steps and access.steps[0].key in ("shape", "size", "numel", "item"):
            return True
        values += value if type(value) in (list, tuple, torch.Size) else [value]
    return any(is_a(value, SYMBOLIC_NUMBERS) for value in values)
