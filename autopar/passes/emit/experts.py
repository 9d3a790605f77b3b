"""The emitters of routed ops, and of what takes their rows to the experts and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from autopar.ir import onednn, ops
from autopar.ir.emitted import Emitted
from autopar.ir.kernels import own
from autopar.ir.nodes import operands
from autopar.ir.records import amend
from autopar.ir.traits import is_collective
from autopar.ir.types import example_type
from autopar.passes.emit.compute import compute, local_call
from autopar.passes.emit.emitter import Emitter, emits
from autopar.passes.emit.messages import start
from autopar.rank import routing
from autopar.rank.kernels import experts

_ON_ONE_RANK: dict[Any, Any] = {ops.route: experts.Sorting, ops.dispatch: experts.sort_rows}
_ON_ONE_RANK[ops.combine] = experts.unsort_rows
_BETWEEN_RANKS: dict[Any, Any] = {ops.route: routing.route, ops.dispatch: routing.dispatch}
_BETWEEN_RANKS[ops.combine] = routing.combine
_GROUPED: dict[Any, Any] = {
    own.routed_mm.default: experts.grouped_mm,
    own.routed_outer.default: experts.grouped_outer,
    own.routed_rows.default: experts.grouped_rows,
    own.routed_sum.default: experts.grouped_sum,
}


@emits(*_ON_ONE_RANK)
def _move(step: Emitter, node: fx.Node, *args: Any) -> fx.Node:
    """The sizes in an all-to-all's record are those of experts that get equally many rows."""
    val = step.type(node)
    if not is_collective(node):
        return _new_memory(step.call(node, _ON_ONE_RANK[node.target], args, val))
    if node.target is ops.route:
        size = args[1].size * torch.int64.itemsize
    else:
        size = (val if node.target is ops.combine else step.type(operands(node)[0])).nbytes
        size *= args[2] if len(args) > 2 else 1
    return start(step, node, _BETWEEN_RANKS[node.target], args, val, size)


@emits(*_GROUPED)
def _grouped(step: Emitter, node: fx.Node, *args: Any) -> Any:
    if not step.routes or local_call(step, node).is_empty:
        return compute(step, node, *args)
    made = step.call(node, _GROUPED[node.target], args[: len(operands(node))], step.type(node))
    if made.target in (experts.grouped_mm, experts.grouped_outer):
        weights = example_type(step.type(operands(node)[1] if made.target is experts.grouped_mm else node))
        if rows := onednn.fewest_rows(weights.shape[1:], weights.dtype, step.graph.device):
            made.kwargs = {"onednn_from": rows}
    return _new_memory(made)


def _new_memory(made: fx.Node) -> fx.Node:
    amend(made, Emitted, owns_memory=True)
    return made
