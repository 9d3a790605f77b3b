"""Registers the kernels of `rank/` as `torch.ops.autopar.*`, so that a graph can hold them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.rank import kernels
from autopar.rank.kernels import blockwise, experts, recurrence, with_length

_library = torch.library.Library("autopar", "DEF")
own = torch.ops.autopar
"""Import this name, and the ops are registered."""


def _register(function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = function.__name__
    _library.define(name + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autopar::{name}", fake, lib=_library)
    return getattr(own, name).default


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    # Heads are stored inside positions, as the fused kernels do, so that merging them is a view.
    batch, heads, length, _size = q.shape
    out = q.new_empty(batch, length, heads, v.shape[-1]).transpose(1, 2)
    return out, q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))


def _fake_recurrent(x: Tensor, state: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape[0], *state[0].shape), *(x.new_empty(cell.shape) for cell in state[1:])]


# For each kernel: what makes its results without their values.
_FAKES: dict[Callable[..., Any], Callable[..., Any]] = {
    blockwise.attention: _fake_attention,
    blockwise.attention_backward: lambda grad, q, k, v, *_, **__: (
        torch.empty_like(q),
        torch.empty_like(k),
        torch.empty_like(v),
    ),
    blockwise.attention_operand_gradients: lambda *args, trained, **_: [
        args[-1][number].new_empty(args[-1][number].shape) for number in trained
    ],
    recurrence.recurrent: _fake_recurrent,
    recurrence.recurrent_backward: lambda grads, out, x, state, weights, kind: [
        x.new_empty(each.shape) for each in (x, *state, *weights)
    ],
    kernels.random_bits: lambda key, draw, indices: key.new_empty(
        [index.shape[0] for index in indices], dtype=torch.int32
    ),
    kernels.row_hashes: lambda key, draw, indices: key.new_empty([index.shape[0] for index in indices]),
    kernels.column_hashes: lambda key, draw, index: key.new_empty(index.shape),
    kernels.lookup: lambda weight, ids, held, count: weight.new_empty(*ids.shape, weight.shape[1]),
    kernels.lookup_backward: lambda grad, ids, held, count: grad.new_empty(held.shape[0], grad.shape[-1]),
    kernels.pick: lambda x, dim, index, held, count: x.new_empty(with_length(x, dim, index.shape[dim])),
    kernels.place: lambda values, dim, index, held, count: values.new_empty(with_length(values, dim, held.shape[0])),
    kernels.overwrite: lambda x, *_: x.new_empty(x.shape),
    kernels.index_sum: lambda size, indices, passing, values: values.new_empty(size),
    kernels.strided: lambda flat, size, stride, offset: flat.new_empty(size),
    kernels.ctc: lambda scores, *_: (scores.new_empty(scores.shape[1]), scores.new_empty(scores.shape)),
    experts.routed_mm: lambda x, weights, ids: x.new_empty(x.shape[0], weights.shape[2]),
    experts.routed_outer: lambda a, b, ids, experts: a.new_empty(experts, a.shape[1], b.shape[1]),
    experts.routed_rows: lambda table, ids: table.new_empty(ids.shape[0], *table.shape[1:]),
    experts.routed_sum: lambda x, ids, experts: x.new_empty(experts, *x.shape[1:]),
    kernels.index_along: kernels.index_along,
    kernels.index_put_along: kernels.index_put_along,
}
KERNELS = {_register(function, fake): function for function, fake in _FAKES.items()}
"""The Python function behind each op. Emitted code calls it directly."""
ROUTED = (own.routed_mm.default, own.routed_outer.default, own.routed_rows.default, own.routed_sum.default)
"""The ops whose last operand names each row's expert."""
VENDOR_KERNELS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.native_batch_norm.default: kernels.batch_norm,
    torch.ops.aten.native_batch_norm_backward.default: kernels.batch_norm_backward,
}
"""What emitted code calls in place of these ops. The graph keeps the ops, which Inductor can fuse."""
