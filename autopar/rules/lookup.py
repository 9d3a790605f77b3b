"""Finds the facts of a graph's nodes."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from autopar import torch_private
from autopar.ir import ops
from autopar.ir.nodes import operands, result_types
from autopar.ir.records import attach, find, val_of
from autopar.ir.traits import op_traits
from autopar.rules.facts import Facts
from autopar.rules.pointwise import pointwise
from autopar.rules.rule import RULES, Call, Rule, dims, notation


class Rulebook:
    """The facts of each node. Calls that look alike, as in repeated layers, share theirs."""

    def __init__(self) -> None:
        self._known: dict[Any, Facts] = {}

    def __call__(self, node: fx.Node) -> Facts:
        facts = find(node, Facts)
        if facts is None:
            shown = fx.map_arg((node.args, node.kwargs), lambda value: _shape_and_dtype(val_of(value)))
            target = node.target if node.op == "call_function" else None
            key = (target, repr(shown), *map(_shape_and_dtype, result_types(node)))
            if key not in self._known:
                self._known[key] = _facts(node)
            attach(node, facts := self._known[key])
        return facts


def rule_for(op: Any) -> Any:
    if op in RULES:
        return RULES[op]
    if op_traits(op).pointwise:
        return pointwise
    return None


def _facts(node: fx.Node) -> Facts:
    call = _call(node)
    if node.op == "get_attr":  # Every rank holds a constant whole, and slices it.
        return Facts(_all_whole(call), call)
    if node.op != "call_function" or node.target in (ops.mark, ops.like):
        names = dims(len(call.result))
        return Facts(Rule(notation([names] * len(call.inputs), [names]), sizes=dict(zip(names, call.result))), call)
    function = rule_for(node.target)
    rule = function(call) if function else None
    if rule is not None:
        return Facts(rule, call)
    return Facts(_all_whole(call), call, fallback=True)


def _all_whole(call: Call) -> Rule:
    def entry(tensor: Tensor | None) -> list[str]:
        return ["_"] * getattr(tensor, "ndim", 0)

    return Rule(notation(map(entry, call.inputs), map(entry, call.outputs)))


def _call(node: fx.Node) -> Call:
    if torch_private.schema(node.target) is None:
        return Call(node.target, {}, [val_of(value) for value in operands(node)], result_types(node))
    values = fx.map_arg(torch_private.flat_arguments(node.target, node.args, node.kwargs), val_of)
    arguments, inputs = {}, []
    for argument, value in zip(torch_private.arguments(node.target), values):
        arguments[argument.name] = value
        if "Tensor" in str(argument.type):
            inputs += [item if isinstance(item, Tensor) else None for item in _items(value)]
    return Call(node.target, arguments, inputs, result_types(node))


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _shape_and_dtype(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tuple(tensor.shape), tensor.dtype)
