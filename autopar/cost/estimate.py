"""What a step will cost, predicted from the programs that the ranks will run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from autopar.cost.clock import Clock, Simulator
from autopar.cost.formulas import Emit, Formulas, formulas
from autopar.cost.step import stage_ranks, step_tape
from autopar.cost.tape import KINDS, Tape, added
from autopar.errors import PlanError, SpecError
from autopar.ir.cluster import Cluster
from autopar.ir.files import check_fields
from autopar.ir.graph import ShardedGraph
from autopar.ir.rank_program import RankProgram
from autopar.ir.units import duration, parse_amount, size

if TYPE_CHECKING:
    from sympy import Expr

MOST_POINTS = 2000


@dataclass(frozen=True, repr=False)
class Estimate:
    """A prediction for one step. Each figure is that of the rank for which it is worst.

    Attributes:
        step_seconds: `compute_seconds + exposed_seconds + bubble_seconds`. With `sync`, the mean over its interval.
        peak_bytes: The most that a rank's tensors take at a time.
        comm_bytes: What a rank sends.
        memory: What fills the peak: "weights", "gradients", "optimizer state", "activations" and "buffers".
        compute_seconds: Of the busiest stage, as are the figures below.
        within_hosts_seconds: How long its links to the same host are busy.
        between_hosts_seconds: How long its links to other hosts are busy.
        exposed_seconds: The part of those two that no compute hides.
        bubble_seconds: How long it waits for other stages.
    """

    step_seconds: float
    peak_bytes: int
    comm_bytes: int
    memory: dict[str, int] = field(default_factory=dict, hash=False)
    compute_seconds: float = 0.0
    within_hosts_seconds: float = 0.0
    between_hosts_seconds: float = 0.0
    exposed_seconds: float = 0.0
    bubble_seconds: float = 0.0
    _formulas: Callable[[], Formulas] | None = field(default=None, compare=False)

    @property
    def comm_formula(self) -> Expr:
        """`comm_bytes` as a sympy formula, with a `Symbol` for the size of each axis but `pp`."""
        return self._derived().traffic

    @property
    def peak_formula(self) -> Expr:
        """The same for `peak_bytes`."""
        return sum(self.memory_formulas.values())

    @property
    def memory_formulas(self) -> dict[str, Expr]:
        """The same for each entry of `memory`."""
        return dict(self._derived().memory)

    def _derived(self) -> Formulas:
        if self._formulas is None:
            raise PlanError(
                "this estimate was stored as numbers, so it has no formulas",
                fix="compile the plan with ap.parallelize, and ask program.estimate()",
            )
        return self._formulas()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_dict, (self.to_dict(),)

    def to_dict(self) -> dict[str, Any]:
        """Plain numbers, for JSON."""
        return {name: getattr(self, name) for name in _FIELDS} | {"memory": dict(self.memory)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], where: str = "the estimate") -> Estimate:
        """The inverse of `to_dict`. Errors begin with `where`."""
        check_fields(data, _FIELDS, where, required=_FIELDS[:3])
        check_fields(memory := data.get("memory", {}), KINDS, f"{where}: memory")
        values: dict[str, Any] = {
            name: _number(value, f"{where}: {name}", "bytes" if name.endswith("bytes") else "seconds")
            for name, value in data.items()
            if name != "memory"
        }
        return cls(**values, memory={k: _number(v, f"{where}: memory: {k}", "bytes") for k, v in memory.items()})

    def __repr__(self) -> str:
        figures = f"{duration(self.step_seconds)} a step, {size(self.peak_bytes)} at peak, {size(self.comm_bytes)} sent"
        return f"Estimate({figures})"

    def __str__(self) -> str:
        times = {"compute": self.compute_seconds, "communication": self.exposed_seconds, "bubble": self.bubble_seconds}
        links = {"within hosts": self.within_hosts_seconds, "between hosts": self.between_hosts_seconds}
        rows = [
            ("step", duration(self.step_seconds), [f"{name} {duration(v)}" for name, v in times.items() if v]),
            ("peak", size(self.peak_bytes), [f"{name} {size(v)}" for name, v in self.memory.items() if v]),
            ("sent", size(self.comm_bytes), [f"{duration(v)} {name}" for name, v in links.items() if v]),
        ]
        return "\n".join(f"{label}  {total:<9} {', '.join(parts)}".rstrip() for label, total, parts in rows)


_FIELDS = [each.name for each in fields(Estimate) if each.compare]


def _number(value: object, name: str, unit: str) -> Any:
    amount = parse_amount(value, name, unit)
    if amount < 0:
        raise SpecError(f"{name} is {value!r}", fix="0 or more")
    return int(amount) if unit == "bytes" else amount


def estimate(graph: ShardedGraph, rank_program: Callable[[int], RankProgram], emit: Emit | None = None) -> Estimate:
    """Expects a checked graph. The machines are those of its strategy. The formulas need `emit`."""
    tapes = {stage: step_tape(graph, rank_program(rank), rank) for stage, rank in enumerate(stage_ranks(graph))}
    interval = graph.strategy.sync.interval if graph.strategy.sync else 1
    figures = _figures(graph, Simulator(graph, tapes).run())
    if interval > 1:
        quiet = _figures(graph, Simulator(graph, tapes, exchanges=False).run())
        figures = [(each + (interval - 1) * other) / interval for each, other in zip(figures, quiet)]
    seconds, sent, *times = figures
    peak = max((tape.peak for tape in tapes.values()), key=sum)
    derive = functools.cache(functools.partial(formulas, graph, emit)) if emit else None
    rest: list[Any] = [*times, derive]
    return Estimate(seconds, sum(peak), round(sent), dict(zip(KINDS, peak)), *rest)


def estimate_alone(graph: ShardedGraph, program: RankProgram, rank: int) -> Estimate:
    """Of one rank that waits for nobody, and whose collectives only write what would arrive."""
    tape = step_tape(graph, program, rank)
    seconds = _seconds_alone(tape, graph.strategy.machines, {})
    return Estimate(seconds, sum(tape.peak), 0, dict(zip(KINDS, tape.peak)), seconds)


def _seconds_alone(tape: Tape, cluster: Cluster, pieces: dict[Tape, float]) -> float:
    if tape not in pieces:
        flights = [event.start for event in tape.events if event.start]
        copied = sum(flight.size for flight in flights if flight.kind in ("all_gather", "all_to_all", "recv", "ring"))
        calls = sum(_seconds_alone(event.call, cluster, pieces) for event in tape.events if event.call)
        pieces[tape] = tape.elapsed[-1] + calls + 2 * copied / cluster.memory_bandwidth
    return pieces[tape]


def _figures(graph: ShardedGraph, clocks: Mapping[int, Clock]) -> list[float]:
    seconds = max(clock.now for clock in clocks.values())
    sent = max(clock.sent(dict(zip(graph.mesh.names, graph.mesh.shape))) for clock in clocks.values())
    busiest = max(clocks.values(), key=lambda clock: clock.compute + clock.exposed)
    bubble = max(0.0, seconds - busiest.compute - busiest.exposed) if len(clocks) > 1 else 0.0
    return [seconds, sent, busiest.compute, busiest.within_hosts, busiest.between_hosts, busiest.exposed, bubble]


class Point(NamedTuple):
    """A rank's memory at one moment of the step."""

    seconds: float
    memory: dict[str, int]
    """Bytes by kind, as in `Estimate.memory`."""
    phase: str
    """"forward", "recompute", "backward" or "update"."""
    module: str


def memory_timeline(
    graph: ShardedGraph, program: RankProgram, rank: int, rank_program: Callable[[int], RankProgram] | None = None
) -> list[Point]:
    """At most `MOST_POINTS` points in order, with the peak among them.

    Only with `rank_program`, which gives the other stages' programs, do the times include waiting for those.
    """
    own = graph.mesh.coordinates(rank)[graph.pipeline_axis] if graph.pipeline_size > 1 else 0
    tapes = {own: step_tape(graph, program, rank)}
    for stage, other in enumerate(stage_ranks(graph)):
        if rank_program and stage != own:
            tapes[stage] = step_tape(graph, rank_program(other), other)
    simulator = Simulator(graph, tapes)
    moments = list(_moments(tapes[own], simulator.run()[own], simulator, {}))
    step = math.ceil(len(moments) / (MOST_POINTS - 2))
    inner = (max(moments[at : at + step], key=lambda each: sum(each[1])) for at in range(1, len(moments) - 1, step))
    return [Point(at, dict(zip(KINDS, level)), *label) for at, level, label in (moments[0], *inner, moments[-1])]


def _moments(tape: Tape, clock: Clock, simulator: Simulator, pieces: dict[Tape, list[Any]]) -> Iterator[Any]:
    """The time, bytes and label of each line that changes the memory."""
    events, delay, label = list(zip(tape.events, clock.after_events))[::-1], 0.0, ("forward", "")
    for line, (level, origin) in enumerate(zip(tape.levels, tape.origins)):
        label = ("recompute" if origin.again else origin.phase, origin.module) if origin else label
        if line in (0, len(tape.origins) - 1) or level is not tape.levels[line - 1]:
            yield tape.elapsed[line] + delay, level, label
        while events and events[-1][0].line == line:
            event, after = events.pop()
            if call := event.call:
                if call not in pieces:
                    pieces[call] = list(_moments(call, simulator.pieces[call], simulator, pieces))[1:]
                for at, within, label in pieces[call]:
                    yield tape.elapsed[line + 1] + delay + at, added(level, within), label
            delay = after - tape.elapsed[line + 1]
