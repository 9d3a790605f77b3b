"""Which ops do not care in what order their rows come."""

from __future__ import annotations

import torch
from torch import fx

from autopar.ir.kernels import own
from autopar.ir.traits import traits
from autopar.rules.facts import Facts

aten = torch.ops.aten

_ALSO_ROW_WISE = {aten.mm, aten.addmm, aten.slice_backward, aten.select_backward, aten.glu_backward, aten.clone}
_ALSO_ROW_WISE |= {aten.native_layer_norm_backward, aten._softmax_backward_data, aten.linalg_vector_norm}
"""Beside views and cheap ops."""
_SEE_POSITIONS = (own.attention.default, own.attention_backward.default, own.attention_operand_gradients.default)
"""A rank can compute some of their rows, but only if it is told which."""
_IN_ANY_ORDER = {aten.mean.default, aten.mean.dim, aten.var.correction, aten.var_mean.correction}
"""A cut needs their lowering, but a permutation does not."""


def is_row_wise(node: fx.Node) -> bool:
    """Whether the op may stand between an expert's products. All of these take any number of rows, or none."""
    if node.op != "call_function":
        return False
    kind = traits(node)
    is_known = kind.cheap or kind.view or getattr(node.target, "overloadpacket", None) in _ALSO_ROW_WISE
    return is_known and not kind.random


def treats_alike(node: fx.Node, facts: Facts, factor: str) -> bool:
    """Whether the op treats all places along a factor alike."""
    ranged = {*facts.rule.windows, *(name for name, _ in facts.rule.windows.values())}
    is_lowered = any(factor in each.split() for each in facts.rule.lowered) and node.target not in _IN_ANY_ORDER
    return not (factor in facts.whole or factor in ranged or is_lowered or node.target in _SEE_POSITIONS)
