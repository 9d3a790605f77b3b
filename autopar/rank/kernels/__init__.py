"""Device-neutral tensor ops that ATen lacks, as plain functions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..errors import TraceError
from . import fused, hashes


def batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`native_batch_norm`, on cuDNN where eager PyTorch would be."""
    return fused.best_batch_norm(x, *rest) if x.is_cuda else torch.native_batch_norm(x, *rest)


def batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`native_batch_norm_backward`, likewise."""
    mean, rstd, training, eps, _wanted = rest[2:]
    if training and weight is not None and fused.suits_cudnn_backward(x, weight, eps):
        return fused.cudnn_batch_norm_backward(grad, x, weight, mean, rstd, eps)
    return torch.ops.aten.native_batch_norm_backward.default(grad, x, weight, *rest)


def _seed(key: Tensor, draw: int) -> Tensor:
    """The key is hashed first, or one step's second draw could be the next step's first."""
    return hashes.mix(hashes.mix(key) + (draw + 1) * 0x2545F491)


def row_hashes(key: Tensor, draw: int, indices: Sequence[Tensor]) -> Tensor:
    """64 bits for each row of a draw, from the global indices on all its dims but the last."""
    return _row_hashes(_seed(key, draw), indices)


def _row_hashes(seed: Tensor, indices: Sequence[Tensor]) -> Tensor:
    for index in indices:
        seed = hashes.mix_index(seed.unsqueeze(-1), index)
    return seed


def column_hashes(key: Tensor, draw: int, index: Tensor) -> Tensor:
    """Likewise for each column, from the last dim's."""
    return hashes.mix_index(~_seed(key, draw), index)


def line_hashes(key: Tensor, draw: int, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Both, in shapes that broadcast."""
    seed = _seed(key, draw)
    return _row_hashes(seed, indices[:-1]).unsqueeze(-1), hashes.mix_index(~seed, indices[-1])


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


def lookup(weight: Tensor, ids: Tensor, held: Tensor, count: int) -> Tensor:
    """An embedding from the rows `held` of `count`: zeros for the ids of other rows."""
    position, found = _find(ids, held, count)
    return F.embedding(position, weight).masked_fill_(~found.unsqueeze(-1), 0)


def lookup_backward(grad: Tensor, ids: Tensor, held: Tensor, count: int) -> Tensor:
    """The gradient of the rows `held`."""
    position, found = _find(ids, held, count)
    spare = len(held)
    return torch.ops.aten.embedding_dense_backward(grad, position.where(found, spare), spare + 1, spare, False)[:spare]


def with_length(x: Tensor, dim: int, length: int) -> list[int]:
    return [length if at == dim else size for at, size in enumerate(x.shape)]


def pick(x: Tensor, dim: int, index: Tensor, held: Tensor, count: int) -> Tensor:
    """`gather` from the indices `held` of `count` along `dim`: zeros for the others. `index` broadcasts."""
    position, found = _find(index, held, count)
    return x.gather(dim, position.expand(with_length(x, dim, index.shape[dim]))).masked_fill_(~found, 0)


def place(values: Tensor, dim: int, index: Tensor, held: Tensor, count: int) -> Tensor:
    """The reverse of `pick`: the sums of the values that go to each of the indices `held`."""
    position, found = _find(index, held, count)
    total = values.new_zeros(with_length(values, dim, len(held)))
    return total.scatter_add_(dim, position.expand(values.shape), values.masked_fill(~found, 0))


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


def index_sum(size: Sequence[int], indices: Sequence[Tensor | None], passing: Sequence[int], values: Tensor) -> Tensor:
    """`index_put_along` that accumulates into zeros."""
    total = values.new_zeros(size)
    return torch.ops.aten.index_put_(total, _with_counters(total, indices, passing), values, True)


def strided(flat: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """`as_strided` on the elements of `flat`, wherever and however those are stored."""
    if not math.prod(size):
        return flat.new_empty(size)
    flat = flat.contiguous()
    return flat.as_strided(size, stride, int(flat.storage_offset()) + offset).clone()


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


def onednn_mm(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b + bias`, on oneDNN."""
    weight = b.t() if b.is_contiguous() else b.t().contiguous()
    product = fused.onednn_linear(_row_major(a), weight, None if bias is None else bias.contiguous())
    return product if out is None else out.copy_(product)


def _row_major(a: Tensor) -> Tensor:
    """Shuffling one pixel's channels transposes them, three times as fast as `contiguous` does."""
    if a.is_contiguous() or not a.t().is_contiguous():
        return a.contiguous()
    return torch.channel_shuffle(a.t().view(1, 1, 1, -1).permute(0, 3, 1, 2), a.shape[1]).view(a.shape)
