"""The emitter of loops: a submodule for each piece of the body, and the calls and transfers that a timetable lists."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from autopar.ir import ops
from autopar.ir.emitted import Emitted
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, operands, shape_of
from autopar.ir.reasons import BetweenPieces
from autopar.ir.records import (
    Loop,
    Origin,
    attach,
    detach,
    origin_of,
    placed,
    require,
    set_val,
    timing_of,
    type_of,
    val_of,
)
from autopar.ir.timetable import BETWEEN, OUTSIDE_LOOP, Action, LoopEvent, Piece
from autopar.passes.emit.emitter import Emitter, emits
from autopar.passes.emit.messages import between_stages
from autopar.passes.emit.position import Position, on_trip
from autopar.rank import collectives, loop

Links = dict[Piece, dict[Piece, list[fx.Node]]]
"""For each piece: what one microbatch needs there from each other piece."""


@emits(ops.loop)
def _loop(step: Emitter, node: fx.Node, trips: int) -> None:
    """Microbatches follow the graph's timetable. An inner loop is one piece, whose trips run in order."""
    graph, this = step.graph, require(node, Loop)
    if this.axis > graph.time_axis:
        events: Sequence[LoopEvent] = [LoopEvent("run", Action(_piece(node), trip)) for trip in range(trips)]
    else:
        assert graph.timetable is not None
        events = graph.timetable.events[
            step.position.coordinates[graph.pipeline_axis] if graph.pipeline_size > 1 else 0
        ]
    if this in step.broken_off:
        step.broken_off.pop(this)()
    elif body := [each for each in step.nodes if this.contains(each)]:
        _LoopEmitter(step, this, body, events).run()


def _piece(node: fx.Node) -> Piece:
    return timing_of(node).piece


def _label(piece: Piece) -> str:
    return f"{piece.part}_{piece.stage}"


@dataclass
class _Body:
    name: str
    emitter: Emitter
    is_shorter: bool
    returned: list[tuple[Piece | None, Any]]
    """Each bundle that it returns, for a piece or for the end of the step, and the values in it."""


class _LoopEmitter:
    """Trips share a submodule unless their shapes differ."""

    def __init__(self, step: Emitter, this: Loop, nodes: list[fx.Node], events: Sequence[LoopEvent]) -> None:
        self._graph, self._step, self._loop, self._events = step.graph, step, this, iter(events)
        self._is_inner = this.axis > step.graph.time_axis
        actions = [event.action for event in events if event.kind == "run"]
        self._last = set({action.piece: action for action in actions}.values())
        recomputing = {_piece(node).stage for node in nodes if node.target is ops.either}
        self._kept = {
            (stage, microbatch)
            for ((part, stage), microbatch), following in itertools.pairwise(actions)
            if part == "forward" and stage in recomputing and following == (("backward", stage), microbatch)
        }
        """The microbatches of each stage that are not recomputed."""
        self._nodes = {keeps: _needed(nodes, keeps) for keeps in {False, bool(self._kept)}}
        self._links = {keeps: _links(this, each, keeps) for keeps, each in self._nodes.items()}
        self._pieces = {keeps: _by_piece(each) for keeps, each in self._nodes.items()}
        self._messages = {} if self._is_inner else _messages(step.graph, this)
        self._twins = dict(zip(step.graph.fx.nodes, step.graph.shorter.nodes)) if step.graph.shorter else {}
        self._types: dict[tuple[Piece, Piece, bool], list[tuple[Position, Any]]] = defaultdict(list)
        self._modules: dict[tuple[Piece, bool, bool], list[_Body]] = defaultdict(list)
        self._bundles: dict[tuple[Action, Piece], fx.Node] = {}
        self._started: dict[tuple[Action, Piece], fx.Node] = {}
        self._unshared, self._shared = _by_piece(nodes), dict[Piece, tuple[list[fx.Node], fx.Node]]()
        self._share_all(only_sweep=BETWEEN in events)
        self._totals = step.totals[this] = self._call(loop.new_totals, (), "totals")

    def run(self) -> None:
        """Up to the end of the sweep, or of the loop."""
        for event in self._events:
            if event == BETWEEN:
                self._step.broken_off[self._loop] = self._resume
                return
            if event.kind == "run":
                self._run(event.action)
            else:
                self._transfer(event)

    def _resume(self) -> None:
        self._share_all(only_sweep=False)
        self.run()

    def _share_all(self, only_sweep: bool) -> None:
        for piece in [piece for piece in self._unshared if piece.part == "sweep" or not only_sweep]:
            self._shared[piece] = self._share(piece, self._unshared.pop(piece))

    def _share(self, piece: Piece, nodes: list[fx.Node]) -> tuple[list[fx.Node], fx.Node]:
        """What a piece takes from before the loop, the same for each trip: mostly weights and buckets."""
        inputs = [value for node in nodes if node.target is not ops.transfer for value in node.all_input_nodes]
        outside = (value for value in inputs if not self._loop.contains(value) or _is_from_sweep(value, piece))
        shared = [*dict.fromkeys(outside)]
        shared += [node for node in nodes if node in self._step.buckets]
        values = [self._step.buckets.get(value) or self._step.values[value] for value in shared]
        return shared, self._call(loop.bundle, (values,), f"for_{self._name(piece)}")

    def _name(self, piece: Piece) -> str:
        """Unique among a rank's submodules."""
        return f"{self._step.name}_loop_{self._loop.number}".lstrip("_") if self._is_inner else _label(piece)

    def _at(self, trip: int) -> tuple[int, ...]:
        return on_trip(self._step.position.coordinates, self._loop.axis, trip)

    def _is_shorter(self, trip: int) -> bool:
        return not self._is_inner and self._graph.is_shorter(trip)

    def _sized(self, nodes: list[fx.Node], trip: int) -> list[fx.Node]:
        """The nodes as this trip has them."""
        return [self._twins[node] for node in nodes] if self._is_shorter(trip) else nodes

    def _call(self, target: Any, args: Any, name: str, val: Any = ()) -> fx.Node:
        made = self._step.out.create_node("call_function", target, tuple(args), name=name)
        set_val(made, val)
        return made

    def _run(self, action: Action) -> None:
        (piece, microbatch), step = action, self._step
        keeps = (piece.stage, microbatch) in self._kept and (piece.part != "sweep" or self._graph.keeps_sweep)
        if not self._pieces[keeps][piece]:  # Backward recomputes all of it, and no other stage needs it.
            return
        module = self._module(action, keeps)
        given = [self._arrived(Action(source, microbatch), piece) for source in self._links[keeps][piece]]
        args: Any = (step.comm, microbatch, self._totals, self._shared[piece][1], *given)
        call = step.out.create_node("call_module", module.name, args)
        vals = [tuple(val_of(value) for value in values) for _, values in module.returned]
        title = f"microbatch {microbatch}: {piece.part} of stage {piece.stage}"
        if self._is_inner:
            title = f"trip {microbatch} of loop {self._loop.number}"
            step.position.inner.append((module.emitter.position, self._loop.axis, microbatch))
        attach(set_val(call, vals), Emitted(title=title))
        step.program.collectives += module.emitter.program.collectives
        for index, (to, values) in enumerate(module.returned):
            name = f"to_{_label(to)}_mb{microbatch}" if to else f"from_{_label(piece)}"
            bundle = self._call(operator.getitem, (call, index), name, vals[index])
            if to is None:
                step.adopt(module.emitter, _lasting(self._nodes[keeps], piece), values, bundle)
            else:
                self._bundles[action, to] = bundle

    def _arrived(self, source: Action, piece: Piece) -> fx.Node:
        if (source, piece) in self._bundles:
            return self._bundles.pop((source, piece))
        started = self._started.pop((source, piece))
        return self._call(collectives.wait, (started,), f"from_{_label(source.piece)}", val_of(started))

    def _transfer(self, event: LoopEvent) -> None:
        graph, step, (source, microbatch) = self._graph, self._step, event.action
        assert event.to is not None
        key = event.action, event.to
        if event.kind == "sent":
            self._call(collectives.wait, (self._started.pop(key),), "sent", None)
            return
        values, types = self._messages[event.to][source], self._message_types(source, event.to, microbatch)
        reason = BetweenPieces(source.part == "backward", source.stage, event.to.stage)
        origin = replace(origin_of(values[-1]), phase="backward" if reason.gradients else "forward")
        if event.kind == "send":
            args = self._bundles.pop(key), graph.coordinate_of(event.to.stage)
        else:
            args = types, graph.coordinate_of(source.stage)
        self._started[key] = between_stages(step, event.kind, *args, types, origin, reason)
        detach(self._started[key], Origin)

    def _message_types(self, source: Piece, to: Piece, microbatch: int) -> Any:
        known, at = self._types[source, to, self._is_shorter(microbatch)], self._at(microbatch)
        for position, types in known:
            if position.agrees_with(at):
                return types
        position, values = Position(at), self._sized(self._messages[to][source], microbatch)
        types = [(list(position.shape(shape_of(v), placed(v).layout)), type_of(v).dtype) for v in values]
        known.append((position, types))
        return types

    def _module(self, action: Action, keeps: bool) -> _Body:
        piece, trip = action
        at, is_shorter = self._at(trip), self._is_shorter(trip)
        nodes = self._pieces[keeps][piece]
        is_last = action in self._last and any(timing_of(node).last for node in nodes)
        known = self._modules[piece, keeps, is_last]
        for module in known:
            if module.is_shorter == is_shorter and module.emitter.position.agrees_with(at):
                return module
        suffixes = {"_kept": keeps, "_last": is_last, f"_shape{len(known)}": known}
        name = self._name(piece) + "".join(suffix for suffix, applies in suffixes.items() if applies)
        outer = self._step.knowing(self._twins) if is_shorter else self._step
        emitter = outer.begin_body(name, self._loop, at, keeps)
        emitter.take_bundle("shared", self._sized(self._shared[piece][0], trip), outer)
        for source, values in self._links[keeps][piece].items():
            emitter.take_bundle(f"from_{_label(source)}", self._sized(values, trip))
        emitter.emit(self._sized([node for node in nodes if is_last or not timing_of(node).last], trip))
        if is_shorter:  # The rest of the step knows its values by the graph's own nodes.
            made = emitter.values
            made |= {node: made[twin] for node, twin in self._twins.items() if twin in made}
        all_links = [*self._links[keeps].items(), *self._messages.items()]
        wanted = {to: links[piece] for to, links in all_links if piece in links}
        returned: list[tuple[Piece | None, Any]] = [(to, emitter.flat(values)) for to, values in wanted.items()]
        returned += [(None, emitter.flat(_lasting(nodes, piece)))] if is_last else []
        emitter.out.output([values for _, values in returned])
        self._step.program.pieces |= {**emitter.program.pieces, name: emitter.finish()}
        known.append(_Body(name, emitter, is_shorter, returned))
        return known[-1]


def _by_piece(nodes: list[fx.Node]) -> dict[Piece, list[fx.Node]]:
    found = defaultdict(list)
    for node in nodes:
        found[_piece(node)].append(node)
    return found


def _inputs(node: fx.Node, keeps: bool) -> list[fx.Node]:
    return [operands(node)[keeps]] if node.target is ops.either else node.all_input_nodes


def _needed(nodes: list[fx.Node], keeps: bool) -> list[fx.Node]:
    """The ops that a microbatch runs if it keeps its forward values, or if it recomputes them."""
    roots = [
        node
        for node in nodes
        if timing_of(node).last
        or val_of(node) is None
        or node.target is ops.accumulate
        or ops.transfer in (node.target, *(user.target for user in node.users))
    ]
    needed = ancestors(roots, lambda node: _inputs(node, keeps) if node.target is not ops.transfer else ())
    return [node for node in nodes if node in needed]


def _links(this: Loop, nodes: list[fx.Node], keeps: bool) -> Links:
    links: dict[Piece, dict[Piece, dict[fx.Node, None]]] = {piece: {} for piece in _by_piece(nodes)}
    for node in nodes:
        # A carried state's next value names its last one only to share its place.
        for value in _inputs(node, keeps)[: 1 if node.target is ops.accumulate else None]:
            if this.contains(value) and timing_of(value).repeats and _piece(value) != _piece(node):
                links[_piece(node)].setdefault(_piece(value), {})[value] = None
    return {piece: {source: list(values) for source, values in each.items()} for piece, each in links.items()}


def _messages(graph: ShardedGraph, this: Loop) -> Links:
    """The links between stages, of all ranks."""
    return _links(this, [node for node in graph.fx.nodes if node.target is ops.transfer], False)


def _lasting(nodes: list[fx.Node], piece: Piece) -> list[fx.Node]:
    """What the rest of the step takes from a piece."""

    def outlasts(node: fx.Node, user: fx.Node) -> bool:
        return timing_of(user).part in OUTSIDE_LOOP or _is_from_sweep(node, _piece(user))

    return [node for node in nodes if _piece(node) == piece and any(outlasts(node, user) for user in node.users)]


def _is_from_sweep(value: fx.Node, reader: Piece) -> bool:
    """Whether it is a total of the sweep, which a later piece reads as it is."""
    return timing_of(value).last and timing_of(value).part == "sweep" != reader.part
