"""Where each mixture's experts are, and how many tokens they are expected to get."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.layers import folded
from autopar.ir.nodes import operands, shape_of
from autopar.ir.records import FactorCut, PairCut, choices_of, origin_of, placed, type_of
from autopar.layout.sizes import example
from autopar.passes.emit.position import Position
from autopar.passes.experts.offsets import SORTS
from autopar.rules.experts import ROWS

aten = torch.ops.aten

ASSUMPTION = "Predictions assume that all experts get equally many tokens."
WHY_A_SORT_STAYS = "the offsets are no known count of the sorted ids, or an op depends on the sorted rows' positions"
_HALVES = (torch.bfloat16, torch.float16)


class Mixture(NamedTuple):
    """One layer's experts, as the first rank has them, whose share is the largest."""

    module: str
    experts: int
    held: int
    axes: tuple[str, ...]
    inner_axes: tuple[str, ...]
    """Those that cut each expert."""
    tokens: int
    """A token counts once for each expert that it has chosen."""
    dtype: torch.dtype

    @property
    def cut(self) -> str:
        if not self.axes:
            return f"all {self.experts} experts on each rank"
        return f"{self.held} of {self.experts} experts on a rank, cut on {' and '.join(self.axes)}"


def mixtures(graph: ShardedGraph) -> Counter[Mixture]:
    """With the number of layers that are alike."""
    firsts: dict[fx.Node, fx.Node] = {}
    for node in sorted(graph.calls(own.routed_mm.default)):
        if origin_of(node).phase == "forward" and not origin_of(node).again:
            firsts.setdefault(operands(node)[-1], node)
    return Counter(_mixture(graph, node) for node in firsts.values())


def described(graph: ShardedGraph) -> list[str]:
    """A line for each kind of layer."""
    lines, when = [], " in each microbatch" if graph.microbatches > 1 else ""
    for each, count in mixtures(graph).items():
        inner = f", each split on {' and '.join(each.inner_axes)}" if each.inner_axes else ""
        lines.append(f"{count} x {each.module}: {each.cut}{inner}; they get {each.tokens:,} tokens{when}")
    return lines


def warnings(graph: ShardedGraph) -> list[str]:
    cost = "Every rank gathers the whole batch's tokens for it, so a rank's cost grows with the job."
    sorts = [f"The sort at {source} stays, as {WHY_A_SORT_STAYS}. {cost}" for source in kept_sorts(graph)]
    return [*sorts, *filter(None, [_slow_dtype(graph)])]


def kept_sorts(graph: ShardedGraph) -> list[str]:
    """The source lines that still sort all rows of a mixture, though the batch is cut."""
    if not any(cut for node in graph.inputs("batch") for cut in placed(node).layout[: graph.time_axis]):
        return []
    rows = {shape_of(node)[:1] for node in graph.calls(own.routed_mm.default)}
    sorts = sorted(node for op in SORTS for node in graph.calls(op) if shape_of(operands(node)[0]) in rows)
    return list(dict.fromkeys(origin_of(node).source for node in sorts))


def _slow_dtype(graph: ShardedGraph) -> str | None:
    """If autocast has left the experts out."""
    if all(each.dtype != torch.float32 for each in mixtures(graph)):
        return None
    if not any(type_of(node).dtype in _HALVES for op in (aten.mm, aten.addmm) for node in graph.calls(op.default)):
        return None
    return (
        "The experts multiply in float32 while other products take 16 bits, as autocast does not cast for grouped_mm."
        ' Cast its operands, or in transformers set experts_implementation="batched_mm", which runs the same kernels.'
    )


def _mixture(graph: ShardedGraph, node: fx.Node) -> Mixture:
    first, weights = Position([0] * len(placed(node).layout)), shape_of(operands(node)[1])
    cuts = {axis: each for axis, each in zip(graph.mesh.names, choices_of(node)) if isinstance(each, FactorCut)}
    return Mixture(
        folded(origin_of(node).module) or "the step",
        weights[0],
        first.shape(weights, placed(node).needs[1])[0],
        tuple(axis for axis, each in cuts.items() if isinstance(each, PairCut)),
        tuple(axis for axis, each in cuts.items() if each.factor != ROWS),
        example(first.shape(shape_of(node), placed(node).layout)[0]),
        type_of(node).dtype,
    )
