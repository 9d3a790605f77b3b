"""Writes a program as a folder of Python source and values that trains under torchrun, with torch alone."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopar.errors import some
from autopar.export.describe import Exportable, describe, plain_groups
from autopar.export.refusals import check_exportable
from autopar.export.sources import driver_sources, plan_source, rank_sources
from autopar.export.values import gather_values
from autopar.ir.graph import ShardedGraph
from autopar.passes.emit import emit
from autopar.rank.standalone.folder import CONSTANTS_FILE, OPTIMIZER_FILE, STATE_FILE, WEIGHTS_FILE, write_values
from autopar.rank.writing import check_free, replacing_together
from autopar.runtime.checkpoint.agreement import agreed, calling
from autopar.runtime.executors import Executor
from autopar.trace.source import warn

__all__ = ["Exportable", "export"]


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
    sources = {**driver_sources(), "plan.py": plan_source(description)}
    names = [*sources, WEIGHTS_FILE, STATE_FILE, CONSTANTS_FILE, *([OPTIMIZER_FILE] if groups else [])]
    executor = connect()
    writes = executor.receives(0)
    with calling(executor, "export", folder) as path:
        agreed(executor, "export", lambda: check_free(path, names, "export") if writes else None)
        values, missing = gather_values(step, executor, start(), description.saved, groups)
        agreed(executor, "export", lambda: _write(path, graph, sources, values) if writes else None)
    if writes and missing:
        problem = f"the code is exported, but tensors of the meta device have no values yet: {some(missing)}"
        warn(problem, fix="train.py --weights FILE with a state dict that has them, or give parallelize a startup")
    if writes and graph.strategy.inductor:
        warn("the exported code is uncompiled: inductor=True does not apply to it", fix="Strategy(inductor=False)")
    if writes and graph.strategy.cuda_graphs:
        problem = "the exported code is not captured: cuda_graphs=True does not apply to it"
        warn(problem, fix="Strategy(cuda_graphs=False)")


def _write(folder: Path, graph: ShardedGraph, sources: dict[str, str], values: dict[str, Any]) -> None:
    with replacing_together(folder, "export") as draft:
        for name, text in sources.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text, encoding="utf-8")
        (draft / "ranks").mkdir()
        for rank in range(graph.mesh.size):
            # Not through the plan, which would keep the graphs of all ranks alive.
            for name, text in rank_sources(emit(graph, rank), rank):
                (draft / "ranks" / name).write_text(text, encoding="utf-8")
        constants = {name: tensor.to("cpu", copy=True) for name, tensor in graph.constants.items()}
        write_values(draft, {**values, CONSTANTS_FILE: constants})
