"""The values that a step stores: tensors, and the new containers and objects around them."""

from __future__ import annotations

import contextlib
import copy
import types
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.errors import TraceError
from autopar.trace.python.reach import is_opaque, slots_of
from autopar.trace.python.values import SEQUENCES, builtin_base, extend, instance_dict, is_a, is_atom, items_of
from autopar.tree import SYMBOLIC_NUMBERS

MAX_DEPTH = 6  # Of fresh containers and objects around a tensor.
MAX_ELEMENTS = 4096  # Of a tensor that a step hands over after each run.

DELIVERED = WeakIdKeyDictionary()
"""The tensors that steps have left in the user's objects, as "cache", "attached" (to autograd) or "plain"."""

_TRACED = (Tensor, *SYMBOLIC_NUMBERS)

Template = Callable[[Mapping[int, Any]], object]
"""Makes a stored value again, given a run's tensors and numbers by the ids of the traced ones."""

_TYPE = [Tensor.size, Tensor.dim, Tensor.numel, *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim"))]


class Unkept(Tensor):
    """What a traced tensor becomes after its trace. It tells its shape and dtype, and any other use raises."""

    path = "a tensor"

    def refuse(self) -> NoReturn:
        raise TraceError(
            f"{self.path}, which a step stored, was not kept",
            why=f"a program hands over what it finds in attributes and containers: tensors of up to {MAX_ELEMENTS}"
            " elements and a wrapped module's activations, but none of an independent microbatch or a replica",
            fix="return the tensor, or keep it in a buffer; if it is left over, reset it at the start of the loss",
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TYPE:
            with torch_private.no_torch_function():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given: list[Any] = []
        torch.fx.node.map_aggregate((args, kwargs or {}), given.append)
        next((each for each in given if isinstance(each, Unkept)), _unkept((), torch.bool, cls.path)).refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.path} of shape {list(self.shape)}, which was not kept>"

    def __deepcopy__(self, memo: object) -> Unkept:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        return _unkept, (tuple(self.shape), self.dtype, self.path)


def _unkept(shape: tuple[int, ...], dtype: torch.dtype, path: str) -> Unkept:
    tensor = torch_private.without_data(Unkept, shape, dtype)
    tensor.path = path
    return tensor


def expire(tensor: Tensor, path: str | None = None) -> None:
    """In place, so that it holds wherever the tensor has got to: in a closure, a queue, or an object of C code."""
    vars(tensor).clear()
    tensor.__class__ = Unkept
    if path is not None:
        vars(tensor)["path"] = path


def parts_of(value: Any) -> dict[Any, Any]:
    if type(value) is weakref.ref:
        return {0: value()}
    if is_a(value, (Tensor, type, types.ModuleType)) or is_opaque(value):
        return {}
    return {**_slots(value), **(instance_dict(value) or {}), **items_of(value)}


def outline(value: Any, is_any: Callable[[Tensor], bool], depth: int = MAX_DEPTH) -> object:
    """Equal for two values that differ only in the tensors for which `is_any` holds."""
    if is_a(value, Tensor):
        return Tensor if is_any(value) else id(value)
    if is_atom(value):
        return type(value), repr(value)
    parts = parts_of(value) if depth and not is_a(value, torch.nn.Module) else {}
    if not parts and builtin_base(value) is None:
        return id(value)
    return type(value), [(outline(key, is_any, 0), outline(part, is_any, depth - 1)) for key, part in parts.items()]


def holds(value: object, ids: Container[int], depth: int = MAX_DEPTH) -> bool:
    if not ids or is_atom(value):
        return False
    return id(value) in ids or (depth > 0 and any(holds(part, ids, depth - 1) for part in parts_of(value).values()))


def is_delivered(tensor: Tensor) -> bool:
    return type(tensor) is Unkept or tensor in DELIVERED


def template(value: Any, old: Container[int], depth: int = MAX_DEPTH) -> Template:
    """The objects whose ids are in `old` existed before the step, and stay themselves."""
    if is_a(value, _TRACED):
        return lambda tensors: tensors.get(id(value), value)
    base = builtin_base(value)
    if not depth or is_atom(value) or id(value) in old or not (base or _has_tensor(value, old, depth)):
        return lambda tensors: value
    if type(value) is weakref.ref:
        referent = template(value(), old, depth - 1)
        return lambda tensors: weakref.ref(referent(tensors))
    items, names, slots = (
        {key: template(part, old, depth - 1) for key, part in table.items()}
        for table in (items_of(value), instance_dict(value) or {}, _slots(value))
    )

    def make(tensors: Mapping[int, Tensor]) -> object:
        members = [part(tensors) for part in items.values()]
        if base in (tuple, frozenset):
            is_named = hasattr(value, "_fields") and hasattr(value, "_make")
            return value._make(members) if is_named else type(value)(members)
        made = copy.copy(value) if type(value).__module__ in ("builtins", "collections") else _blank(value)
        if base is not None:
            base.clear(made)
        if base in (*SEQUENCES, set):
            extend(made, members)
        else:
            for key, member in zip(items, members):
                base.__setitem__(made, key, member)
        for name, part in names.items():
            object.__getattribute__(made, "__dict__")[name] = part(tensors)
        for name, part in slots.items():
            slots_of(type(value))[name].__set__(made, part(tensors))
        return made

    return make


def symbolic_parts(value: Any, old: Container[int], depth: int = MAX_DEPTH) -> list[Any]:
    """The symbolic numbers that its `template` replaces."""
    if is_a(value, SYMBOLIC_NUMBERS):
        return [value]
    if not depth or is_atom(value) or id(value) in old:
        return []
    return [number for part in parts_of(value).values() for number in symbolic_parts(part, old, depth - 1)]


def _blank(value: object) -> Any:
    """An object of the same class, for which none of the user's code runs."""
    try:
        return (builtin_base(value) or object).__new__(type(value))
    except TypeError:
        return copy.copy(value)


def _has_tensor(value: object, old: Container[int], depth: int) -> bool:
    if is_a(value, _TRACED) or not depth or is_atom(value) or id(value) in old:
        return is_a(value, _TRACED)
    return any(_has_tensor(part, old, depth - 1) for part in parts_of(value).values())


def _slots(value: object) -> dict[str, Any]:
    found = {}
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found
