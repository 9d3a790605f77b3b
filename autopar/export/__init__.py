"""Writes a program as a folder of Python source and values that trains under torchrun, with torch alone."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopar.errors import some
from autopar.export.describe import Exportable, GeneralStep, describe, plain_groups
from autopar.export.prologue import prologue_constants, prologue_source
from autopar.export.refusals import check_exportable
from autopar.export.sizing import limited_to, sizing_source
from autopar.export.sources import driver_sources, plan_source, rank_sources
from autopar.export.values import gather_values
from autopar.ir.graph import ShardedGraph
from autopar.layout.sizes import TooSpecific, Values
from autopar.passes.emit import emit
from autopar.rank.standalone.folder import (
    CONSTANTS_FILE,
    OPTIMIZER_FILE,
    PROLOGUE_FILE,
    STATE_FILE,
    WEIGHTS_FILE,
    Description,
    write_values,
)
from autopar.rank.writing import check_free, replacing_together
from autopar.runtime.checkpoint.agreement import agreed, calling
from autopar.runtime.executors import Executor
from autopar.trace.source import warn

__all__ = ["Exportable", "GeneralStep", "export"]


def export(
    folder: str | os.PathLike[str],
    step: Exportable,
    connect: Callable[[], Executor],
    start: Callable[[], dict[str, Any]],
) -> None:
    """In a launched job every rank calls this, and rank 0 writes.

    `start` gives the tensors their first values if it can, and returns the state that is in no tensor.
    """
    check_exportable(step)
    graph, description = step.graph, describe(step)
    groups = plain_groups(step.optimizer) if step.optimizer else []
    names = [
        *driver_sources(),
        "plan.py",
        *([PROLOGUE_FILE] if step.traced.prologue else []),
        WEIGHTS_FILE,
        STATE_FILE,
        CONSTANTS_FILE,
        *([OPTIMIZER_FILE] if groups else []),
    ]
    executor = connect()
    writes = executor.receives(0)
    with calling(executor, "export", folder) as path:
        agreed(executor, "export", lambda: check_free(path, names, "export") if writes else None)
        values, missing = gather_values(step, executor, start(), description.saved, groups)
        limit, *_ = agreed(executor, "export", lambda: _write(path, step, description, values) if writes else None)
    if writes and limit:
        warn(f"the exported code takes only {limit}", fix="pad the batches to such sizes")
    if writes and missing:
        problem = f"the code is exported, but tensors of the meta device have no values yet: {some(missing)}"
        warn(problem, fix="train.py --weights FILE with a state dict that has them, or give parallelize a startup")
    if writes and graph.strategy.inductor:
        warn("the exported code is uncompiled: inductor=True does not apply to it", fix="Strategy(inductor=False)")
    if writes and graph.strategy.cuda_graphs:
        problem = "the exported code is not captured: cuda_graphs=True does not apply to it"
        warn(problem, fix="Strategy(cuda_graphs=False)")


def _write(folder: Path, step: Exportable, description: Description, values: dict[str, Any]) -> str | None:
    """Returns which sizes the code takes, and why, if they are fewer than the program's compile serves."""
    with replacing_together(folder, "export") as draft:
        (draft / "ranks").mkdir()
        template = None
        if step.general and _write_with_symbols(draft, step.general, step.values):
            template = step.general.template
            sizing, limit = sizing_source(step.general, description), limited_to(step.general)
        else:
            _write_ranks(draft, step.graph)
            sizing, limit = "", step.general and "the latest call's sizes, as its code with symbols needs autopar"
        sources = {**driver_sources(), "plan.py": plan_source(description, sizing, bool(step.traced.prologue))}
        if step.traced.prologue:
            sources[PROLOGUE_FILE] = prologue_source(step, template)
        for name, text in sources.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text, encoding="utf-8")
        constants = {**step.graph.constants, **prologue_constants(step)}
        constants = {name: tensor.to("cpu", copy=True) for name, tensor in constants.items()}
        write_values(draft, {**values, CONSTANTS_FILE: constants})
    return limit


def _write_with_symbols(draft: Path, general: GeneralStep, latest: Values) -> bool:
    """Returns whether the code of all ranks holds for the latest call."""
    sizes = general.template.sizes
    try:
        with sizes.for_a_rank():
            _write_ranks(draft, general.graph)
    except TooSpecific:
        return False
    return sizes.rank_guards.broken_by(latest) is None


def _write_ranks(draft: Path, graph: ShardedGraph) -> None:
    for rank in range(graph.mesh.size):
        # Not through the plan, which would keep the graphs of all ranks alive.
        for name, text in rank_sources(emit(graph, rank), rank):
            (draft / "ranks" / name).write_text(text, encoding="utf-8")
