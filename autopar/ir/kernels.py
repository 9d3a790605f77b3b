"""Device-neutral tensor ops that ATen lacks, registered as `torch.ops.autopar.*`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar import torch_private
from autopar.errors import TraceError
from autopar.ir import attending, hashes, recurrence
from autopar.torch_private import fused

_library = torch.library.Library("autopar", "DEF")
own = torch.ops.autopar
"""Import this name, and the ops are registered."""
KERNELS: dict[Any, Callable[..., Any]] = {}
"""The Python function behind each op. Emitted code calls it directly."""


def _kernel(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=()))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"autopar::{name}", fake, lib=_library)
        KERNELS[getattr(own, name).default] = function
        return function

    return register


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    # Heads are stored inside positions, as the fused kernels do, so that merging them is a view.
    batch, heads, length, _size = q.shape
    out = q.new_empty(batch, length, heads, v.shape[-1]).transpose(1, 2)
    return out, q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))


@_kernel(_fake_attention)
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention on [batch, heads, length, size], with an additive mask. Also gives each row's log-sum-exp."""
    return attending.attend(q, k, v, mask, causal, scale)


@_kernel(lambda grad, q, k, v, *_: (torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)))
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    saved: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    return attending.attend_backward(grad, q, k, v, mask, out, saved, causal, scale)


def _fake_recurrent(x: Tensor, state: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(len(x), *state[0].shape), *(x.new_empty(cell.shape) for cell in state[1:])]


@_kernel(_fake_recurrent)
def recurrent(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], kind: str, keeps: bool) -> list[Tensor]:
    """One direction of a recurrent layer: its outputs, and for an LSTM its last cell."""
    return recurrence.recur(x, state, weights, kind, keeps)


@_kernel(lambda grads, out, x, state, weights, kind: [x.new_empty(each.shape) for each in (x, *state, *weights)])
def recurrent_backward(
    grads: Sequence[Tensor],
    out: Tensor | None,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    kind: str,
) -> list[Tensor]:
    """The gradients of x, the state and the weights."""
    return recurrence.recur_backward(grads, out, x, state, weights, kind)


def batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`native_batch_norm`, on cuDNN where eager PyTorch would be."""
    return fused.best_batch_norm(x, *rest) if x.is_cuda else torch.native_batch_norm(x, *rest)


def batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`native_batch_norm_backward`, likewise."""
    mean, rstd, training, eps, _wanted = rest[2:]
    if training and weight is not None and fused.suits_cudnn_backward(x, weight, eps):
        return fused.cudnn_batch_norm_backward(grad, x, weight, mean, rstd, eps)
    return torch.ops.aten.native_batch_norm_backward.default(grad, x, weight, *rest)


VENDOR_KERNELS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.native_batch_norm.default: batch_norm,
    torch.ops.aten.native_batch_norm_backward.default: batch_norm_backward,
}
"""What emitted code calls in place of these ops. The graph keeps the ops, which Inductor can fuse."""


def _seed(key: Tensor, draw: int) -> Tensor:
    """The key is hashed first, or one step's second draw could be the next step's first."""
    return hashes.mix(hashes.mix(key) + (draw + 1) * 0x2545F491)


def line_hashes(key: Tensor, draw: int, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """64 bits for each row and for each column, in shapes that broadcast."""
    rows = seed = _seed(key, draw)
    for index in indices[:-1]:
        rows = hashes.mix_index(rows.unsqueeze(-1), index)
    return rows.unsqueeze(-1), hashes.mix_index(~seed, indices[-1])


@_kernel(lambda key, draw, indices: key.new_empty([len(index) for index in indices], dtype=torch.int32))
def random_bits(key: Tensor, draw: int, indices: Sequence[Tensor]) -> Tensor:
    """32 random bits for each element: a hash of the step's key, the draw's number and the global index on each dim.

    Rows and columns get a strong hash each, which is cheap as there are few. Only their combination is per element.
    """
    if not indices:
        return _seed(key, draw).to(torch.int32)
    return hashes.cross(*line_hashes(key, draw, indices))


def _find(ids: Tensor, held: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Where each of `ids` is among the ascending global indices `held`, and whether it is there at all."""
    # Looking the ids up in a table of the full size makes one that is out of range fail, as on one device.
    table = held.new_full((count,), -1).index_copy_(0, held, torch.arange(len(held), device=held.device))
    position = table.index_select(0, ids.flatten()).view(ids.shape)
    return position.clamp(min=0), position >= 0


@_kernel(lambda weight, ids, held, count: weight.new_empty(*ids.shape, weight.shape[1]))
def lookup(weight: Tensor, ids: Tensor, held: Tensor, count: int) -> Tensor:
    """An embedding from the rows `held` of `count`: zeros for the ids of other rows."""
    position, found = _find(ids, held, count)
    return F.embedding(position, weight).masked_fill_(~found.unsqueeze(-1), 0)


@_kernel(lambda grad, ids, held, count: grad.new_empty(len(held), grad.shape[-1]))
def lookup_backward(grad: Tensor, ids: Tensor, held: Tensor, count: int) -> Tensor:
    """The gradient of the rows `held`."""
    position, found = _find(ids, held, count)
    spare = len(held)
    return torch.ops.aten.embedding_dense_backward(grad, position.where(found, spare), spare + 1, spare, False)[:spare]


def _with_length(x: Tensor, dim: int, length: int) -> list[int]:
    return [length if at == dim else size for at, size in enumerate(x.shape)]


@_kernel(lambda x, dim, index, held, count: x.new_empty(_with_length(x, dim, index.shape[dim])))
def pick(x: Tensor, dim: int, index: Tensor, held: Tensor, count: int) -> Tensor:
    """`gather` from the indices `held` of `count` along `dim`: zeros for the others. `index` broadcasts."""
    position, found = _find(index, held, count)
    return x.gather(dim, position.expand(_with_length(x, dim, index.shape[dim]))).masked_fill_(~found, 0)


@_kernel(lambda values, dim, index, held, count: values.new_empty(_with_length(values, dim, len(held))))
def place(values: Tensor, dim: int, index: Tensor, held: Tensor, count: int) -> Tensor:
    """The reverse of `pick`: the sums of the values that go to each of the indices `held`."""
    position, found = _find(index, held, count)
    total = values.new_zeros(_with_length(values, dim, len(held)))
    return total.scatter_add_(dim, position.expand(values.shape), values.masked_fill(~found, 0))


@_kernel(lambda x, *_: x.new_empty(x.shape))
def overwrite(x: Tensor, dim: int, index: Tensor, values: Tensor, held: Tensor, count: int) -> Tensor:
    """`scatter` to the indices `held` of `count` along `dim`. Values for the others go to a spare index."""
    position, found = _find(index, held, count)
    padded = torch.cat([x, x.narrow(dim, 0, 1)], dim)
    padded.scatter_(dim, position.where(found, len(held)).expand(values.shape), values)
    return padded.narrow(dim, 0, len(held)).contiguous()


def _with_counters(x: Tensor, indices: Sequence[Tensor | None], passing: Sequence[int]) -> list[Tensor | None]:
    *dims, rank = passing
    return [
        torch.arange(size, device=x.device).view([-1 if at == dim else 1 for at in range(-rank, 0)]) if dim else index
        for index, dim, size in zip(indices, dims, x.shape)
    ]


def index_along(x: Tensor, indices: Sequence[Tensor | None], passing: Sequence[int]) -> Tensor:
    """`x[indices]` where some indices are a full-length `arange`, made here for the shard at hand.

    `passing` has, for each index, the dim along which it counts (from the back; 0 if it is given or absent),
    and then the number of dims that the indices broadcast to.
    """
    return torch.ops.aten.index(x, _with_counters(x, indices, passing))


def index_put_along(
    x: Tensor, indices: Sequence[Tensor | None], passing: Sequence[int], values: Tensor, accumulate: bool
) -> Tensor:
    """`index_put` with indices as for `index_along`."""
    return torch.ops.aten.index_put(x, _with_counters(x, indices, passing), values, accumulate)


@_kernel(lambda size, indices, passing, values: values.new_empty(size))
def index_sum(size: Sequence[int], indices: Sequence[Tensor | None], passing: Sequence[int], values: Tensor) -> Tensor:
    """`index_put_along` that accumulates into zeros."""
    total = values.new_zeros(size)
    return torch.ops.aten.index_put_(total, _with_counters(total, indices, passing), values, True)


_kernel(index_along)(index_along)
_kernel(index_put_along)(index_put_along)


@_kernel(lambda flat, size, stride, offset: flat.new_empty(size))
def strided(flat: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """`as_strided` on the elements of `flat`, wherever and however those are stored."""
    if not math.prod(size):
        return flat.new_empty(size)
    flat = flat.contiguous()
    return flat.as_strided(size, stride, int(flat.storage_offset()) + offset).clone()


@_kernel(lambda scores, *_: (scores.new_empty(scores.shape[1]), scores.new_empty(scores.shape)))
def ctc(
    scores: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """Each sample's CTC loss, and the gradient of their sum."""
    given = scores, targets, lengths.tolist(), target_lengths.tolist()
    losses, saved = torch.ops.aten._ctc_loss(*given, blank, zero_infinity)
    slopes = torch.ops.aten._ctc_loss_backward(torch.ones_like(losses), *given, losses, saved, blank, zero_infinity)
    return losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses, slopes


def on_copies(op: Any, written: Sequence[int], *args: Any) -> list[Tensor | None]:
    """Call an op that has no functional form. Returns the new values of the arguments it writes, then its results."""
    values = [arg.clone() if index in written else arg for index, arg in enumerate(args)]
    returned = torch_private.call_flat(op, values)
    for index in (index for index in written if values[index].shape != args[index].shape):
        raise TraceError(
            f"{op} resizes a tensor from {list(args[index].shape)} to {list(values[index].shape)}",
            fix="run the model once before parallelize, so that its buffers, such as an observer's, have their sizes",
        )
    return [values[index] for index in written] + listed(returned)


def seeded(op: Any, key: Tensor, draw: int, *args: Any) -> list[Tensor | None]:
    """Call a random op with torch's generator seeded from the step's key, so that every rank draws the same."""
    with seeded_generator(int(_seed(key, draw)), key.device):
        return listed(op(*args) if op is on_copies else torch_private.call_flat(op, args))


@contextlib.contextmanager
def seeded_generator(seed: int, device: torch.device) -> Iterator[None]:
    """Afterwards torch's generator for this device goes on where it was."""
    generator = torch.default_generator
    if device.type != "cpu":
        module = torch.get_device_module(device)
        generator = module.default_generators[module.current_device() if device.index is None else device.index]
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


def listed(result: Any) -> list[Any]:
    """An op's results, however many it has."""
    return list(result) if isinstance(result, list | tuple) else [] if result is None else [result]
