"""Where an axis cuts experts, it cuts their rows too, and the rows travel."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import ROUTED
from autopar.ir.nodes import operands
from autopar.ir.records import FactorCut, PairCut
from autopar.layout import Cut, Owners
from autopar.layout.sizes import example
from autopar.passes.sharding.cuts import AxisPlan
from autopar.passes.sharding.factors import Factor, FactorClasses
from autopar.passes.sharding.sites import Sites
from autopar.rules.experts import EXPERTS, ROWS


def cut_experts(graph: ShardedGraph, sites: Sites, classes: FactorClasses, plans: Sequence[AxisPlan]) -> None:
    """Give each routed op a `PairCut` on the axes that cut its experts, or those of an op with the same ids.

    An axis that has not cut the rows does so now. That cut spreads like any other, so an axis of the experts' own
    divides the rest of the model's work as `dp` does.
    """
    layers: dict[tuple[fx.Node, int], list[fx.Node]] = defaultdict(list)
    for node in sorted(node for op in ROUTED for node in graph.calls(op)):
        layers[operands(node)[-1], sites.facts[node].sizes[EXPERTS]].append(node)
    for plan in plans if layers else ():
        for nodes in layers.values():
            held = {node: found for node in nodes if (found := _experts_cut(sites, plan, node))}
            if not held:
                continue
            first = next(iter(held))
            rows = next(filter(None, (_rows_cut(plan, node) for node in nodes)), None)
            if rows is None:
                others = [cut for other in plans if (cut := _rows_cut(other, first))]
                rows = _deal_within(classes.factor(first, ROWS), others, plan.ranks)
            for node in nodes:
                if node in held or not plan.choices.get(node) or _rows_cut(plan, node):
                    experts, reason = held.get(node, held[first])
                    plan.insist(node, PairCut(ROWS, rows, FactorCut(EXPERTS, experts)), reason)
        plan.finish()


def _experts_cut(sites: Sites, plan: AxisPlan, node: fx.Node) -> tuple[Owners, str] | None:
    """How the op's weights come, or how their gradient is wanted; and the spec that this is from."""
    facts, choices = sites.facts[node], plan.choices
    sides = [(sites.given(edge, choices), facts.operands[edge.operand], edge.source) for edge in sites.inputs[node]]
    sides += [(sites.wanted(edge, choices), facts.results[0], edge.user) for edge in sites.uses[node]]
    for cut, dims, neighbour in sides:
        if isinstance(cut, Cut) and dims[cut.dim] == (EXPERTS,):
            return cut.owners, plan.reasons.get(neighbour, "the experts' cut")
    return None


def _rows_cut(plan: AxisPlan, node: fx.Node) -> Owners | None:
    choice = plan.choices.get(node)
    return choice.owners if isinstance(choice, FactorCut) and choice.factor == ROWS else None


def _deal_within(rows: Factor, others: Sequence[Owners], ranks: int) -> Owners:
    """Split each share that the other axes leave: by samples if every rank gets one, or else by positions."""
    leaves, options = rows.leaves(), []
    for at, leaf in enumerate(leaves):
        outer, inner = (math.prod(each.size for each in side) for side in (leaves[:at], leaves[at + 1 :]))
        cuts = [Owners.of([(0, leaf.size)]), *filter(None, (cut.factor(outer, inner) for cut in others))]
        finest = max(cuts, key=lambda cut: len(cut.runs) * example(cut.repeat))
        fewest = min((example(length) for _, length in finest.runs), default=0)
        options.append((min(fewest, ranks), finest, outer, inner))
    _, finest, outer, inner = max(options, key=lambda option: option[0])
    runs = (run for _, length in finest.runs for run in Owners.deal(length, [ranks])[0].runs)
    return Owners.of(runs, finest.repeat).embed(outer, inner)
