"""Gathers a value again where it is needed again, so that only its shard is kept in between."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.layers import layer_of
from autopar.ir.nodes import copy_node, descendants, operands, producer, set_operands, shard_bytes, varies
from autopar.ir.reasons import GatherAgain
from autopar.ir.records import Resharded, amend, attach, input_of, origin_of, placed, resharded, timing_of, type_of
from autopar.ir.traits import is_collective, is_gather, is_view, only_rearranges, traits
from autopar.ir.types import VaryingType
from autopar.layout import Partial
from autopar.passes.memory.narrow import narrow_gathers

LEAST_SAVED_BYTES = 2**18
"""To save less is not worth a message's latency."""


def repeat_gathers(graph: ShardedGraph) -> ShardedGraph:
    """Gather a stage 3 parameter for each turn of its layer, and a large activation once more for backward.

    Expects reshards. Afterwards no whole copy outlives its use. A parameter's gather has a `turn`, by which they are
    later fused and started early. What is only read in fewer bits, as under autocast, is moved in those.
    """
    if graph.strategy.zero == 3:
        _repeat_for_turns(graph)
    _repeat_for_backward(graph)
    return graph


class _Regathering:
    """Makes a gathered value anew from its shard, with the views and casts that lie between the two."""

    def __init__(self, graph: ShardedGraph) -> None:
        self._graph = graph
        self.root: dict[fx.Node, fx.Node] = {}
        """For each value that can be made anew: the gather or the parameter that it starts from."""
        self.made: set[fx.Node] = set()
        self._known: dict[fx.Node, dict[fx.Node, fx.Node]] = {}

    def forget(self, root: fx.Node) -> None:
        """The next reader gets a gather of its own."""
        self._known.pop(root, None)

    def give(self, reader: fx.Node, wanted: list[fx.Node], label: Callable[[fx.Node], None]) -> None:
        """Let an op read copies of these operands. `label` is called with each new collective."""

        def copy_of(value: fx.Node) -> fx.Node:
            if value not in self.root:
                return value
            known = self._known.setdefault(self.root[value], {})
            if value not in known:
                known[value] = copy_node(self._graph.fx, value, copy_of)
                self.made.add(attach(known[value], origin_of(reader), timing_of(reader)))
                if is_collective(value):
                    label(known[value])
            return known[value]

        with self._graph.fx.inserting_before(reader):
            set_operands(reader, [copy_of(value) if value in wanted else value for value in operands(reader)])


def _repeat_for_turns(graph: ShardedGraph) -> None:
    copies, parameters = _Regathering(graph), set(graph.parameter_nodes)
    root, last_turn = copies.root, dict[fx.Node, int]()
    turn, layer = 0, None

    def label(gather: fx.Node) -> None:
        if operands(gather)[0] in parameters:
            amend(gather, Resharded, turn=turn)

    for node in list(graph.fx.nodes):
        values = node.all_input_nodes
        derived = [value for value in values if value in root]
        if node.target is ops.reshard and values[0] in parameters:
            root[node] = values[0]
        elif derived and only_rearranges(node) and values[0] in root:
            root[node] = root[values[0]]
        elif derived:
            for param in dict.fromkeys(root[value] for value in derived):
                if layer != (own := (_layer_of(param), origin_of(node).phase)):
                    turn, layer = turn + 1, own
                if turn - last_turn.get(param, -2) > 1:
                    copies.forget(param)
                last_turn[param] = turn
            copies.give(node, derived, label)
    graph.remove_unused()
    narrow_gathers(graph, copies.made)


def _layer_of(param: fx.Node) -> str:
    """ "model.layers.3" for "model.layers.3.mlp.up.weight", and the owning module for a name with no number."""
    name = input_of(param).name
    owner = name.rpartition(".")[0]
    return layer_of(owner) or owner or name


def _repeat_for_backward(graph: ShardedGraph) -> None:
    """All of backward's readers share one gather, as the gradients of q's, k's and v's weights do."""
    gathers = [node for node in graph.calls(ops.reshard) if _can_repeat(graph, node)]
    if graph.probed or not gathers:
        return
    copies, readers = _Regathering(graph), set[fx.Node]()
    root, activations = copies.root, _activations(graph)
    for gather in (node for node in gathers if node in activations and node not in root):
        waiting = [gather]
        while waiting:
            root[value := waiting.pop()] = gather
            for user in value.users:
                (waiting.append if _hands_on(graph, user) else readers.add)(user)
    held = {_memory(value) for node in readers if traits(node).sink for value in node.all_input_nodes}
    for node in sorted(node for node in readers if origin_of(node).phase == "backward"):
        # The second operand of `either` is for a microbatch whose backward follows at once.
        values = operands(node)[: 1 if node.target is ops.either else None]
        wanted = [value for value in values if value in root and _memory(value) not in held]
        if wanted := [value for value in wanted if _saves(value, operands(root[value])[0], node)]:
            copies.give(node, wanted, _label_again)
    if copies.made:
        graph.remove_unused()
        narrow_gathers(graph, {*root, *copies.made})


def _activations(graph: ShardedGraph) -> set[fx.Node]:
    """What comes from the batch. What all microbatches share is held through the loop anyway."""
    if graph.microbatches == 1:
        return descendants(graph.inputs("batch"))
    return descendants(node for node in graph.calls(ops.reshard) if varies(node, graph.time_axis))


def _can_repeat(graph: ShardedGraph, gather: fx.Node) -> bool:
    """A large gather in forward, but not of a term of a sum, nor of one trip's part in an inner loop."""
    if origin_of(gather).phase != "forward" or not _hands_on(graph, gather):
        return False
    if any(isinstance(placement, Partial) for placement in placed(gather).layout):
        return False
    return not any(varies(gather, axis) for axis in graph.time_axes[1:]) and _is_large(gather, operands(gather)[0])


def _hands_on(graph: ShardedGraph, node: fx.Node) -> bool:
    """Whether the node is its operand in another form, which can be made again."""
    if node.target is ops.reshard:
        return is_gather(node) and resharded(node).step.axes[0] not in graph.time_axes
    return (only_rearranges(node) or node.target is torch.ops.aten.clone.default) and len(node.all_input_nodes) == 1


def _saves(value: fx.Node, shard: fx.Node, reader: fx.Node) -> bool:
    """Whether it is better for this reader that the shard is kept, and not the memory of `value`."""
    return timing_of(shard).stage in (None, timing_of(reader).stage) and _is_large(_memory(value), _memory(shard))


def _memory(value: fx.Node) -> fx.Node:
    """What stays alive with a value."""
    while is_view(op := producer(value)[0]) or op.target is ops.mark:
        value = operands(op)[0]
    return value


def _is_large(whole: fx.Node, shard: fx.Node) -> bool:
    """A plan with symbols also serves calls that are far longer than its example."""
    width = min(1, type_of(whole).itemsize / type_of(shard).itemsize)  # The shard is cast as the whole is.
    saved = shard_bytes(whole, placed(whole).layout) - width * shard_bytes(shard, placed(shard).layout)
    return saved >= (1 if isinstance(type_of(whole), VaryingType) else LEAST_SAVED_BYTES)


def _label_again(gather: fx.Node) -> None:
    amend(gather, Resharded, step=replace(resharded(gather).step, reason=GatherAgain()))
