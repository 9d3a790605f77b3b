"""Says on a terminal why a long compile runs, and how far it is.

    autopar: compiling, because the argument tokens changed
    autopar: 12 s, plan 2 of about 5: complete_cuts

The work itself calls `note` as it goes. A thread with a timer would look to the trace like one of the user's.
"""

from __future__ import annotations

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

QUIET_SECONDS = 3.0
_SECONDS_BETWEEN_DRAWS = 0.2


class _Line:
    """Its clock starts at the first note, so a call that compiles nothing shows nothing, however long it runs."""

    def __init__(self, is_first_rank: Callable[[], bool]) -> None:
        self._is_first_rank, self._stream = is_first_rank, sys.stderr
        self.why = self.task = ""
        self._start: float | None = None
        self._due = self._latest = 0.0
        self._width = 0
        """Of what is on the line now."""

    def note(self, text: str) -> None:
        self._latest = now = time.monotonic()
        if self._start is None:
            self._start, self._due = now, now + QUIET_SECONDS
        if now < self._due:
            return
        self._due = now + _SECONDS_BETWEEN_DRAWS
        if self._width or (self._is_first_rank() and self._is_watched()):
            if not self._width:
                self._draw(f"autopar: compiling{', because ' if self.why else ''}{self.why}", end="\n")
            line = f"autopar: {now - self._start:.0f} s, {self.task}{': ' if self.task else ''}{text}"
            self._draw(line[: shutil.get_terminal_size().columns - 1])

    def close(self, is_done: bool) -> None:
        if self._width and self._start is not None:
            outcome = "compiled in" if is_done else "stopped after"
            self._draw(f"autopar: {outcome} {self._latest - self._start:.0f} s", end="\n")

    def _is_watched(self) -> bool:
        """A notebook redraws a line as a terminal does."""
        return self._stream is not None and (self._stream.isatty() or "ipykernel" in type(self._stream).__module__)

    def _draw(self, text: str, end: str = "") -> None:
        with contextlib.suppress(OSError):  # The job outlives its terminal.
            print("\r" + text.ljust(self._width), end=end, file=self._stream, flush=True)
        self._width = 0 if end else len(text)


_LINE: ContextVar[_Line | None] = ContextVar("autopar_progress", default=None)


@contextlib.contextmanager
def showing(is_first_rank: Callable[[], bool]) -> Iterator[None]:
    """Wraps a call that may compile. Within another such call, it shares that one's line."""
    if _LINE.get() is not None:
        yield
        return
    token, is_done = _LINE.set(line := _Line(is_first_rank)), False
    try:
        yield
        is_done = True
    finally:
        _LINE.reset(token)
        line.close(is_done)


def because(why: str) -> None:
    if line := _LINE.get():
        line.why = line.why or why


def note(text: str) -> None:
    """What is being done now. It is cheap enough to call for each op."""
    if line := _LINE.get():
        line.note(text)


@contextlib.contextmanager
def task(text: str) -> Iterator[None]:
    """Comes before the notes that are made meanwhile."""
    if (line := _LINE.get()) is None:
        yield
        return
    outer, line.task = line.task, text
    try:
        yield
    finally:
        line.task = outer
