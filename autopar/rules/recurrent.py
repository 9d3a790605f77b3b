"""Recurrent layers, which stay whole unless a weight is cut; and the fused cells of accelerators, in plain ops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from autopar import torch_private
from autopar.ir.kernels import own
from autopar.rank.kernels.recurrence import layer_gradients, run_for_backward
from autopar.rules.rule import Call, Rule, lowering, rewrite, rule

aten = torch.ops.aten

_FEATURES = ("inputs", "gates", "hidden")


def _layer(call: Call) -> tuple[str, str]:
    """The notations of a layer's operands and of its results."""
    states = ["b hidden"] * len(call["state"])
    operands = ["time b inputs", *states, "gates inputs", "gates hidden", "gates", "gates"]
    return ", ".join(operands), ", ".join(["time b hidden", *states[1:]])


@rule(own.recurrent.default)
def recurrent(call: Call) -> Rule:
    operands, results = _layer(call)
    return Rule(f"{operands} -> {results}", whole=["time"], lowered=_FEATURES)


@rule(own.recurrent_backward.default)
def recurrent_backward(call: Call) -> Rule:
    operands, results = _layer(call)
    return Rule(f"{results}, time b hidden, {operands} -> {operands}", whole=["time"], lowered=_FEATURES)


@contextlib.contextmanager
def _step_by_step(x: Tensor) -> Iterator[None]:
    no_autocast = torch.autocast(x.device.type, enabled=False)
    with torch_private.without_vendor_kernels(), torch_private.replaying_views(), no_autocast:
        yield


@lowering(own.recurrent.default)
def recurrent_by_steps(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], kind: str, keeps: bool) -> Any:
    with _step_by_step(x):
        return run_for_backward(x, state, weights, kind)[0]


@lowering(own.recurrent_backward.default)
def recurrent_backward_by_steps(grads: Sequence[Tensor], out: Tensor | None, x: Tensor, *rest: Any) -> Any:
    """The steps forward are the very ones of `recurrent_by_steps`, so they are computed once."""
    with _step_by_step(x):
        return layer_gradients(run_for_backward(x, *rest), grads)


@register_flop_formula(own.recurrent, get_raw=True)
def _forward_flops(x: Tensor, state: Any, weights: Sequence[Tensor], *_: Any, **__: Any) -> int:
    return 2 * x.shape[0] * x.shape[1] * (weights[0].numel() + weights[1].numel())


@register_flop_formula(own.recurrent_backward, get_raw=True)
def _backward_flops(grads: Any, out: Tensor | None, *operands: Any, **_: Any) -> int:
    return (3 if out is None else 2) * _forward_flops(*operands)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@rewrite(aten._thnn_fused_lstm_cell.default)
def lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    in_gate, forget, candidate, out_gate = (_biased(inputs, input_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    in_gate, forget, candidate, out_gate = in_gate.sigmoid(), forget.sigmoid(), candidate.tanh(), out_gate.sigmoid()
    new_cell = forget * cell + in_gate * candidate
    return out_gate * new_cell.tanh(), new_cell, torch.cat([in_gate, forget, candidate, out_gate], 1)


@rewrite(aten._thnn_fused_lstm_cell_backward_impl.default)
def lstm_cell_backward(
    grad_hidden: Tensor | None, grad_cell: Tensor | None, cell: Tensor, new_cell: Tensor, saved: Tensor, biased: bool
) -> Any:
    in_gate, forget, candidate, out_gate = saved.chunk(4, 1)
    tanh_cell = new_cell.tanh()
    grad_hidden = torch.zeros_like(cell) if grad_hidden is None else grad_hidden
    total = _biased(aten.tanh_backward(grad_hidden * out_gate, tanh_cell), grad_cell)
    slopes = [
        aten.sigmoid_backward(total * candidate, in_gate),
        aten.sigmoid_backward(total * cell, forget),
        aten.tanh_backward(total * in_gate, candidate),
        aten.sigmoid_backward(grad_hidden * tanh_cell, out_gate),
    ]
    grad_gates = torch.cat(slopes, 1)
    return grad_gates, total * forget, grad_gates.sum(0)


@rewrite(aten._thnn_fused_gru_cell.default)
def gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    inputs, hidden = _biased(inputs, input_bias), _biased(hidden, hidden_bias)
    (input_reset, input_keep, given), (hidden_reset, hidden_keep, recalled) = inputs.chunk(3, 1), hidden.chunk(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    update = (given + reset * recalled).tanh()
    return update + keep * (state - update), torch.cat([reset, keep, update, state, recalled], 1)


@rewrite(aten._thnn_fused_gru_cell_backward.default)
def gru_cell_backward(grad: Tensor, saved: Tensor, biased: bool) -> Any:
    reset, keep, update, state, recalled = saved.chunk(5, 1)
    grad_update = aten.tanh_backward(grad * (1 - keep), update)
    shared = [
        aten.sigmoid_backward(grad_update * recalled, reset),
        aten.sigmoid_backward(grad * (state - update), keep),
    ]
    grad_inputs, grad_hidden = (torch.cat([*shared, own], 1) for own in (grad_update, grad_update * reset))
    return grad_inputs, grad_hidden, grad * keep, grad_inputs.sum(0), grad_hidden.sum(0)
