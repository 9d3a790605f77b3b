"""Find the objects that a callable can reach, name them as the user would, and snapshot their places."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from autopar.trace.python.accesses import global_names, nested_codes
from autopar.trace.python.authors import Author, origin_of_class, origin_of_file, origin_of_globals
from autopar.trace.python.places import (
    CellPlace,
    ClassPlace,
    DictPlace,
    Place,
    SequencePlace,
    SlotsPlace,
    joined,
)
from autopar.trace.python.values import (
    BOUND,
    LRU_CACHE,
    builtin_base,
    cached_by_class,
    class_dict,
    instance_dict,
    is_a,
    is_array,
    is_atom,
    mro,
    unproxied,
)

# The walk stops at these bounds. What lies beyond is opened only when the traced code gets there.
MAX_ITEMS = 1024
MAX_ENTRIES = 20_000

MEMBERS = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODULE_INTERNALS = frozenset(name for name, value in vars(nn.Module()).items() if builtin_base(value))
# Of the core's classes, only these hold the user's values. A logger would lead to every other logger.
_HOLDERS = ("builtins", "types", "argparse", "collections", "functools", "torch")
_VIEWS = (types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An object that existed before the trace."""

    value: Any
    path: str
    origin: Author
    home: object
    is_open: bool = False
    attributes: list[Place] = dataclasses.field(default_factory=list)  # Its own, without its class's.
    items: Place | None = None
    internals: dict[str, Place] = dataclasses.field(default_factory=dict)  # A module's tables, by attribute.


class Reach:
    """The objects that `fn` and `roots` lead to, breadth first, so that each gets its shortest path."""

    def __init__(self, fn: Callable[..., object], roots: Iterable[object] = ()) -> None:
        self.nodes: dict[int, Node] = {}
        self.places: dict[int, Place] = {}
        self.cells: dict[tuple[int, str], list[CellPlace]] = collections.defaultdict(list)  # By id of code, name.
        self.functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)  # By id of code.
        self._tensors: dict[int, tuple[str, object]] = {}
        self._classes: dict[int, list[Place]] = {}
        self._queue: collections.deque[Node] = collections.deque()
        self._entries_left = MAX_ENTRIES
        self.add(fn, "" if is_a(fn, nn.Module) else "self")
        self.walk()
        for root in roots:
            self.add(root, type(root).__name__)
        self.walk()

    @property
    def modules(self) -> list[tuple[str, nn.Module]]:
        """The modules that are no other's submodule, with their paths. A library's stateless helpers are left out."""
        found = [node for node in self.nodes.values() if "_modules" in node.internals]
        inner = {id(child) for node in found for child in node.internals["_modules"].before.values()}
        return [
            (node.path, node.value)
            for node in found
            if (id(node.value) not in inner or not node.path)
            and (origin_of_class(type(node.value)) is not Author.LIBRARY or _has_members(node))
        ]

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The shortest dotted path to this tensor."""
        return self._tensors[id(tensor)][0] if id(tensor) in self._tensors else None

    def tensors(self) -> dict[str, torch.Tensor]:
        return {path: tensor for path, tensor in self._tensors.values() if isinstance(tensor, torch.Tensor)}

    def add(self, value: object, path: str, holder: Place | None = None) -> None:
        """Note that `value` existed before the trace."""
        if is_atom(value) or id(value) in self.nodes:
            return
        if is_a(value, torch.Tensor):
            if id(value) not in self._tensors or path.count(".") < self._tensors[id(value)][0].count("."):
                self._tensors[id(value)] = (path, value)
            return
        node = self.nodes[id(value)] = Node(value, path, Author.USER, value)
        if holder is not None:
            if builtin_base(value):
                node.home = holder.home
            if holder.origin is not Author.USER and not _is_users(value):
                node.origin = Author.LIBRARY
        if node.origin is Author.USER or is_a(value, types.FunctionType):
            self._queue.append(node)

    def add_entry(self, place: Place, key: object) -> None:
        value = place.before.get(key)
        if not is_atom(value) and id(value) not in self.nodes:
            self.add(value, joined(place.path, key), place)

    def walk(self) -> None:
        while self._queue:
            node = self._queue.popleft()
            base = builtin_base(node.value)
            is_small = base is None or base.__len__(node.value) <= MAX_ITEMS
            if is_a(node.value, (nn.Module, types.FunctionType)) or (is_small and self._entries_left > 0):
                self.open(node)

    def find(self, value: Any) -> Node | None:
        """The open node of a value, or None if the trace made it. Classes and Python modules count as old."""
        node = self.nodes.get(id(value))
        if node is None and is_a(value, (type, types.ModuleType)):
            node = self.nodes[id(value)] = Node(value, "", Author.USER, value)
        if node is not None and not node.is_open:
            self.open(node)
            self.walk()
        return node

    def tensor_attributes(self, tensor: object) -> Place | None:
        """The Python attributes of a tensor that existed before the trace."""
        if id(tensor) not in self._tensors or (names := instance_dict(tensor)) is None:
            return None
        if id(names) not in self.places:
            self.places[id(names)] = DictPlace(names, self._tensors[id(tensor)][0], Author.USER, tensor)
        return self.places[id(names)]

    def add_table(self, place: Place) -> object:
        """Make the storage of a place known in its own right, for code that uses it as a container."""
        self.nodes[id(place.storage)] = Node(place.storage, place.path, place.origin, place.home, True, items=place)
        return place.storage

    def globals_place(self, names: dict[str, Any]) -> Place:
        if id(names) not in self.places:
            name = names.get("__name__")
            path = name if type(name) is str and name != "__main__" else ""
            self.places[id(names)] = DictPlace(names, path, origin_of_globals(names), names)
        return self.places[id(names)]

    def class_places(self, cls: type) -> list[Place]:
        """The attributes of a class and of its bases, in the order of lookup."""
        if id(cls) not in self._classes:
            for base in mro(cls):
                if id(base) not in self.places:
                    place = self.places[id(base)] = ClassPlace(base, origin_of_class(base))
                    if place.origin is Author.USER:
                        self._add_entries(place)
            self._classes[id(cls)] = [self.places[id(base)] for base in mro(cls)]
        return self._classes[id(cls)]

    def open(self, node: Node) -> None:
        """Snapshot an object's places, and add the values in them."""
        if node.is_open:
            return
        node.is_open = True
        value = node.value
        if is_a(value, type):
            node.attributes = self.class_places(value)
        elif is_a(value, types.ModuleType):
            node.attributes = [self.globals_place(instance_dict(value) or {})]
        elif type(value) in weakref.ProxyTypes or not (is_array(value) or is_opaque(value)):
            self._open_object(node)

    def _open_object(self, node: Node) -> None:
        value, names = node.value, instance_dict(node.value)
        if is_a(value, types.FunctionType):
            self._open_function(value)
        for path, part in wrapped_parts(value, node.path):
            self.add(part, path)
        if builtin_base(value):
            node.items = self._place(DictPlace if is_a(value, dict) else SequencePlace, value, node)
        if names is not None:
            node.attributes.append(self._place(DictPlace, names, node))
        if slots := slots_of(type(value)):
            node.attributes.append(self._place(SlotsPlace, dict(slots), node))
        if names is not None and is_a(value, nn.Module) and "_modules" in names:
            self._open_module(node, names)
        else:
            for place in [*node.attributes, *filter(None, [node.items])]:
                self._entries_left -= 1 + min(len(place.before), MAX_ITEMS)
                if len(place.before) <= MAX_ITEMS:
                    self._add_entries(place)
        self.class_places(type(value))

    def _open_module(self, node: Node, names: dict[str, Any]) -> None:
        for name in (*MEMBERS, *HOOKS, "_non_persistent_buffers_set"):
            table = names.get(name)
            if builtin_base(table):
                path = node.path if name in MEMBERS else joined(node.path, name)
                kind = DictPlace if is_a(table, dict) else SequencePlace
                place = node.internals[name] = self._place(kind, table, node, path)
                self.add_table(place)
                self._add_entries(place)
        self._add_entries(node.attributes[0], skip=_MODULE_INTERNALS)
        node.attributes += [node.internals[name] for name in MEMBERS if name in node.internals]

    def _open_function(self, fn: types.FunctionType) -> None:
        code = fn.__code__
        origin = Author.USER if origin_of_file(code.co_filename) is Author.USER else Author.LIBRARY
        codes = list(nested_codes(code))
        self.functions[id(code)].append(fn)
        for name, cell in zip(code.co_freevars, fn.__closure__ or ()):
            place = self.places.setdefault(id(cell), CellPlace(cell, name, origin, fn))
            assert isinstance(place, CellPlace)
            for inner in codes:
                self.cells[id(inner), name].append(place)
            self.add(place.before[place.name], name, place)
        if origin is not Author.USER:
            return
        positional = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()))
        for name, default in [*positional, *(fn.__kwdefaults__ or {}).items()]:
            self.add(default, name)
        attributes = dict.fromkeys(name for inner in codes for name in inner.co_names)
        names = (name for inner in codes for name in global_names(inner))
        self._add_globals(self.globals_place(fn.__globals__), "", names, attributes)

    def _add_globals(self, place: Place, path: str, names: Iterable[str], attributes: Iterable[str]) -> None:
        """Add only the globals that the code names: a script's others include its dataset and optimizer."""
        for name in names:
            value = place.before.get(name)
            self.add(value, joined(path, name), place)
            if is_a(value, types.ModuleType) and path.count(".") < 3:
                inner = self.globals_place(instance_dict(value) or {})
                if inner.origin is Author.USER:
                    self._add_globals(inner, joined(path, name), attributes, attributes)

    def _place(self, kind: type[Place], storage: object, node: Node, path: str | None = None) -> Place:
        if id(storage) not in self.places:
            home = node.value if kind is SlotsPlace else node.home
            self.places[id(storage)] = kind(storage, node.path if path is None else path, node.origin, home)
        return self.places[id(storage)]

    def _add_entries(self, place: Place, skip: frozenset[str] = frozenset()) -> None:
        for key, value in place.before.items():
            if not is_atom(value) and not (skip and key in skip):
                self.add(value, joined(place.path, key), place)


def reach(fn: Callable[..., object]) -> Reach:
    """What `fn` can reach through its closure, globals, defaults and `self`, without running anything."""
    return Reach(fn)


def is_users_cache(value: Any) -> bool:
    fn = value.__wrapped__ if type(value) is LRU_CACHE else None
    return type(fn) is types.FunctionType and origin_of_file(fn.__code__.co_filename) is Author.USER


def cached(function: Any) -> tuple[dict[Any, Any], list[object]]:
    """The table of an `lru_cache`, and objects among which are its results. A bounded one keeps those beside it."""
    held = gc.get_referents(function)
    at = max(index for index, each in enumerate(held) if each is function.__wrapped__) - 1
    return held[at], [each for each in (*held[:at], *held[at].values()) if not is_a(each, type)]


def _has_members(module: Node) -> bool:
    return any(table.before for name, table in module.internals.items() if name in MEMBERS)


def _is_users(value: object) -> bool:
    return is_a(value, (nn.Module, types.MethodType)) or origin_of_class(type(value)) is Author.USER


def is_opaque(value: object) -> bool:
    """Whether this is one of the core's own objects, such as a logger or a compiled program."""
    cls = type(value)
    if callable(value) or builtin_base(value) or origin_of_class(cls) is not Author.CORE:
        return False
    if any(origin_of_class(base) is not Author.CORE for base in mro(cls)):  # A plug-in holds its trainer's objects.
        return False
    return cls.__module__.partition(".")[0] not in _HOLDERS


@cached_by_class
def slots_of(cls: type) -> dict[str, Any]:
    declared = [class_dict(base) for base in mro(cls) if "__slots__" in class_dict(base)]
    return {name: slot for names in declared for name, slot in names.items() if is_a(slot, types.MemberDescriptorType)}


def wrapped_parts(value: Any, path: str) -> Iterator[tuple[str, object]]:
    """What the builtin wrappers hold. None of it can be reassigned, so it needs no place."""
    cls = type(value)
    if cls in BOUND:
        yield path, value.__self__
    if cls in (types.MethodType, staticmethod, classmethod):
        yield path, value.__func__
    elif cls is property:
        yield path, value.fget
    elif cls is weakref.ref or cls in weakref.ProxyTypes:
        yield path, value() if cls is weakref.ref else unproxied(value)
    elif cls in _VIEWS:
        yield from ((path, table) for table in gc.get_referents(value))
    elif cls is LRU_CACHE and is_users_cache(value):
        yield from ((f"{path}()", result) for result in cached(value)[1])
    elif cls is functools.partial:
        yield path, value.func
        is_bound = is_a(value.func, types.MethodType)
        fn = value.func.__func__ if is_bound else value.func
        names = fn.__code__.co_varnames[is_bound : fn.__code__.co_argcount] if is_a(fn, types.FunctionType) else ()
        for index, argument in enumerate(value.args):
            yield names[index] if index < len(names) else f"args.{index}", argument
        yield from value.keywords.items()
        yield joined(path, "keywords"), value.keywords
