"""Tells the C library when to keep freed memory, and when to hand it back to the system.

By itself glibc returns large blocks and the top of its heap at once, so every step takes a page fault for each 4 KiB of
its activations. But it never returns a hole. ZeRO leaves a lasting shard between any two short-lived whole tensors, so
the holes come to a large part of the model, and count against the rank.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from autopar.ir.rank_program import Task

SLACK_BYTES = 64 * 2**20

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_STATM = Path("/proc/self/statm")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def keep_freed_memory() -> None:
    """So that a steady step takes no fresh pages. It holds for the whole process, unless the user has tuned malloc."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_")
    )
    if _malloc_trim is not None and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        # Some versions refuse a block above 32 MiB.
        if mallopt(_M_MMAP_THRESHOLD, 256 * 2**20) or mallopt(_M_MMAP_THRESHOLD, 32 * 2**20):
            mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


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


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """In a compile it would only search live objects again and again. In a capture it might free a CUDA graph."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
