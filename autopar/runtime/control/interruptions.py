"""Keeps signal handlers, Ctrl-C's among them, and other threads out of the middle of a program's call.

Python runs a handler between any two bytecodes, also where half of the weights have had their update.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, at ten times the cost.
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from autopar.errors import CheckpointError

_NAMES = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGINT")
_DEFERRED = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
"""SIGINT comes last, so that it is given back last."""
_COMPILE_NOTHING = ("save", "load", "gather", "state_dict", "optimizer_state_dict")
HALFWAY = "autopar: only some ranks have had their update, so the program needs a load"
"""A note on an error."""
_Result = TypeVar("_Result")


class PromptHandler:
    """A signal handler that may run at any moment, and so is never deferred."""


class CallGuard:
    """One program's calls happen one at a time, and handlers run between them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._method: str | None = None
        """The call that is running."""
        self._holds = self._changes = self._is_closing = self._was_urged = False
        self._torn: str | None = None
        """The call that was cut short while it changed the state."""
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._pid = os.getpid()

    @property
    def is_in_call(self) -> bool:
        return self._method is not None

    def hold(self, changes: bool) -> None:
        """From here to the end of the call, Ctrl-C waits too. Before, as while compiling, it need not."""
        self._holds, self._changes = True, self._changes or changes

    def run(self, method: str, work: Callable[[], _Result]) -> _Result:
        with self._lock:
            if self._method is not None:
                if method == "save":
                    raise CheckpointError(
                        f"save was called in the middle of {self._method}, where the state may be that of two steps",
                        fix="save between calls, or use program.save_on_signal(path)",
                    )
                return work()
            if self._torn is not None and method != "load":
                raise CheckpointError(
                    f"{self._torn} was interrupted halfway, so some weights may be new and others old",
                    fix="program.load(checkpoint), or build the model and the program again",
                )
            pending: dict[int, FrameType | None] = {}
            handlers: dict[int, Any] = {}
            defer = self._defer
            self._is_closing = self._was_urged = False
            self._handlers, self._pending, self._pid = handlers, pending, os.getpid()
            try:
                self._method = method
                self._holds, self._changes = method in _COMPILE_NOTHING, method == "load"
                if threading.current_thread() is threading.main_thread():
                    for number in _DEFERRED:
                        if callable(handler := _signal.getsignal(number)) and not isinstance(handler, PromptHandler):
                            handlers[number] = handler
                            _signal.signal(number, defer)
                result = work()
                self._torn = None
                return result
            except BaseException as error:
                self._is_closing = True
                is_cut_short = self._was_urged or not isinstance(error, Exception)
                if (self._changes and is_cut_short) or HALFWAY in getattr(error, "__notes__", ()):
                    self._torn = method
                raise
            finally:
                self._is_closing, self._method = True, None
                try:
                    for number, handler in handlers.items():
                        if _signal.getsignal(number) is defer:
                            _signal.signal(number, handler)
                finally:
                    if pending:
                        _deliver(handlers, pending)

    def _defer(self, number: int, frame: FrameType | None) -> None:
        """A second Ctrl-C does not wait, so that a call which hangs can be left."""
        is_urgent = number == signal.SIGINT and not self._is_closing and (not self._holds or number in self._pending)
        is_left_over = self._method is None and number != signal.SIGINT
        if is_urgent or is_left_over or os.getpid() != self._pid:
            self._was_urged |= number in self._pending  # The user's handler may raise anything.
            self._pending.pop(number, None)
            self._handlers[number](number, frame)
        else:
            self._pending[number] = frame


def _deliver(handlers: dict[int, Any], pending: dict[int, FrameType | None]) -> None:
    """In the order of arrival, and all of them even if one raises."""
    number = next(iter(pending))
    try:
        handlers[number](number, pending.pop(number))
    finally:
        if pending:
            _deliver(handlers, pending)
