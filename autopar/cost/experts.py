"""What routed ops and their rows' travel cost, if all experts get equally many rows."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from autopar.cost.compute import Load
from autopar.cost.messages import start_flight, takes_pieces
from autopar.cost.tape import ACTIVATIONS, Flight, TapeValue
from autopar.cost.walk import Walk, handles
from autopar.ir.cluster import Cluster
from autopar.ir.emitted import Collective
from autopar.ir.records import require, type_of
from autopar.ir.types import tensor_type
from autopar.rank import routing
from autopar.rank.kernels import experts

_CALLS_TO_SORT = 10
_PASSES_TO_SORT = 24
_CALLS_FOR_AN_EXPERT = 2.5
"""Its product and the views for it."""


def calls_for_experts(weights: Tensor, cluster: Cluster) -> float:
    """Of a product with these weights, or their gradient, if it takes the experts in turn. 0 if it is one kernel."""
    is_one = cluster.asynchronous and experts.suits_one_kernel(weights.dtype, weights.shape)
    return 0 if is_one else _CALLS_FOR_AN_EXPERT * len(weights)


def _orders(walk: Walk, node: fx.Node, count: int) -> TapeValue:
    """So many permutations of the rows, in pairs of one that is sorted for and its inverse."""
    val = type_of(node)
    walk.spend(Load(_CALLS_TO_SORT * count / 2, _PASSES_TO_SORT * val.nbytes * count / 2))
    return TapeValue(walk.allocate(walk.rank.measure(node, val) * count, ACTIVATIONS), val)


@handles(experts.Sorting)
def _sorting(walk: Walk, node: fx.Node) -> TapeValue:
    walk.read(node.args[0])
    return _orders(walk, node, 2)


@handles(routing.route)
def _route(walk: Walk, node: fx.Node) -> Flight:
    walk.read(node.args[1])
    made = _orders(walk, node, 2 if takes_pieces(walk, node) else 4)
    return start_flight(walk, node, require(node, Collective).bytes, made, [made.block])


@handles(experts.sort_rows, experts.unsort_rows, experts.grouped_rows, experts.grouped_sum)
def _moved(walk: Walk, node: fx.Node) -> TapeValue:
    values = [walk.read(each) for each in node.all_input_nodes]
    walk.spend(Load(1, 2 * max(values[0].tensor.nbytes, type_of(node).nbytes)))
    return walk.new(node, type_of(node), ACTIVATIONS)


@handles(routing.dispatch, routing.combine)
def _travel(walk: Walk, node: Any) -> Flight:
    """The rows are put in order before they go, and again when they have come. Pieces spare the experts' end that."""
    source, val = node.args[1], type_of(node)
    _, way = walk.read(source), walk.read(node.args[3])
    in_pieces, goes_there = takes_pieces(walk, node), node.target is routing.dispatch
    rows = type_of(source).shape[0] * (node.args[4] if len(node.args) > 4 else 1)
    if in_pieces and not goes_there:
        sent = walk.dense(source)
    else:
        sent = walk.copy(node, tensor_type((rows, *val.shape[1:]), val.dtype), ACTIVATIONS)
    out = walk.new(node, val, ACTIVATIONS)
    size, held = max(sent.block.size, out.block.size), [sent.block, out.block, way.block]
    merged = None if in_pieces and goes_there else [(val, out.block.size)]
    return start_flight(walk, node, size, out, held, lingers=[out.block], merged=merged)


@handles(routing.rows_of)
def _rows_of(walk: Walk, node: fx.Node) -> None:
    walk.read(node.args[0])


@handles(experts.grouped_mm, experts.grouped_outer)
def _grouped(walk: Walk, node: Any) -> TapeValue:
    a, b, _ = (walk.read(each).tensor for each in node.args)
    val = type_of(node)
    weights = b if node.target is experts.grouped_mm else val
    calls = calls_for_experts(weights, walk.rank.cluster)
    moved, flops = a.nbytes + b.nbytes + val.nbytes, 2 * a.numel() * val.shape[-1]
    walk.spend(Load(calls or 1, moved, flops, a.dtype, kernels=len(weights) if calls else 1))
    return walk.read(node.kwargs["out"]) if "out" in node.kwargs else walk.new(node, val, ACTIVATIONS)
