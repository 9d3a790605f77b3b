"""Takes the tensors out of a batch or a result, and puts others in their place."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import FunctionType
from typing import Any

import numpy as np
from torch import SymFloat, SymInt, Tensor
from torch.nn.attention.flex_attention import BlockMask

from autopar.rank.containers import (
    PLAIN,
    becomes_dict,
    children_of,
    extras_of,
    has_entry,
    holds_tensor,
)

_KNOWN_BY_TEXT = (float, complex, np.generic, slice)
SYMBOLIC_NUMBERS = (SymInt, SymFloat)

_Builder = Callable[[Iterator[Tensor]], Any]


class Tree:
    """Nested tuples, lists, mappings and objects. `tensors` and `paths` list the leaves that are tensors."""

    def __init__(self, root: Any) -> None:
        self.tensors: list[Tensor] = []
        self.paths: list[tuple[Any, ...]] = []
        self.objects: list[object] = []
        """Leaves that are neither tensors nor plain values. They count by identity."""
        self.has_cycle = False
        """Whether a part links back to a container around it. Such a link is one of `objects`."""
        self.hidden: dict[tuple[Any, ...], tuple[type, Any]] = {}
        """The attributes of which the signature has only the type: by path, the container's class and the value."""
        self._described: list[tuple[tuple[Any, ...], Any]] = []
        self._around: set[int] = set()
        """The ids of the containers that are being visited."""
        self._numbers: dict[int, Any] = {}
        self._build = self._visit(root, ())

    @property
    def signature(self) -> tuple[tuple[tuple[Any, ...], Hashable], ...]:
        """A path and a description for each part. Trees with equal signatures differ only in their tensors' values."""
        return tuple(self._described)

    def rebuild(self, tensors: list[Tensor], numbers: Mapping[int, Any] | None = None) -> Any:
        """`numbers` take the place of the symbolic ones with these ids."""
        if numbers:
            self._numbers.update(numbers)
        return self._build(iter(tensors))

    def _visit(self, item: Any, path: tuple[Any, ...]) -> _Builder:
        if isinstance(item, Tensor):
            self.tensors.append(item)
            self.paths.append(path)
            self._described.append((path, (item.dtype, tuple(item.shape), item.requires_grad)))
            return next
        links_back = id(item) in self._around
        self.has_cycle |= links_back
        children = None if links_back else children_of(item)
        if children is None:
            self._described.append((path, (type(item), self._describe(item))))
            numbers = self._numbers
            return (
                (lambda tensors: numbers.get(id(item), item))
                if type(item) in SYMBOLIC_NUMBERS
                else lambda tensors: item
            )
        self._described.append((path, type(item)))
        if isinstance(item, deque | defaultdict):  # Each has one setting that is no entry of its `__dict__`.
            name = "maxlen" if isinstance(item, deque) else "default_factory"
            setting = getattr(item, name)
            is_plain_function = isinstance(setting, FunctionType) and not (setting.__closure__ or setting.__defaults__)
            self._visit(setting.__code__ if is_plain_function else setting, (*path, name))  # A lambda is new each time.
        self._around.add(id(item))
        builders = {key: self._visit(child, (*path, key)) for key, child in children.items()}
        make = _maker(item)

        def build(tensors: Iterator[Tensor]) -> Any:
            return make({key: build_child(tensors) for key, build_child in builders.items()})

        extras = extras_of(item, children)
        builder = self._with_extras(build, type(item), extras, path) if extras else build
        if not self.has_cycle:  # Objects that all link to each other would be visited once for every path.
            self._around.remove(id(item))
        return builder

    def _with_extras(self, build: _Builder, kind: type, extras: dict[str, Any], path: tuple[Any, ...]) -> _Builder:
        hidden = {name: value for name, value in extras.items() if not holds_tensor(value)}
        builders = {name: self._visit(extras[name], (*path, name)) for name in extras if name not in hidden}
        self.hidden |= {(*path, name): (kind, value) for name, value in hidden.items()}
        self._described += [((*path, name), type(value)) for name, value in hidden.items()]

        def build_with_extras(tensors: Iterator[Tensor]) -> Any:
            made = build(tensors)
            for name, value in (hidden | {name: each(tensors) for name, each in builders.items()}).items():
                object.__setattr__(made, name, value)
            return made

        return build_with_extras

    def _describe(self, item: Any) -> Hashable:
        if isinstance(item, PLAIN):
            return item
        if isinstance(item, _KNOWN_BY_TEXT):
            return repr(item)  # NaN is not equal to itself.
        if isinstance(item, np.ndarray) and (item.dtype.hasobject or isinstance(item, np.ma.MaskedArray)):
            inner = Tree(item.tolist())  # Its bytes are addresses, or lack the mask.
            self.objects += [*inner.objects, *inner.tensors]
            return item.shape, item.dtype.str, inner.signature, *map(id, inner.tensors)
        if isinstance(item, np.ndarray):
            return item.shape, item.dtype.str, item.tobytes()
        if isinstance(item, bytearray):
            return bytes(item)
        if isinstance(item, set):
            return frozenset(item)
        self.objects.append(item)
        return id(item)


def _maker(item: Any) -> Callable[[dict[Any, Any]], Any]:
    """How to make a container like `item` from new children. It keeps none of the old ones alive, where it can.

    A subclass's own constructor is never called, as it may take other arguments.
    """
    kind: Any = type(item)
    if isinstance(item, tuple):
        new = tuple.__new__ if isinstance(kind.__new__, FunctionType) else kind.__new__
        return lambda children: new(kind, list(children.values()))
    if isinstance(item, list):
        return functools.partial(_sequence, kind, list, ())
    if isinstance(item, deque):
        return functools.partial(_sequence, kind, deque, (item.maxlen,))
    if becomes_dict(item):
        return dict
    if isinstance(item, BlockMask):
        return functools.partial(_block_mask_like, item)
    return functools.partial(_mapping_like if isinstance(item, Mapping) else _object_like, item)


def _sequence(kind: type, base: Any, settings: tuple[Any, ...], children: dict[Any, Any]) -> Any:
    made = base.__new__(kind)
    base.__init__(made, children.values(), *settings)
    return made


def _mapping_like(item: Any, children: dict[Any, Any]) -> Any:
    made, attributes = copy.copy(item), getattr(item, "__dict__", {})
    if attributes is item:  # The idiom `self.__dict__ = self`.
        object.__setattr__(made, "__dict__", made)
    for key, child in children.items():
        made[key] = child
        if has_entry(attributes, key, item[key]):
            vars(made)[key] = made[key]
    return made


def _block_mask_like(item: BlockMask, children: dict[Any, Any]) -> Any:
    if isinstance(lengths := children["seq_lengths"], Tensor):
        children["seq_lengths"] = tuple(lengths.shape[1:3])
    return _object_like(item, children)


def _object_like(item: Any, children: dict[Any, Any]) -> Any:
    made = copy.copy(item)
    for name, child in children.items():
        object.__setattr__(made, name, child)
    return made
