"""On a GPU, `nn.LSTM`, `nn.GRU` and `nn.RNN` as one op for each layer and direction, so that they reach cuDNN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ir.kernels import own
from autopar.rank.kernels.recurrence import run_layer
from autopar.trace import packed
from autopar.trace.marks import TRACING

FUSING_DEVICES = {"cuda"}
"""Elsewhere a layer is traced step by step."""


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, keeps: bool, x: Tensor, *rest: Tensor) -> Any:
        made = own.recurrent(x, rest[:-4], rest[-4:], kind, keeps)
        ctx.save_for_backward(made[0] if keeps else None, x, *rest)
        ctx.kind = kind
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        out, x, *rest = ctx.saved_tensors
        if torch.is_grad_enabled():  # A gradient penalty differentiates this gradient again.
            x, *rest = (t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in (x, *rest))
            again = run_layer(x, rest[:-4], rest[-4:], ctx.kind)
            return None, None, *torch.autograd.grad(again, (x, *rest), grads, create_graph=True)
        return None, None, *own.recurrent_backward(grads, out, x, rest[:-4], rest[-4:], ctx.kind)


def recurrent_layers(kind: str, *args: Any, **kwargs: Any) -> Any:
    """`torch.lstm` and its like. Projections are left to torch."""
    if len(args) == 9 and isinstance(args[3], list | tuple):
        return packed.layers(kind, *args)
    is_plain = len(args) == 9 and isinstance(args[2], list | tuple) and args[0].device.type in FUSING_DEVICES
    if is_plain and args[0].numel() and len(args[2]) == (2 + 2 * args[3]) * args[4] * (1 + args[7]):
        return _layers(kind, *args)
    return getattr(torch, kind)(*args, **kwargs)


def _layers(
    kind: str,
    x: Tensor,
    first: Any,
    params: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    both_ways: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    device, first = x.device.type, first if kind == "lstm" else [first]
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        x, first, params = x.to(dtype), [each.to(dtype) for each in first], [each.to(dtype) for each in params]
    x, count, last = x.transpose(0, 1) if batch_first else x, 2 + 2 * biased, list[list[Tensor]]()
    for layer in range(layers):
        x, outs = F.dropout(x, dropout, training) if layer else x, []
        for is_reversed in (False, True)[: 1 + both_ways]:
            weights = [*params[len(last) * count :][:count]]
            weights += [] if biased else [x.new_zeros(len(weights[0]))] * 2
            operands = x.flip(0) if is_reversed else x, *(each[len(last)] for each in first), *weights
            with torch.autocast(device, enabled=False):
                out, *cell = _Layer.apply(kind, _keeps(operands), *operands)
            last.append([out[-1], *cell])
            outs.append(out.flip(0) if is_reversed else out)
        x = torch.cat(outs, 2) if both_ways else outs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last))


def _keeps(operands: Sequence[Tensor]) -> bool:
    """Whether forward saves what backward needs. Where the user asks to recompute, backward runs the layer again."""
    tracer = TRACING.get()
    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    return is_trained and not (tracer and tracer.is_recomputing())
