"""Proves that the plan holds together before any rank runs it. A failure here is a bug in a pass."""

from __future__ import annotations

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph, operands, shape_of
from autopar.layout import Cut, Pending


def check(graph: ShardedGraph) -> ShardedGraph:
    """Every operand has the layout that its op needs, and every collective is awaited once, before any use.

    All ranks run this one sequence, so their collectives match in order and no cycle of waits can form. They match
    in size because the members of a group differ only on its axes, where the operand is pending or cut as one.
    """
    seen: set[fx.Node] = set()
    for node in graph.fx.nodes:
        assert seen.issuperset(node.all_input_nodes), f"{node} runs before one of its operands"
        seen.add(node)
        for value, need in zip(operands(node), node.meta.get("needs", ())):
            assert value.meta["layout"] == need, f"{node} needs {value} as {need}, not {value.meta['layout']}"
        for value in operands(node) if ops.is_sink(node) else ():
            assert not any(isinstance(each, Pending) for each in value.meta["layout"]), f"{value} is never reduced"
        for cut in node.meta.get("layout") or ():
            if isinstance(cut, Cut):
                assert cut.owners.size == shape_of(node)[cut.dim], f"the cut of {node} does not cover its dim"
        if ops.is_collective(node):
            assert [user.target for user in node.users] == [ops.wait], f"{node} is not awaited exactly once"
        for step in node.meta.get("steps") or filter(None, [node.meta.get("step")]):
            kinds = {step.before[axis] for axis in step.axes}
            assert len(kinds) == 1, f"{node} spans axes on which its operand differs"
    return graph
