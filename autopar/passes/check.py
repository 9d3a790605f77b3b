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
            if ops.is_sink(node):
                assert not any(isinstance(placement, Pending) for placement in need), f"{value} is never reduced"
        for cut in node.meta.get("layout") or ():
            if isinstance(cut, Cut):
                assert cut.owners.size == shape_of(node)[cut.dim], f"the cut of {node} does not cover its dim"
        if ops.is_collective(node):
            assert [user.target for user in node.users] == [ops.wait], f"{node} is not awaited exactly once"
        if ops.is_all_reduce(node) or node.target is ops.reduce_bucket:
            for value in operands(node):
                kinds = {value.meta["layout"][axis] for axis in node.meta["step"].axes}
                assert len(kinds) == 1 and isinstance(kinds.pop(), Pending), f"{value} is not one pending reduction"
    return graph
