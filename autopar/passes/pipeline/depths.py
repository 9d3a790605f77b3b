"""Orders a step's ops into depths, between any two of which a pipeline can be cut."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from torch import fx

from autopar.cost.work import elements, product_flops
from autopar.ir import ops
from autopar.ir.graph import Pin, ShardedGraph
from autopar.ir.nodes import ancestors, descendants, results
from autopar.ir.records import input_of, marked, origin_of
from autopar.ir.traits import only_rearranges

_CHEAP_FLOPS_PER_ELEMENT = 8


class Depth(NamedTuple):
    """Forward only ever goes to a greater depth, and backward to a lesser one."""

    floor: int
    """The latest stage that it, or anything that it follows from, is pinned to."""
    number: int


_NONE = Depth(0, -1)


def _as_needed(nodes: list[fx.Node], graph: ShardedGraph) -> list[fx.Node]:
    """Put off what does not follow from the batch, such as a penalty on the weights, until an op that does needs it."""
    from_batch = descendants(graph.inputs("batch"))
    done, order, wanted = set[fx.Node](), [], set(nodes)
    for node in sorted(nodes, key=lambda node: node not in from_batch):
        needed = ancestors([node], lambda each: (value for value in each.all_input_nodes if value not in done)) - done
        done.update(needed)
        order += sorted(needed & wanted)
    return order


class OpDepths:
    """An op that uses a weight opens a depth, and other ops join the latest depth of their operands.

    A weight's depth serves again where the order allows it, so two calls of one model share all their depths, while
    an output head that is tied to the embedding gets its own.
    """

    def __init__(self, graph: ShardedGraph) -> None:
        self.of: dict[fx.Node, Depth] = {}
        self.pins: dict[Depth, int] = {}
        self.first_uses: dict[fx.Node, Depth] = {}
        self._graph = graph
        self._stored = {node: node for node in graph.placeholders}
        """The placeholder of which each of these is a view or a cast."""
        self._opened: dict[Hashable, list[Depth]] = defaultdict(list)
        self._by_position: dict[int, Depth] = {}
        self._numbers = itertools.count()
        self._carried = graph.carried()
        ends = {*graph.outputs[0], *graph.outputs[2]}
        nodes = [n for n in graph.fx.nodes if n.op == "call_function" and n.target not in (ops.like, ops.write)]
        nodes = [node for node in nodes if node not in ends]
        self._backward: set[fx.Node] = set()
        for node in nodes:
            if only_rearranges(node) and (stored := self._stored.get(node.all_input_nodes[0])):
                self._stored[node] = stored
            elif origin_of(node).phase != "forward" or not self._backward.isdisjoint(node.all_input_nodes):
                self._backward.add(node)
        nodes = [node for node in nodes if node not in self._stored]
        forward = _as_needed([node for node in nodes if node not in self._backward], graph)
        openers = {node for node in forward if self._place_forward(node)}
        self.forward = set(self.of)
        for node in reversed(forward):
            if node in self.forward and node not in openers and node.target is not operator.getitem:
                self._join_users(node)
        self._by_position = {origin_of(node).position: depth for node, depth in self.of.items()}
        for node in nodes:
            if node in self._backward:
                self._place_backward(node)
        reads = ((self.first_uses.get(state), value.all_input_nodes[0]) for state, value in self._carried.items())
        self.inseparable = [(first, self.of.get(value, first)) for first, value in reads if first]
        """The next microbatch reads a state that this one writes, so both must happen on one stage."""

    def _weights(self, node: fx.Node, is_heavy: bool) -> list[fx.Node]:
        """A buffer or another model's tensor counts if it takes real work, or if another program has placed it."""
        stored = (self._stored[value] for value in node.all_input_nodes if value in self._stored)
        return [
            each
            for each in stored
            if input_of(each) in self._graph.parameters
            or each in self._carried
            or (input_of(each).role == "borrowed" and _earlier_stage(each) is not None)
            or (is_heavy and input_of(each).role != "batch")
        ]

    def _place_forward(self, node: fx.Node) -> bool:
        """Returns whether the op needs the depth that it got."""
        origin, is_heavy = origin_of(node), product_flops(node) > _CHEAP_FLOPS_PER_ELEMENT * elements(node)
        weights = self._weights(node, is_heavy)
        depth = max((self.of.get(value, _NONE) for value in node.all_input_nodes), default=_NONE)
        if depth == _NONE and not (weights or is_heavy):
            return False
        pin = self._pin(node, weights, depth.floor)
        is_lowered = self._by_position.get(origin.position) == depth  # A bias stays with its product.
        opens = depth == _NONE or pin not in (None, self.pins.get(depth)) or (bool(weights) and not is_lowered)
        if opens:
            depth = self._open([*weights] or ([] if pin is None else [origin.module]), depth, pin)
        self.of[node] = self._by_position[origin.position] = depth
        for weight in weights:
            self.first_uses.setdefault(weight, depth)
        return opens or bool(weights)

    def _open(self, keys: list[Hashable], after: Depth, pin: int | None) -> Depth:
        known = (depth for key in keys for depth in self._opened[key])
        depth = min((each for each in known if each > after and pin in (None, self.pins.get(each))), default=None)
        if depth is None:
            depth = Depth(max(after.floor, pin or 0), next(self._numbers))
            self.pins.update({} if pin is None else {depth: pin})
            for key in keys:
                self._opened[key].append(depth)
        return depth

    def _pin(self, node: fx.Node, weights: list[fx.Node], floor: int) -> int | None:
        """The stage that the user, or an earlier compile, has given this op's module or weights."""
        graph, module = self._graph, origin_of(node).module
        unplaced = [weight for weight in weights if weight not in self.first_uses or not graph.gradient_names]
        # A module with no weights, such as an activation, may serve several parents, so it takes none of their pins.
        names = [module, *(input_of(weight).name for weight in unplaced)] if weights else []
        pin = graph.pins.get(module) or next(filter(None, map(self._pin_of, names)), None)
        held = (stage for stage in map(_earlier_stage, unplaced) if stage is not None)
        stage = pin.stage if pin else next(held, None)
        # A model that runs again, or after another, goes round the ranks once more.
        return stage if stage is None or stage >= floor else floor + (stage - floor) % graph.pipeline_size

    def _pin_of(self, name: str) -> Pin | None:
        pins = self._graph.pins
        while pins and name and name not in pins:
            name = name.rpartition(".")[0]
        return pins.get(name)

    def _join_users(self, node: fx.Node) -> None:
        """What a module does before it reaches its weight, as a norm does, goes with that weight."""
        values = [value for _, value in results(node)]
        users = [user for value in values for user in value.users if user in self.forward]
        if users and all(origin_of(user).module == origin_of(node).module for user in users):
            self.of.update(dict.fromkeys([node, *values], min(self.of[user] for user in users)))

    def _place_backward(self, node: fx.Node) -> None:
        placed = [value for value in node.all_input_nodes if value in self.of]
        weights = [self.first_uses[each] for each in self._weights(node, False) if each in self.first_uses]
        if placed or weights:
            bounds = [self.of[value] for value in placed if value in self._backward]
            bounds += filter(None, [self._by_position.get(origin_of(node).position)])
            self.of[node] = min(bounds) if bounds else max([*weights, *map(self.of.__getitem__, placed)])


def _earlier_stage(weight: fx.Node) -> int | None:
    earlier = marked(weight).earlier
    return earlier.stage if earlier else None
