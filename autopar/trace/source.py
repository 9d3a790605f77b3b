"""Finds the user's line behind an op or an error, and the names that they may have meant."""

from __future__ import annotations

import difflib
import functools
import inspect
import itertools
import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from autopar import errors, torch_private
from autopar.errors import AutoparWarning, with_details

_HIDDEN = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, errors.__file__))
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


@functools.cache
def _shown(filename: str) -> str | None:
    """A short form of the file's name, or None if it is torch's, Python's or ours."""
    if filename.startswith((*_HIDDEN, "<frozen")) or (filename.startswith(_STANDARD) and not _is_installed(filename)):
        return None
    if _is_installed(filename):
        return filename.rsplit("-packages" + os.sep, 1)[-1]
    return filename.removeprefix(os.getcwd() + os.sep)


def _stack() -> Iterator[tuple[FrameType, int]]:
    return traceback.walk_stack(sys._getframe(1))


def here(is_named: Callable[[nn.Module], bool] = lambda module: True) -> tuple[str, nn.Module | None]:
    """The innermost line that is not torch's or ours, and the innermost running module, a named one if there is one."""
    line, module, nameless = "", None, None
    for frame, number in _stack():
        if not line and (shown := _shown(frame.f_code.co_filename)):
            line = f"{shown}:{number}"
        if module is None and frame.f_code is torch_private.MODULE_CALL:
            running = frame.f_locals["self"]
            if is_named(running):
                module = running
            elif nameless is None:
                nameless = running
        if line and module is not None:
            break
    return line, nameless if module is None else module


def has_user_code_below(code: CodeType) -> bool:
    """Whether a line that is not torch's or ours runs inside the innermost call of `code`."""
    inside = itertools.takewhile(lambda each: each[0].f_code is not code, _stack())
    return any(_shown(frame.f_code.co_filename) for frame, _ in inside)


def warn(problem: str, **details: object) -> None:
    """Warn at the user's line, however deep in autopar the caller is."""
    files = [frame.f_code.co_filename for frame, _ in _stack()]
    level = next((level for level, filename in enumerate(files, start=1) if _shown(filename)), 2)
    warnings.warn(with_details(problem, **details), AutoparWarning, stacklevel=level)


def definition(function: Any) -> str:
    """Where a function, or a module's `forward`, is defined."""
    function = function.forward if isinstance(function, nn.Module) else function
    code = getattr(inspect.unwrap(function), "__code__", None)
    shown = code and _shown(code.co_filename)
    return f"{shown}:{code.co_firstlineno}" if code and shown else here()[0]


def blame(error: BaseException) -> dict[str, str]:
    """Where an error was raised: "at" the innermost line, and "from" the user's own if that is in a library."""
    raised = list(traceback.walk_tb(error.__traceback__))
    found: dict[str, str] = {}
    for frame, number in [*reversed(raised), *_stack()]:
        filename = frame.f_code.co_filename
        if shown := _shown(filename):
            is_users = not _is_installed(filename)
            if not found or is_users:
                found["from" if found else "at"] = f"{shown}:{number}"
            if is_users:
                break
    return found


def nearest_names(pattern: str, names: Sequence[str]) -> str | None:
    wanted = pattern.strip("*.")[-200:]

    def closeness(name: str) -> float:
        tail = ".".join(name.split(".")[-wanted.count(".") - 1 :])
        return max(difflib.SequenceMatcher(None, wanted, text).ratio() for text in (name, tail))

    # One name for each kind of tensor, or the same weight of three layers would fill the list.
    closest_last = sorted(names, key=closeness)[-300:]
    kinds = {re.sub(r"\d+", "", name): name for name in closest_last}
    return ", ".join(f'"{name}"' for name in sorted(kinds.values(), key=closeness, reverse=True)[:3]) or None
