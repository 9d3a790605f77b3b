"""What the top of the page says, and a notebook too: the strategy, and the estimate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autopar.ir.graph import ShardedGraph
from autopar.ir.records import origin_of, type_of
from autopar.ir.units import duration, size
from autopar.passes.driver import CompiledStep
from autopar.report import experts
from autopar.report.attention import ways_of
from autopar.report.explain import machines, state_bytes, zero_text
from autopar.report.fallbacks import fallback_groups
from autopar.report.fit import fit_of
from autopar.report.sweep import awaited_totals, sweep_text


def summary_data(plan_of: Callable[[int], CompiledStep]) -> dict[str, Any]:
    plan = plan_of(0)
    graph = plan.graph
    note = f"Time, memory and traffic are predictions for the worst rank, on {machines(graph)}."
    mixtures = experts.described(graph)
    fallbacks = [
        f"{op} at {source} has no rule, so every rank gathers {size(sum(sizes))} and runs it whole."
        for (op, source), sizes in fallback_groups(graph).items()
    ]
    return {
        "mesh": " × ".join(f"{name}={count}" for name, count in zip(graph.mesh.names, graph.mesh.shape)),
        "facts": _facts(graph),
        "figures": _figures(plan),
        "note": " ".join(filter(None, [note, sweep_text(graph)])),
        "experts": " ".join([*(f"{line}." for line in mixtures), experts.ASSUMPTION]) if mixtures else None,
        "warnings": [*fallbacks, *experts.warnings(graph)],
    }


def _figures(plan: CompiledStep) -> list[dict[str, Any]]:
    estimate, (total, held) = plan.estimate, state_bytes(plan.graph)
    shares = {"compute": estimate.compute_seconds, "links": estimate.exposed_seconds, "bubble": estimate.bubble_seconds}
    links = {"within hosts": estimate.within_hosts_seconds, "between": estimate.between_hosts_seconds}
    if not estimate.within_hosts_seconds:
        links = {"between hosts": estimate.between_hosts_seconds}
    fit = fit_of(plan.graph, estimate.peak_bytes)
    return [
        {
            "title": "Predicted step",
            "value": duration(estimate.step_seconds),
            "detail": ", ".join(f"{part / estimate.step_seconds:.0%} {name}" for name, part in shares.items() if part),
        },
        {
            "title": "Predicted peak memory",
            "value": size(estimate.peak_bytes),
            "detail": f"{fit.verdict}: {fit.share}",
            "alarm": fit.is_over,
            "isPeak": True,
        },
        {
            "title": "Predicted traffic",
            "value": size(estimate.comm_bytes),
            "detail": ", ".join(f"{duration(busy)} {where}" for where, busy in links.items() if busy),
        },
        {"title": "Weights and buffers", "value": size(total), "detail": f"the largest shard is {size(held)}"},
    ]


def _facts(graph: ShardedGraph) -> list[str]:
    strategy, ranks = graph.strategy, graph.mesh.size
    parameters = sum(type_of(node).numel() for node in graph.parameter_nodes)
    kind = "independent microbatches" if strategy.independent_microbatches else "microbatches"
    facts = {
        f"{ranks} rank{'s' if ranks > 1 else ''}": True,
        f"{_rounded(parameters)} parameters": True,
        "layouts by the planner": strategy.auto,
        zero_text(graph): strategy.zero,
        f"{graph.microbatches} {kind}": graph.microbatches > 1,
        "all forwards first": awaited_totals(graph),
        f"schedule {strategy.schedule}": graph.pipeline_size > 1,
        **{f"logits in {each.trips} blocks": True for each in graph.logit_blocks},
        **dict.fromkeys(ways_of(graph), True),
        **{each.cut: True for each in experts.mixtures(graph)},
        "recompute": any(origin_of(node).again for node in graph.fx.nodes),
        f"{graph.replicas} decentralized replicas": strategy.sync,
    }
    return [text for text, holds in facts.items() if holds]


def _rounded(count: int) -> str:
    for unit, name in ((10**9, "billion"), (10**6, "million")):
        if count >= unit:
            return f"{count / unit:.3g} {name}"
    return f"{count:,}"
