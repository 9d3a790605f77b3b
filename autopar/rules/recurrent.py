"""The fused LSTM and GRU cells that accelerators trace, in the plain ops that the CPU traces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar.rules.rule import rewrite

aten = torch.ops.aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@rewrite(aten._thnn_fused_lstm_cell.default)
def lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    admit, keep, update, show = (_biased(inputs, input_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    admit, keep, update, show = admit.sigmoid(), keep.sigmoid(), update.tanh(), show.sigmoid()
    new_cell = keep * cell + admit * update
    return show * new_cell.tanh(), new_cell, torch.cat([admit, keep, update, show], 1)


@rewrite(aten._thnn_fused_lstm_cell_backward_impl.default)
def lstm_cell_backward(
    grad_hidden: Tensor | None, grad_cell: Tensor | None, cell: Tensor, new_cell: Tensor, saved: Tensor, biased: bool
) -> Any:
    admit, keep, update, show = saved.chunk(4, 1)
    shown = new_cell.tanh()
    grad_hidden = torch.zeros_like(cell) if grad_hidden is None else grad_hidden
    total = _biased(aten.tanh_backward(grad_hidden * show, shown), grad_cell)
    slopes = [
        aten.sigmoid_backward(total * update, admit),
        aten.sigmoid_backward(total * cell, keep),
        aten.tanh_backward(total * admit, update),
        aten.sigmoid_backward(grad_hidden * shown, show),
    ]
    grad_gates = torch.cat(slopes, 1)
    return grad_gates, total * keep, grad_gates.sum(0)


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
