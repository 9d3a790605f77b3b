"""Copies a value where sharing its memory would let an in-place op spoil it."""

from __future__ import annotations

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands
from autopar.ir.records import Placed, carried_on, input_of, placed, timing_of
from autopar.ir.traits import is_collective, is_reduction, is_slice, is_view, traits
from autopar.layout import Partial
from autopar.rank import collectives


def copy_aliases(graph: ShardedGraph) -> ShardedGraph:
    """Make the few in-place ops safe: reductions, totals, writes of state, and the optimizer.

    Expects reshards. Afterwards what a reduction or the optimizer may overwrite has no other reader, and neither
    a result nor a state's next value shares memory with an input or a bucket, nor a result with what is stepped.
    """
    updates = graph.calls(ops.update)
    stepped = {owner_of(value) for update in updates for value in update.args[1]}
    for node in list(graph.ops()):
        values = operands(node)
        if node.op == "output":
            results, gradients, written = graph.outputs
            results, written = ([_lasting(graph, value, stepped) for value in values] for values in (results, written))
            node.args = ((_distinct(graph, results), [_exclusive(graph, grad) for grad in gradients], written),)
        elif node.target is ops.write:
            node.update_arg(1, _lasting(graph, values[1], set()))
        elif node.target is ops.update:
            node.update_arg(2, fx.map_arg(node.args[2], lambda grad: _exclusive(graph, grad)))
        elif node.target is ops.accumulate and len(values) > 1:
            node.update_arg(0, _lasting(graph, values[0], set()))
        elif is_reduction(node) or (
            node.target is ops.accumulate and isinstance(placed(node).layout[carried_on(node)], Partial)
        ):
            node.update_arg(0, _exclusive(graph, values[0]))
    return graph


def owner_of(value: fx.Node) -> fx.Node:
    """The op or input whose memory the value may share."""
    return _sharing(value)[-1]


def _sharing(value: fx.Node) -> list[fx.Node]:
    """The value, what it is a view of, and so on to the op that owns the memory."""
    chain = [value]
    while is_view(value) or traits(value).aliases or is_slice(value):
        value = operands(value)[0]
        chain.append(value)
    return chain


def _exclusive(graph: ShardedGraph, value: fx.Node) -> fx.Node:
    chain = _sharing(value)
    # The norm is taken before the optimizer runs.
    readers = ([user for user in link.users if user.target is not collectives.sum_of_squares] for link in chain)
    is_ours = chain[-1].op == "call_function" or (
        chain[-1].op == "placeholder" and input_of(chain[-1]).role == "gradient"
    )
    alone = all(len(users) == 1 for users in readers) and is_ours
    # What is made once serves every microbatch, and these ops hand on a tensor that they do not own.
    alone &= timing_of(chain[-1]).repeats == timing_of(value).repeats and not traits(chain[-1]).borrows
    return value if alone else copy_after(graph, value)


def _lasting(graph: ShardedGraph, value: fx.Node, stepped: set[fx.Node]) -> fx.Node:
    owner = owner_of(value)
    safe = owner.op == "call_function" and not is_reduction(owner) and owner not in stepped
    safe &= not traits(owner).borrows
    return value if safe else copy_after(graph, value)


def _distinct(graph: ShardedGraph, results: list[fx.Node]) -> list[fx.Node]:
    """Two equal results are computed once, but the user may go on to change one of them."""
    owners = [owner_of(value) for value in results]
    return [copy_after(graph, value) if owners[i] in owners[:i] else value for i, value in enumerate(results)]


def copy_after(graph: ShardedGraph, value: fx.Node) -> fx.Node:
    timing = timing_of(value).awaited() if is_collective(value) else timing_of(value)
    with graph.fx.inserting_after(value if value.op != "placeholder" else graph.placeholders[-1]):
        return graph.add_beside(
            value, torch.ops.aten.clone.default, (value,), timing, Placed.alike(placed(value).layout)
        )
