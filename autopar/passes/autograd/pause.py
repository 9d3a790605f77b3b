"""Parts a step into what runs when it is called, and what runs when autograd comes back to it."""

from __future__ import annotations

import operator

from torch import fx

from autopar.ir import ops
from autopar.ir.bodies import inner_bodies
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, descendants, operands
from autopar.ir.records import NO_VALUE, Origin, Timing, amend, origin_of, timing_of, type_of
from autopar.passes.schedule.aliases import copy_after, owner_of


def split_at_pause(graph: ShardedGraph) -> ShardedGraph:
    """Put forward into the part "before" and backward into "after", so that no bucket or wait spans the two.

    Expects copies for aliases. Afterwards backward reads no memory that forward overwrites or hands to the user.
    """
    if not graph.pauses:
        return graph
    late, (results, _, written) = descendants(graph.inputs("incoming")), graph.outputs
    ends = [node for node in (*results, *written, *graph.calls(ops.write)) if node not in late]
    # A loop cannot span the pause.
    loops = [body for axis in graph.time_axes[1:] for body in inner_bodies(graph, axis) if late.isdisjoint(body)]
    early = ancestors([*ends, *(user for body in loops for node in body for user in node.users)])
    for node in graph.fx.nodes:
        origin = origin_of(node)
        if node.target is operator.getitem:
            is_early = operands(node)[0] in early
        else:  # Such as a statistic that only backward reads: what forward computes on one device stays there.
            is_early = origin.phase == "forward" and not origin.again and node not in late
            is_early = is_early and early.issuperset(node.all_input_nodes) and node.target is not ops.reshard
        if node in early or is_early or node.op == "placeholder":
            early.add(node)
        elif node.op != "output":
            amend(node, Timing, part="after")
    _protect(graph, [node for node in ends if node.target is not ops.write], early)
    graph.sort_pieces()
    return graph


def _protect(graph: ShardedGraph, handed: list[fx.Node], early: set[fx.Node]) -> None:
    """The next call may overwrite a buffer, and the user a result, before backward has read it.

    The user may also refill a mask or labels, of which one device keeps only what forward has made of them.
    """
    later = [node for node in graph.fx.nodes if node not in early and node.op != "output"]
    kept = {owner_of(value) for node in later for value in node.all_input_nodes if value in early}
    for value in dict.fromkeys(handed):
        if owner_of(value) in kept:
            graph.output.replace_input_with(value, copy_after(graph, value))
    whole_numbers = [node for node in graph.inputs("batch") if not type_of(node).dtype.is_floating_point]
    for state in dict.fromkeys([*(write.args[0] for write in graph.calls(ops.write)), *whole_numbers]):
        if state in kept:
            old = copy_after(graph, state)
            for user in [user for user in state.users if user is not old and user.target is not ops.write]:
                user.replace_input_with(state, old)


def insert_pause(graph: ShardedGraph) -> ShardedGraph:
    """Stop the ranks between the two parts.

    Expects waits. Afterwards nothing is in flight at the `pause`, so a step that never goes on can be dropped.
    """
    if graph.pauses:
        first = next((node for node in graph.fx.nodes if timing_of(node).part == "after"), graph.output)
        with graph.fx.inserting_before(first):
            graph.add(ops.pause, (), None, Origin(origin_of(graph.output).source), Timing(), NO_VALUE)
    return graph
