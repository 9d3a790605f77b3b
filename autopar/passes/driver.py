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
from autopar.passes.check import check
from autopar.passes.complete import complete
from autopar.passes.decentralize import decentralize
from autopar.passes.emit import emit
from autopar.passes.emit.names import value_names
from autopar.passes.equalize import equalize
from autopar.passes.independent import repeat
from autopar.passes.isolate import isolate
from autopar.passes.localize import localize
from autopar.passes.loop import cut_pieces, find_loop
from autopar.passes.microbatch import microbatch
from autopar.passes.partition import partition
from autopar.passes.probe import insert_probes
from autopar.passes.recompute import recompute
from autopar.passes.regroup import regroup
from autopar.passes.reshard import insert_reshards
from autopar.passes.schedule import schedule
from autopar.passes.simplify import simplify
from autopar.passes.stages import place_stages
from autopar.passes.timetable import add_timetable
from autopar.passes.transfers import insert_transfers
from autopar.passes.update import Update, add_update
from autopar.passes.zero import regather, shard_state
from autopar.writing import write_whole

Pass = Callable[[ShardedGraph], ShardedGraph]

PASSES: dict[str, Pass] = {
    "simplify": simplify,
    "regroup": regroup,
    "complete": complete,
    "stages": place_stages,
    "microbatch": microbatch,
    "partition": partition,
    "recompute": recompute,
    "repeat": repeat,
    "zero": shard_state,
    "reshard": insert_reshards,
    "regather": regather,
    "loop": find_loop,
    "localize": localize,
    "pieces": cut_pieces,
    "transfers": insert_transfers,
    "equalize": equalize,
    "isolate": isolate,
    "schedule": schedule,
    "timetable": add_timetable,
    "check": check,
}

_plan_numbers = itertools.count()


class Plan:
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
            if run is check and update and traced.replicas > 1:
                passes["decentralize"] = functools.partial(decentralize, names=update.trained)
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
