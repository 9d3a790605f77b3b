"""The layers that the planner may have recomputed."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from autopar.ir.graph import ShardedGraph
from autopar.ir.layers import layer_of
from autopar.ir.records import attach, origin_of
from autopar.ir.strategy import CHEAP
from autopar.ir.traits import is_view

Unit = tuple[str, ...]
"""The modules that make one region."""
CHEAP_OPS: Unit = (CHEAP,)
"""Comes before any module, since it repeats no product."""


class Units:
    """The outermost numbered modules, such as "model.layers.3", or else the model's children, in order of use."""

    def __init__(self, graph: ShardedGraph, modules: Container[str] | None = None) -> None:
        """With `modules`, only those that a pattern could name."""
        origins = [origin_of(node) for node in graph.ops() if node.op == "call_function" and not is_view(node)]
        forward = [origin for origin in origins if origin.phase == "forward" and origin.module and not origin.region]
        is_numbered = any(layer_of(origin.module) for origin in forward)
        inside: dict[str, set[str]] = defaultdict(set)
        for origin in forward:
            numbered = layer_of(origin.module)
            if numbered or not is_numbered:
                inside[numbered or origin.module.partition(".")[0]].add(origin.module)
        # A module with no children, such as a Linear, keeps only its input, so a flat stack is taken in runs.
        is_flat = all(modules == {name} for name, modules in inside.items())
        names, length = list(inside), max(2, math.isqrt(len(inside))) if is_flat else 1
        self.all: list[Unit] = [tuple(names[start : start + length]) for start in range(0, len(names), length)]
        if modules is not None:
            self.all = [unit for unit in self.all if not is_flat and unit[0] in modules]
        self.index = _index_among(self.all)


def with_recompute(graph: ShardedGraph, units: Sequence[Unit]) -> ShardedGraph:
    """A traced graph in which these are regions too."""
    return mark_recompute(graph.copy(), units) if units else graph


def mark_recompute(graph: ShardedGraph, units: Sequence[Unit]) -> ShardedGraph:
    """The same in place, at any point before `insert_recompute`."""
    if not units:
        return graph
    index = _index_among([unit for unit in units if unit is not CHEAP_OPS])
    graph.strategy = replace(graph.strategy, recompute=tuple(name for unit in units for name in unit))
    taken = max(origin_of(node).region for node in graph.fx.nodes)
    for node in graph.fx.nodes:
        origin = origin_of(node)
        if not origin.region and (number := index(origin.module)) is not None:
            attach(node, replace(origin, region=taken + 1 + number))
    return graph


def _index_among(units: Sequence[Unit]) -> Callable[[str], int | None]:
    """Finds the unit that a module is in."""
    numbers = {name: number for number, unit in enumerate(units) for name in unit}

    @functools.cache
    def index(module: str) -> int | None:
        while module and module not in numbers:
            module = module.rpartition(".")[0]
        return numbers.get(module)

    return index
