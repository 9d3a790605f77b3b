"""Empties a user's tensor while a program owns its value. Its uses go to the shards, so it is never silently stale."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.errors import PlanError
from autopar.ir.formats import note_format, restored_format
from autopar.runtime.state import gradient, owned
from autopar.runtime.state.aliases import replaced, tensors_in
from autopar.runtime.state.edges import forget_leads
from autopar.runtime.state.gradient import HANDLE, GradientTensor, handle_of, set_gradient
from autopar.runtime.state.idle_use import refuse_idle_use, refuse_skipping
from autopar.runtime.state.owned import IN_LOOP, NAME, STATE, STORE, TYPE, UPDATING
from autopar.runtime.state.owned import updating as updating
from autopar.torch_private import stand_ins

if TYPE_CHECKING:
    from autopar.runtime.state.sharded_state import ShardedState

_HARMLESS = {
    *("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_leaf", "itemsize"),
    *("nbytes", "size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "register_hook", "__len__", "__hash__", "__dir__"),
    *("_backward_hooks", "retains_grad", "retain_grad", "output_nr", "_has_compatible_shallow_copy_type"),
}
_NEED_THE_TENSOR = {
    *("register_post_accumulate_grad_hook", "backward", "detach_", "module_load", "__setstate__", "_version"),
    *("data_ptr", "untyped_storage", "storage", "share_memory_", "__dlpack__"),
}
_NOT_DIFFERENTIABLE = {"detach", "data", "tolist", "item", "__format__"}
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_HOOK, _OWN = "_autopar_hook", "_autopar_has_own_gradient"
"""Keys in a released tensor's `vars`. The second says that torch's own `.grad` may be set."""
_EARLIER_GRADIENTS = WeakIdKeyDictionary()
"""Each with its version."""


class Released:
    """Mixed into the class of a released tensor."""

    _autopar_name: str

    @property
    def grad(self: Any) -> Tensor | None:
        if UPDATING.get():
            raise PlanError(
                f'the optimizer or its hook uses the model\'s own "{self._autopar_name}", which has no gradient',
                fix="take the parameters from the optimizer's param_groups at each step",
            )
        if torch_private.has_function_mode():  # A trace has a tensor of its own for this one.
            seen = torch_private.TORCHS_GRAD.__get__(self)
            if not isinstance(seen, _Unswapped):
                return seen
        handle = self.__dict__.get(HANDLE)
        if handle is None and (handle := handle_of(self)) is None and self not in IN_LOOP:
            return _gradient_outside_the_step(self, sys._getframe(1))
        return handle

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        if torch_private.has_function_mode():
            torch_private.TORCHS_GRAD.__set__(self, value)
        else:
            _set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        called, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = func.__self__.__name__ if called in ("__get__", "__set__") else called
        if name == "grad":
            if called == "grad":
                raise PlanError(
                    "torch.autograd.grad cannot return the gradients of weights that an autopar program holds",
                    fix="backward(), and then `.grad`; or program.value_and_grad",
                )
            return _Unswapped() if called == "__get__" else _set_grad(*args)
        if func is torch.autograd.backward and kwargs.get("inputs") and not _released_in(args):
            return func(*args, **kwargs | {"inputs": [_edge_to(each) for each in kwargs["inputs"]]})
        if name in _HARMLESS:
            with torch_private.no_torch_function():
                return name == "_has_compatible_shallow_copy_type" or func(*args, **kwargs)
        if (called, name) == ("__set__", "data") and isinstance(args[0], Released):
            return owned.set_data(*args)
        weights = _released_in([args, kwargs])
        if called == "__set__" or name in _NEED_THE_TENSOR or not weights:
            raise owned.stale(weights[0]._autopar_name if weights else "this tensor")
        owned.refuse_plain_call(weights[0])
        return _call_with_aliases(func, name, weights, args, kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        made = _plain_copy(self)
        made.__dict__ = (
            {} if isinstance(made, torch.nn.Parameter) else copy.deepcopy(vars(made), memo)
        )  # As torch does.
        return memo.setdefault(id(self), made)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _plain_copy(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f'<"{self._autopar_name}", owned by an autopar program>'


class _Unswapped:
    """Says that no mode has taken over a question about a released tensor."""


def _released_in(arguments: Any) -> list[Any]:
    return [each for each in tensors_in(arguments) if isinstance(each, Released)]


def _edge_to(given: Any) -> Any:
    """For `backward(inputs=...)`."""
    if not isinstance(given, Released):
        return given
    with torch_private.no_torch_function():
        if torch_private.gradient_hooks(given):  # type: ignore[arg-type]
            raise PlanError(
                f'"{given._autopar_name}" has a hook, so backward cannot be limited to it', fix="leave out inputs="
            )
        return get_gradient_edge(given)  # type: ignore[arg-type]


def _call_with_aliases(func: Any, name: str, weights: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    is_recorded = torch.is_grad_enabled() and name not in _NOT_DIFFERENTIABLE
    with torch_private.no_torch_function():
        tracked = {id(each) for each in weights if is_recorded and each.requires_grad}
    aliases = {id(x): owned.Tracked.apply(x) if id(x) in tracked else owned.alias_of(x) for x in weights}
    writes = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
    if writes and getattr(func, "__module__", "") != "torch.nn.init" and tracked & {*map(id, tensors_in(args[:1]))}:
        raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
    if name in ("tolist", "numpy", "__array__", "__format__", "data"):  # An alias has its own.
        found = getattr(aliases[id(args[0])], name)
        return found if name == "data" else found(*args[1:], **kwargs)
    args, kwargs = replaced((args, kwargs), lambda each: aliases.get(id(each), each))
    if _released_in([args, kwargs]):
        raise owned.stale(weights[0]._autopar_name)
    originals = {id(aliases[id(each)]): each for each in weights}
    return replaced(func(*args, **kwargs), lambda each: originals.get(id(each), each))


def _plain_copy(tensor: Tensor) -> Tensor:
    made = owned.alias_of(tensor).plain()
    if isinstance(tensor, torch.nn.Parameter):
        made = type(tensor).__bases__[1](made, tensor.requires_grad)
    vars(made).update({key: value for key, value in vars(tensor).items() if not key.startswith("_autopar_")})
    return made.requires_grad_(tensor.requires_grad)


# Gradients that are not a program's


def _torchs_grad(tensor: Tensor) -> Tensor | None:
    with torch_private.no_torch_function():
        return torch_private.TORCHS_GRAD.__get__(tensor) if tensor.is_leaf else None


def _set_torchs_grad(tensor: Tensor, value: Tensor | None) -> None:
    with torch_private.no_torch_function():
        torch_private.TORCHS_GRAD.__set__(tensor, value)


def _gradient_outside_the_step(tensor: Tensor, reader: FrameType) -> Tensor | None:
    refuse_idle_use(vars(tensor)[NAME], reader)
    if tensor.requires_grad and _OWN not in vars(tensor):
        refuse_skipping(vars(tensor)[NAME], reader)
    return _torchs_grad(tensor)


def _set_grad(tensor: Tensor, value: Tensor | None) -> None:
    if value is None:
        set_gradient(tensor, None)
        if _OWN in vars(tensor):
            _set_torchs_grad(tensor, None)
    elif tensor in IN_LOOP:
        owned.set_own_gradient(tensor, value)
    else:
        _set_torchs_grad(tensor, value)
        vars(tensor)[_OWN] = True


@torch_private.own_accumulation_hook
def take_own_gradient(tensor: Tensor) -> None:
    """What torch's `.grad` has joins the gradient of the ordinary loop. A step would refuse it."""
    if (grad := _torchs_grad(tensor)) is None or not isinstance(tensor, Released):
        return
    if tensor not in IN_LOOP:
        vars(tensor)[_OWN] = True
        return
    _set_torchs_grad(tensor, None)
    vars(tensor).pop(_OWN, None)
    if isinstance(grad, GradientTensor) and grad.weight() is tensor:
        owned.set_own_gradient(tensor, grad)
    else:
        owned.add_own_gradient(tensor, grad.to_dense() if grad.is_sparse else grad)


def enter_loop(weights: Iterable[Tensor], is_wrapped: bool) -> None:
    """Say that their program runs in the ordinary loop."""
    for weight in weights:
        IN_LOOP.setdefault(weight, owned.InLoop(is_wrapped)).is_wrapped = is_wrapped
        take_own_gradient(weight)


def forget_gradient(tensor: Tensor) -> None:
    """What a tensor has from before its program was made is dropped, as the `zero_grad` that starts a step does."""
    if (grad := _torchs_grad(tensor)) is not None:
        _EARLIER_GRADIENTS[grad] = torch_private.version(grad)


def refuse_own_gradients(stepped: Iterable[Tensor]) -> None:
    """On one device, backward would add to them. A step's update has its own gradients alone."""
    for tensor in stepped:
        own = vars(tensor)
        if _OWN in own or gradient.gradient_of(tensor):
            if any(grad is not None and grad.any() for grad in (handle_of(tensor), _torchs_grad(tensor))):
                raise PlanError(
                    f'"{own[NAME]}" has a gradient already, which the step\'s update would miss',
                    fix="add that term to the loss; or model.zero_grad(), if it is not meant to count",
                )
            _set_grad(tensor, None)
            own.pop(_OWN, None)


# Releasing and refilling


@functools.cache
def _released_class(kind: type) -> type:
    return type(f"Released{kind.__name__}", (Released, kind), {})


def release(tensor: Tensor, name: str) -> None:
    """It stays the same object, since modules and optimizers refer to it. `note_owner` must follow."""
    if isinstance(tensor, Released):
        return
    grad = None if tensor in IN_LOOP else _torchs_grad(tensor)
    if grad is not None and _EARLIER_GRADIENTS.get(grad) == torch_private.version(grad):
        tensor.grad = None
    note_format(tensor)
    own = vars(tensor)
    if tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_inference():
        is_trained = tensor.requires_grad  # It may be unfrozen later.
        own[_HOOK] = tensor.requires_grad_().register_post_accumulate_grad_hook(take_own_gradient)
        tensor.requires_grad_(is_trained)
    own[NAME], own[TYPE] = name, (tensor.shape, tensor.dtype, tensor.device)
    if not (tensor in IN_LOOP and stand_ins.may_be_saved(tensor)):
        empty(tensor)
    _renew_node(tensor)
    tensor.__class__ = _released_class(type(tensor))


def note_owner(tensor: Tensor, state: ShardedState) -> bool:
    """Once `state` has the value. Returns whether the tensor may have kept it too, for a backward of the user's."""
    vars(tensor)[STATE] = state
    take_own_gradient(tensor)
    with torch_private.no_torch_function():
        return any(tensor.stride()) or not tensor.ndim


def empty(tensor: Tensor) -> None:
    """Free the tensor's memory."""
    with torch_private.no_torch_function():
        nothing = torch.nan if tensor.is_floating_point() else 0  # torch.tensor(t) reads it without asking the class.
        tensor.data = torch.full((), nothing, dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def refill(tensor: Tensor, value: Tensor) -> None:
    """Make a released or meta tensor an ordinary one that uses `value`'s memory. Its gradient stays in shards."""
    value = restored_format(tensor, value)
    if isinstance(tensor, Released):
        own, handle = vars(tensor), handle_of(tensor)
        gradient.forget(tensor)
        tensor.__class__ = type(tensor).__bases__[1]
        if _HOOK in own:
            own[_HOOK].remove()
        for key in (NAME, STATE, STORE, TYPE, _HOOK, _OWN):
            own.pop(key, None)
        if handle is not None:
            tensor.grad = handle
    if tensor.is_meta:
        torch_private.swap_contents(tensor, value.detach().cpu().requires_grad_(tensor.requires_grad))
    else:
        tensor.data = value.to(tensor.device)
        _renew_node(tensor)


def _renew_node(tensor: Tensor) -> None:
    """A hook on its node in the user's graph is about the plain tensor or the released one, never both."""
    if tensor.is_leaf and tensor in IN_LOOP:
        stand_ins.renew_accumulator(tensor)
        forget_leads()
