"""Logging and metrics inside compiled code: a trace notes these calls, and each step makes them with its values."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from autopar import torch_private
from autopar.errors import TraceError
from autopar.torch_private import stand_ins


class NotedCall(NamedTuple):
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Later:
    """What a postponed call will return. It may be logged, given to a metric, or returned."""

    def __init__(self, index: int) -> None:
        self.index = index

    def item(self) -> Later:
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise TraceError("compiled code computes with a metric's value", fix="torchmetrics.functional for that value")

    __bool__ = __float__ = __format__ = __getitem__ = __eq__ = _refuse
    __hash__ = object.__hash__


_CALLS: contextvars.ContextVar[list[NotedCall]] = contextvars.ContextVar("postponed")


@contextlib.contextmanager
def noting() -> Iterator[list[NotedCall]]:
    calls: list[NotedCall] = []
    token = _CALLS.set(calls)
    try:
        yield calls
    finally:
        _CALLS.reset(token)


def make(calls: Sequence[NotedCall], result: Any) -> Any:
    """Make the calls in their order. Returns `result` with their values in it."""
    values: list[Any] = []

    def known(item: Any) -> Any:
        return stand_ins.map_instances(Later, lambda later: values[later.index], item)

    for method, args, kwargs in calls:
        values.append(method(*known(args), **known(kwargs)))
    return known(result)


class Postponing:
    """Inside `with`, the methods that log or measure are replaced. Outside, the modules can be copied as ever."""

    def __init__(self, root: LightningModule) -> None:
        # Made once: a trace holds only while the code finds the same objects.
        self._stand_ins = [
            (module, name, functools.partial(_postpone, _Method(module, name)))
            for module in root.modules()
            for name in _method_names(module)
        ]

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, name, stand_in in self._stand_ins:
                stack.enter_context(torch_private.patched(module, name, stand_in))
            yield


class _Method:
    def __init__(self, module: nn.Module, name: str) -> None:
        self._module, self._name = module, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._module, self._name)(*args, **kwargs)


def is_metric(module: nn.Module) -> bool:
    return isinstance(module, Metric | MetricCollection)


def _method_names(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, LightningModule):
        return "log", "log_dict", "print"
    return ("forward", "update", "compute", "reset") if is_metric(module) else ()


def _postpone(method: _Method, /, *args: Any, **kwargs: Any) -> Later:
    calls = _CALLS.get()
    # A copy, since the code may go on to change the tensor in place, as in `loss += penalty`.
    args, kwargs = stand_ins.map_instances(Tensor, lambda each: each.detach().clone(), (args, kwargs))
    calls.append(NotedCall(method, args, kwargs))
    return Later(len(calls) - 1)
