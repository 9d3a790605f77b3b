"""The plan as a short text, with repeated layers folded."""

from __future__ import annotations

import os
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from autopar.cost.estimate import estimate, stage_ranks
from autopar.ir.emitted import Collective
from autopar.ir.graph import LogitBlocks, ShardedGraph
from autopar.ir.layers import folded
from autopar.ir.nodes import shard_bytes
from autopar.ir.rank_program import RankProgram
from autopar.ir.records import type_of
from autopar.ir.units import duration, size
from autopar.report import experts
from autopar.report.attention import attention_lines
from autopar.report.fallbacks import fallback_groups
from autopar.report.fit import fit_of
from autopar.report.folding import collective_groups, label, tensor_groups, tensor_table
from autopar.report.pipeline import bubble, stage_loads, timeline
from autopar.report.sweep import awaited_totals, sweep_text

_WIDTH = 116
_MOST_LISTED_LINES = 3


def explain(graph: ShardedGraph, rank_program: Callable[[int], RankProgram]) -> str:
    total, held = state_bytes(graph)
    zero = f", {zero_text(graph)}" if graph.strategy.zero else ""
    head = f"Mesh {graph.mesh}{zero}. Weights and buffers: {size(total)}, of which the largest shard is {size(held)}."
    ends = dict.fromkeys(stage_ranks(graph)[at] for at in (0, -1))
    calls = [line for rank in ends for line in ["", *_collectives(rank, rank_program(rank).collectives)]]
    head += f"\n{_prediction(graph, rank_program)}"
    if graph.strategy.inductor:
        head += "\nInductor compiles each rank's compute at its first call. The prediction is for uncompiled ops."
    plan = [*_replicas(graph), *_tensors(graph), *_pipeline(graph)]
    plan += [*textwrap.wrap(sweep_text(graph) or "", _WIDTH), *attention_lines(graph), *_experts(graph)]
    plan += [line for each in graph.logit_blocks for line in ["", *textwrap.wrap(_logits(each), _WIDTH)]]
    return "\n".join([head, "", *plan, *calls, *_fallbacks(graph)])


def _experts(graph: ShardedGraph) -> list[str]:
    if not (lines := experts.described(graph)):
        return []
    notes = (line for note in (experts.ASSUMPTION, *experts.warnings(graph)) for line in _wrapped(note))
    return ["", "Experts:", *(line for text in lines for line in _wrapped(text, "      ")), *notes]


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent=indent)


def _logits(blocks: LogitBlocks) -> str:
    where = f"{os.path.basename(blocks.origin.source)} {blocks.origin.module}".strip()
    rows = -(-blocks.tokens // blocks.trips)
    text = f"The logits at {where}, {blocks.tokens:,} tokens by {blocks.classes:,} classes on a rank, run in"
    text += f" {blocks.trips} blocks of about {rows:,} tokens."
    if blocks.times > 1:
        text += f" They are computed {blocks.times} times, since no one loop can hold both forward and backward."
    return text + (" They also exist whole, as a result or an op needs that." if blocks.also_whole else "")


def state_bytes(graph: ShardedGraph) -> tuple[int, int]:
    """The size of all weights and buffers, and of the largest shard of them."""
    states = graph.inputs("state")
    origins = [graph.mesh.coordinates(rank) for rank in stage_ranks(graph)]
    held = max(sum(shard_bytes(node, graph.stored(node), at) for node in states) for at in origins)
    return sum(type_of(node).nbytes for node in states), held


def zero_text(graph: ShardedGraph) -> str:
    group = graph.strategy.zero_group
    return f"ZeRO stage {graph.strategy.zero}{f' in groups of {group}' if group else ''}"


def machines(graph: ShardedGraph) -> str:
    """What the estimate is for."""
    cluster = graph.strategy.machines
    return f'the cluster "{cluster.name}" ({cluster.devices_per_host} per host)'


def _prediction(graph: ShardedGraph, rank_program: Callable[[int], RankProgram]) -> str:
    found = estimate(graph, rank_program)
    figures = f"{duration(found.step_seconds)} a step, {size(found.peak_bytes)} at peak, {size(found.comm_bytes)} sent"
    fit, largest = fit_of(graph, found.peak_bytes), max(found.memory, key=found.memory.__getitem__)
    verdict = f"It {fit.verdict}: the peak is {fit.share}."
    if fit.verdict != "fits":
        verdict += f" Its largest part is {largest}, with {size(found.memory[largest])}."
    return f"Predicted on {machines(graph)}, for the worst rank: {figures}.\n{verdict}"


def _replicas(graph: ShardedGraph) -> list[str]:
    if graph.strategy.sync is None:
        return []
    what = f"Each of {graph.replicas} replicas takes this step with its own weights, on its own rows of the batch."
    return [what, f"They exchange weights by {graph.strategy.sync}.", ""]


def _pipeline(graph: ShardedGraph) -> list[str]:
    count, timetable = graph.microbatches, graph.timetable
    kind = "independent microbatches" if graph.strategy.independent_microbatches else "microbatches"
    parts = f"{count} {kind}" if count > 1 else "the whole batch at once"
    if timetable is None or graph.pipeline_size == 1:
        return ["", f"The batch runs as {parts}, one after another."] if count > 1 else []
    rows = [[*load.cells(graph).values()] for load in stage_loads(graph)]
    return [
        "",
        f'Pipeline of {len(rows)} stage{"s" if len(rows) > 1 else ""}, schedule "{graph.strategy.schedule}", {parts}.'
        f" By its arithmetic, the bubble is {bubble(timetable):.0%}.",
        *_table(("stage", "load", "weights", "microbatches held", "modules"), rows),
        "",
        *(f"  pp={index:<2} {line}" for index, line in enumerate(timeline(timetable, _WIDTH - 8))),
        f"  {'S sweep, ' if awaited_totals(graph) else ''}F forward, B backward, W gradients of weights, . waiting"
        + ("; lower case: a rank's second stage" if len(rows) > graph.pipeline_size else ""),
    ]


def _tensors(graph: ShardedGraph) -> list[str]:
    groups = tensor_groups(graph)
    header, rows = tensor_table(graph, groups)
    lines = [line.rstrip() for line in _table(header, rows)] if rows else []
    uncut: dict[str, list[str]] = defaultdict(list)
    for group in (group for group in groups if group.is_whole):
        uncut[folded(group.names[0])] += group.names
    if uncut:
        count = sum(map(len, uncut.values()))
        lines += _listing(f"Whole, as no cut reaches them ({count}):", [label(names) for names in uncut.values()])
    return lines


def _listing(title: str, items: list[str]) -> list[str]:
    lines = [title]
    for index, item in enumerate(items):
        if len(lines[-1]) + len(item) + 2 > _WIDTH:
            if len(lines) == _MOST_LISTED_LINES:
                return [*lines, f"  and {len(items) - index} more"]
            lines.append(" ")
        lines[-1] += f" {item}{',' if index < len(items) - 1 else ''}"
    return lines


def _collectives(rank: int, collectives: Sequence[Collective]) -> list[str]:
    if not collectives:
        return ["No collectives."]
    rows: list[Sequence[str]] = []
    for group in collective_groups(collectives):
        where = f"{os.path.basename(group.source)} {group.module}".strip()
        rows.append((group.phase, f"{len(group.records)} x {group.kind}@{group.axes}", group.sizes, where))
        rows.append(("", f"  {group.reason}"))
    total = size(sum(record.bytes for record in collectives))
    return [f"Collectives of rank {rank} in one step: {len(collectives)}, {total}", *_table(None, rows)]


def _fallbacks(graph: ShardedGraph) -> list[str]:
    rows = [
        (f"{len(sizes)} x {op}", f"gathers {size(sum(sizes))}", source)
        for (op, source), sizes in fallback_groups(graph).items()
    ]
    if not rows:
        return ["", "No fallbacks: every op next to a cut has a rule."]
    return ["", "Fallbacks, which have no rule and so run whole on every rank:", *_table(None, rows)]


def _table(header: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> list[str]:
    """Aligned columns. The last cell of a row may run on."""
    table = [*([header] if header else []), *rows]
    widths = [max(len(row[at]) for row in table if at < len(row) - 1) for at in range(max(map(len, table)) - 1)]
    return ["  " + "  ".join([*(cell.ljust(width) for cell, width in zip(row[:-1], widths)), row[-1]]) for row in table]
