"""Warnings about a compile whose result is right, but probably not what the user meant."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from autopar.ir.graph import ShardedGraph
from autopar.ir.records import input_of, placed, timing_of
from autopar.layout import Cut
from autopar.layout.mesh import DATA_AXIS, PIPELINE_AXIS, SEQUENCE_AXIS
from autopar.layout.sizes import example
from autopar.report import experts
from autopar.trace.marks import pin_of
from autopar.trace.source import warn


def warn_of_idle_axes(graph: ShardedGraph) -> None:
    if graph.microbatches > 1 and not any(timing_of(node).repeats for node in graph.fx.nodes):
        warn(
            "nothing is cut into microbatches, so the whole batch runs at once",
            why="the first tensor of the batch has no row for each sample, or the first op on it needs all rows",
        )
    elif graph.coupling:
        warn("most of the model runs on the whole batch at once, so microbatches save little", **graph.coupling)
    for axis, (name, size) in enumerate(zip(graph.mesh.names, graph.mesh.shape)):
        layouts = filter(None, (placed(node).layout for node in graph.fx.nodes))
        has_a_job = graph.strategy.auto or name == PIPELINE_AXIS or (name == DATA_AXIS and graph.has_own_rows)
        if size > 1 and not has_a_job and not any(layout[axis] for layout in layouts):
            fix = f'specs={{"*.up.weight": ("{name}", None)}} to cut a weight; an axis called "dp" cuts the batch'
            if name == SEQUENCE_AXIS:
                fix = 'say which dim of the batch is the sequence, as in specs={"x": (ap.ANY, "cp", None)}'
            warn(f'nothing is cut on the axis "{name}", so its {size} ranks all do the same work', fix=fix)


def warn_of_empty_ranks(graph: ShardedGraph) -> None:
    stages = [timing_of(node).stage for node in graph.placeholders if input_of(node) in graph.parameters]
    holders = {graph.coordinate_of(stage) for stage in stages if stage is not None}
    if holders and graph.gradient_names and (empty := set(range(graph.pipeline_size)) - holders):
        warn(
            f"the ranks at pp={min(empty)} store no weights, so the others hold more than their share",
            why="a weight stays on the stage that uses it first, and is sent to later ones",
            fix="ap.stage(module, index) to spread the modules",
        )


def warn_of_few_rows(graph: ShardedGraph) -> None:
    """For the first batch alone, so that a short one at the end of an epoch passes."""
    if DATA_AXIS not in graph.mesh.names or graph.strategy.sync:
        return
    axis = graph.mesh.names.index(DATA_AXIS)
    inputs = {input_of(node): placed(node).layout[axis] for node in graph.placeholders}
    cuts = {each.name: cut.owners for each, cut in inputs.items() if each.role == "batch" and isinstance(cut, Cut)}
    ranks = range(graph.mesh.shape[axis])
    if cuts and (idle := [rank for rank in ranks if not any(owners.count(rank) for owners in cuts.values())]):
        name = next(iter(cuts))
        busy = len(ranks) - len(idle)
        unit = "rows" if example(cuts[name].size) == busy else "samples of several rows"
        warn(
            f'{len(idle)} of {len(ranks)} data ranks have no work, as "{name}" has only {busy} to deal',
            why=f"each data rank takes whole {unit} of dim 0, and this batch has fewer of those than there are ranks",
            fix='a larger batch; an axis "cp" for long rows; or, if one row holds many samples, cut another dim:'
            f' specs={{"{name}": (None, "dp")}}',
        )


def warn_of_kept_sorts(graph: ShardedGraph) -> None:
    if sources := experts.kept_sorts(graph):
        warn(
            "a mixture of experts keeps its sort, so every rank gathers the whole batch's tokens",
            at=sources[0],
            why=experts.WHY_A_SORT_STAYS,
            fix="order = ids.argsort() and offs = ids.bincount(minlength=experts).cumsum(0), and treat all rows alike",
        )


def warn_of_late_pins(graph: ShardedGraph, modules: Iterable[tuple[str, nn.Module]]) -> None:
    if graph.pipeline_size == 1:
        return
    for name, module in modules:
        if (pin := pin_of(module)) and pin.stage != getattr(graph.pins.get(name), "stage", None):
            problem = f'"{name}" was pinned after the first compile, which has already placed the weights'
            warn(problem, at=pin.source, fix="call ap.stage before parallelize")
            return


def warn_of_recompiles(count: int, change: str, why_plain: str | None) -> None:
    warn(
        f"the program has compiled {count} times; this time {change}",
        **({"why": f"its sizes cannot be symbols: {why_plain}"} if why_plain else {}),
        fix="pass a number that varies as a 0-d tensor; if sizes cannot be symbols, pad batches to a few lengths",
    )
