"""Why a step runs all its forwards first, and what that costs."""

from __future__ import annotations

import os

from torch import fx

from autopar.cost.work import work
from autopar.ir import ops
from autopar.ir.bodies import ends_microbatches
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, operands, shard_bytes
from autopar.ir.records import origin_of, placed, timing_of
from autopar.ir.units import size
from autopar.layout import Cut


def awaited_totals(graph: ShardedGraph) -> list[fx.Node]:
    """The sums and gathered rows that microbatches wait for."""
    needed = ancestors(node for node in graph.fx.nodes if timing_of(node).repeats)
    return [node for node in graph.calls(ops.total) if ends_microbatches(graph, node) and node in needed]


def run_twice(graph: ShardedGraph) -> set[fx.Node]:
    """The ops of the sweep that a later piece runs again."""
    if not (swept := [node for node in graph.fx.nodes if timing_of(node).part == "sweep"]):
        return set()
    later = (node for node in graph.fx.nodes if timing_of(node).part in ("forward", "backward", "weights"))
    calls = {(node.target, origin_of(node)) for node in later}
    return {node for node in swept if (node.target, origin_of(node)) in calls}


def sweep_text(graph: ShardedGraph) -> str | None:
    if not (totals := awaited_totals(graph)):
        return None
    has_rows = any(isinstance(placed(operands(node)[0]).layout[graph.time_axis], Cut) for node in totals)
    places = [*dict.fromkeys(f"{os.path.basename(o.source)} {o.module}".strip() for o in map(origin_of, totals))]
    more = f" and {len(places) - 1} more" if len(places) > 1 else ""
    kept = size(sum(shard_bytes(node, placed(node).layout) for node in totals))
    every = sum(work(node, graph) for node in graph.fx.nodes) or 1
    twice = sum(work(node, graph) for node in run_twice(graph))
    whole = sum(work(node, graph) for node in graph.fx.nodes if timing_of(node).part == "between")
    text = f"Each sample's gradient needs {'other samples' if has_rows else 'a total over the batch'}"
    text += f" ({places[0]}{more}), so a sweep first runs every microbatch's forward that far, for {kept} on a rank."
    if twice:
        text += f" Forward then runs again, which adds {twice / (every - twice):.0%} to the step's arithmetic."
    else:
        text += " Nothing is computed twice."
    return text + (f" {whole / every:.0%} of it runs on the whole batch at once." if whole >= every / 100 else "")
