"""The trace's view above autograd: swaps the user's real tensors for their stand-ins, and takes over a few calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopar import torch_private
from autopar.errors import TraceError
from autopar.trace.attention import scaled_dot_product_attention
from autopar.trace.ctc import ctc_loss
from autopar.trace.grouped import grouped_mm
from autopar.trace.recurrent import recurrent_layers

_SPARSE = "_autopar_sparse"


def _refusal(problem: str, fix: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(problem, fix=fix)

    return refuse


def _advised(function: Callable[..., Any], fix: str) -> Callable[..., Any]:
    """Where torch's own code reads a value, the usual advice on branches is of no use."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TraceError as error:
            raise TraceError(f"{function.__name__} reads a tensor's value in Python", fix=fix) from error

    return call


def _dense_embedding(input: Tensor, weight: Tensor, *args: Any, sparse: bool = False, **kwargs: Any) -> Tensor:
    if sparse:
        vars(weight)[_SPARSE] = True
    return F.embedding(input, weight, *args, **kwargs)


def has_sparse_gradient(stand_in: Tensor) -> bool:
    """Whether it would on one device. The graph's is dense."""
    return _SPARSE in vars(stand_in)


def _tensor_split(*args: Any, **kwargs: Any) -> Any:
    """Torch reads a tensor of indices straight from memory, unseen by the trace."""
    if "tensor_indices_or_sections" in kwargs:
        args = (*(args or [kwargs.pop("input")]), kwargs.pop("tensor_indices_or_sections"))
    return torch.tensor_split(*args[:1], *(a.tolist() if isinstance(a, Tensor) else a for a in args[1:]), **kwargs)


def _set_data(tensor: Tensor, value: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        raise TraceError("assigning .data changes a tensor's shape or dtype", fix="use a new tensor")
    tensor.data.copy_(value.detach())


_backward = _refusal("the loss calls backward() itself", "return the loss: autopar takes its gradient")
_numpy = _refusal("a traced tensor has no values to give to NumPy", "use torch ops, or return the tensor")
_reseed = _refusal(
    "the loss sets the random state", "seed once, before parallelize; reuse a draw by keeping its tensor"
)

_TAKEN_OVER: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.embedding: _dense_embedding,
    F.ctc_loss: ctc_loss,
    **{getattr(torch, k): functools.partial(recurrent_layers, k) for k in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    torch_private.grouped_mm: grouped_mm,
    F.one_hot: _advised(F.one_hot, "pass num_classes"),
    F.gaussian_nll_loss: _advised(F.gaussian_nll_loss, "0.5 * (var.log() + (x - target) ** 2 / var).mean()"),
    torch.tensor_split: _tensor_split,
    Tensor.tensor_split: _tensor_split,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.backward: _backward,
    torch.autograd.backward: _backward,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
}


def replace_tensors(item: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """The arguments of a torch call, with each tensor replaced."""
    if isinstance(item, Tensor):
        return replace(item)
    if type(item) in (tuple, list):
        return type(item)([replace_tensors(element, replace) for element in item])
    if isinstance(item, tuple | list) and any(isinstance(element, Tensor) for element in item):
        return [replace_tensors(element, replace) for element in item]
    return {key: replace_tensors(value, replace) for key, value in item.items()} if type(item) is dict else item


class _StandIns(TorchFunctionMode):
    def __init__(self, swap: Callable[[Any], Any]) -> None:
        super().__init__()
        self._swap = swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _TAKEN_OVER.get(func, func)(*self._swap(args), **self._swap(kwargs or {}))


@contextlib.contextmanager
def intercepting(swap: Callable[[Any], Any]) -> Iterator[None]:
    """Pass every torch call's arguments through `swap`, and keep the device's own kernels out of the graph."""

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        return scaled_dot_product_attention(*swap(args), **swap(kwargs))

    with contextlib.ExitStack() as stack:
        for context in (
            # A mode does not see the calls made inside one that it handles, as in multi_head_attention_forward.
            torch_private.overridden(F, "scaled_dot_product_attention", attention),
            *(torch_private.overridden(home, "set_rng_state", _reseed) for home in (torch, torch.random)),
            *(torch_private.overridden(home, "manual_seed", _reseed) for home in (torch, torch.random)),
            torch_private.custom_function_arguments(swap),
            torch_private.inlined_checkpoints(),
            torch_private.quiet_fake_tensors(),
            torch_private.replaying_views(),
            torch_private.without_vendor_kernels(),
            torch.autograd.set_multithreading_enabled(False),
            _StandIns(swap),
        ):
            stack.enter_context(context)
        yield
