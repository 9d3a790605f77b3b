"""Runs the passes in order. With AUTOPAR_DUMP=folder it writes the graph after each."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path

from torch import fx

from autopar.cost.estimate import Estimate, Point, estimate, memory_timeline
from autopar.ir.graph import ShardedGraph
from autopar.ir.rank import RankProgram
from autopar.ir.records import placed
from autopar.ir.text import as_text
from autopar.passes.check import check_plan
from autopar.passes.emit import emit
from autopar.passes.emit.names import value_names
from autopar.passes.memory.recompute import insert_recompute
from autopar.passes.memory.zero import repeat_gathers, shard_state
from autopar.passes.pipeline.independent import repeat_microbatch
from autopar.passes.pipeline.local_copies import make_local_copies
from autopar.passes.pipeline.microbatch import cut_microbatches
from autopar.passes.pipeline.pieces import cut_pieces, find_loops
from autopar.passes.pipeline.stages import place_stages
from autopar.passes.pipeline.timetable import add_timetable
from autopar.passes.pipeline.transfers import insert_transfers
from autopar.passes.probe import insert_probes
from autopar.passes.replicas.averaging import add_averaging
from autopar.passes.schedule.aliases import copy_aliases
from autopar.passes.schedule.overlap import overlap_collectives
from autopar.passes.sharding.complete import complete_cuts
from autopar.passes.sharding.equalize import equalize_copies
from autopar.passes.sharding.partition import partition_ops
from autopar.passes.sharding.regroup import regroup_sums
from autopar.passes.sharding.reshard import insert_reshards
from autopar.passes.simplify import simplify_ops
from autopar.passes.update import Update, add_update
from autopar.writing import write_whole

Pass = Callable[[ShardedGraph], ShardedGraph]

PASSES: dict[str, Pass] = {
    "simplify": simplify_ops,
    "regroup": regroup_sums,
    "complete": complete_cuts,
    "stages": place_stages,
    "microbatch": cut_microbatches,
    "partition": partition_ops,
    "recompute": insert_recompute,
    "repeat": repeat_microbatch,
    "zero": shard_state,
    "reshard": insert_reshards,
    "regather": repeat_gathers,
    "loop": find_loops,
    "localize": make_local_copies,
    "pieces": cut_pieces,
    "transfers": insert_transfers,
    "equalize": equalize_copies,
    "isolate": copy_aliases,
    "schedule": overlap_collectives,
    "timetable": add_timetable,
    "check": check_plan,
}

_plan_numbers = itertools.count()


class CompiledStep:
    """A traced graph, compiled for all ranks. Each rank's program is written when it is first asked for.

    With an `update`, the step ends with it instead of returning gradients.
    A `probed` plan is for `verify`, and has no stages.
    """

    def __init__(self, traced: ShardedGraph, update: Update | None = None, probed: bool = False) -> None:
        folder = os.environ.get("AUTOPAR_DUMP")
        self._dump_folder = Path(folder, f"plan{next(_plan_numbers)}") if folder else None
        self._probed = probed
        self._ranks: dict[int, RankProgram] = {}
        passes: dict[str, Pass] = {"trace": ShardedGraph.copy}
        for name, run in PASSES.items():
            if run is insert_reshards and update:
                passes["update"] = functools.partial(add_update, update=update)
            if run is insert_reshards and probed:
                passes["probe"] = insert_probes
            if run is check_plan and update and traced.replicas > 1:
                passes["decentralize"] = functools.partial(add_averaging, names=update.trained)
            if not (probed and run is place_stages):
                passes[name] = run
        self.graph = traced
        for number, (name, run) in enumerate(passes.items()):
            started = time.perf_counter()
            self.graph = run(self.graph)
            if self._dump_folder:
                took = f"# after {name}, which took {time.perf_counter() - started:.3f} s"
                self._dump(f"{number:02}_{name}.txt", f"{took}\n{as_text(self.graph)}\n")

    def rank(self, rank: int) -> RankProgram:
        if rank not in self._ranks:
            self._ranks[rank] = emit(self.graph, rank, self._names)
            if self._dump_folder and not self._probed:
                self._dump(f"emit_rank{rank}.py", self._ranks[rank].module().code)
        return self._ranks[rank]

    @functools.cached_property
    def _names(self) -> dict[fx.Node, str]:
        return value_names(self.graph)

    @functools.cached_property
    def estimate(self) -> Estimate:
        return estimate(self.graph, self.rank, emit)

    def memory_timeline(self, rank: int) -> list[Point]:
        return memory_timeline(self.graph, self.rank(rank), rank, self.rank)

    @functools.cached_property
    def digest(self) -> str:
        """Equal on ranks that compiled the same plan."""
        cuts = [placed(node).layout for node in self.graph.fx.nodes]
        text = f"{self.graph.mesh!r}\n{as_text(self.graph, devices=False)}\n{[*dict.fromkeys(cuts)]}"
        text += f"{self.graph.timetable.events}" if self.graph.timetable else ""
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def _dump(self, name: str, text: str) -> None:
        assert self._dump_folder is not None
        self._dump_folder.mkdir(parents=True, exist_ok=True)
        write_whole(self._dump_folder / name, text)
