"""Looking at values without running the user's code.

`isinstance` can call a `__class__` property and `vars` a `__getattribute__`, so only types are asked.
"""

from __future__ import annotations

import argparse
import array
import collections
import enum
import functools
import reprlib
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
import torch

MAX_ARRAY_BYTES = 1 << 18  # Arrays are compared before every step; larger ones by their hash.
SEQUENCES = (list, tuple, collections.deque)
SETS = (set, frozenset)
BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
LRU_CACHE = type(functools.lru_cache(len))
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.layout)

_F = TypeVar("_F", bound=Callable[..., Any])


def cached_by_class(fn: _F) -> _F:
    """`lru_cache` that keeps the signature: mypy does not take classes to be hashable."""
    return cast(_F, functools.lru_cache(maxsize=16384)(fn))


def is_a(value: object, classes: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), classes)


@cached_by_class
def is_atom_class(cls: type) -> bool:
    return issubclass(cls, (*_ATOMS, enum.Enum, np.generic, np.dtype))


def is_atom(value: object) -> bool:
    return is_atom_class(type(value))


def is_array(value: object) -> bool:
    return is_a(value, (np.ndarray, bytearray, array.array, memoryview))


def is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.nbytes <= MAX_ARRAY_BYTES


def is_plain_key(key: Any) -> bool:
    """Whether hashing and comparing this runs none of the user's code."""
    return type(key) in _ATOMS or (type(key) in (tuple, torch.Size) and all(map(is_plain_key, key)))


def unproxied(value: Any) -> Any:
    """The object behind a weak proxy."""
    try:
        return value.__reduce_ex__.__self__ if type(value) in weakref.ProxyTypes else value
    except (ReferenceError, AttributeError):
        return value


def instance_dict(value: object) -> dict[str, Any] | None:
    try:
        names = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return names if is_a(names, dict) else None


def builtin_base(value: object) -> Any:
    """The builtin container class whose methods read `value`, passing over a subclass's overrides; or None."""
    return _builtin_base(type(value))


@cached_by_class
def _builtin_base(cls: type) -> type | None:
    return next((base for base in (collections.OrderedDict, dict, *SEQUENCES, *SETS) if issubclass(cls, base)), None)


@cached_by_class
def special(cls: type, name: str) -> object:
    """The special method, such as `__get__`, that a class has or inherits; or None."""
    return next((class_dict(base)[name] for base in mro(cls) if name in class_dict(base)), None)


def items_of(value: object) -> dict[Any, Any]:
    """A shallow copy of a container, by key or index. Empty for anything else."""
    base = builtin_base(value)
    if base is None:
        return {}
    if base in SETS:
        return {id(member): member for member in base.__iter__(value)}
    return dict(enumerate(base.__iter__(value)) if base in SEQUENCES else base.items(value))


def extend(container: object, members: Iterable[object]) -> None:
    """Add to a list, a deque or a set, passing over a subclass's overrides."""
    base = builtin_base(container)
    (base.update if base in SETS else base.extend)(container, members)


def refill(container: object, members: Iterable[object]) -> None:
    builtin_base(container).clear(container)
    extend(container, members)


def same(old: Any, new: Any, depth: int = 8) -> bool:
    """Whether `new` is `old` or an equal, rebuilt plain value. 1, 1.0 and True differ; NaN is NaN."""
    if old is new:
        return True
    cls = type(old)
    if cls is not type(new) or depth == 0:
        return False
    if cls in (float, complex) or is_a(old, np.generic):
        return repr(old) == repr(new)
    if cls in _ATOMS:
        return old == new
    if is_small_array(old):
        return (old.shape, old.dtype) == (new.shape, new.dtype) and old.tobytes() == new.tobytes()
    if cls is types.MethodType:
        return old.__func__ is new.__func__ and old.__self__ is new.__self__
    if cls in SETS:
        return all(map(is_plain_key, [*old, *new])) and sorted(map(repr, old)) == sorted(map(repr, new))
    if builtin_base(old) is None and not _is_record(old):
        return False
    before, after = _parts(old), _parts(new)
    return len(before) == len(after) and all(same(a, b, depth - 1) for a, b in zip(before, after))


def _is_record(value: object) -> bool:
    if instance_dict(value) is None or is_a(value, torch.nn.Module):
        return False
    is_dataclass = special(type(value), "__dataclass_fields__") is not None
    return is_dataclass or is_a(value, (types.SimpleNamespace, argparse.Namespace))


def _parts(value: object) -> list[object]:
    return [part for table in (items_of(value), instance_dict(value) or {}) for item in table.items() for part in item]


def class_dict(cls: type) -> types.MappingProxyType[str, Any]:
    return type.__getattribute__(cls, "__dict__")


def mro(cls: type) -> tuple[type, ...]:
    return type.__getattribute__(cls, "__mro__")


def shown(value: Any) -> str | None:
    """A short text for a plain value; None for anything else."""
    if is_a(value, enum.Enum):
        return f"{type(value).__name__}.{value._name_}"
    members = value if type(value) in (list, set) else [value]
    return reprlib.repr(value) if all(map(is_plain_key, members)) or is_a(value, np.generic) else None
