"""Empties a user's tensor while a program owns its value, so that it can never be silently stale."""

from __future__ import annotations

import contextlib
import contextvars
import dis
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.errors import AutoparError, PlanError
from autopar.ir.formats import note_format, restored_format

_HARMLESS = {
    *("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_leaf", "itemsize"),
    *("nbytes", "size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "register_hook", "__len__", "__hash__", "__dir__"),
}
_EARLIER_GRADIENTS = WeakIdKeyDictionary()
"""Each with its version."""
_WITH_GRADIENT = WeakIdKeyDictionary()
"""The released tensors that may have a gradient of the user's."""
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
        if name == "grad" and func.__name__ == "__get__":
            _refuse_idle_use(args[0]._autopar_name)
            if args[0].requires_grad and args[0] not in _WITH_GRADIENT:
                _refuse_skipping(args[0]._autopar_name, sys._getframe(1))
        elif name == "grad" and args[1] is not None:
            _WITH_GRADIENT[args[0]] = True
        if name in _HARMLESS:
            with torch_private.no_torch_function():
                return func(*args, **(kwargs or {}))
        raise _stale([args, list((kwargs or {}).values())])

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _stale(self)

    def __repr__(self) -> str:
        return f'<"{self._autopar_name}", owned by an autopar program>'


def _refuse_idle_use(name: str) -> None:
    """`zero_grad` may find no gradients. Clipping or an optimizer that finds none would silently do nothing."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 2, 6):
        if frame.f_code.co_filename == clip_grad.__file__:
            raise PlanError(
                f'"{name}" has no gradient outside the step, so this would clip nothing',
                fix="parallelize(..., clip_norm=1.0), and program.grad_norm for the norm",
            )
        if frame.f_code.co_name == "zero_grad":
            return
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
            raise PlanError(
                f'"{name}" is owned by an autopar program, so this optimizer would find no gradient for it',
                fix="give the program one optimizer, with a group for each setting; or keep the tensor out of params",
            )


def _refuse_skipping(name: str, frame: FrameType) -> None:
    """Code that passes over weights with no gradient, as clipping by hand does, would pass over all of them."""
    is_ours = frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "autopar")
    if not (is_ours or "zero_grad" in frame.f_code.co_name) and _skips_if_none(frame.f_code, frame.f_lasti):
        raise PlanError(
            f'"{name}" has no gradient outside the step, so this code would pass over it',
            at=f"{frame.f_code.co_filename}:{frame.f_lineno}",
            fix="parallelize(..., clip_norm=1.0) and program.grad_norm; register_hook to change a gradient;"
            " or program.value_and_grad to see them",
        )


@functools.lru_cache(maxsize=256)
def _skips_if_none(code: CodeType, offset: int) -> bool:
    """Whether a branch or a filter asks if the `.grad` at `offset` is None, except to assert that or to reset it."""
    later = [op for op in dis.get_instructions(code) if op.offset > offset and op.opname != "EXTENDED_ARG"]
    while later[0].opname.startswith(("STORE_FAST", "LOAD_FAST", "COPY")):  # `grad = p.grad`, and then the test.
        del later[0]
    is_filter = code.co_name == "<lambda>" and later[0].argval is None and later[0].opname == "LOAD_CONST"
    if not (later[0].opname.endswith("_NONE") or is_filter):
        return False
    outcomes = [*later[1:3], *(op for op in later if op.offset == later[0].argval)]
    if any(op.opname == "LOAD_ASSERTION_ERROR" or "AssertionError" in op.argrepr for op in outcomes):
        return False
    uses = [op for op in later if op.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")]
    steps = (op for op in uses if op.argval not in ("grad", "data", "detach_") or not op.opname.startswith("LOAD"))
    if (first := next(steps, None)) is None or first.argval not in ("grad", "zero_"):
        return True
    return first.opname == "STORE_ATTR" and later[later.index(first) - 2].opname != "LOAD_CONST"  # `p.grad = None`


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


def forget_gradient(tensor: Tensor) -> None:
    """What a tensor has from before its program was made is dropped, as the `zero_grad` that starts a loop does."""
    with torch_private.no_torch_function():
        if tensor.is_leaf and tensor.grad is not None:
            _EARLIER_GRADIENTS[tensor.grad] = torch_private.version(tensor.grad)


def refuse_own_gradients(stepped: Iterable[Tensor]) -> None:
    """On one device, backward would add to them. A step's update has its own gradients alone."""
    for tensor in (tensor for tensor in stepped if tensor in _WITH_GRADIENT) if _WITH_GRADIENT else ():
        with torch_private.no_torch_function():
            if tensor.grad is not None and tensor.grad.any():
                raise PlanError(
                    f'"{vars(tensor)["_autopar_name"]}" has a gradient already, which the step\'s update would miss',
                    fix="add that term to the loss; or model.zero_grad(), if it is not meant to count",
                )
            tensor.grad = None
        del _WITH_GRADIENT[tensor]


def release(tensor: Tensor, name: str) -> None:
    """Free the tensor's memory. It stays the same object, since modules and optimizers refer to it."""
    if not isinstance(tensor, Released):
        if tensor.is_leaf and (grad := tensor.grad) is not None:
            if _EARLIER_GRADIENTS.get(grad) == torch_private.version(grad):
                tensor.grad = None
            else:
                _WITH_GRADIENT[tensor] = True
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
