"""The code and collectives of a few ranks, which stand for the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autopar.cost.estimate import stage_ranks
from autopar.ir.graph import ShardedGraph
from autopar.ir.printer import python_source
from autopar.ir.reasons import is_bucket
from autopar.ir.records import placed
from autopar.layout import DATA_AXIS, Cut
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.passes.driver import CompiledStep
from autopar.report.folding import collective_groups
from autopar.report.page.sources import Sources
from autopar.report.page.tensors import replica_plans

_SMALL_MESH = 8
_NODES_FOR_SMALL_MESH = 16_000
_MOST_UNEVEN = 4


def offered_ranks(plan_of: Callable[[int], CompiledStep]) -> list[int]:
    """One rank of each stage, some whose shards have other sizes, and at least two. All, where that is cheap.

    The first two are the most telling pair.
    """
    graph = plan_of(0).graph
    mesh, stages = graph.mesh, stage_ranks(graph)
    replicas = [mesh.groups([DATA_AXIS])[0][own[0]] for own in replica_plans(plan_of).values() if own]
    uneven = [*dict.fromkeys(_uneven_ranks(graph))][:_MOST_UNEVEN]
    ranks = dict.fromkeys([0, *stages, *replicas, *uneven])
    if len(ranks) == 1:
        ranks[mesh.size - 1] = None
    if mesh.size <= _SMALL_MESH and len(graph.fx.nodes) * mesh.size / len(stages) <= _NODES_FOR_SMALL_MESH:
        ranks |= dict.fromkeys(range(mesh.size))
    return list(ranks)


def _uneven_ranks(graph: ShardedGraph) -> Iterator[int]:
    """Along each axis, a rank for each other way in which its cuts come out."""
    layouts = {placed(node).layout for node in graph.fx.nodes if placed(node).layout}
    for axis, name in reversed(list(enumerate(graph.mesh.names))):
        cuts = {cut for layout in layouts if isinstance(cut := layout[axis], Cut)}
        kinds: dict[tuple[int, ...], int] = {}
        for coordinate, rank in enumerate(graph.mesh.groups([name])[0] if name != PIPELINE_AXIS else ()):
            kinds.setdefault(tuple(cut.owners.count(cut.owner_at(coordinate)) for cut in cuts), rank)
        yield from list(kinds.values())[1:]


def ranks_data(plan_of: Callable[[int], CompiledStep], ranks: Sequence[int], sources: Sources) -> dict[str, Any]:
    """Ranks share most lines, so their code is given as positions in one list of `lines`."""
    lines: dict[str, int] = {}

    def described(rank: int) -> dict[str, Any]:
        program = plan_of(rank).rank(rank)
        texts = {name: python_source(part.graph)[0] for name, part in [("step", program), *program.pieces.items()]}
        return {
            "rank": rank,
            "parts": [
                {"name": name, "lines": [lines.setdefault(line, len(lines)) for line in text.strip().split("\n")]}
                for name, text in texts.items()
            ],
            "collectives": [
                {
                    "phase": group.phase,
                    "call": f"{group.kind}@{group.axes}",
                    "count": len(group.records),
                    "each": group.sizes,
                    "largest": max(record.bytes for record in group.records),
                    "total": sum(record.bytes for record in group.records),
                    "module": group.module,
                    "reason": group.reason,
                    "source": sources.number(group.source),
                    "isBucket": is_bucket(group.records[0].cause),
                }
                for group in collective_groups(program.collectives)
            ],
        }

    return {"ranks": [described(rank) for rank in ranks], "lines": list(lines)}
