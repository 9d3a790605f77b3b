"""Proves that the plan holds together before any rank runs it. A failure here is a bug in a pass."""

from __future__ import annotations

import itertools

import networkx as nx
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph, operands, shape_of
from autopar.ir.timetable import Action, Timetable
from autopar.layout import Cut, GroupCut, Pending
from autopar.passes.transfers import is_remote, sent_operands


def check(graph: ShardedGraph) -> ShardedGraph:
    """Every operand has the layout that its op needs, and every collective is awaited once, before any use.

    All ranks run this one sequence, so their collectives match in order and no cycle of waits can form. They match
    in size because the members of a group differ only on its axes, where the operand is pending or cut as one.
    Only in the loop do stages go their own ways, and so its timetable is checked too.
    """
    seen: set[fx.Node] = set()
    for node in graph.fx.nodes:
        assert seen.issuperset(node.all_input_nodes), f"{node} runs before one of its operands"
        seen.add(node)
        for value, need in zip(operands(node), node.meta.get("needs", ())):
            assert value.meta["layout"] == need, f"{node} needs {value} as {need}, not {value.meta['layout']}"
        for value in operands(node) if ops.is_sink(node) else ():
            for each in value.meta["layout"]:
                is_pending = isinstance(each, Pending) or (isinstance(each, GroupCut) and each.pending)
                assert not is_pending, f"{value} is never reduced"
        for cut in node.meta.get("layout") or ():
            if isinstance(cut, Cut):
                assert cut.owners.size == shape_of(node)[cut.dim], f"the cut of {node} does not cover its dim"
        if ops.is_collective(node):
            assert [user.target for user in node.users] == [ops.wait], f"{node} is not awaited exactly once"
        for step in node.meta.get("steps") or filter(None, [node.meta.get("step")]):
            kinds = {step.before[axis] for axis in step.axes}
            assert len(kinds) == 1, f"{node} spans axes on which its operand differs"
        for value in sent_operands(node) if graph.pipeline_size > 1 else ():
            assert not is_remote(graph, value, node), f"{node} is not on the stage of {value}"
    if graph.timetable:
        check_timetable(graph.timetable)
    return graph


def check_timetable(timetable: Timetable) -> None:
    """No cycle of waits can form, even if a send blocks until it is received: the two are one node here."""
    waits = nx.DiGraph()
    for events in timetable.events:
        steps = [(event.action, event.to) for event in events if event.kind != "sent"]
        waits.add_edges_from(itertools.pairwise(steps))
    sent, received = ([e[1:] for row in timetable.events for e in row if e.kind == kind] for kind in ("send", "recv"))
    assert sorted(sent) == sorted(received), "a message is not received exactly once"
    for action, piece in sent:
        assert piece is not None
        nx.add_path(waits, [(action, None), (action, piece), (Action(piece, action.microbatch), None)])
    assert nx.is_directed_acyclic_graph(waits), f"the stages wait for each other: {nx.find_cycle(waits)}"
