"""Packed sequences, said with masks. Torch's own kernels read the lengths from memory, unseen by the trace.

A step on them depends only on the longest length and on the lengths' sum, and not on each length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    if lengths.ndim != 1 or lengths.shape[0] != x.shape[1] or not x.numel():
        raise RuntimeError(f"cannot pack {x.shape[1]} sequences with lengths of shape {list(lengths.shape)}")
    if not ((lengths > 0).all() & (lengths[:-1] >= lengths[1:]).all() & (lengths[0] <= x.shape[0])):
        raise RuntimeError(
            "each length must be from 1 to the padded one, and they must not increase unless enforce_sorted=False"
        )
    longest: Any = lengths[0].item()
    present = torch.arange(longest, device=x.device)[:, None] < lengths
    return x[:longest][present], present.sum(1)


def pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: int) -> tuple[Tensor, Tensor]:
    present = _present(batch_sizes, batch_sizes[0].item())
    missing = max(length - present.shape[0], 0)
    out = _padded(data, F.pad(present, (0, 0, 0, missing)), value)
    return out.transpose(0, 1) if batch_first else out, present.sum(0)


def layers(
    kind: str,
    data: Tensor,
    batch_sizes: Tensor,
    first: Any,
    params: Sequence[Tensor],
    biased: bool,
    count: int,
    dropout: float,
    training: bool,
    both_ways: bool,
) -> tuple[Tensor, ...]:
    """`torch.lstm` and its like. A sequence keeps its state at the steps that it lacks."""
    first = first if kind == "lstm" else [first]
    present, each = _present(batch_sizes, first[0].shape[1]), len(params) // (count * (1 + both_ways))
    x, last = _padded(data, present, 0), list[list[Tensor]]()
    for layer in range(count):
        x, outs = F.dropout(x, dropout, training) if layer else x, []
        for is_reversed in (False, True)[: 1 + both_ways]:
            weights, state = params[len(last) * each :][:each], [part[len(last)] for part in first]
            steps, made = list(zip(x.unbind(), present[..., None].unbind())), []
            for step, is_there in reversed(steps) if is_reversed else steps:
                new = _cell(kind, step, state, weights, biased)
                state = [torch.where(is_there, *pair) for pair in zip(new, state)]
                made.append(new[0])
            last.append(state)
            outs.append(torch.stack(made[::-1] if is_reversed else made))
        x = torch.cat(outs, 2)
    return x[present], *map(torch.stack, zip(*last))


def _cell(kind: str, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], biased: bool) -> list[Tensor]:
    own, projection = weights[: 2 + 2 * biased], weights[2 + 2 * biased :]
    if kind != "lstm":
        return [getattr(torch, f"{kind}_cell")(x, state[0], *own)]
    enter, forget, update, leave = (F.linear(x, *own[::2]) + F.linear(state[0], *own[1::2])).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * update.tanh()
    hidden = leave.sigmoid() * cell.tanh()
    return [F.linear(hidden, *projection) if projection else hidden, cell]


def _present(batch_sizes: Tensor, rows: Any) -> Tensor:
    """By step and sequence."""
    return torch.arange(rows, device=batch_sizes.device) < batch_sizes[:, None]


def _padded(data: Tensor, present: Tensor, value: float) -> Tensor:
    return data.new_full((*present.shape, *data.shape[1:]), value).index_put((present,), data)
