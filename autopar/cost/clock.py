"""Simulates the stages' tapes side by side, to find who waits for what."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from autopar.cost.links import Spread, legs, sent_share, spread_of
from autopar.cost.tape import Bytes, Flight, Tape
from autopar.ir.graph import ShardedGraph
from autopar.layout.mesh import PIPELINE_AXIS, members_along


@dataclass
class Clock:
    """What one rank has spent."""

    now: float = 0.0
    compute: float = 0.0
    within_hosts: float = 0.0
    between_hosts: float = 0.0
    exposed: float = 0.0
    traffic: dict[tuple[str, tuple[str, ...], Spread | None], Bytes] = field(default_factory=lambda: defaultdict(int))
    """The sizes of its collectives, by their kind and group."""
    after_events: list[float] = field(default_factory=list)

    def add(self, piece: Clock) -> None:
        self.now += piece.now
        self.compute += piece.compute
        self.within_hosts += piece.within_hosts
        self.between_hosts += piece.between_hosts
        self.exposed += piece.exposed
        for key, size in piece.traffic.items():
            self.traffic[key] += size

    def sent(self, sizes: Mapping[str, Any], amount: Any = int) -> Any:
        """The bytes that leave the rank, if the axes have these sizes."""
        total = 0
        for (kind, axes, spread), size in self.traffic.items():
            count: Any = Fraction(round(spread.hosts * spread.local) if spread else 1)
            for axis in () if spread else axes:
                count *= members_along(axis, sizes)
            # A ring has a turn for each other rank, however many those become.
            turns = (members_along(axes[0], sizes) - 1) / (count - 1) if kind == "ring" else 1
            total += amount(size) * sent_share(kind, count) * turns if count != 1 else 0
        return total


class Simulator:
    """`tapes` are by the coordinate on the pipeline's axis. A stage that is left out never keeps another waiting."""

    def __init__(self, graph: ShardedGraph, tapes: Mapping[int, Tape], exchanges: bool = True) -> None:
        self._graph, self._tapes, self._exchanges = graph, tapes, exchanges
        self._cluster = graph.strategy.machines
        self._ranks = graph.mesh.groups([PIPELINE_AXIS])[0] if graph.pipeline_size > 1 else (0,)
        self._posted: dict[Hashable, dict[int, float]] = defaultdict(dict)
        self._legs: dict[Hashable, Any] = {}
        self.pieces: dict[Tape, Clock] = {}

    def run(self) -> dict[int, Clock]:
        clocks = {stage: Clock() for stage in self._tapes}
        running = [self._run(tape, clocks[stage], stage) for stage, tape in self._tapes.items()]
        while running:
            before = sum(len(clock.after_events) for clock in clocks.values()), len(running)
            running = [each for each in running if next(each, False)]
            after = sum(len(clock.after_events) for clock in clocks.values()), len(running)
            assert before != after, "the stages wait for each other"
        return clocks

    def _run(self, tape: Tape, clock: Clock, stage: int) -> Iterator[bool]:
        """Yields when it needs a message that has not been sent yet."""
        elapsed, done, overlap = tape.elapsed, 0, self._cluster.overlap
        free_at: dict[Hashable, float] = defaultdict(float)
        counts: Counter[Hashable] = Counter()
        flights: dict[Flight, tuple[float, float, Hashable, list[int]]] = {}
        for line, start, wait, call in tape.events:
            clock.now += elapsed[line + 1] - elapsed[done]
            done = line + 1
            if call:
                if call not in self.pieces:
                    self.pieces[call] = Clock()
                    assert not any(self._run(call, self.pieces[call], stage)), "a piece waits for no other stage"
                clock.add(self.pieces[call])
            elif start and (self._exchanges or not start.occasional):
                near, far = self._seconds(start, stage)
                clock.within_hosts, clock.between_hosts = clock.within_hosts + near, clock.between_hosts + far
                is_relayed = start.kind == "broadcast" and start.peer not in (None, stage)
                clock.traffic["recv" if is_relayed else start.kind, start.axes, start.spread] += start.size
                match, senders = self._match(start, stage, counts)
                link = (start.kind, start.peer) if start.peer is not None else bool(far)
                own = (1 - overlap) * (near + far) / (2 if match and start.kind in ("send", "recv") else 1)
                if start.kind != "recv":
                    clock.now, clock.exposed, own = clock.now + own, clock.exposed + own, 0
                begins = max(clock.now, free_at[link])
                free_at[link] = begins + overlap * (near + far)
                flights[start] = begins, overlap * (near + far) + own, match, senders
                if match and start.kind != "recv":
                    self._posted[match][stage] = begins
            elif wait in flights:
                begins, seconds, match, senders = flights.pop(wait)
                while any(sender not in self._posted[match] for sender in senders):
                    yield True
                sent = max((self._posted[match][sender] for sender in senders), default=0.0)
                clock.now = max(clock.now, sent)
                # Without overlap, a message is only taken in while the rank waits for it.
                ends = max(max(begins, sent) + seconds, clock.now + (1 - overlap) * seconds * (wait.kind == "recv"))
                clock.exposed += max(0, ends - clock.now)
                clock.now = max(clock.now, ends)
            clock.after_events.append(clock.now)
        skipped = 0 if self._exchanges else tape.occasional_seconds
        clock.now += elapsed[-1] - elapsed[done] - skipped
        clock.compute += elapsed[-1] - skipped

    def _seconds(self, flight: Flight, stage: int) -> tuple[float, float]:
        key = flight.kind, flight.axes, flight.spread, flight.peer, stage
        if key not in self._legs:
            per_host = self._cluster.devices_per_host
            spread = flight.spread or spread_of(flight.axes, self._graph.mesh, per_host)
            if flight.peer is not None and flight.kind != "broadcast":
                spread = Spread.of([self._ranks[stage], self._ranks[flight.peer]], per_host)
            self._legs[key] = legs(flight.kind, spread, self._cluster) if spread != (1, 1) else None
        if self._legs[key] is None:
            return 0.0, 0.0
        near, far = self._legs[key]
        return near.seconds(int(flight.size)), far.seconds(int(flight.size))

    def _match(self, flight: Flight, stage: int, counts: Counter[Hashable]) -> tuple[Hashable, list[int]]:
        """The name under which the stages know a flight, and those that must have started it before it can end."""
        if PIPELINE_AXIS not in flight.axes:
            return None, []
        route: Hashable = flight.axes
        senders = [*self._tapes] if flight.peer is None else [flight.peer]
        if flight.kind == "send":
            route, senders = (stage, flight.peer), []
        elif flight.kind == "recv":
            route = flight.peer, stage
        counts[route] += 1
        return (route, counts[route]), [sender for sender in senders if sender in self._tapes]
