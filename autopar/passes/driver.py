"""Runs the passes in order. With AUTOPAR_DUMP=folder it writes the graph after each."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torch import fx

from autopar import progress
from autopar.cost.estimate import Estimate, Point, estimate, memory_timeline
from autopar.ir.graph import ShardedGraph, Update
from autopar.ir.instances import instance
from autopar.ir.rank_program import RankProgram
from autopar.ir.records import Marked, attach, find, placed, timing_of
from autopar.ir.text import as_text, compared_nodes
from autopar.ir.traits import is_collective
from autopar.layout import SEQUENCE_AXIS
from autopar.layout.sizes import TooSpecific, Values
from autopar.passes.autograd.pause import insert_pause, split_at_pause
from autopar.passes.autograd.prune import prune_backward
from autopar.passes.autograd.terms import data_traffic, defer_reductions, keep_results, share_gradients
from autopar.passes.check import check_plan
from autopar.passes.emit import emit
from autopar.passes.emit.emitter import Emitter
from autopar.passes.emit.names import value_names
from autopar.passes.experts.recognize import recognize_experts
from autopar.passes.experts.routes import route_rows
from autopar.passes.memory.gathers import repeat_gathers
from autopar.passes.memory.heads import lower_for_blocks
from autopar.passes.memory.logits import cut_logits
from autopar.passes.memory.recompute import insert_recompute
from autopar.passes.memory.zero import shard_state
from autopar.passes.pipeline.independent import repeat_microbatch, size_microbatches
from autopar.passes.pipeline.local_copies import make_local_copies
from autopar.passes.pipeline.microbatch import cut_microbatches
from autopar.passes.pipeline.pieces import cut_pieces, find_loops
from autopar.passes.pipeline.stages import place_stages
from autopar.passes.pipeline.sweep import insert_sweep
from autopar.passes.pipeline.timetable import add_timetable
from autopar.passes.pipeline.transfers import insert_transfers
from autopar.passes.probe import insert_probes
from autopar.passes.replicas.averaging import add_averaging
from autopar.passes.replicas.emit import ReplicaEmitter
from autopar.passes.schedule.aliases import copy_aliases
from autopar.passes.schedule.loops import insert_loops
from autopar.passes.schedule.overlap import overlap_collectives
from autopar.passes.schedule.shared_experts import cover_dispatches
from autopar.passes.sharding.complete import complete_cuts
from autopar.passes.sharding.equalize import equalize_copies
from autopar.passes.sharding.partition import partition_ops
from autopar.passes.sharding.regroup import regroup_sums
from autopar.passes.sharding.reshard import insert_reshards
from autopar.passes.simplify import simplify_ops
from autopar.passes.update import add_update
from autopar.rank.writing import write_whole

Pass = Callable[[ShardedGraph], ShardedGraph]

PASSES: list[Pass] = [
    prune_backward,
    simplify_ops,
    recognize_experts,
    regroup_sums,
    lower_for_blocks,
    complete_cuts,
    place_stages,
    cut_microbatches,
    partition_ops,
    cut_logits,
    route_rows,
    cover_dispatches,
    insert_recompute,
    repeat_microbatch,
    keep_results,
    share_gradients,
    shard_state,
    defer_reductions,
    add_update,
    insert_probes,
    insert_reshards,
    repeat_gathers,
    find_loops,
    insert_sweep,
    make_local_copies,
    cut_pieces,
    insert_transfers,
    equalize_copies,
    copy_aliases,
    split_at_pause,
    overlap_collectives,
    insert_pause,
    add_timetable,
    add_averaging,
    insert_loops,
    size_microbatches,
    check_plan,
]
"""Every step goes through all of them. A pass for a strategy that is not in use returns its graph as it is."""

_MOST_INSTANCES = 16
"""Of a plan with symbols: so many copies with plain sizes are kept. Each is as large as the plan."""
_plan_numbers = itertools.count()


class _Dump:
    """One plan's folder, if the user has asked for dumps. The passes that the planner's tries share get their own."""

    def __init__(self) -> None:
        folder = os.environ.get("AUTOPAR_DUMP")
        self._folder = _new_folder(Path(folder).expanduser()) if folder else None

    def __call__(self, name: str, text: Callable[[], str]) -> None:
        if self._folder:
            write_whole(self._folder / name, f"{text().rstrip()}\n")


def _new_folder(parent: Path) -> Path:
    """So a dump replaces no file, be it the user's or another rank's."""
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"plan{next(_plan_numbers)}").mkdir()
            return folder


def _run_passes(graph: ShardedGraph, start: int, stop: int | None, dump: _Dump) -> ShardedGraph:
    if not start:
        dump("00_trace.txt", lambda: as_text(graph))
    for number, run in enumerate(PASSES[start:stop], start + 1):
        progress.note(run.__name__)
        started = time.perf_counter()
        graph = run(graph)
        if graph.sizes:
            graph.sizes.adopt_torchs_guards()  # Of lowerings.
        took = f"# after {run.__name__}, which took {time.perf_counter() - started:.3f} s"
        dump(f"{number:02}_{run.__name__}.txt", lambda: f"{took}\n{as_text(graph)}")  # noqa: B023
    return graph


def simplified(traced: ShardedGraph) -> ShardedGraph:
    """A copy after the passes that know nothing of the mesh, the specs or the strategy. All plans can share it."""
    return _run_passes(traced.copy(), 0, PASSES.index(complete_cuts), _Dump())


def lay_out(traced: ShardedGraph, simple: ShardedGraph, update: Update | None) -> ShardedGraph:
    """A copy after the passes that know nothing of ZeRO and recompute. Plans that differ only in those can share it.

    It starts from what `simplified` made of `traced`, and takes the specs that `traced` has now.
    """
    made = simple.copy()
    specs = {node.name: record for node in traced.fx.nodes if (record := find(node, Marked))}
    for node in made.fx.nodes:
        if node.name in specs:
            attach(node, specs[node.name])
    graph = replace(traced, fx=made.fx, constants=made.constants, input_layouts=made.input_layouts, update=update)
    graph.gradient_names, graph.incoming, graph.unreached = made.gradient_names, made.incoming, made.unreached
    return _run_passes(graph, PASSES.index(complete_cuts), PASSES.index(insert_recompute), _Dump())


class CompiledStep:
    """A traced graph, compiled for all ranks. Each rank's program is written when it is first asked for."""

    def __init__(
        self, traced: ShardedGraph, update: Update | None = None, probed: bool = False, is_laid_out: bool = False
    ) -> None:
        """A graph that `is_laid_out` comes from `lay_out`. It needs only the remaining passes, which change it."""
        self._dump = _Dump()
        self._ranks: dict[int, RankProgram] = {}
        self._instances: dict[Values, CompiledStep] = {}
        self._needs_plain_code = False
        graph = replace(traced if is_laid_out else traced.copy(), update=update, probed=probed)
        self.graph = _run_passes(graph, PASSES.index(insert_recompute) if is_laid_out else 0, None, self._dump)

    def at(self, values: Values) -> CompiledStep:
        """The same plan with one call's sizes for its symbols. Its ranks can run beside this one's."""
        if self.graph.sizes is None:
            return self
        if (made := self._instances.pop(values, None)) is None:
            made = copy.copy(self)
            vars(made).update(graph=instance(self.graph, values), _ranks={}, _instances={}, digest=self.digest)
            for name in ("_names", "estimate"):
                vars(made).pop(name, None)
        self._instances[values] = made
        if len(self._instances) > _MOST_INSTANCES:
            del self._instances[next(iter(self._instances))]
        return made

    def code_for(self, values: Values, ranks: Sequence[int]) -> list[RankProgram]:
        """With symbols if that code holds for the call: no shard may become empty, for one. Else it is written anew.

        Each process decides this for its own ranks. Both forms send the same messages.
        """
        if (sizes := self.graph.sizes) is None:
            return list(map(self.rank, ranks))
        try:
            programs = [] if self._needs_plain_code else list(map(self.rank, ranks))
        except TooSpecific:
            logging.getLogger("autopar").debug("writing a rank's code with plain sizes", exc_info=True)
            self._needs_plain_code = True
        if self._needs_plain_code or sizes.rank_guards.broken_by(values) is not None:
            return list(map(self.at(values).rank, ranks))
        return programs

    def rank(self, rank: int) -> RankProgram:
        if rank not in self._ranks:
            progress.note(f"writing the code of rank {rank}")
            with self.graph.sizes.for_a_rank() if self.graph.sizes else contextlib.nullcontext():
                self._ranks[rank] = _emit(self.graph, rank, self._names)
            if not self.graph.probed:
                self._dump(f"emit_rank{rank}.py", lambda: self._ranks[rank].module().code)
        return self._ranks[rank]

    @functools.cached_property
    def _names(self) -> dict[fx.Node, str]:
        return value_names(self.graph)

    @functools.cached_property
    def estimate(self) -> Estimate:
        """With symbols, at the example's sizes."""
        if self.graph.sizes is not None:
            return self.at(self.graph.sizes.examples).estimate
        return estimate(self.graph, self._rank_to_cost, _emit)

    def _rank_to_cost(self, rank: int) -> RankProgram:
        """Most plans that are estimated never run, so their values need no names that a reader would know."""
        return self._ranks.get(rank) or _emit(self.graph, rank, dict.fromkeys(self.graph.fx.nodes, "v"))

    def memory_timeline(self, rank: int) -> list[Point]:
        return memory_timeline(self.graph, self.rank(rank), rank, self.rank)

    @functools.cached_property
    def digest(self) -> str:
        """Equal on ranks that compiled the same plan."""
        cuts = [placed(node).layout for node in compared_nodes(self.graph)]
        text = f"{self.graph.mesh!r}\n{as_text(self.graph, to_compare=True)}\n{[*dict.fromkeys(cuts)]}"
        text += f"{self.graph.timetable.events}" if self.graph.timetable else ""
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @functools.cached_property
    def data_digests(self) -> dict[bool, str | None]:
        """Equal on data ranks whose own plans fit together, before and after the pause. None: each runs it alone."""
        graph = self.graph
        talks = {graph.pauses and timing_of(node).part == "after" for node in graph.fx.nodes if is_collective(node)}
        talks |= {False} if graph.pipeline_size > 1 else set()
        talks |= {False, True} if SEQUENCE_AXIS in graph.replica_axes else set()  # Others' rows may be longer.
        texts = {late: repr(sent).encode() for late, sent in data_traffic(graph).items()}
        return {late: hashlib.sha256(text).hexdigest()[:12] if late in talks else None for late, text in texts.items()}


def _emit(graph: ShardedGraph, rank: int, names: dict[fx.Node, str] | None = None) -> RankProgram:
    return emit(graph, rank, names, ReplicaEmitter if graph.strategy.sync else Emitter)
