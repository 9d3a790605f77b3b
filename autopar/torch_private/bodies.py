"""Replaces what a Python function of torch does, for every name that it has been imported under."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch

_lock = threading.Lock()
_by_thread: dict[int, list[Mapping[Any, Callable[..., Any]]]] = {}
_undo = contextlib.ExitStack()


def copy_of(function: Any) -> Callable[..., Any]:
    """With the body that it has now."""
    made = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


@contextlib.contextmanager
def replaced(bodies: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """For this thread alone. All who are inside at once must name the same functions, which have no closures.

    Meanwhile what `torch.compile` has wrapped runs as it is written, in every thread.
    """
    thread = threading.get_ident()
    with _lock:
        if not any(_by_thread.values()):
            with contextlib.suppress(RuntimeError):  # It cannot be set from inside a compiled function.
                _undo.enter_context(torch.compiler.set_stance("force_eager"))
            for function in bodies:
                _redirect(function)
        _by_thread.setdefault(thread, []).append(bodies)
    try:
        yield
    finally:
        with _lock:
            _by_thread[thread].pop()
            if not any(_by_thread.values()):
                _by_thread.clear()
                _undo.close()


def _redirect(function: Any) -> None:
    original = copy_of(function)

    def body(*args: Any, **kwargs: Any) -> Any:
        own = _by_thread.get(threading.get_ident())
        return (own[-1][function] if own else original)(*args, **kwargs)

    _undo.callback(setattr, function, "__kwdefaults__", function.__kwdefaults__)
    _undo.callback(setattr, function, "__code__", function.__code__)
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_body": body}
    function.__code__ = _call_body.__code__


def _call_body(*args: Any, _body: Any, **kwargs: Any) -> Any:
    return _body(*args, **kwargs)
