"""Computes, while tracing, the values that depend on no input."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir.graph import ShardedGraph


def is_constant(value: fx.Node, but: Collection[fx.Node] = ()) -> bool:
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
    needed = _ancestors(values)
    if needed is None:
        return None
    known: dict[fx.Node, Any] = {}
    with torch_private.no_modes():
        for node in sorted(needed):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs) if callable(node.target) else graph.constants[node.target]
    return fx.map_arg(values, known.__getitem__)


def counted_dim(index: fx.Node, size: int, graph: ShardedGraph) -> int | None:
    """If `index` is `arange(size)` laid along one of its dims: that dim, counted from the back as -1, -2, ..."""
    shape = index.meta["val"].shape
    if size < 2 or size not in shape or shape.numel() != size:
        return None
    value: Tensor | None = evaluate(index, graph)
    with torch_private.no_modes():
        counts = value is not None and torch.equal(value.flatten(), torch.arange(size).to(value))
    return list(shape).index(size) - len(shape) if counts else None
