"""What the ops that made a tensor of integers show about its elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from autopar.ir.nodes import named_arguments, operands, producer, shape_of
from autopar.ir.records import type_of
from autopar.ir.traits import is_view, traits

aten = torch.ops.aten

_GIVE_POSITIONS: dict[Any, int] = {aten.topk: 1, aten.sort: 1, aten.max: 1, aten.min: 1, aten.argmax: 0, aten.argmin: 0}
"""Which result of each holds positions along `dim`."""
_PICK_ELEMENTS = {aten.clone, aten.sort, aten.topk, aten.index, aten.index_select, aten.gather, aten.repeat}
"""The first result of each has only elements of its first operand."""


def bound(value: fx.Node) -> int | None:
    """What all elements are below, if none is negative either, as with a router's choices."""
    return _made_below(value) or _checked_below(value)


def _checked_below(value: fx.Node) -> int | None:
    """`scores.gather(1, ids)` fails for any other id, so the step need not allow for one."""
    while True:
        for user in value.users:
            if user.target is aten.gather.default and user.args[2] is value and (shape := shape_of(operands(user)[0])):
                return shape[named_arguments(user)["dim"]]
        if value.target is not aten.reshape.default:
            return None
        value = operands(value)[0]


def _made_below(value: fx.Node) -> int | None:
    while type_of(value).dtype in (torch.int64, torch.int32):
        node, result = producer(value)
        packet = getattr(node.target, "overloadpacket", None)
        if _GIVE_POSITIONS.get(packet) == result:
            dim, shape = named_arguments(node)["dim"], shape_of(operands(node)[0])
            return shape[dim] if shape and dim is not None else None
        if node.target in (aten.cat.default, aten.where.self):
            parts = [bound(part) for part in operands(node)[node.target is aten.where.self :]]
            return None if None in parts else max(filter(None, parts), default=None)
        if node.target is aten.remainder.Scalar:
            return _above(0, node.args[1], node.args[1])
        if node.target is aten.clamp.default and type(most := named_arguments(node)["max"]) is int:
            least = named_arguments(node)["min"]
            if least is None and (inner := bound(operands(node)[0])) is not None:
                return _above(0, most + 1, min(inner, most + 1))
            return _above(-1, least, most + 1) if most >= 0 else None
        keeps = (is_view(node) and node.target is not aten.view.dtype) or traits(node).cast
        if not (keeps or (packet in _PICK_ELEMENTS and not result)):
            return None
        value = operands(node)[0]
    return None


def is_below(value: fx.Node, count: int) -> bool:
    """Whether each element is certainly one of `range(count)`."""
    return (found := bound(value)) is not None and found <= count


def _above(limit: int, number: Any, result: Any) -> int | None:
    return result if type(number) is int and number > limit else None
