"""The graph as completion reads it: each op with its facts and its neighbours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, producer, result_types
from autopar.ir.records import Choice, Marked, find
from autopar.ir.traits import is_view, traits
from autopar.layout import Placement
from autopar.layout.sizes import example
from autopar.rules.facts import Facts
from autopar.rules.lookup import Rulebook

Choices = Mapping[fx.Node, Choice]

LATENCY = 2**14
"""What one more collective costs, as the elements that could be sent in the same time.

Costs count elements, not bytes, so that a plan does not change with the dtype, and no sum waits for a cast to less
precision.
"""


class Edge(NamedTuple):
    """A result of one op as an operand of another."""

    source: fx.Node
    result: int
    user: fx.Node
    operand: int


class Sites:
    def __init__(self, graph: ShardedGraph, rulebook: Rulebook) -> None:
        self.graph, self.time_axis = graph, graph.time_axis
        self.nodes = [node for node in graph.ops() if not traits(node).sink]
        self.settled = [node for node in self.nodes if _is_settled(node)]
        """Those whose choice a spec, an earlier compile or a state may fix."""
        self.facts: dict[fx.Node, Facts] = {node: rulebook(node) for node in self.nodes}
        self.inputs: dict[fx.Node, list[Edge]] = {}
        self.uses: dict[fx.Node, list[Edge]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            self.inputs[node] = [Edge(*producer(value), node, index) for index, value in enumerate(operands(node))]
            for edge in self.inputs[node]:
                self.uses[edge.source].append(edge)

    def made(self, node: fx.Node, result: int, choices: Choices) -> Placement:
        return self.facts[node].placements(choices.get(node))[1][result]

    def given(self, edge: Edge, choices: Choices) -> Placement:
        return self.made(edge.source, edge.result, choices)

    def wanted(self, edge: Edge, choices: Choices) -> Placement:
        return self.facts[edge.user].placements(choices.get(edge.user))[0][edge.operand]

    def cost(self, node: fx.Node, result: int) -> int:
        """Of one collective on a result. A gradient's shares a bucket, and so its latency, with others."""
        value = result_types(node)[result]
        return 0 if value is None else example(value.numel()) + (0 if self._is_gradient(node, result) else LATENCY)

    def _is_gradient(self, node: fx.Node, result: int) -> bool:
        users = [edge.user for edge in self.uses[node] if edge.result == result]
        return len(users) == 1 and (
            users[0].target is ops.like or (is_view(users[0]) and self._is_gradient(users[0], 0))
        )


def _is_settled(node: fx.Node) -> bool:
    return find(node, Marked) is not None or node.op == "placeholder" or node.target in (ops.mark, ops.like)
