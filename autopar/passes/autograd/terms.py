"""What stays with one rank when a step ends: its term of a gradient, or its part of a result."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, shape_of
from autopar.ir.records import (
    Marked,
    Placed,
    Timing,
    amend,
    attach,
    input_of,
    marked,
    origin_of,
    placed,
    resharded,
    timing_of,
    type_of,
)
from autopar.ir.traits import is_collective
from autopar.layout import DATA_AXIS, Layout, Partial, Placement
from autopar.layout.layout import with_placement
from autopar.layout.mesh import axis_size, batch_axes


def keep_results(graph: ShardedGraph) -> ShardedGraph:
    """Leave a wrapped module's results on the stage that makes them, to be sent only if they are used.

    Expects stages. Afterwards the runtime holds such a result as it holds a gradient.
    """
    for mark in graph.outputs[0] if graph.own_batch else ():
        spec = marked(mark).spec
        if spec and None in spec.dims and all(shape_of(mark)):
            attach(mark, Timing(timing_of(operands(mark)[0]).stage))
    return graph


def share_gradients(graph: ShardedGraph) -> ShardedGraph:
    """Give a wrapped module DDP's meaning: gradients are the data ranks' mean, and buffers are the first one's.

    Expects layouts with nothing cut on the data axis, by ZeRO either. Afterwards those values are partial sums there,
    so that `insert_reshards` reduces them as it does any other:
        like(g: [8, 16], w)   becomes   like(share(g, 2): [8, 16] sum@dp, w)
    """
    if not graph.own_batch or axis_size(graph.mesh, DATA_AXIS) == 1:
        return graph
    axis = graph.mesh.names.index(DATA_AXIS)
    summed = sorted({axis, *graph.token_axes})
    for like in graph.calls(ops.like):
        is_gradient, state = like in graph.outputs[1], placed(ops.state_of(like)).layout
        # Sums on other axes then share the collective. Only where ZeRO scatters each microbatch's is time among them.
        last = len(state) if graph.strategy.zero > 1 else graph.time_axis
        own = placed(operands(like)[0]).layout if is_gradient else state
        given = tuple(each if each == Partial() and at < last else state[at] for at, each in enumerate(own))
        given = with_placement(given, axis, None)
        if is_gradient:  # Also where tokens are cut, so that the collective is the same whatever the batches are.
            _make_terms(graph, like, given, [at for at in summed if given[at] is None])
        else:
            _relabel(graph, like, ops.share, (0,), given, with_placement(given, axis, Partial()))
        amend(operands(like)[0], Marked, purpose=input_of(ops.state_of(like)).name)
    return graph


def defer_reductions(graph: ShardedGraph) -> ShardedGraph:
    """While gradients accumulate, let each rank keep its own terms. From ZeRO's stage 2 on they would not fit.

    Expects ZeRO's layouts. Afterwards no reduction on `dp` or `cp` is left for the gradients in `graph.deferred`.
    """
    if not (graph.ending and graph.ending.defers and graph.strategy.zero < 2):
        return graph
    deferred = {}
    for name, like in zip(graph.gradient_names, graph.outputs[1]):
        given, state = placed(operands(like)[0]).layout, placed(ops.state_of(like)).layout
        axes = [axis for axis in batch_axes(graph.mesh) if state[axis] is None]
        if any(given[axis] == Partial() for axis in axes):
            if others := [axis for axis in axes if given[axis] != Partial()]:
                _make_terms(graph, like, _with_all(given, others, None), others)
            terms = _with_all(given, axes, Partial())
            _relabel(graph, like, ops.part, (), terms, _with_all(terms, axes, None))
            deferred[name] = graph.stored(like)
            amend(like, Placed, layout=state, needs=(state, state))
    graph.deferred = deferred
    return graph


def _make_terms(graph: ShardedGraph, like: fx.Node, given: Layout, axes: list[int]) -> None:
    """Make a gradient that is whole on these axes a partial sum there: the mean of the ranks' values."""
    ranks = math.prod(graph.mesh.shape[axis] for axis in axes)
    _relabel(graph, like, ops.share, (ranks,), given, _with_all(given, axes, Partial()))


def _with_all(layout: Layout, axes: list[int], placement: Placement) -> Layout:
    return tuple(placement if axis in axes else each for axis, each in enumerate(layout))


def _relabel(graph: ShardedGraph, like: fx.Node, op: Any, args: tuple[Any, ...], given: Layout, made: Layout) -> None:
    """Put `op` before a `like`, as early as it can run, so that its operand is soon freed."""
    value = operands(like)[0]
    origin = replace(origin_of(value), again=False) if value.op != "placeholder" else origin_of(like)
    with graph.fx.inserting_before(max(value, graph.placeholders[-1]).next):
        like.update_arg(0, graph.add_beside(value, op, (value, *args), origin, Placed(made, (given,))))


def data_traffic(graph: ShardedGraph) -> dict[bool, list[object]]:
    """What the data ranks of a wrapped module must agree on, before and after the pause: their shared collectives."""
    found: dict[bool, list[object]] = {False: [], True: [graph.gradient_names, [*graph.deferred]]}
    axis = graph.mesh.names.index(DATA_AXIS)
    mesh = slice(graph.time_axis)  # Each has its own loops.
    for node in filter(is_collective, graph.fx.nodes):
        steps = resharded(node).members or [resharded(node).step]
        if axis in steps[0].axes:
            sent = [
                (_carried(value), step.before[mesh], step.after[mesh]) for value, step in zip(operands(node), steps)
            ]
            times = graph.microbatches if timing_of(node).repeats and not timing_of(node).last else 1
            found[graph.pauses and timing_of(node).part == "after"].append((steps[0].kind, sent, times))
    if not graph.pauses:
        found[False] += found[True]
    return found


def _carried(value: fx.Node) -> tuple[object, ...]:
    """Whose weight, gradient or buffer a message is."""
    dtype = type_of(value).dtype
    while value.target is not ops.share and value.all_input_nodes:
        if value.target is ops.unpack:
            value = operands(operands(operands(value)[0])[0])[value.args[1]]  # type: ignore[index]
        else:
            value = operands(value)[0]
    return input_of(value).name if value.op == "placeholder" else marked(value).purpose, shape_of(value), dtype
