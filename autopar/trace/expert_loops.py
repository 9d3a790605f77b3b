"""Advice for a loop over experts, in which each takes as many rows as the router gives it."""

from __future__ import annotations

import operator
import textwrap
from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir.nodes import ancestors, shape_of
from autopar.ir.records import val_of
from autopar.ir.traits import is_view, traits
from autopar.trace import source

aten = torch.ops.aten

_REWRITE = """\
# x: [tokens, width]; chosen, gates: [tokens, k]; up: [experts, inner, width]; down: [experts, width, inner]
hidden = torch.einsum("tw,tkiw->tki", x, up[chosen]).relu()
out = (torch.einsum("tki,tkwi->tkw", hidden, down[chosen]) * gates[..., None]).sum(1)"""
_CHOOSE = {aten.topk, aten.argmax, aten.max, aten.sort}
_KEEP_THE_CHOICE = {aten.scatter, aten.scatter_add, aten.histc, aten.sum, aten.cumsum, aten._softmax}
"""Their floats may still tell who was chosen: the others' gates are zero."""


def advice_on_experts(values: Any) -> str | None:
    """If what Python wants to read follows from a choice among trained scores, and from no other input."""
    nodes: list[fx.Node] = []
    fx.map_arg(values, nodes.append)
    found = ancestors(nodes, _told_by)
    if not any(map(_is_choice, found)) or any(node.op == "placeholder" for node in found):
        return None
    _, module = source.here()
    if hasattr(module, "has_gate") and hasattr(getattr(module, "config", None), "_experts_implementation"):
        return 'model.set_experts_implementation("grouped_mm"), which is transformers\' default'
    words = "for a loop over experts, stack their weights and index them; autopar copies none of them for a token:"
    return f"{words}\n{textwrap.indent(_REWRITE, ' ' * 10)}"


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_choice(node: fx.Node) -> bool:
    """Of positions among floats."""
    if _packet(node) not in _CHOOSE or node.target is aten.max.default:
        return False
    scores = node.all_input_nodes[0]
    return len(shape_of(scores)) > 1 and val_of(scores).is_floating_point()


def _told_by(node: fx.Node) -> list[fx.Node]:
    """The operands that may tell who was chosen. A gate's value does not."""
    if node.target is operator.getitem:
        return node.all_input_nodes if not val_of(node).is_floating_point() else []
    is_float = isinstance(val := val_of(node), Tensor) and val.is_floating_point()
    keeps = is_view(node) or traits(node).cast or _packet(node) in _KEEP_THE_CHOICE
    return [] if _is_choice(node) or (is_float and not keeps) else node.all_input_nodes
