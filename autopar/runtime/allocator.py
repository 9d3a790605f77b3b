"""Makes the C library hand freed memory back to the system.

glibc keeps freed blocks of up to 32 MiB, and by itself returns only the top of its heap. ZeRO leaves a lasting shard
between any two short-lived whole tensors, so the holes come to a large part of the model, and count against the rank.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from pathlib import Path

from autopar.ir.rank import Task

SLACK_BYTES = 64 * 2**20

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_STATM = Path("/proc/self/statm")


def trim() -> None:
    if _malloc_trim is not None:
        _malloc_trim(0)


class Trimmer:
    """Keeps the process within `SLACK_BYTES` of the most that it has needed.

    Below that it does nothing, as a page that was handed back costs a fault when it is used again.
    """

    def __init__(self) -> None:
        self._needed = 0

    def watched(self, task: Task) -> Task:
        """The same task, with a look at the memory before each of its waits."""
        if _malloc_trim is None or not _STATM.exists():
            return (yield from task)
        try:
            started = next(task)
            while True:
                if _resident_bytes() > self._needed + SLACK_BYTES:
                    trim()
                    self._needed = max(self._needed, _resident_bytes())
                started = task.send((yield started))
        except StopIteration as stop:
            return stop.value


def _resident_bytes() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
