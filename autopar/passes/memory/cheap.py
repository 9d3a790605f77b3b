"""Chooses the cheap ops that backward repeats, by a minimum cut between forward's products and backward."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import fx

from autopar import torch_private
from autopar.cost.work import product_flops
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, operands, producer, results, shard_bytes
from autopar.ir.records import choices_of, input_of, origin_of, placed, timing_of
from autopar.ir.ties import compared_values
from autopar.ir.traits import is_view, traits
from autopar.layout import Layout
from autopar.passes.flow import SINK, SOURCE, Arc, sink_side

aten = torch.ops.aten

_FUSED_IN_BACKWARD = {aten._softmax_backward_data, aten._log_softmax_backward_data}
_FUSED_IN_BACKWARD |= {
    aten.native_layer_norm_backward,
    aten.native_group_norm_backward,
    aten.native_batch_norm_backward,
}
_PRICE_OF_KEEPING = 32
"""Of a byte that is kept, in bytes that a repeated op reads or writes."""


class _CollectiveResult(NamedTuple):
    """What a collective makes of a value. That is never repeated."""

    value: fx.Node
    layout: Layout


_Memory = fx.Node | _CollectiveResult


class CheapOps:
    """Products, attention, collectives and what lasts beyond a product, such as a residual stream, are kept.

    With `only_fused`, so is all that a product in backward reads. The rest costs no time once Inductor has fused it.
    """

    def __init__(self, graph: ShardedGraph, only_fused: bool) -> None:
        self._graph, self._only_fused = graph, only_fused
        self._read_by = functools.cache(_read_by)
        calls = [node for node in graph.ops() if node.op == "call_function" and not _shares_memory(node)]
        self._forward = [node for node in calls if origin_of(node).phase == "forward"]
        self._free = self._held_anyway()
        readers: dict[int | None, list[fx.Node]] = defaultdict(list)
        for node in calls:
            if origin_of(node).phase == "backward":
                readers[timing_of(node).stage].append(node)
        allowed = set(filter(_is_cheap, self._forward)) - self._free - self._lasting() - self._needed_at_once()
        if graph.inner_trips:  # What a loop makes does not outlast its trip.
            allowed = {node for node in allowed if not any(choices_of(node)[graph.time_axis + 1 :])}
        if graph.strategy.inductor:  # Other code may round a copy another way.
            allowed -= compared_values(calls)
        self._repeated = {stage: self._cut(each, allowed, stage) for stage, each in readers.items()}

    def repeats(self, value: fx.Node, need: Layout | None, stage: int | None) -> bool:
        """Whether an op of this stage's backward, which needs `value` in this layout, gets a copy of it."""
        memory = _memory(value, need)
        return isinstance(memory, fx.Node) and producer(memory)[0] in self._repeated.get(stage, ())

    def _held_anyway(self) -> set[fx.Node]:
        """The inputs, and what all microbatches share, such as a weight in 16 bits."""
        found = {node for node in self._graph.fx.nodes if node.op in ("placeholder", "get_attr")}
        if self._graph.microbatches > 1:
            shared = {node for node in found if node.op == "get_attr" or input_of(node).role == "state"}
            for node in self._graph.fx.nodes:
                if node.op == "call_function" and shared.issuperset(node.all_input_nodes):
                    shared.add(node)
            found |= shared
        return found

    def _lasting(self) -> set[fx.Node]:
        """The ops whose result is read again behind a product. A copy would live as long as the value itself."""
        depth: dict[fx.Node, int] = {}
        read_at: dict[_Memory, set[int]] = defaultdict(set)
        for node in self._graph.fx.nodes:
            depth[node] = max((depth[value] for value in node.all_input_nodes), default=0)
            if origin_of(node).phase == "forward" and not _shares_memory(node) and not traits(node).sink:
                for memory in self._read_by(node):
                    read_at[memory].add(depth[node])
                depth[node] += bool(product_flops(node))
        return {producer(each)[0] for each, depths in read_at.items() if isinstance(each, fx.Node) and len(depths) > 1}

    def _needed_at_once(self) -> set[fx.Node]:
        """Backward starts with what follows the last product, unless other microbatches come in between."""
        graph = self._graph
        if graph.strategy.inductor or (graph.pipeline_size > 1 and graph.microbatches > 1):
            return set()
        return set(self._forward) - ancestors(filter(product_flops, self._forward))

    def _cut(self, readers: list[fx.Node], allowed: set[fx.Node], stage: int | None) -> set[fx.Node]:
        """An op on backward's side of the cut is repeated. The edge to a value is the price of keeping it."""
        kept = {each for node in readers if self._needs_original(node) for each in self._read_by(node)}
        needed = dict.fromkeys(each for node in readers for each in self._read_by(node))
        waiting: list[tuple[_Memory, Hashable]] = [(each, SINK) for each in needed]
        arcs, seen = list[Arc](), set[Hashable]()
        while waiting:
            memory, reader = waiting.pop()
            value = memory.value if isinstance(memory, _CollectiveResult) else memory
            if value in self._free or origin_of(value).phase != "forward":
                continue
            op, vertex = producer(value)[0], ("value", memory)
            may_repeat = memory is value and op in allowed and timing_of(op).stage in (None, stage)
            maker = op if may_repeat and memory not in kept else SOURCE
            if maker is SOURCE and memory in needed:  # It is kept anyway. A mask would join all layers into one part.
                continue
            arcs.append((vertex, reader, math.inf))
            if vertex in seen:
                continue
            if maker is op and op not in seen:
                touched = [*self._read_by(op), *(result for _, result in results(op))]
                arcs.append((SOURCE, op, 1 + sum(map(_bytes, touched))))
                waiting += [(each, op) for each in self._read_by(op)]
            arcs.append((maker, vertex, _PRICE_OF_KEEPING * _bytes(memory)))
            seen.update([vertex, maker])
        return {each for each in sink_side(arcs) if isinstance(each, fx.Node)}

    def _needs_original(self, reader: fx.Node) -> bool:
        is_fused = _is_cheap(reader) or getattr(reader.target, "overloadpacket", None) in _FUSED_IN_BACKWARD
        return self._only_fused and not is_fused


def _is_cheap(op: fx.Node) -> bool:
    is_factory = torch_private.schema(op.target) is not None and not op.all_input_nodes
    return (traits(op).cheap or is_factory) and not traits(op).random


def _shares_memory(node: fx.Node) -> bool:
    return is_view(node) or node.target in (operator.getitem, ops.mark)


def _read_by(op: fx.Node) -> list[_Memory]:
    return [_memory(value, need) for value, need in with_needs(op)]


def with_needs(node: fx.Node) -> list[tuple[fx.Node, Layout | None]]:
    """Each operand, and the layout that it must have, if any."""
    values = operands(node)
    return list(zip(values, placed(node).needs or [None] * len(values)))


def _memory(value: fx.Node, need: Layout | None) -> _Memory:
    """What has to be alive for an op to read `value` in this layout."""
    while need is None or _only_slices(placed(value).layout, need):
        op = producer(value)[0]
        if not _shares_memory(op):
            return value
        value, need = with_needs(op)[0]
    return _CollectiveResult(value, need)


def _only_slices(layout: Layout, need: Layout) -> bool:
    return layout == need or all(have in (None, wanted) for have, wanted in zip(layout, need))


def _bytes(memory: _Memory) -> int:
    """On the first rank."""
    value, layout = memory if isinstance(memory, _CollectiveResult) else (memory, placed(memory).layout)
    return shard_bytes(value, layout)
