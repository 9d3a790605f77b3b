"""Computes, while tracing, the values that depend on no input."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.instances import answer
from autopar.ir.records import type_of

Recipe = Callable[[Callable[[Tensor], Tensor]], Any]
"""Computes values, given a way to read the user's tensors."""

aten = torch.ops.aten
_ARANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_KEEP_ORDER = (aten.reshape.default, aten.unsqueeze.default, aten.alias.default, aten.slice.Tensor)
"""If they keep all elements."""


def is_constant(value: Any, but: Collection[fx.Node] = ()) -> bool:
    """Whether it depends on no input `but` these."""
    return _ancestors(value, but) is not None


def _ancestors(values: Any, but: Collection[fx.Node] = ()) -> set[fx.Node] | None:
    """These nodes and all that they are made from, or None if that includes an input."""
    needed: set[fx.Node] = set()
    waiting: list[fx.Node] = []
    fx.map_arg(values, waiting.append)
    while waiting:
        node = waiting.pop()
        if node.op == "placeholder" and node not in but:
            return None
        if node not in needed:
            needed.add(node)
            waiting += node.all_input_nodes
    return needed


def evaluate(values: Any, graph: ShardedGraph) -> Any | None:
    """`values` with a real tensor for each node, or None if one depends on an input."""
    if _ancestors(values) is None:
        return None
    with torch_private.no_modes():
        return recipe(values, graph, {})(lambda tensor: tensor)


def recipe(values: Any, graph: ShardedGraph, inputs: Mapping[fx.Node, Tensor]) -> Recipe:
    """Expects values that depend on these inputs alone. It stays valid when the graph changes."""
    steps = [(node, node.target, node.args, node.kwargs) for node in sorted(_ancestors(values, inputs) or ())]
    given = {node: inputs[node] for node, *_ in steps if node in inputs}
    fixed = {node: graph.constants[str(target)] for node, target, *_ in steps if node.op == "get_attr"}

    def compute(read: Callable[[Tensor], Tensor]) -> Any:
        known: dict[fx.Node, Any] = fixed | {node: read(tensor) for node, tensor in given.items()}
        for node, target, args, kwargs in steps:
            if callable(target):
                known[node] = target(*fx.map_arg(args, known.__getitem__), **fx.map_arg(kwargs, known.__getitem__))
        return fx.map_arg(values, known.__getitem__)

    return compute


def counted_dim(index: fx.Node, size: int, graph: ShardedGraph) -> int | None:
    """If `index` is `arange(size)` laid along one of its dims: that dim, counted from the back as -1, -2, ..."""
    shape = type_of(index).shape
    if size < 2 or size not in shape or math.prod(shape) != size or not is_constant(index):
        return None
    counts = _is_arange(index) or answer(graph, [index], _counts, size, says="an index counts through its dim")
    return list(shape).index(size) - len(shape) if counts else None


def _is_arange(node: fx.Node) -> bool:
    """Whether its ops alone show that it counts from 0. That needs no guard, which an export could not check."""
    if type_of(node).dtype != torch.int64:
        return False
    if node.target in _ARANGES:
        return node.target is aten.arange.default or bool(node.args[0] == 0 and node.args[2:] in ((), (1,)))
    if node.target not in _KEEP_ORDER and not (node.target is aten.add.Tensor and node.args[1] == 0):
        return False
    source = node.all_input_nodes[0]
    return math.prod(type_of(source).shape) == math.prod(type_of(node).shape) and _is_arange(source)


def _counts(graph: ShardedGraph, nodes: Sequence[fx.Node], size: int) -> bool | None:
    value: Any = evaluate(nodes[0], graph)
    with torch_private.no_modes():
        return torch.equal(value.flatten(), torch.arange(size).to(value)) or None
