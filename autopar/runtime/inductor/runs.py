"""Cuts a rank's graph into runs of pure compute, and the calls that stay as they are."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir import collectives, loop
from autopar.ir.graph import is_view
from autopar.ir.layers import layer_of
from autopar.layout.shards import take
from autopar.runtime.inductor.backend import can_trace

aten = torch.ops.aten

FEWEST_FUSED = 2
"""With fewer ops that Inductor writes code for, there is nothing to fuse."""
_SHORTEST_LAYER = 8
"""Fewer ops than this join the next layer's run, as a residual sum does its norm."""
_MOST_HELD_BYTES = 32 * 2**20
"""How much the writes at the end of a run may keep alive, where no layer ends it."""

_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward}
_PRODUCTS |= {torch.ops.autopar.attention, torch.ops.autopar.attention_backward}
_WITHOUT_OUT = {
    aten.add.out: aten.add.Tensor,
    aten.mul.out: aten.mul.Tensor,
    aten.sum.IntList_out: aten.sum.dim_IntList,
}


@dataclass
class Run:
    """Ops that write nothing but slots of buckets. No output is a view of an input."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]

    def owner(self, value: fx.Node) -> fx.Node:
        """The value whose memory this one may share."""
        while value not in self.inputs and _is_view(value):
            value = value.all_input_nodes[0]
        return value


def cut(original: fx.Graph) -> Iterator[fx.Node | Run]:
    """A copy of the graph's nodes, in an order in which they can run.

    A run ends where a call communicates, writes state or needs one of its values; and with each layer and phase, so
    that repeated layers give equal runs. It copies gradients into their buckets itself. Other writes into a bucket or
    a total wait for its end.
    """
    graph = _with_separate_writes(original)
    _widen_late(graph)
    nodes: dict[fx.Node, None] = {}
    writes: list[fx.Node] = []
    place, held_bytes, places = ("", ""), 0, _places(graph)
    for node in graph.nodes:
        if _is_item(node):
            continue
        if _is_compute(node):
            here = place if _is_view(node) else places[node]
            is_new = here[0] != place[0] or (here != place and sum(not _is_view(n) for n in nodes) >= _SHORTEST_LAYER)
            if (is_new and place[0]) or (held_bytes > _MOST_HELD_BYTES and not here[1]):
                yield from _ended(nodes, writes)
                nodes, writes, held_bytes = {}, [], 0
            nodes.update(dict.fromkeys(_with_items(node)))
            place = here
        elif nodes and _can_wait(node):
            if node.target is aten.copy_.default and node.args[1] in nodes:
                nodes[node] = None
            else:
                writes.append(node)
            held_bytes += sum(value.meta["val"].nbytes for value in _terms(node))
        else:
            if not _is_pure(node) or any(value in nodes for value in node.all_input_nodes):
                yield from _ended(nodes, writes)
                nodes, writes, held_bytes, place = {}, [], 0, ("", "")
            yield from _with_items(node)


def _widen_late(graph: fx.Graph) -> None:
    """Move a cast to more bits down to its first use, so that the narrow value is what passes between two runs."""
    for node in reversed(list(graph.find_nodes(op="call_function", target=aten._to_copy.default))):
        source = owner = node.all_input_nodes[0]
        while _is_view(owner) and owner.all_input_nodes:
            owner = owner.all_input_nodes[0]
        if node.users and _is_compute(owner) and source.meta["val"].itemsize < node.meta["val"].itemsize:
            moved = [node]
            for value in moved:
                moved += [user for user in value.users if is_view(user) and isinstance(user.meta["val"], Tensor)]
            first = min((user for value in moved for user in value.users if user not in moved), default=None)
            if first is not None and first.op != "output" and _phase(first) == _phase(node):
                for value in sorted(value for value in moved if value < first):
                    first.prepend(value)


def _with_separate_writes(original: fx.Graph) -> fx.Graph:
    """`sum(x, out=slot)` becomes `slot.copy_(sum(x))`, so that the sum can be fused. Products write in place."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(original, {}))
    for node in [node for node in graph.nodes if node.target in _WITHOUT_OUT]:
        options = dict(node.kwargs)
        slot = options.pop("out")
        node.target, node.kwargs = _WITHOUT_OUT[node.target], options
        with graph.inserting_after(node):
            graph.call_function(aten.copy_.default, (slot, node)).meta.update(node.meta)
    return graph


def _ended(nodes: dict[fx.Node, None], writes: list[fx.Node]) -> Iterator[fx.Node | Run]:
    views = _views_for_others(nodes)
    inside = {node: None for node in nodes if node not in views}
    outputs = [node for node in inside if any(user not in inside for user in node.users)]
    if _is_worth_it(list(inside)):
        inputs = dict.fromkeys(value for node in inside for value in node.all_input_nodes if value not in inside)
        yield from (node for node in nodes if node in views)
        yield Run(list(inside), list(inputs), outputs)
    else:
        yield from nodes
    yield from writes


def _views_for_others(nodes: dict[fx.Node, None]) -> set[fx.Node]:
    """The views of a run's inputs that others use too. They stay outside, as the optimizer writes through some."""
    of_inputs: dict[fx.Node, None] = {}
    for node in nodes:
        if _is_view(node) and all(value in of_inputs or value not in nodes for value in node.all_input_nodes):
            of_inputs[node] = None
    found: set[fx.Node] = set()
    for node in reversed(of_inputs):
        if any(user in found or user not in nodes for user in node.users):
            found.update(_with_items(node))
    return found


def _is_worth_it(nodes: list[fx.Node]) -> bool:
    ops = [node for node in nodes if not (_is_view(node) or _is_item(node))]
    fused = [node for node in ops if getattr(node.target, "overloadpacket", None) not in _PRODUCTS]
    return len(fused) >= FEWEST_FUSED and any(val.numel() > 1 for node in fused for val in _tensors(node))


def _places(graph: fx.Graph) -> dict[fx.Node, tuple[str, str]]:
    """The phase, and the layer: "model.layers.3" for "model.layers.3.mlp.up". A copy or a cast goes with its user."""
    found, place = {}, ("", "")
    for node in reversed(graph.nodes):
        if _is_compute(node) and not _is_view(node):
            origin = node.meta["origin"]
            follows = (origin.again and not origin.region) or node.target is aten._to_copy.default
            if not (follows and origin.phase == place[0] and any(user in found for user in _readers(node))):
                place = origin.phase, layer_of(origin.module)
            found[node] = place
    return found


def _readers(value: fx.Node) -> Iterator[fx.Node]:
    for user in value.users:
        yield from _readers(user) if _is_item(user) or _is_view(user) else [user]


def _phase(node: fx.Node) -> str | None:
    return node.meta["origin"].phase if "origin" in node.meta else None


def _is_compute(node: fx.Node) -> bool:
    if node.op != "call_function" or not _is_pure(node) or not can_trace(node):
        return False
    operands, results = [value.meta.get("val") for value in node.all_input_nodes], _results(node)
    # Inductor writes no code for complex numbers.
    return bool(results) and all(isinstance(val, Tensor) and not val.is_complex() for val in [*operands, *results])


def _is_pure(node: fx.Node) -> bool:
    if node.op in ("placeholder", "get_attr") or node.target in (take, collectives.slot):
        return True
    schema = torch_private.schema(node.target)
    return schema is not None and not schema.is_mutable and bool(node.users)


def _can_wait(node: fx.Node) -> bool:
    """Whether the node fills a slot or a total, which only a later collective or loop helper reads."""
    target: Any = node.args[0] if node.target is aten.copy_.default else node.kwargs.get("out")
    fills_a_slot = isinstance(target, fx.Node) and target.target is collectives.slot
    return not node.users and (fills_a_slot or node.target in (loop.accumulate, loop.accumulate_product, loop.collect))


def _terms(write: fx.Node) -> list[fx.Node]:
    values = (value for value in write.all_input_nodes if value.target is not collectives.slot)
    return [value for value in values if isinstance(value.meta.get("val"), Tensor)]


def _is_view(node: fx.Node) -> bool:
    return _is_view(node.all_input_nodes[0]) if _is_item(node) else is_view(node) or node.target is take


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _with_items(node: fx.Node) -> list[fx.Node]:
    """A call with several results is one statement."""
    return [node, *(item for user in node.users if _is_item(user) for item in _with_items(user))]


def _results(node: fx.Node) -> list[Any]:
    """The types of the results that are used."""
    val = node.meta.get("val")
    if isinstance(val, list):
        return [user.meta.get("val") if _is_item(user) else None for user in node.users]
    return [val]


def _tensors(node: fx.Node) -> list[Tensor]:
    return [*_results(node), *(value.meta["val"] for value in node.all_input_nodes)]
