"""Keeps each weight where the first plan that used it has put it, so that a later compile moves no state."""

from __future__ import annotations

from collections.abc import Sequence

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import shape_of
from autopar.ir.records import Earlier, Input, Marked, amend, completed, input_of, marked, timing_of
from autopar.ir.state import State
from autopar.layout import Cut, GroupCut, Layout, Shape
from autopar.layout.layout import apart, together, with_placement
from autopar.runtime.state.sharded_state import sharded_state
from autopar.trace.traced import Traced


class KeptLayouts:
    def __init__(self) -> None:
        self._kept: dict[tuple[Input, Shape], Earlier] = {}
        # ZeRO stores and steps a weight in other layouts than the one that the loss computes with.
        self._stored: dict[tuple[str, Shape], Layout] = {}
        self._stepped: dict[tuple[str, Shape], Layout] = {}

    @property
    def is_empty(self) -> bool:
        return not self._kept

    def remember(self, graph: ShardedGraph) -> None:
        for node in graph.placeholders:
            if (described := input_of(node)).role == "state" and node.users:
                kept = Earlier(graph.input_layouts[described], completed(node).reasons, timing_of(node).stage)
                self._kept[described, shape_of(node)] = kept
                self._stored[described.name, shape_of(node)] = graph.stored(node)
        for node in graph.fx.find_nodes(op="call_function", target=ops.update):
            for name, value in zip(*node.args[:2]):
                self._stepped[name, shape_of(value)] = graph.stored(value)

    def pin(self, traced: Traced) -> None:
        """Keep each weight where an earlier compile, or another program, has put it."""
        graph = traced.graph
        for node in graph.placeholders:
            described = input_of(node)
            kept = self._kept.get((described, shape_of(node)))
            if described.role == "borrowed" and not marked(node).spec:
                held = sharded_state(traced.tensors[described]).layout_on(graph.mesh)
                kept = _as_held(held, graph) if held else None
            if kept is not None:
                layout = together(apart(kept.layout, graph.mesh)) if graph.strategy.sync else kept.layout
                amend(node, Marked, earlier=kept._replace(layout=layout))

    def of_states(self, states: Sequence[State]) -> tuple[dict[str, Layout], dict[str, Layout]]:
        """Where the plans so far store these weights, and where they step them, by name."""
        shapes = {state.name: state.tensor.shape for state in states}
        stored, stepped = (
            {name: layout for (name, shape), layout in layouts.items() if shapes.get(name) == shape}
            for layouts in (self._stored, self._stepped)
        )
        return stored, stepped


def _as_held(layout: Layout, graph: ShardedGraph) -> Earlier:
    """How another program stores a tensor. No op computes on a cut in groups, so on such an axis it is whole."""
    stage, layout = None, tuple(None if isinstance(each, GroupCut) else each for each in layout)
    if graph.pipeline_size > 1 and isinstance(cut := layout[graph.pipeline_axis], Cut):
        stage, layout = cut.owners.runs[0][0], with_placement(layout, graph.pipeline_axis, None)
    return Earlier(layout, ("another program",) * len(layout), stage)
