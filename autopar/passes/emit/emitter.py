"""What the emitters of all ops share while they write one rank's step, or the body of one of its loops."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir import onednn, ops
from autopar.ir.emitted import Collective, Emitted
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import has_routed_rows, op_name
from autopar.ir.rank_program import RankProgram
from autopar.ir.records import Loop, amend, attach, input_of, origin_of, placed, set_val, timing_of, type_of, val_of
from autopar.ir.types import tensor_type
from autopar.layout import Layout, Partial
from autopar.layout.layout import is_routed
from autopar.passes.emit.in_place import overwrite_operands
from autopar.passes.emit.names import total_labels
from autopar.passes.emit.position import Position
from autopar.rank import loop

Emit = Callable[..., Any]
"""Takes the emitter, the shared node, and what the rank has for each of its arguments: None if on another stage.
Returns what stands for the node from then on, mostly a node of the rank's graph."""

_EMITTERS: dict[Any, Emit] = {}


def emits(*kinds: Any) -> Callable[[Emit], Emit]:
    """Register the emitter of some ops, or of one of fx's kinds of node. "call_function" is for all other ops."""

    def register(function: Emit) -> Emit:
        _EMITTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


class Emitter:
    trip: fx.Node
    """In a body: the argument that numbers the trip."""

    def __init__(self, graph: ShardedGraph, at: Sequence[int], names: dict[fx.Node, str]) -> None:
        self.graph, self.names, self.position = graph, names, Position(at)
        self.out = fx.Graph()
        self.program = RankProgram(self.out, graph.constants)
        self.comm = self.out.placeholder("comm")
        self.nodes: Sequence[fx.Node] = ()
        """The shared nodes that it writes, with those of the loops among them."""
        self.values: dict[fx.Node, Any] = {}
        self.buckets: dict[fx.Node, fx.Node] = {}
        """The memory of each all-reduced bucket."""
        self.slots: dict[fx.Node, tuple[fx.Node, int]] = {}
        """The bucket and the offset of each `pack`."""
        self.totals: dict[Loop | None, fx.Node] = {}
        """Where each loop keeps its totals, under their `labels`. They may be read after a later loop."""
        self.labels: dict[fx.Node, str] = {}
        self.broken_off: dict[Loop, Callable[[], None]] = {}
        """After a loop's sweep: what writes the rest of it."""
        self.name = ""
        self.loop: Loop | None = None
        self.keeps = False
        """Whether this body takes forward's values, or else recomputes the marked ones."""
        self.local_calls: dict[Hashable, Any] = {}
        self._types: dict[tuple[int, Layout], Tensor] = {}
        self.routes = bool(graph.calls(ops.route))
        """Whether rows have been sorted for the routed ops."""

    def begin_step(self, nodes: Sequence[fx.Node]) -> None:
        self.optimizer, held = self.out.placeholder("optimizer"), set(nodes)
        self.take_more_arguments()
        for index, node in enumerate(self.graph.placeholders):
            if node in held and not (self.graph.pauses and input_of(node).role == "incoming"):
                self.program.inputs.append(index)
                self.values[node] = self.node(node, "placeholder", self.names[node], (), self.type(node))
        self.labels = total_labels(nodes, self.names)

    def take_more_arguments(self) -> None:
        """Of a step: those between the optimizer and the inputs."""

    def begin_body(self, name: str, of: Loop, at: Sequence[int], keeps: bool) -> Emitter:
        body = Emitter(self.graph, at, self.names)
        body.name, body.loop, body.keeps, body.slots, body.labels = name, of, keeps, self.slots, self.labels
        body.program.sizes = self.program.sizes
        body.trip = body.out.placeholder("microbatch" if of.axis == self.graph.time_axis else "trip")
        body.totals[of] = body.out.placeholder("totals")
        return body

    def knowing(self, twins: Mapping[fx.Node, fx.Node]) -> Emitter:
        """A view of this one, whose bodies take the twin of each shared node in its place."""
        made = copy.copy(self)
        made.names = {twins[node]: name for node, name in self.names.items()}
        made.labels = {twins[node]: label for node, label in self.labels.items()}
        made.buckets = {twins[node]: memory for node, memory in self.buckets.items()}
        made.slots = {twins[pack]: (twins[bucket], offset) for pack, (bucket, offset) in self.slots.items()}
        return made

    def take_bundle(self, name: str, values: Sequence[fx.Node], outer: Emitter | None = None) -> None:
        """Give a body one more argument. A bundle from `outer` serves every trip; any other is emptied."""
        with self.out.inserting_after(self.out.find_nodes(op="placeholder")[-1]):
            bundle = self.out.placeholder(name)
        buckets = outer.buckets if outer else {}
        types = [val_of(buckets[value]) if value in buckets else self.type(value) for value in values]
        set_val(bundle, tuple(types))
        for value, item in zip(values, self._unbundled(bundle, types, drains=outer is None, like=values)):
            (self.buckets if value in buckets else self.values)[value] = item

    def flat(self, values: Sequence[fx.Node]) -> list[fx.Node]:
        """The emitted nodes that stand for these values."""
        found: list[fx.Node] = []
        fx.map_arg([self.values[value] for value in values], found.append)
        return found

    def adopt(self, body: Emitter, values: Sequence[fx.Node], flat: Sequence[fx.Node], bundle: fx.Node) -> None:
        """Go on with values that a body has returned in a bundle."""
        items = iter(self._unbundled(bundle, [val_of(node) for node in flat], drains=True, like=flat))
        self.values.update({value: fx.map_arg(body.values[value], lambda _: next(items)) for value in values})

    def _unbundled(self, bundle: fx.Node, types: list[Any], drains: bool, like: Sequence[fx.Node]) -> list[fx.Node]:
        if not types:
            return []
        opened = set_val(self.out.call_function(loop.drain if drains else loop.bundle, (bundle,)), types)
        items = []
        for index, (val, model) in enumerate(zip(types, like)):
            name = "bucket" if model.target is ops.bucket else self.names.get(model, model.name)
            items.append(
                set_val(self.out.create_node("call_function", operator.getitem, (opened, index), name=name), val)
            )
        return items

    def emit(self, nodes: Sequence[fx.Node]) -> None:
        """The body of a loop among `nodes` is left to that loop's emitter."""
        self.nodes = nodes
        for node in nodes:
            if node.op != "placeholder" and timing_of(node).loop == self.loop:
                emitter = _EMITTERS.get(node.target) if node.op == "call_function" else None
                args: Any = fx.map_arg(node.args, self.values.get)
                self.values[node] = (emitter or _EMITTERS[node.op])(self, node, *args)

    def finish(self) -> RankProgram:
        for node in self.out.nodes:
            if onednn.is_faster(node, self.graph.device):
                amend(node, Emitted, onednn=True)
        if not (self.graph.strategy.inductor or self.graph.probed):  # Inductor plans its own memory.
            overwrite_operands(self.out)
        return self.program

    def type(self, value: fx.Node) -> Tensor:
        """Of the rank's part of a shared value."""
        return self.local(type_of(value), placed(value).layout)

    def local(self, val: Tensor, layout: Layout) -> Tensor:
        key = (id(val), layout)
        if key not in self._types:
            self._types[key] = tensor_type(self.position.shape(val.shape, layout), val.dtype)
        return self._types[key]

    def call(self, node: fx.Node, target: Any, args: Sequence[Any], val: Any) -> fx.Node:
        """Write a call on behalf of the shared `node`, whose name and origin it takes."""
        return self.node(node, "call_function", target, args, val)

    def node(self, node: fx.Node, op: str, target: Any, args: Sequence[Any], val: Any) -> fx.Node:
        made = torch_private.create_node(self.out, op, target, self.names.get(node) or op_name(target), tuple(args), {})
        if self.routes and has_routed_rows(node):
            is_all = all(map(is_routed, (placed(node).layout, *placed(node).needs)))
            amend(made, Emitted, routed="all" if is_all else "some")
        return attach(set_val(made, val), origin_of(node))

    def neutral(self, node: fx.Node, val: Tensor, layout: Layout = ()) -> fx.Node:
        """A tensor that changes nothing in the reduction that `layout` has yet to do."""
        op = next((placement.op for placement in layout if isinstance(placement, Partial)), "sum")
        made = self.call(node, torch.ops.aten.full.default, (list(val.shape), _neutral_element(op, val.dtype)), val)
        made.kwargs = {"dtype": val.dtype, "device": self.graph.device}
        return made

    def record(self, started: fx.Node, collective: Collective) -> fx.Node:
        self.program.collectives.append(collective)
        return attach(started, collective)


def _neutral_element(op: str, dtype: torch.dtype) -> float | bool:
    if op == "sum" or dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min
