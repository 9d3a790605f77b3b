"""Makes the loops of a step explicit: the one over microbatches, and any within it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from torch import fx

from autopar.ir import ops
from autopar.ir.bodies import inner_bodies
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors
from autopar.ir.records import NO_VALUE, Loop, Origin, Timing, amend, timing_of
from autopar.ir.timetable import OUTSIDE_LOOP


def insert_loops(graph: ShardedGraph) -> ShardedGraph:
    """Put a `loop` op before each body, and make the body one run of ops.

    Expects totals in place of collectives on the time axes, and pieces. Afterwards each op's timing names the innermost
    loop that it is in. On a time axis after the microbatches', each connected region that is cut gets a loop:
        total(accumulate(sum(slice@block(x))))   becomes   loop: accumulate(sum(slice@block(x)));  total(...)
    """
    numbers = itertools.count()
    for axis in graph.time_axes:
        bodies = _microbatch_body(graph) if axis == graph.time_axis else _connected_bodies(graph, axis)
        for body in bodies:
            timing = timing_of(body[0]) if axis > graph.time_axis else Timing()
            loop = Loop(axis, graph.axes.shape[axis], next(numbers), timing.loop)
            with graph.fx.inserting_before(body[0]):
                graph.add(ops.loop, (loop.trips,), None, Origin(), timing, NO_VALUE, loop)
            for node in body:
                amend(node, Timing, loop=loop)
            _resume_after_sweep(graph, loop, body)
    return graph


def _microbatch_body(graph: ShardedGraph) -> list[list[fx.Node]]:
    body = [node for node in graph.fx.nodes if timing_of(node).part not in OUTSIDE_LOOP]
    return [body] if body else []


def _resume_after_sweep(graph: ShardedGraph, loop: Loop, body: list[fx.Node]) -> None:
    """It stays one loop, so that a microbatch's values and messages may go from its sweep to its other pieces."""
    if loop.axis == graph.time_axis and timing_of(body[0]).part == "sweep":
        with graph.fx.inserting_before(next(node for node in body if timing_of(node).part != "sweep")):
            graph.add(ops.loop, (loop.trips,), None, Origin(), Timing(part="between"), NO_VALUE, loop)


def _connected_bodies(graph: ShardedGraph, axis: int) -> list[list[fx.Node]]:
    """Also reorders the graph, so that nothing else stands between the ops of a body."""
    bodies = inner_bodies(graph, axis)
    units = {node: body for body in bodies for node in body}
    for body in bodies:
        _close_up(body, units)
    return sorted(bodies)


def _close_up(body: list[fx.Node], units: dict[fx.Node, list[fx.Node]]) -> None:
    """The body goes behind the last value that it needs, and is followed by what needs its totals."""
    first, own = body[0], set(body)
    given = [value for node in body for value in node.all_input_nodes if value not in own]
    last = max([first, *(node for value in given for node in units.get(value, [value]))])
    later = ancestors(body, lambda node: [each for each in (*node.users, *units.get(node, ())) if each <= last])
    assert later.isdisjoint(given), "the body of a loop needs one of its own totals"
    for node in [node for node in _between(first, last) if node not in later]:
        first.prepend(node)
    for earlier, node in itertools.pairwise(body):
        if earlier.next is not node:
            earlier.append(node)


def _between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    """Without the first."""
    while first is not last:
        yield (first := first.next)
