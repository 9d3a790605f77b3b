"""Gives each run that is worth compiling its inputs and outputs. The other calls stay as they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from autopar import progress
from autopar.ir.emitted import Emitted, emitted
from autopar.ir.records import attach, copy_records, origin_of, set_val, val_of
from autopar.ir.runs import is_alias, is_item, is_product, segments, used_results, with_items
from autopar.layout.sizes import example
from autopar.runtime.inductor.repeats import repeat_what_grows

aten = torch.ops.aten

FEWEST_FUSED = 2
"""With fewer ops that Inductor writes code for, there is nothing to fuse."""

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

    @property
    def is_routed(self) -> bool:
        """Whether dim 0 of all its tensors is a number of rows that changes with each call."""
        return emitted(self.nodes[0]).routed is not None

    def note_compile(self) -> None:
        progress.note(f"Inductor compiles {len(self.nodes)} ops of {origin_of(self.nodes[-1]).phase}")

    def owner(self, value: fx.Node) -> fx.Node:
        """The value whose memory this one may share."""
        while value not in self.inputs and is_alias(value):
            value = value.all_input_nodes[0]
        return value


def cut(original: fx.Graph) -> Iterator[fx.Node | Run]:
    """A copy of the graph's nodes, in an order in which they can run."""
    graph = _with_separate_writes(original)
    repeat_what_grows(graph)
    for before, nodes, writes in segments(graph):
        yield from before
        yield from _as_run(nodes)
        yield from writes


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


def _as_run(nodes: dict[fx.Node, None]) -> Iterator[fx.Node | Run]:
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
            found.update(with_items(node))
    return found


def _is_worth_it(nodes: list[fx.Node]) -> bool:
    ops = [node for node in nodes if not (is_alias(node) or is_item(node))]
    fused = [node for node in ops if not is_product(node)]
    return len(fused) >= FEWEST_FUSED and any(example(val.numel()) > 1 for node in fused for val in _tensors(node))


def _tensors(node: fx.Node) -> list[Tensor]:
    return [*used_results(node), *(val_of(value) for value in node.all_input_nodes)]
