"""Proves that the plan holds together before any rank runs it. A failure here is a bug in a pass."""

from __future__ import annotations

import itertools

import networkx as nx
import torch
from torch import Tensor, fx

from autopar.ir import ops
from autopar.ir.bodies import ends_microbatches
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, shape_of, varies
from autopar.ir.records import (
    KeepPartial,
    Loop,
    Placed,
    choices_of,
    find,
    placed,
    require,
    resharded,
    timing_of,
    val_of,
)
from autopar.ir.timetable import BETWEEN, Action, Timetable
from autopar.ir.traits import is_collective, is_slice, traits
from autopar.layout import Cut, GroupCut, Partial, Placement
from autopar.passes.pipeline.transfers import is_remote, sent_operands


def check_plan(graph: ShardedGraph) -> ShardedGraph:
    """Prove that every operand has the layout that its op needs, and that each collective is awaited before any use.

    Expects the finished graph. Afterwards it is unchanged, and can be emitted.

    All ranks run this one sequence, so their collectives match in order and no cycle of waits can form. They match
    in size because the members of a group differ only on its axes, where the operand is partial or cut as one.
    Only in the loop do stages go their own ways, and so its timetable is checked too.
    """
    seen: set[fx.Node] = set()
    has_loops, has_stages = bool(graph.time_axes), graph.pipeline_size > 1
    for node in graph.fx.nodes:
        assert seen.issuperset(node.all_input_nodes), f"{node} runs before one of its operands"
        seen.add(node)
        _check_layouts(node)
        if has_loops:
            _check_loops(graph, node)
        if is_collective(node):
            assert [user.target for user in node.users] == [ops.wait], f"{node} is not awaited exactly once"
            for step in resharded(node).members or [resharded(node).step]:
                olds = (step.before[axis] for axis in step.axes)
                kinds = {old.dim if isinstance(old, Cut) else old for old in olds}
                assert len(kinds) == 1, f"{node} spans axes on which its operand differs"
        for value in sent_operands(node) if has_stages else ():
            assert not is_remote(graph, value, node), f"{node} is not on the stage of {value}"
    if graph.timetable:
        check_timetable(graph.timetable)
    for node in graph.shorter.nodes if graph.shorter else ():
        _check_layouts(node)
    return graph


def _check_layouts(node: fx.Node) -> None:
    values, record = operands(node), require(node, Placed)
    assert bool(record.layout) == isinstance(val_of(node), Tensor), f"{node} has a layout only if it is a value"
    for cut in record.layout:
        if isinstance(cut, Cut):
            assert not cut.owners.size - shape_of(node)[cut.dim], f"the cut of {node} does not cover its dim"
    if (kind := traits(node)).sink or kind.any_layout:
        for value in values if kind.sink else ():
            assert not any(map(_is_partial, placed(value).layout)), f"{value} is never reduced"
        return
    assert len(record.needs) == len(values), f"{node} does not say what it needs of each operand"
    for value, need in zip(values, record.needs):
        assert placed(value).layout == need, f"{node} needs {value} as {need}, not {placed(value).layout}"
        for axis, placement in enumerate(need):
            assert not _is_partial(placement) or _takes_terms(node, axis), (
                f"{node} asks for {value} as a partial sum, but has no choice that passes one on"
            )


def _check_loops(graph: ShardedGraph, node: fx.Node) -> None:
    loops = timing_of(node).loops
    if loops and loops[0] not in (*timing_of(node.prev).loops, find(node.prev, Loop)):
        raise AssertionError(f"{node} stands apart from the body of its loop")
    for axis in graph.time_axes:
        assert axis in [loop.axis for loop in loops] or not varies(node, axis), f"{node} is cut in time, but in no loop"
    if is_slice(node) and (axis := resharded(node).step.axes[0]) in graph.time_axes:
        assert axis == loops[0].axis, f"{node} takes its part for an outer loop"
    for value in node.all_input_nodes:
        inner = timing_of(value).loop
        if ends_microbatches(graph, value) and timing_of(node).repeats:
            assert timing_of(value).part == "sweep" != timing_of(node).part, f"{node} waits for its own loop's total"
        if inner and inner.axis > graph.time_axis:
            assert timing_of(value).piece == timing_of(node).piece, f"the loop of {value} spans two pieces"
        leaves = inner and inner not in loops and not timing_of(value).last
        assert not leaves or node.target is ops.total, f"{value} leaves its loop, and not as a total"


def _is_partial(placement: Placement) -> bool:
    return isinstance(placement, Partial) or (isinstance(placement, GroupCut) and placement.partial)


def _takes_terms(node: fx.Node, axis: int) -> bool:
    """Whether the op may run on each rank's term of a sum: its rule says so, or it only moves or copies values."""
    if traits(node).own or node.target is torch.ops.aten.clone.default:
        return True
    choices = choices_of(node)
    return bool(choices) and isinstance(choices[axis], KeepPartial)


def check_timetable(timetable: Timetable) -> None:
    """No cycle of waits can form, even if a send blocks until it is received: the two are one node here.

    So is the part between the sweep and the rest, in which any rank may wait for any other.
    """
    waits = nx.DiGraph()
    assert len({events.count(BETWEEN) for events in timetable.events}) == 1, "not all ranks leave the loop for totals"
    for events in timetable.events:
        steps = [(event.action, event.to) for event in events if event.kind != "sent"]
        waits.add_edges_from(itertools.pairwise(steps))
    sent, received = ([e[1:] for row in timetable.events for e in row if e.kind == kind] for kind in ("send", "recv"))
    assert sorted(sent) == sorted(received), "a message is not received exactly once"
    for action, piece in sent:
        assert piece is not None
        nx.add_path(waits, [(action, None), (action, piece), (Action(piece, action.microbatch), None)])
    assert nx.is_directed_acyclic_graph(waits), f"the stages wait for each other: {nx.find_cycle(waits)}"
