"""Orders the step so that communication runs beside compute."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph, is_view, operands, shape_of
from autopar.layout.layout import local_shape


def schedule(graph: ShardedGraph) -> ShardedGraph:
    """Fuse gradient reductions into buckets; start each collective early and wait for it late.

    Expects reshards. Afterwards a collective is a start and a `wait`, with whatever does not need it in between.
    Buckets start as backward fills them, and are awaited only at the end of the step.
    """
    _hoist_collectives(graph)
    _fuse_buckets(graph)
    _insert_waits(graph)
    return graph


def _hoist_collectives(graph: ShardedGraph) -> None:
    """Start a collective once its operand exists. A count over the batch, such as of labels, can go first of all."""
    from_batch: set[fx.Node] = set()
    for node in graph.fx.nodes:
        is_weight = node.op == "placeholder" and node.meta["input"].role != "batch"
        if not is_weight and not ops.is_sink(node) and all(value in from_batch for value in node.all_input_nodes):
            from_batch.add(node)
    first: set[fx.Node] = set()
    for node in reversed(list(graph.fx.nodes)):
        if node in first or (node in from_batch and ops.is_collective(node) and not shape_of(node)):
            first.update([node], node.all_input_nodes)
        elif ops.is_collective(node):
            source = operands(node)[0]
            if source.op == "call_function" and not ops.is_collective(source) and _phase(source) == _phase(node):
                source.append(node)
    for node in sorted((node for node in first if node.op != "placeholder"), reverse=True):
        graph.placeholders[-1].append(node)


def _phase(node: fx.Node) -> str:
    return node.meta["origin"].phase


def _fuse_buckets(graph: ShardedGraph) -> None:
    fused = _reductions_that_can_wait(graph)
    open_buckets: dict[Any, list[fx.Node]] = defaultdict(list)
    filled: dict[Any, int] = defaultdict(int)
    buckets = []
    for node in fused:
        step, val = node.meta["step"], node.meta["val"]
        key = (step.axes, val.dtype)
        open_buckets[key].append(node)
        filled[key] += math.prod(local_shape(val.shape, step.before, [0] * len(step.before))) * val.itemsize
        if filled[key] >= graph.strategy.bucket_bytes:
            buckets.append(open_buckets.pop(key))
            del filled[key]
    reduced = [value for members in [*buckets, *open_buckets.values()] for value in _make_bucket(graph, members)]
    late = set(reduced)
    for node in [*reduced, *(node for node in graph.fx.nodes if node not in late)]:
        if node.op != "output" and (node in late or ops.has_effect(node) or not late.isdisjoint(node.all_input_nodes)):
            late.add(node)
            graph.output.prepend(node)


def _reductions_that_can_wait(graph: ShardedGraph) -> list[fx.Node]:
    """The sums of gradients and scalars that only cheap ops separate from the end of the step."""
    can_wait: set[fx.Node] = set()
    for_state: set[fx.Node] = set()
    for node in reversed(graph.fx.nodes):
        if ops.is_sink(node) or all(ops.is_sink(u) or (u in can_wait and _is_cheap(u)) for u in node.users):
            can_wait.add(node)
        if node.target is ops.like or not for_state.isdisjoint(node.users):
            for_state.add(node)
    fused = []
    after_fused: set[fx.Node] = set()
    for node in graph.fx.nodes:
        if not after_fused.isdisjoint(node.all_input_nodes):
            after_fused.add(node)
        elif ops.is_all_reduce(node) and node in can_wait and (node in for_state or not shape_of(node)):
            step = node.meta["step"]
            if step.before[step.axes[0]].op == "sum":
                fused.append(node)
                after_fused.add(node)
    return fused


def _is_cheap(node: fx.Node) -> bool:
    own = (ops.mark, ops.like, ops.reshard, ops.update_whole, operator.getitem, torch.ops.aten._to_copy.default)
    return node.target in own or is_view(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _make_bucket(graph: ShardedGraph, members: list[fx.Node]) -> list[fx.Node]:
    """Replace these all-reduces by one, started after the last of them. Returns the reduced values."""
    packed, reduced = [], []
    for node in members:
        with graph.fx.inserting_before(node):
            meta, before = node.meta, node.meta["step"].before
            packed.append(graph.add(ops.pack, node.args, meta["val"], meta["origin"], layout=before, needs=[before]))
    last = members[-1].meta
    step = last["step"] if len(members) == 1 else replace(last["step"], reason=_bucket_reason(members))
    with graph.fx.inserting_before(members[-1]):
        needs = [value.meta["layout"] for value in packed]
        bucket = graph.add(ops.reduce_bucket, (packed,), [v.meta["val"] for v in packed], last["origin"], needs=needs)
        bucket.meta["step"] = step
        for index, node in enumerate(members):
            meta = node.meta
            reduced.append(graph.add(ops.unpack, (bucket, index), meta["val"], meta["origin"], layout=meta["layout"]))
    for node, value in zip(members, reduced):
        node.replace_all_uses_with(value)
        graph.fx.erase_node(node)
    return reduced


def _bucket_reason(members: list[fx.Node]) -> str:
    gradients = sum(_phase(node) == "backward" for node in members)
    counts = {"gradient": gradients, "result": len(members) - gradients}
    parts = [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
    return f"sums {' and '.join(parts)} in one bucket"


def _insert_waits(graph: ShardedGraph) -> None:
    for node in list(graph.fx.nodes):
        if ops.is_collective(node):
            with graph.fx.inserting_before(min(node.users)):
                waited = graph.add(ops.wait, (node,), node.meta["val"], node.meta["origin"])
            waited.meta["layout"] = node.meta.get("layout")
            node.replace_all_uses_with(waited, lambda user: user.target is not ops.wait)
