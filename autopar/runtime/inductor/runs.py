"""Cuts a rank's graph into runs of pure compute, and the calls that stay as they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from autopar.ir.records import Emitted, attach, copy_records, origin_of, set_val, type_of, val_of
from autopar.rank import collectives
from autopar.runtime.inductor.kinds import (
    can_wait,
    is_alias,
    is_compute,
    is_item,
    is_product,
    is_pure,
    places_of,
    used_results,
)
from autopar.runtime.inductor.repeats import repeat_what_grows

aten = torch.ops.aten

FEWEST_FUSED = 2
"""With fewer ops that Inductor writes code for, there is nothing to fuse."""
_SHORTEST_LAYER = 8
"""Fewer ops than this join the next layer's run, as a residual sum does its norm."""
_MOST_HELD_BYTES = 32 * 2**20
"""How much the writes at the end of a run may keep alive, where no layer ends it."""

_SMALL_BYTES = 2**17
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
        while value not in self.inputs and is_alias(value):
            value = value.all_input_nodes[0]
        return value


def cut(original: fx.Graph) -> Iterator[fx.Node | Run]:
    """A copy of the graph's nodes, in an order in which they can run.

    A run ends where a call communicates, writes state or needs one of its values; and with each layer and phase, so
    that repeated layers give equal runs. It copies gradients into their buckets itself. Other writes into a bucket or
    a total wait for its end.
    """
    graph = _with_separate_writes(original)
    repeat_what_grows(graph)
    nodes: dict[fx.Node, None] = {}
    writes: list[fx.Node] = []
    place, held_bytes, places = ("", ""), 0, places_of(graph)
    for node in graph.nodes:
        if is_item(node):
            continue
        if is_compute(node):
            here = place if is_alias(node) else places[node]
            is_new = here[0] != place[0] or (here != place and sum(not is_alias(n) for n in nodes) >= _SHORTEST_LAYER)
            if (is_new and place[0]) or (held_bytes > _MOST_HELD_BYTES and not here[1]):
                yield from _ended(nodes, writes)
                nodes, writes, held_bytes = {}, [], 0
            nodes.update(dict.fromkeys(_with_items(node)))
            place = here
        elif nodes and can_wait(node):
            if node.target is aten.copy_.default and node.args[1] in nodes:
                nodes[node] = None
            else:
                writes.append(node)
            held_bytes += sum(type_of(value).nbytes for value in _terms(node))
        else:
            goes_first = is_pure(node) or _gathers_ahead(node, nodes)
            if not goes_first or any(value in nodes for value in node.all_input_nodes):
                yield from _ended(nodes, writes)
                nodes, writes, held_bytes, place = {}, [], 0, ("", "")
            yield from _with_items(node)


def _gathers_ahead(node: fx.Node, run: Iterable[fx.Node]) -> bool:
    """Whether a gather of weights may be started or awaited before the ops so far, so that it splits no norm in two.

    Only a product is worth overlapping, and not even that with the wait for a small message.
    """
    start = node.all_input_nodes[0] if node.target is collectives.wait else node
    if start.target is not collectives.all_gather_many or "update" in (
        origin_of(start).phase,
        origin_of(node).phase,
    ):
        return False
    is_small = start is not node and sum(type_of(value).nbytes for value in node.users) < _SMALL_BYTES
    return is_small or not any(map(is_product, run))


def _with_separate_writes(original: fx.Graph) -> fx.Graph:
    """`sum(x, out=slot)` becomes `slot.copy_(sum(x))`, so that the sum can be fused. Products write in place."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(original, {}))
    for node in [node for node in graph.nodes if node.target in _WITHOUT_OUT]:
        options = dict(node.kwargs)
        slot = options.pop("out")
        node.target, node.kwargs = _WITHOUT_OUT[node.target], options
        with graph.inserting_after(node):
            copy_records(node, graph.call_function(aten.copy_.default, (slot, node)))
    return graph


def _ended(nodes: dict[fx.Node, None], writes: list[fx.Node]) -> Iterator[fx.Node | Run]:
    views = _views_for_others(nodes)
    inside = {node: None for node in nodes if node not in views}
    outputs = [node for node in inside if any(user not in inside for user in node.users)]
    if _is_worth_it(list(inside)):
        yield from _draws_as_inputs(inside)
        inputs = dict.fromkeys(value for node in inside for value in node.all_input_nodes if value not in inside)
        yield from (node for node in nodes if node in views)
        yield Run(list(inside), list(inputs), outputs)
    else:
        yield from nodes
    yield from writes


def _draws_as_inputs(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """Give each draw its number in a tensor on the host, or no two layers with dropout would share a compile."""
    for node in nodes:
        if node.target is torch.ops.autopar.random_bits.default and node.args[2]:
            with node.graph.inserting_before(node):
                number = node.graph.create_node("get_attr", f"draw__{node.args[1]}")
            constant = torch.tensor(node.args[1], device="cpu")
            attach(set_val(number, constant), Emitted(constant=constant))
            node.update_arg(1, number)
            yield number


def _views_for_others(nodes: dict[fx.Node, None]) -> set[fx.Node]:
    """The views of a run's inputs that others use too. They stay outside, as the optimizer writes through some."""
    of_inputs: dict[fx.Node, None] = {}
    for node in nodes:
        if is_alias(node) and all(value in of_inputs or value not in nodes for value in node.all_input_nodes):
            of_inputs[node] = None
    found: set[fx.Node] = set()
    for node in reversed(of_inputs):
        if any(user in found or user not in nodes for user in node.users):
            found.update(_with_items(node))
    return found


def _is_worth_it(nodes: list[fx.Node]) -> bool:
    ops = [node for node in nodes if not (is_alias(node) or is_item(node))]
    fused = [node for node in ops if not is_product(node)]
    return len(fused) >= FEWEST_FUSED and any(val.numel() > 1 for node in fused for val in _tensors(node))


def _terms(write: fx.Node) -> list[fx.Node]:
    values = (value for value in write.all_input_nodes if value.target is not collectives.slot)
    return [value for value in values if isinstance(val_of(value), Tensor)]


def _with_items(node: fx.Node) -> list[fx.Node]:
    """A call with several results is one statement."""
    return [node, *(item for user in node.users if is_item(user) for item in _with_items(user))]


def _tensors(node: fx.Node) -> list[Tensor]:
    return [*used_results(node), *(val_of(value) for value in node.all_input_nodes)]
