"""CUDA's autocast, for a trace on the CPU that stands in for a GPU which this machine lacks."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from autopar.torch_private import FakeTensorMode, no_modes

_KEYS = torch._C.DispatchKey


@contextlib.contextmanager
def casting_as_cuda() -> Iterator[None]:
    """The CPU's autocast also casts the ops that only CUDA's does, such as `layer_norm`, `softmax` and `pow`."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in _cast_only_on_cuda():
            library.impl(op, functools.partial(_cast_and_call, threading.get_ident(), op), "AutocastCPU")
        yield


@functools.cache
def _cast_only_on_cuda() -> list[Any]:
    cuda, cpu = map(torch._C._dispatch_get_registrations_for_dispatch_key, ("AutocastCUDA", "AutocastCPU"))
    names = [
        name.removeprefix("aten::").partition(".") for name in sorted({*cuda} - {*cpu}) if name.startswith("aten::")
    ]
    # A recurrent cell learns its shapes from a real GPU. The CPU casts the products inside it.
    return [getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in names if "_cell" not in name]


def _cast_and_call(thread: int, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Each of autocast's policies casts all operands to the dtype that the result then has."""
    if thread != threading.get_ident():
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEYS.AutocastCPU)):
            return op(*args, **kwargs)
    dtype = _result_dtype(op, args, kwargs)
    is_asked_for = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))

    def cast(x: Any) -> Any:
        return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 else x

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEYS.AutocastCPU)):
        if dtype.is_floating_point and not is_asked_for:
            args, kwargs = map_aggregate((args, kwargs), cast)
        return op(*args, **kwargs)


def _result_dtype(op: Any, args: Any, kwargs: Any) -> torch.dtype:
    """Forward alone can run on fake CUDA tensors with no GPU."""

    def twin(x: Any) -> Any:
        return torch.empty(x.shape, dtype=x.dtype, device="cuda") if isinstance(x, Tensor) else x

    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    try:
        # `torch.autocast` would turn itself off.
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
        with no_modes(), FakeTensorMode(), torch.no_grad():
            made = op(*map_aggregate(args, twin), **map_aggregate(kwargs, twin))
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])
    return (made if isinstance(made, Tensor) else made[0]).dtype
