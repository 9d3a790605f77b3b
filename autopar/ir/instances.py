"""From a graph whose sizes are symbols to the graph of one call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from autopar.ir.graph import ShardedGraph, ancestors
from autopar.ir.records import map_records
from autopar.layout.sizes import Values
from autopar.layout.substitution import Substitution


def substitute(graph: ShardedGraph, substitution: Substitution) -> None:
    for node in graph.fx.nodes:
        if (args := substitution(node.args)) is not node.args:
            node.args = args
        if node.kwargs:
            node.kwargs = substitution(node.kwargs)
        map_records(node, substitution)
    graph.input_layouts = substitution(graph.input_layouts)


def instance(graph: ShardedGraph, values: Values) -> ShardedGraph:
    """A copy with one call's sizes, at any point between the passes."""
    made = dataclasses.replace(graph.copy(), sizes=None)
    substitute(made, Substitution.at(values))
    return made


def answer(
    graph: ShardedGraph, nodes: Sequence[fx.Node], question: Callable[..., Hashable], *sizes: Any, says: str
) -> Any:
    """`question(graph, nodes, *sizes)`, which may compute the nodes, as they follow from constants and sizes alone.

    With symbols it is asked of the example. If it finds anything, later sizes must give the same answer.
    """
    if graph.sizes is None:
        return question(graph, nodes, *sizes)
    needed = sorted(ancestors(nodes))
    if (key := (question, _spelling(needed, nodes), repr(sizes))) in graph.sizes.answers:
        return graph.sizes.answers[key]
    part, copies = dataclasses.replace(graph, fx=fx.Graph()), dict[fx.Node, fx.Node]()
    for node in needed:
        copies[node] = part.fx.node_copy(node, copies.__getitem__)
    part.fx.output([copies[node] for node in nodes])

    @functools.lru_cache(maxsize=2)  # The guards are checked for the trace, and again for each of its plans.
    def ask(values: Values) -> Hashable:
        made = instance(part, values)
        return question(made, made.output.args[0], *Substitution.at(values)(sizes))

    if (expected := ask(graph.sizes.examples)) is not None:
        graph.sizes.assume(f"{says} ({len(graph.sizes.guards.found)})", lambda values: ask(values) == expected)
    graph.sizes.answers[key] = expected
    return expected


def _spelling(needed: Sequence[fx.Node], results: Sequence[fx.Node]) -> Hashable:
    """Equal for parts of a graph that compute the same, as each layer's copy of a mask does."""
    numbers = {node: f"%{number}" for number, node in enumerate(needed)}
    inputs = [node for node in needed if node.op == "placeholder"]
    calls = [(node.target, repr(fx.map_arg((node.args, node.kwargs), numbers.get))) for node in needed]
    return *inputs, *calls, *map(numbers.get, results)
