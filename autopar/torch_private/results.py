"""Remembers what each op makes of fake tensors, since a model's layers repeat the same calls.

Torch has such a cache too, but a hit in it takes several times as long, and with symbols it misses most ops.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

aten = torch.ops.aten

_PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_NOT_BY_TYPES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _Unusual(Exception):
    """A call whose result may follow from more than its key holds."""


class _ResultForm(NamedTuple):
    """One tensor of a result."""

    shape: Sequence[Any]
    strides: Sequence[Any]
    view_offset: Any | None
    """Where it starts in the memory of the first argument, or None if it has its own."""
    dtype: torch.dtype
    device: torch.device
    dispatch_keys: int


class FakeResults:
    """Runs ops from inside a dispatch mode. It serves one trace: the guards that a first call leaves then stay."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._known: dict[Hashable, tuple[type | None, list[_ResultForm]]] = {}
        """By call: the kind of sequence that it returns, if any, and the tensors."""

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (_follows_from_types(op) and _is_below_autograd()):
            return op(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs)

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            settings = torch.get_default_dtype(), torch.is_inference_mode_enabled(), torch.is_grad_enabled()
            key = op, settings, self._key(args), *kwargs, self._key(kwargs.values())
        except _Unusual:
            key = None
        if key in self._known:
            sequence, recipes = self._known[key]
            made = [self._made(recipe, args) for recipe in recipes]
            # Dispatch keys say what a recipe does not, such as that a tensor is conjugated or all zeros.
            if all(_dispatch_keys(tensor) == recipe.dispatch_keys for tensor, recipe in zip(made, recipes)):
                return sequence(made) if sequence else made[0]
        result = op(*args, **kwargs)
        if key is not None:
            self._remember(key, op, [*args, *kwargs.values()], result)
        return result

    def _key(self, items: Any) -> tuple[Hashable, ...]:
        key: list[Any] = []
        for item in items:
            kind = type(item)
            if kind in _PLAIN:
                key += kind, item
            elif kind is FakeTensor and self._is_usual(item):
                place = (*item.shape, *item.stride(), item.storage_offset())
                place = place if self._mode.shape_env is None else tuple(map(self._number_key, place))
                key.append((place, item.dtype, item.device, item.requires_grad, _dispatch_keys(item)))
            elif kind is torch.SymInt:
                key.append(self._number_key(item))
            elif isinstance(item, list | tuple):
                key += list, self._key(item)
            else:
                raise _Unusual
        return tuple(key)

    def _number_key(self, number: Any) -> Hashable:
        return number if type(number) is int else number.node.shape_env.shared(number.node)

    def _is_usual(self, tensor: FakeTensor) -> bool:
        return tensor.fake_mode is self._mode and tensor.constant is None and tensor.layout is torch.strided

    def _remember(self, key: Hashable, op: Any, args: list[Any], result: Any) -> None:
        sequence = type(result) if type(result) in (list, tuple) else None
        given = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        taken = {_memory(item) for item in given if isinstance(item, Tensor)}
        recipes, is_view = [], op.is_view or op is aten._unsafe_view.default
        for tensor in result if sequence else [result]:
            if type(tensor) is not FakeTensor or not self._is_usual(tensor) or tensor.requires_grad:
                return
            offset, memory = tensor.storage_offset(), _memory(tensor)
            if is_view and (memory != _memory(args[0]) or tensor.dtype != args[0].dtype or tensor is args[0]):
                return
            if not is_view and (memory in taken or type(offset) is not int or offset):
                return
            taken.add(memory)
            place = tensor.shape, tensor.stride(), offset if is_view else None
            recipes.append(_ResultForm(*place, tensor.dtype, tensor.device, _dispatch_keys(tensor)))
        self._known[key] = sequence, recipes

    def _made(self, recipe: _ResultForm, args: tuple[Any, ...]) -> FakeTensor:
        shape, strides, offset = recipe.shape, recipe.strides, recipe.view_offset
        with torch._C._DisablePythonDispatcher(), in_kernel_invocation_manager(self._mode):
            if offset is None:
                meta = torch.empty_strided(shape, strides, dtype=recipe.dtype, device="meta")
            else:
                meta = args[0].as_strided(shape, strides, offset)
        return FakeTensor(self._mode, meta, recipe.device)


@functools.cache
def _follows_from_types(op: Any) -> bool:
    """A user's op may read anything, and `as_strided` checks the size of the memory."""
    is_known = op.namespace in ("aten", "autopar") and "as_strided" not in op.name()
    return is_known and not op._schema.is_mutable and _NOT_BY_TYPES.isdisjoint(op.tags)


def _is_below_autograd() -> bool:
    """Not where torch calls the mode directly, as it does to detach a tensor. Autograd has yet to see that op."""
    keys, is_excluded = torch._C.DispatchKey, torch._C._dispatch_tls_is_dispatch_key_excluded
    return is_excluded(keys.AutogradFunctionality) and is_excluded(keys.ADInplaceOrView)


def _dispatch_keys(tensor: Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
