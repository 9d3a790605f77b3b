"""One direction of one recurrent layer, by torch's own function, which takes cuDNN's kernel where it can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_KEPT = "_autopar_run"


def run_layer(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], kind: str) -> list[Tensor]:
    """From [time, batch, size]: the outputs, and for an LSTM its last cell. `kind` is the name of torch's function."""
    first = [each.unsqueeze(0).contiguous() for each in state]
    function, trains = getattr(torch.ops.aten, kind).input, torch.is_grad_enabled()
    out, _, *cell = function(x, first if kind == "lstm" else first[0], weights, True, 1, 0.0, trains, False, False)
    return [out, *(each.squeeze(0) for each in cell)]


def run_for_backward(
    x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], kind: str
) -> tuple[list[Tensor], list[Tensor]]:
    """The results, and the leaves of their autograd graph."""
    # Unlike `enable_grad` alone, leaving inference mode also brings autograd back inside a dispatched op.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [(each.clone() if each.is_inference() else each.detach()) for each in (x, *state, *weights)]
        x, *rest = (each.requires_grad_() for each in leaves)
        return run_layer(x, rest[: len(state)], rest[len(state) :], kind), leaves


def layer_gradients(run: tuple[list[Tensor], list[Tensor]], grads: Sequence[Tensor]) -> list[Tensor]:
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        return list(torch.autograd.grad(*run, grads))


def recurrent(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], kind: str, keeps: bool) -> list[Tensor]:
    """`run_layer`. What cuDNN saves for backward has no size that a graph knows, so it rides on the first result."""
    if not keeps:
        with torch.no_grad():
            return run_layer(x, state, _in_one_block(weights), kind)
    run = run_for_backward(x, state, _in_one_block(weights), kind)
    made = [each.detach() for each in run[0]]
    vars(made[0])[_KEPT] = run
    return made


def recurrent_backward(
    grads: Sequence[Tensor],
    out: Tensor | None,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    kind: str,
) -> list[Tensor]:
    """The gradients of x, the state and the weights.

    Only the very tensor that forward returned has its run. After any reshard or copy, forward runs again.
    """
    run: Any = None if out is None else vars(out).pop(_KEPT, None)
    return layer_gradients(run or run_for_backward(x, state, _in_one_block(weights), kind), grads)


def _in_one_block(weights: Sequence[Tensor]) -> list[Tensor]:
    """As cuDNN lays them out. It would otherwise make this copy itself, and warn of it."""
    parts = torch.cat([each.reshape(-1) for each in weights]).split([each.numel() for each in weights])
    return [part.view(each.shape) for part, each in zip(parts, weights)]
