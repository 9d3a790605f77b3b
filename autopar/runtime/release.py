"""Empties a user's tensor while a program owns its value, so that it can never be silently stale."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import os
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from autopar import torch_private
from autopar.errors import AutoparError, AutoparWarning, PlanError, with_details
from autopar.ir.formats import note_format, restored_format

_HARMLESS = {
    *("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_leaf", "itemsize"),
    *("nbytes", "size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "register_hook", "__len__", "__hash__", "__dir__"),
}
_TORCH = os.path.dirname(torch.__file__) + os.sep
_UPDATING = contextvars.ContextVar("updating", default=False)


@contextlib.contextmanager
def updating() -> Iterator[None]:
    """An optimizer that looked at the model's own parameters would find no gradients, and silently skip them."""
    token = _UPDATING.set(True)
    try:
        yield
    finally:
        _UPDATING.reset(token)


class Released:
    """Mixed into the class of a released tensor. Only questions about its type still work."""

    _autopar_name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        if name == "grad" and _UPDATING.get():
            raise PlanError(
                f'the optimizer or its hook uses the model\'s own "{args[0]._autopar_name}", which has no gradient',
                fix="take the parameters from the optimizer's param_groups at each step",
            )
        if name == "grad":
            _warn_of_clipping()
        if name in _HARMLESS:
            with torch_private.no_torch_function():
                return func(*args, **(kwargs or {}))
        raise _stale([args, list((kwargs or {}).values())])

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _stale(self)

    def __repr__(self) -> str:
        return f'<"{self._autopar_name}", owned by an autopar program>'


def _warn_of_clipping() -> None:
    """`zero_grad` may find no gradients. A `clip_grad_norm_` that finds none would silently do nothing."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if files[2:3] == [clip_grad.__file__]:
        problem = "the model's parameters have no gradients, so this clips nothing"
        fix = "parallelize(..., clip_norm=1.0), and program.grad_norm for the norm"
        is_users = [not file.startswith(_TORCH) and file != __file__ for file in files]
        warnings.warn(with_details(problem, fix=fix), AutoparWarning, stacklevel=is_users.index(True) + 1)


def _find(item: Any) -> Released | None:
    if isinstance(item, list | tuple):
        return next((found for each in item if (found := _find(each)) is not None), None)
    return item if isinstance(item, Released) else None


def _stale(arguments: Any) -> AutoparError:
    name = getattr(_find(arguments), "_autopar_name", "this tensor")
    return AutoparError(
        f'"{name}" is owned by an autopar program, so the model\'s own copy has no values',
        fix="program.evaluate(...) or program.state_dict(); or program.gather() to put the weights back",
    )


@functools.cache
def _released_class(kind: type) -> type:
    return type(f"Released{kind.__name__}", (Released, kind), {})


def release(tensor: Tensor, name: str) -> None:
    """Free the tensor's memory. It stays the same object, since modules and optimizers refer to it."""
    if not isinstance(tensor, Released):
        tensor.grad = None
        note_format(tensor)
        nothing = torch.nan if tensor.is_floating_point() else 0  # torch.tensor(t) reads it without asking the class.
        tensor.data = torch.full((), nothing, dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        vars(tensor)["_autopar_name"] = name
        tensor.__class__ = _released_class(type(tensor))


def refill(tensor: Tensor, value: Tensor) -> None:
    """Make a released or meta tensor an ordinary one that uses `value`'s memory."""
    value = restored_format(tensor, value)
    if isinstance(tensor, Released):
        tensor.__class__ = type(tensor).__bases__[1]
        del vars(tensor)["_autopar_name"]
    if tensor.is_meta:
        torch_private.swap_contents(tensor, value.detach().cpu().requires_grad_(tensor.requires_grad))
    else:
        tensor.data = value.to(tensor.device)
