"""What has to be let go before this process's communicators end.

NCCL neither destroys nor aborts a communicator while a CUDA graph holds one of its calls: it waits, for ever.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable

_Callback = Callable[[], object]
_callbacks: list[Callable[[], _Callback | None]] = []


def before_shutdown(callback: _Callback) -> None:
    """Have `callback` run once, before the groups are shut down at exit or aborted after a failure.

    After a failure the device may never finish its work, so it must not wait for that. A bound method does not keep
    its object alive.
    """
    _callbacks[:] = [each for each in _callbacks if each() is not None]
    _callbacks.append(weakref.WeakMethod(callback) if inspect.ismethod(callback) else lambda: callback)


def run_callbacks() -> None:
    """The latest first."""
    while _callbacks:
        if (callback := _callbacks.pop()()) is not None:
            callback()
