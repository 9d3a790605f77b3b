"""Whose code or state something is, which decides how closely it is watched."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
from pathlib import PurePath

import torch

from autopar.trace.python.values import cached_by_class


class Author(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # An installed package: its settings are guarded, its caches are not.
    CORE = enum.auto()  # The standard library, torch, numpy and autopar: their globals are never guarded.


_CORE_PACKAGES = {"torch", "numpy", "sympy", "mpmath"}
"""Torch computes with symbolic sizes in sympy."""
_STDLIB = os.path.dirname(os.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_AUTOPAR = str(PurePath(__file__).parents[2]) + os.sep
_INSTALLED = sysconfig.get_path("purelib") + os.sep

# The parts of the core that read settings from objects that the user holds.
_WATCHED = (
    *(_TORCH + name + os.sep for name in ("nn", "optim", "distributions", "ao")),
    *(_STDLIB + name for name in ("dataclasses.py", "copy.py", "collections", "_collections_abc.py")),
    "<frozen _collections_abc>",
)
# nn.Module's own bookkeeping runs on every call and attribute, and `reads` knows what it looks at.
_MODULE_BASE = os.path.join(_TORCH, "nn", "modules", "module.py")


@functools.cache
def origin_of_file(filename: str) -> Author:
    parts = PurePath(filename).parts
    if filename.startswith((_TORCH, _AUTOPAR, "<frozen ")):
        return Author.CORE
    if filename.startswith(_INSTALLED) or "site-packages" in parts or "dist-packages" in parts:
        return Author.CORE if _CORE_PACKAGES.intersection(parts) - {"torch"} else Author.LIBRARY
    return Author.CORE if filename.startswith(_STDLIB) else Author.USER


def origin_of_globals(names: dict[str, object]) -> Author:
    filename, name = names.get("__file__"), names.get("__name__")
    if type(filename) is str and os.path.isabs(filename):
        return origin_of_file(filename)
    package = name.partition(".")[0] if type(name) is str else ""
    return Author.CORE if package in sys.stdlib_module_names or package in _CORE_PACKAGES else Author.USER


@cached_by_class
def origin_of_class(cls: type) -> Author:
    module = sys.modules.get(type.__getattribute__(cls, "__module__"))
    return Author.USER if module is None else origin_of_globals(object.__getattribute__(module, "__dict__"))


@functools.cache
def is_watched(filename: str) -> bool:
    """Whether the lines of this file are followed while they run."""
    return origin_of_file(filename) is not Author.CORE or (filename.startswith(_WATCHED) and filename != _MODULE_BASE)
