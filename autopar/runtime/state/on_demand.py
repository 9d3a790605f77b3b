"""A result that stays in its ranks' parts, or their recipes, until something reads its values."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.rank.recipe import Recipe
from autopar.runtime.state.sharded_state import Sharded
from autopar.torch_private import stand_ins

_ABOUT_TYPE = {
    *("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_leaf", "itemsize"),
    *("nbytes", "size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"),
    *("requires_grad", "grad_fn", "output_nr", "__len__", "__hash__"),
}


class OnDemand(Tensor):
    """Every use but a question about its type goes to the whole tensor, which its data rank gathers once."""

    _parts: Sharded | None
    _name: str
    _gathered: Tensor | None = None
    _whole: Tensor | None = None

    @staticmethod
    def of(parts: Sharded, name: str) -> OnDemand:
        made = stand_ins.tensor_without_memory(OnDemand, parts.shape, parts.shards[0].dtype, parts.executor.device)
        made._parts, made._name = parts, name
        return made

    def gathered(self) -> Tensor:
        if (parts := self._parts) is not None:
            together = parts.executor.call_in_data_rank(f"reading {self._name}")
            plain = torch.autocast(parts.executor.device.type, enabled=False)
            alone = contextlib.nullcontext()
            with together if any(parts.layout) else alone, torch.inference_mode(False), torch.no_grad(), plain:
                parts.shards = [each.computed() if isinstance(each, Recipe) else each for each in parts.shards]
                self._gathered, self._parts = parts.whole(), None
        assert self._gathered is not None
        return self._gathered

    def whole(self) -> Tensor:
        """A plain tensor, whose gradient goes to this one."""
        if self._whole is None:
            with torch.inference_mode(False), torch.enable_grad():
                self._whole = _Gathered.apply(self)
        return self._whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) in _ABOUT_TYPE:
            with torch_private.no_subclass_function():
                return func(*args, **(kwargs or {}))
        args, kwargs = stand_ins.map_instances(OnDemand, OnDemand.whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = stand_ins.map_instances(OnDemand, OnDemand.gathered, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: OnDemand) -> Tensor:
        return result.gathered().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
