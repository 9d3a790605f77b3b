"""Objects whose methods the watcher cannot follow, being compiled or the standard library's: their whole state counts.

An `Event`, a `ConfigParser`, a shared `Value` and a NumPy bit generator are such objects. Their state is what `pickle`
would save or, where it refuses, what they refer to.
"""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import sys
import types
import weakref
from typing import Any

import torch

from autopar.trace.python.authors import Author, origin_of_class
from autopar.trace.python.probes import contents
from autopar.trace.python.values import (
    builtin_base,
    cached_by_class,
    class_dict,
    instance_dict,
    is_a,
    is_array,
    is_atom,
    items_of,
    mro,
)

_DEPTH = 8
# What these modules' classes hold is followed entry by entry, has a probe of its own, or is not the user's.
_FOLLOWED = {
    *("builtins", "types", "argparse", "collections", "functools", "contextlib", "abc", "typing", "enum", "operator"),
    *("_contextvars", "contextvars", "_thread", "array", "os", "torch", "autopar"),
}


@cached_by_class
def is_sealed(cls: type) -> bool:
    if issubclass(cls, (type, torch.Tensor, torch.nn.Module, weakref.ref, *weakref.ProxyTypes)):
        return False
    if origin_of_class(cls) is Author.CORE:
        return _package(cls) not in _FOLLOWED and cls.__name__ != "ndarray"
    return any(map(_is_compiled, mro(cls)))


def is_unreadable(value: Any) -> bool:
    """Whether this is an object of an extension's class that cannot be pickled. Its functions are taken to be pure."""
    if not any(_is_compiled(base) and _package(base) not in sys.stdlib_module_names for base in mro(type(value))):
        return False
    return is_sealed(type(value)) and not callable(value) and _pickled(value) is None


def sealed_state(value: object) -> str:
    """A text that stays the same as long as the object does."""
    return repr(_state(value, _DEPTH))


def _state(value: Any, depth: int) -> object:
    if is_atom(value):
        return value
    if is_array(value):
        return contents(value)
    if is_a(value, logging.Logger):  # It leads to all other loggers, and their output.
        return value.getEffectiveLevel()
    is_output = is_a(value, io.IOBase) and not is_a(value, (io.StringIO, io.BytesIO))
    if not depth or is_output or is_a(value, (type, types.ModuleType, types.FunctionType, torch.Tensor, weakref.ref)):
        return None
    parts: list[Any]
    if builtin_base(value):
        parts = [*items_of(value).items()] if is_a(value, dict) else [*items_of(value).values()]
    elif depth < _DEPTH and not is_sealed(type(value)):
        return None
    else:
        parts = _pickled(value) or [instance_dict(value) or gc.get_referents(value)]
    return [_state(part, depth - (type(value) is not tuple)) for part in parts]


def _pickled(value: Any) -> list[object] | None:
    with contextlib.suppress(Exception):
        return list(value.__reduce_ex__(4))
    return None


def _package(cls: type) -> str:
    return str(type.__getattribute__(cls, "__module__")).partition(".")[0]


def _is_compiled(cls: type) -> bool:
    return is_a(class_dict(cls).get("__new__"), types.BuiltinFunctionType) and _package(cls) not in _FOLLOWED
