"""The trace's view above autograd: swaps the user's real tensors for their stand-ins, and takes over a few calls."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopar import torch_private
from autopar.errors import TraceError
from autopar.trace import packed
from autopar.trace.attention import scaled_dot_product_attention
from autopar.trace.ctc import ctc_loss
from autopar.trace.flex import taking_over_flex
from autopar.trace.grouped import without_chunked_sums
from autopar.trace.marks import TRACING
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


def _to_list(tensor: Tensor) -> Any:
    """One read, where torch would make one for each element."""
    if (tracer := TRACING.get()) is None:
        return Tensor.tolist(tensor)
    return _nested(tracer.listed_values(tensor), list(map(int, tensor.shape)))


def _fake_to_list(tensor: Tensor, own: Any = torch_private.FakeTensor.tolist) -> Any:
    """No mode sees this method. Another thread may have fake tensors of its own."""
    return own(tensor) if TRACING.get() is None else _to_list(tensor)


def _nested(flat: list[Any], shape: list[int]) -> Any:
    if not shape:
        return flat[0]
    each = math.prod(shape[1:])
    return [_nested(flat[row * each : (row + 1) * each], shape[1:]) for row in range(shape[0])]


def _to_numpy(tensor: Tensor, dtype: Any = None, **_: Any) -> Any:
    """It is read-only, since a write would not reach the tensor."""
    try:
        values = tracer.listed_values(tensor, plain=True) if (tracer := TRACING.get()) else tensor.flatten().tolist()
    except TraceError as error:
        details = error.details | {"fix": "use torch ops, or return the tensor"}
        raise TraceError("a traced tensor has no values to give to NumPy", **details) from None
    array = np.array(values, str(tensor.dtype).removeprefix("torch.")).reshape(list(map(int, tensor.shape)))
    array.flags.writeable = False
    return array if dtype is None else array.astype(dtype)


def _from_numbers(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For `torch.tensor([a.max(), b.max()])`. Torch would read each tensor from memory, unseen by the trace."""

    def call(*args: Any, **options: Any) -> Tensor:
        is_method = make is Tensor.new_tensor
        data = args[is_method] if len(args) == 1 + is_method else None
        numbers = _numbers_in(data) if isinstance(data, list | tuple) else []
        if not any(isinstance(number, Tensor) for number in numbers):
            return make(*args, **options)
        kinds = (each.dtype if isinstance(each, Tensor) else torch.tensor(each).dtype for each in numbers)
        dtype = options.get("dtype") or (args[0].dtype if is_method else functools.reduce(torch.promote_types, kinds))
        device = next(each.device for each in numbers if isinstance(each, Tensor))
        return _stacked(data, dtype, device).requires_grad_(options.get("requires_grad", False))

    return call


def _numbers_in(data: Any) -> list[Any]:
    return [number for each in data for number in _numbers_in(each)] if isinstance(data, list | tuple) else [data]


def _stacked(data: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(each, dtype, device) for each in data])
    if isinstance(data, Tensor):
        return data.detach().reshape(()).to(dtype)
    return torch.tensor(data, dtype=dtype, device=device)


def _indexed(tensor: Tensor, index: Any) -> Tensor:
    """For `x[:, n - 1]`, where torch would ask for the value of the symbol."""
    items = list(index) if type(index) is tuple else [index]
    is_basic = all(item is None or item is ... or type(item) in (int, slice, torch.SymInt) for item in items)
    if not is_basic or not any(type(item) is torch.SymInt for item in items):
        return Tensor.__getitem__(tensor, index)
    taking = [at for at, item in enumerate(items) if item is not None and item is not ...]
    dots = next((at for at, item in enumerate(items) if item is ...), len(items))
    skipped = tensor.ndim - len(taking)
    for dim, at in reversed([*enumerate(taking)]):
        if type(items[at]) is torch.SymInt:
            tensor = tensor.select(dim + skipped if at > dots else dim, items.pop(at))
    return Tensor.__getitem__(tensor, tuple(items))


def _max_pool1d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Torch's own would ask for the value of a symbolic size."""
    if any(isinstance(size, torch.SymInt) for size in input.shape):
        return F.max_pool1d_with_indices(input, *args, **kwargs)[0]
    return F.max_pool1d(input, *args, **kwargs)


def _split(tensor: Tensor, size: Any, dim: int = 0) -> Any:
    """Torch's own would ask for the value of a symbolic length. This assumes only the number of pieces."""
    length = tensor.size(dim) if tensor.ndim else 0
    varies = type(size) is torch.SymInt or (type(size) is int and type(length) is torch.SymInt)
    if varies and length > 0 and size > 0:
        full = int((length - 1) // size)
        size = [*[size] * full, length - full * size]
    return torch.split(tensor, size, dim)


def _chunk(input: Tensor, chunks: int, dim: int = 0, axis: int | None = None) -> Any:
    dim = dim if axis is None else axis
    length = input.size(dim) if input.ndim else 0
    if type(length) is torch.SymInt and length > 0 and chunks > 0:
        return _split(input, (length + chunks - 1) // chunks, dim)
    return torch.chunk(input, chunks, dim)


def _truth(tensor: Tensor) -> bool:
    """A branch is guarded on its outcome, and not on the number."""
    return bool(tensor if tensor.dtype == torch.bool else tensor != 0)


def _set_data(tensor: Tensor, value: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        raise TraceError("assigning .data changes a tensor's shape or dtype", fix="use a new tensor")
    tensor.data.copy_(value.detach())


_backward = _refusal("the loss calls backward() itself", "return the loss: autopar takes its gradient")
_reseed = _refusal(
    "the loss sets the random state", "seed once, before parallelize; reuse a draw by keeping its tensor"
)

_TAKEN_OVER: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.embedding: _dense_embedding,
    F.ctc_loss: ctc_loss,
    F.max_pool1d: _max_pool1d,
    **{getattr(torch, k): functools.partial(recurrent_layers, k) for k in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    F.one_hot: _advised(F.one_hot, "pass num_classes"),
    F.gaussian_nll_loss: _advised(F.gaussian_nll_loss, "0.5 * (var.log() + (x - target) ** 2 / var).mean()"),
    **dict.fromkeys((torch.split, Tensor.split), _split),
    **dict.fromkeys((torch.chunk, Tensor.chunk), _chunk),
    torch.tensor_split: _tensor_split,
    Tensor.tensor_split: _tensor_split,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.backward: _backward,
    torch.autograd.backward: _backward,
    Tensor.numpy: _to_numpy,
    Tensor.__array__: _to_numpy,
    **{make: _from_numbers(make) for make in (torch.tensor, torch.as_tensor, Tensor.new_tensor)},
    Tensor.tolist: _to_list,
    Tensor.__bool__: _truth,
    Tensor.__getitem__: _indexed,
    torch_private.pack_padded: packed.pack,
    torch_private.pad_packed: packed.pad,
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
            taking_over_flex(swap),
            without_chunked_sums(),
            *(torch_private.overridden(home, "set_rng_state", _reseed) for home in (torch, torch.random)),
            *(torch_private.overridden(home, "manual_seed", _reseed) for home in (torch, torch.random)),
            torch_private.custom_function_arguments(swap),
            torch_private.patched(torch_private.FakeTensor, "tolist", _fake_to_list),
            torch_private.batch_sizes_anywhere(),
            torch_private.inlined_checkpoints(),
            torch_private.quiet_fake_tensors(),
            torch_private.replaying_views(),
            torch_private.without_vendor_kernels(),
            torch.autograd.set_multithreading_enabled(False),
            _StandIns(swap),
        ):
            stack.enter_context(context)
        yield
