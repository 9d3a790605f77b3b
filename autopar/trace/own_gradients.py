"""A function runs without gradients, as an update in place needs, until it turns out to take one itself."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from autopar.errors import TraceError
from autopar.trace.python import Watcher, take_back

GradientUse = Literal["none", "noticed", "recorded"]
_T = TypeVar("_T")


class _TakesGradient(BaseException):
    """The function's own `except Exception` must not catch this."""


class _Noticing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            raise _TakesGradient
        return func(*args, **(kwargs or {}))


def with_gradients_if_taken(once: functools.partial[_T]) -> tuple[functools.partial[_T], _T]:
    """How to trace it again, and its trace. One that enables gradients for a part may need the rest to have none."""
    with contextlib.suppress(_TakesGradient):
        return once, once(gradient_use="noticed")
    recording = functools.partial(once, gradient_use="recorded")
    try:
        return recording, recording()
    except TraceError:
        with contextlib.suppress(TraceError):
            return once, once()
        raise


def noticing_gradients(use: GradientUse) -> contextlib.AbstractContextManager[object]:
    return _Noticing() if use == "noticed" else contextlib.nullcontext()


@contextlib.contextmanager
def taking_back(watcher: Watcher) -> Iterator[None]:
    """What the function did before it took a gradient, since it runs again."""
    try:
        yield
    except _TakesGradient:
        take_back(watcher)
        if spent := watcher.rewind():
            raise TraceError(
                f"the function takes a gradient, so it is traced a second time, but {spent}",
                fix="torch.enable_grad() inside the function, and call it under torch.no_grad()",
            ) from None
        raise
