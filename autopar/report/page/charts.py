"""Memory over the step, and the pipeline's timeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from autopar.cost.tape import KINDS
from autopar.passes.driver import CompiledStep
from autopar.report.fit import fit_of
from autopar.report.pipeline import stage_loads


def memory_data(plan_of: Callable[[int], CompiledStep], ranks: Sequence[int]) -> dict[str, Any]:
    """A point is (seconds, phase, position in `modules`, the bytes of each kind)."""
    modules: dict[str, int] = {}

    def points(rank: int) -> list[tuple[Any, ...]]:
        return [
            (float(f"{at:.5g}"), phase, modules.setdefault(module, len(modules)), [memory[kind] for kind in KINDS])
            for at, memory, phase, module in plan_of(rank).memory_timeline(rank)
        ]

    fit = fit_of(plan_of(0).graph, plan_of(0).estimate.peak_bytes)
    return {
        "kinds": KINDS,
        "limit": fit.room,
        "limitName": "memory_limit" if fit.is_limited else "the device's memory",
        "ranks": [{"rank": rank, "points": points(rank)} for rank in ranks],
        "modules": list(modules),
    }


def pipeline_data(plan: CompiledStep) -> dict[str, Any] | None:
    """An action is (part, stage, microbatch, start, end), with times as shares of the whole."""
    graph, timetable = plan.graph, plan.graph.timetable
    if timetable is None or graph.pipeline_size == 1:
        return None
    length = timetable.length or 1
    return {
        "bubble": f"{plan.estimate.bubble_seconds / plan.estimate.step_seconds:.0%}",
        "lanes": [
            [
                (*action.piece, action.microbatch, *(round(time / length, 5) for time in timetable.spans[action]))
                for action in timetable.actions(coordinate)
            ]
            for coordinate in range(graph.pipeline_size)
        ],
        "stages": [load.cells(graph) for load in stage_loads(graph)],
    }
