"""Lets a pointwise op write its result over a large operand that nothing reads afterwards.

    grad = d_mm * 0.5;  del d_mm     is printed as     grad = d_mm.mul_(0.5);  del d_mm

The rank's graph keeps the op that makes a new value. Only its code, and the cost of that, change.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir.emitted import Emitted, emitted
from autopar.ir.kernels import own
from autopar.ir.nodes import same_type
from autopar.ir.records import amend, type_of, val_of
from autopar.ir.runs import destination, is_alias, is_product
from autopar.ir.traits import in_place_twin, traits

aten = torch.ops.aten

_LEAST_BYTES = 2**18
"""An allocator has smaller blocks at hand, and `a * b` is easier to read."""
_REORDERS = {aten.reshape, aten.t, aten.transpose, aten.permute, aten.unsqueeze, aten.squeeze, aten.contiguous}
"""The views that have each element of their operand exactly once."""
_PROMOTES = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor}
_SCATTERS = {aten.embedding_dense_backward, aten.slice_backward, aten.select_backward, own.lookup_backward}


def overwrite_operands(graph: fx.Graph) -> None:
    """Only the first operand is written over: a new result would have its strides too."""
    for node in graph.nodes:
        if in_place_twin(node.target) and isinstance(first := node.args[0], fx.Node) and _fits(node, first):
            owner = first
            while _packet(owner) in _REORDERS:
                owner = owner.all_input_nodes[0]
            is_own = isinstance(val_of(owner), Tensor) and _allocates(owner) and destination(owner) is None
            if is_own and _dies_at(owner, node):
                amend(node, Emitted, in_place=True)
                _skip_widening(node, owner)


def _skip_widening(node: fx.Node, owner: fx.Node) -> None:
    """`x.add_(y)` widens `y` by itself, as where autocast's gradients are summed. A GPU then stores no wide copy."""
    cast = node.prev
    if node.target not in _PROMOTES or node.args[1] is not cast or not traits(cast).cast or len(cast.users) > 1:
        return
    narrow = source = cast.all_input_nodes[0]
    while is_alias(source):
        source = source.all_input_nodes[0]
    is_plain = set(cast.kwargs) - {"device"} == {"dtype"} and same_type(cast, node) and owner not in (cast, source)
    if is_plain and type_of(narrow).is_floating_point() and 2 <= type_of(narrow).itemsize < type_of(cast).itemsize:
        node.update_arg(1, narrow)
        node.graph.erase_node(cast)


def _fits(node: fx.Node, operand: fx.Node) -> bool:
    val = type_of(node)
    if not val.is_floating_point() or val.nbytes < _LEAST_BYTES:
        return False
    return isinstance(val_of(operand), Tensor) and same_type(node, operand)


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _allocates(node: fx.Node) -> bool:
    """Whether an op surely returns new memory, and is done with its operands then. A schema does not prove that."""
    if emitted(node).owns_memory:
        return True
    kind = traits(node)
    if kind.cast:  # `x.to(dtype)` may be `x`.
        return type_of(node).dtype != type_of(node.all_input_nodes[0]).dtype
    if kind.view or kind.impure or _packet(node) is aten.conj_physical:
        return False
    return kind.cheap or is_product(node) or _packet(node) in _SCATTERS


def _dies_at(owner: fx.Node, node: fx.Node) -> bool:
    """Whether `node` is the last to read this memory, and only as its first operand.

    Any call that might hold on to it counts as a later reader: a collective, a total, a pause or a custom op.
    """
    sharing = [owner]
    for value in sharing:
        for user in value.users:
            if is_alias(user):
                sharing.append(user)
            elif user is node:
                if value is not node.args[0]:
                    return False
            elif user > node or not _allocates(user):
                return False
    return True
