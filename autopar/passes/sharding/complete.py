"""Completion: from a few specs to a choice for every op on every mesh axis."""

from __future__ import annotations

import functools

import torch

from autopar.errors import PlanError
from autopar.ir.graph import ShardedGraph
from autopar.ir.records import Completed, attach, input_of, origin_of, type_of
from autopar.layout import SEQUENCE_AXIS
from autopar.passes.sharding.cuts import AxisPlan
from autopar.passes.sharding.experts import cut_experts
from autopar.passes.sharding.factors import FactorClasses
from autopar.passes.sharding.keys import cut_keys
from autopar.passes.sharding.lower import lower
from autopar.passes.sharding.samples import cut_samples
from autopar.passes.sharding.sequence import Sequences
from autopar.passes.sharding.settle import settle
from autopar.passes.sharding.sites import Sites
from autopar.rules.lookup import Rulebook

aten = torch.ops.aten

_MOST_ROUNDS = 20
_FUSED_IN_PARTS = (aten._log_softmax.default, aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
"""A loss's backward then needs only the logits and two numbers for each row, and no zeros to scatter into."""


def complete_cuts(graph: ShardedGraph) -> ShardedGraph:
    """Decide, for each op and axis, whether it is cut on a factor, passes a partial sum on, or runs whole.

    Expects specs on some placeholders and marks. Afterwards every op has `choices`, and ops that need more than a
    local call on a cut factor have been lowered. No choice can make a result wrong: a reshard joins any two.
    """
    rulebook = Rulebook()
    if graph.strategy.inductor:
        lower(graph, [node for node in graph.ops() if node.target in _FUSED_IN_PARTS and type_of(node).numel() > 1])
    for _ in range(_MOST_ROUNDS):
        sites = Sites(graph, rulebook)
        classes = FactorClasses(sites)
        cut_samples(graph, sites, classes)
        mesh = graph.axes
        if sequences := Sequences(graph, sites, classes) if SEQUENCE_AXIS in mesh.names else None:
            sequences.cut_batch()
        plans = [AxisPlan(sites, classes, sequences, mesh, axis) for axis in range(len(mesh.names))]
        real = [plan for plan, size in zip(plans, mesh.shape) if size > 1]
        cut_experts(graph, sites, classes, real)
        wanted = {node for plan in real for node in plan.to_lower()}
        if not wanted:
            break
        # An op with no rule stops cuts and hides factors, so the others are judged again once those are decomposed.
        wanted = {node for node in wanted if sites.facts[node].fallback} or wanted
        lower(graph, [node for node in sites.nodes if node in wanted])
    else:
        raise PlanError("a lowering keeps producing ops that need lowering", at=origin_of(next(iter(wanted))).source)
    if sequences and (on_cp := plans[mesh.names.index(SEQUENCE_AXIS)]) in real:
        on_cp.fixed.update(cut_keys(graph, sites, [plan.choices if plan in real else {} for plan in plans]))
    for plan in plans:
        settle(sites, plan.choices, plan.fixed)
    shared = functools.cache(Completed)
    by_axis = [plan.choices if plan in real else {} for plan in plans]
    for node in sites.nodes:
        choices = tuple([each.get(node) for each in by_axis])
        reasons = [plan.reasons.get(node) if plan.choices.get(node) else None for plan in plans[: graph.time_axis]]
        attach(node, shared(choices, tuple(reasons)))
    graph.input_layouts = {
        input_of(node): tuple(sites.made(node, 0, plan.choices) for plan in plans[: graph.time_axis])
        for node in graph.placeholders
    }
    return graph
