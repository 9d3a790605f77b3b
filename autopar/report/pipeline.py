"""A pipeline as text: what each stage holds and does, and the schedule as a timeline."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import descendants, shard_bytes
from autopar.ir.records import origin_of, placed, timing_of
from autopar.ir.timetable import Timetable
from autopar.ir.units import size

_LETTERS = {"sweep": "S", "forward": "F", "backward": "B", "weights": "W"}


@dataclass(frozen=True)
class StageLoad:
    stage: int
    work: float
    """Its share of the step's arithmetic."""
    weight_bytes: int
    held: int
    """The most microbatches whose activations it holds at a time."""
    modules: list[str]
    """Those that use a weight, in order."""

    def cells(self, graph: ShardedGraph) -> dict[str, str]:
        """Its row in a table of the stages."""
        return {
            "stage": f"{self.stage} on pp={graph.coordinate_of(self.stage)}",
            "load": f"{self.work:.1%}",
            "weights": size(self.weight_bytes),
            "held": str(self.held),
            "modules": " to ".join(dict.fromkeys([*self.modules[:1], *self.modules[-1:]])),
        }


def placed_ops(graph: ShardedGraph) -> list[fx.Node]:
    """The ops that say where their module runs: those downstream of a weight, but for sends.

    Any stage makes its own copy of the rest, such as a mask or its rows of the batch, in the first user's name.
    """
    reached = sorted(descendants(graph.parameter_nodes))
    return [node for node in reached if node.op != "placeholder" and node.target not in (ops.send, ops.transfer)]


def stage_loads(graph: ShardedGraph) -> list[StageLoad]:
    assert graph.timetable is not None
    work: dict[int, float] = defaultdict(float)
    for action, (start, end) in graph.timetable.spans.items():
        work[action.piece.stage] += end - start
    weights, modules = Counter[int | None](), defaultdict[int | None, dict[str, None]](dict)
    for node in graph.inputs("state"):
        weights[timing_of(node).stage] += shard_bytes(node, placed(node).layout)
    owners = {described.name.rpartition(".")[0] for described in graph.parameters}
    sends = graph.calls(ops.send)
    owners |= {origin_of(node).module for node in sends if node.args[0].op == "placeholder"}  # A tied head.
    for node in sorted(placed_ops(graph), key=lambda node: origin_of(node).position):
        origin = origin_of(node)
        if origin.phase == "forward" and origin.module and origin.module in owners:
            modules[timing_of(node).stage][origin.module] = None
    total = sum(work.values()) or 1
    return [
        StageLoad(stage, work[stage] / total, weights[stage], _most_held(graph, stage), list(modules[stage]))
        for stage in sorted(work)
    ]


def _most_held(graph: ShardedGraph, stage: int) -> int:
    assert graph.timetable is not None
    actions = [each for each in graph.timetable.actions(graph.coordinate_of(stage)) if each.piece.stage == stage]
    if not graph.keeps_sweep:
        actions = [each for each in actions if each.piece.part != "sweep"]
    left, held, most = Counter(action.microbatch for action in actions), set(), 0
    for action in actions:
        held.add(action.microbatch)
        most = max(most, len(held))
        left[action.microbatch] -= 1
        if not left[action.microbatch]:
            held.remove(action.microbatch)
    return most


def bubble(timetable: Timetable) -> float:
    """The share of the ranks' time in which they wait."""
    available = timetable.length * len(timetable.events)
    return 1 - sum(end - start for start, end in timetable.spans.values()) / available if available else 0


def timeline(timetable: Timetable, width: int) -> list[str]:
    """One line for each rank, such as `F0-F1-....B0----`. A dot is waiting; a rank's later stages are in lower case."""
    scale = width / (timetable.length or 1)
    lines = []
    for coordinate in range(ranks := len(timetable.events)):
        line = ""
        for action in timetable.actions(coordinate):
            start, end = (round(time * scale) for time in timetable.spans[action])
            letter = _LETTERS[action.piece.part]
            letter = letter.lower() if action.piece.stage // ranks % 2 else letter
            label = f"{letter}{action.microbatch}"
            line = line.ljust(start, ".") + (label if len(label) <= end - start else letter).ljust(end - start, "-")
            line = line[:end]
        lines.append(line.ljust(width, "."))
    return lines
