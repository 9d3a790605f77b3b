"""Puts a program's weights into the user's autograd graph, so that `backward(inputs=weights)` finds its way to them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.torch_private import stand_ins

_LEADS: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


class _ToWeights(torch.autograd.Function):
    """No gradient ever passes it."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.nothing = (None,) * len(weights)
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, gradient: None) -> tuple[None, ...]:
        return ctx.nothing


def lead_to(weights: Iterable[Tensor], owner: object) -> Tensor:
    """A tensor that depends on the weights. It is made once for each `owner`."""
    if (lead := _LEADS.get(owner)) is None:
        with torch_private.no_torch_function(), torch.inference_mode(False), torch.enable_grad():
            # A hook would be called with None.
            trained = [each for each in weights if each.requires_grad and not torch_private.gradient_hooks(each)]
            lead = _LEADS[owner] = _ToWeights.apply(*trained)
    return lead


def forget_leads() -> None:
    """Once a weight has another node in the graph."""
    _LEADS.clear()


def asked_for(lead: Any) -> set[int]:
    """Inside a backward that was given `inputs`: the ids of the weights among them, behind this node."""
    if lead is None or not stand_ins.will_reach(lead):
        return set()
    return {id(node.variable) for node, _ in lead.next_functions if stand_ins.will_reach(node)}
