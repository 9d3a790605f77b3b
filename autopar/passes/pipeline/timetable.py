"""The schedules of a pipeline, as tables, and the one scheduler that turns any table into each rank's events."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence

from autopar.cost.work import work
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands
from autopar.ir.records import origin_of, timing_of
from autopar.ir.timetable import BETWEEN, Action, LoopEvent, Piece, Timetable

Table = Callable[[int, int, int, int], list[Action]]
"""From a rank's coordinate, and the numbers of ranks, of stages on each and of microbatches, to the rank's actions."""


def gpipe(rank: int, ranks: int, rounds: int, count: int) -> list[Action]:
    """Every forward, and then every backward in reverse."""
    ahead = [(rank + ranks * turn, microbatch) for turn in range(rounds) for microbatch in range(count)]
    forward = [Action(Piece("forward", stage), microbatch) for stage, microbatch in ahead]
    return forward + [Action(Piece("backward", stage), microbatch) for stage, microbatch in reversed(ahead)]


def one_forward_one_backward(rank: int, ranks: int, rounds: int, count: int) -> list[Action]:
    """Fill the pipeline, then alternate. With several stages on a rank, microbatches go round in groups of `ranks`."""
    order = _in_groups(ranks, rounds, count)
    forward = [Action(Piece("forward", rank + ranks * turn), m) for turn, m in order]
    backward = [Action(Piece("backward", rank + ranks * (rounds - 1 - turn)), m) for turn, m in order]
    lead = ranks - 1 - rank if rounds == 1 else 2 * (ranks - 1 - rank) + (rounds - 1) * ranks
    actions = forward[:lead]
    for index, action in enumerate(backward):
        actions += [*forward[lead + index : lead + index + 1], action]
    return [action for action in actions if action.microbatch < count]


def _in_groups(ranks: int, rounds: int, count: int) -> list[tuple[int, int]]:
    """Turns and microbatches. The last group is filled up."""
    return [
        (turn, m) for first in range(0, count, ranks) for turn in range(rounds) for m in range(first, first + ranks)
    ]


def sweep(rank: int, ranks: int, rounds: int, count: int) -> list[Action]:
    """What comes before any schedule, if its microbatches wait for a total."""
    order = _in_groups(ranks, rounds, count)
    return [Action(Piece("sweep", rank + ranks * turn), m) for turn, m in order if m < count]


def zero_bubble(rank: int, ranks: int, rounds: int, count: int) -> list[Action]:
    """The weights' gradients lag by the rank's coordinate, and fill the time in which later stages would be done."""
    actions, waiting = [], deque[Action]()
    for action in one_forward_one_backward(rank, ranks, rounds, count):
        actions.append(action)
        if action.piece.part == "backward":
            waiting.append(Action(Piece("weights", action.piece.stage), action.microbatch))
            actions += [waiting.popleft()] if len(waiting) > rank else []
    return [*actions, *waiting]


TABLES: dict[str, Table] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": one_forward_one_backward,
    "zero_bubble": zero_bubble,
}


def add_timetable(graph: ShardedGraph) -> ShardedGraph:
    """Order each rank's pieces and messages by the strategy's schedule.

    Expects pieces and transfers. Afterwards the graph has a timetable, which with one microbatch is only for show.
    """
    ranks, count = graph.pipeline_size, graph.microbatches
    if ranks == count == 1:
        return graph
    loads: dict[Piece, float] = defaultdict(float)
    messages: dict[Piece, dict[Piece, None]] = defaultdict(dict)
    for node in graph.fx.nodes:
        timing, phase = timing_of(node), origin_of(node).phase
        if timing.repeats:
            loads[timing.piece] += work(node, graph) / (1 if graph.strategy.independent_microbatches else count)
        elif count == 1 and timing.stage is not None and phase != "update":
            loads[Piece(phase, timing.stage)] += work(node, graph)
        if node.target is ops.transfer:
            source = timing_of(operands(node)[0]).piece
            if graph.coordinate_of(source.stage) != graph.coordinate_of(timing.piece.stage):
                messages[source][timing.piece] = None
    rounds = max((piece.stage for piece in loads), default=0) // ranks + 1
    table = TABLES[graph.strategy.schedule] if ranks > 1 else one_forward_one_backward
    tables = [sweep, table] if any(piece.part == "sweep" for piece in loads) else [table]
    rows = [[action for each in tables for action in each(rank, ranks, rounds, count)] for rank in range(ranks)]
    graph.timetable = timetable(rows, loads, messages)
    return graph


def timetable(
    rows: Sequence[Sequence[Action]], loads: Mapping[Piece, float], messages: Mapping[Piece, Collection[Piece]]
) -> Timetable:
    """Play a table through, and order all events by when their actions end.

    Every rank then starts its sends and receives in that one order, so they would match even if each blocked. A receive
    is started before the action during which its message arrives, and a send is awaited once it has been used.
    """
    ranks = len(rows)
    spans = _played(rows, loads)
    events: list[list[LoopEvent]] = [[] for _ in rows]
    arriving: dict[Action, list[Action]] = defaultdict(list)
    sweeping = sum(action.piece.part == "sweep" for action in spans)
    for done, action in enumerate(sorted(spans, key=lambda action: spans[action][1]), 1):
        own = events[action.piece.stage % ranks]
        if action.piece in loads:
            own.append(LoopEvent("run", action))
        for source in arriving.pop(action, ()):
            events[source.piece.stage % ranks].append(LoopEvent("sent", source, action.piece))
        for piece in messages.get(action.piece, ()):
            own.append(LoopEvent("send", action, piece))
            events[piece.stage % ranks].append(LoopEvent("recv", action, piece))
            arriving[Action(piece, action.microbatch)].append(action)
        for row in events if done == sweeping else ():
            row.append(BETWEEN)
    return Timetable(events, {action: span for action, span in spans.items() if action.piece in loads})


def _played(rows: Sequence[Sequence[Action]], loads: Mapping[Piece, float]) -> dict[Action, tuple[float, float]]:
    """Each action's start and end, in an order in which they can run. A piece with no ops keeps its place."""
    chain = sorted({action.piece for row in rows for action in row}, key=lambda piece: piece.order)
    follows: dict[Piece, Piece | None] = {}
    latest = None
    for piece in chain:
        follows[piece], latest = latest, latest if piece.part == "weights" else piece
    spans: dict[Action, tuple[float, float]] = {}
    for is_sweep in (True, False):
        queues = [deque(action for action in row if (action.piece.part == "sweep") == is_sweep) for row in rows]
        _play(queues, follows, loads, spans)
    return spans


def _play(
    queues: list[deque[Action]],
    follows: Mapping[Piece, Piece | None],
    loads: Mapping[Piece, float],
    spans: dict[Action, tuple[float, float]],
) -> None:
    """Add these actions to `spans`, after all that it has."""
    clocks = [max((end for _, end in spans.values()), default=0.0)] * len(queues)
    while any(queues):
        done = len(spans)
        for rank, queue in enumerate(queues):
            while queue:
                piece, microbatch = queue[0]
                earlier = follows[piece]
                needed = (0.0, 0.0) if earlier is None else spans.get(Action(earlier, microbatch))
                if needed is None:
                    break
                start = max(clocks[rank], needed[1])
                clocks[rank] = end = start + loads.get(piece, 0)
                spans[queue.popleft()] = start, end
        assert len(spans) > done, f"the table's ranks wait for each other, at {[q[0] for q in queues if q]}"
