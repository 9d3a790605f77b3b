"""Foresees, with no mesh and no cuts, how much of forward microbatches would have to run twice."""

from __future__ import annotations

from torch import fx

from autopar.cost.work import elements, product_flops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, descendants
from autopar.ir.records import origin_of
from autopar.planner.groups import Groups
from autopar.rules.facts import Dims


def swept_share(graph: ShardedGraph, groups: Groups) -> float:
    """The part of forward's arithmetic that leads to a value of the whole batch, which a sample's gradient needs."""
    if graph.strategy.independent_microbatches:
        return 0
    sites, weighted = groups.sites, descendants(graph.parameter_nodes)
    rows = {
        node: name
        for node, options in groups.options.items()
        for group, name in reversed(options.items())
        if groups.all[group].has_rows and node in weighted
    }
    """The factor that microbatches would cut of each op."""

    def has_rows(node: fx.Node, dims: Dims) -> bool:
        windows = sites.facts[node].rule.windows
        return any(windows.get(name, (name,))[0] == rows.get(node) for dim in dims for name in dim)

    awaited = ancestors(ancestors(graph.outputs[1]) & rows.keys())
    ends = [
        edge.source
        for node in awaited & sites.inputs.keys()
        for edge in sites.inputs[node]
        if edge.source in rows
        and not (
            has_rows(edge.source, sites.facts[edge.source].results[edge.result])
            and has_rows(node, sites.facts[node].operands[edge.operand])
        )
    ]
    ends += [node for node in awaited & rows.keys() if rows[node] in sites.facts[node].rule.lowered]
    forward = {node: product_flops(node) + elements(node) for node in rows if origin_of(node).phase == "forward"}
    return sum(forward[node] for node in ancestors(ends) & forward.keys()) / max(1, sum(forward.values()))
