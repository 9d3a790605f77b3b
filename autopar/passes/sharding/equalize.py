"""Keeps the ranks' copies of a whole value bit-equal, where each computes its own with kernels that need not agree.

Some CUDA kernels add with atomics, and Inductor tunes its kernels on each rank. A weight that is whole on `tp` would
get a slightly different gradient on each rank, and its copies would drift apart.
"""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, operands, result_types, shape_of
from autopar.ir.reasons import SameBits
from autopar.ir.records import (
    LayoutStep,
    NodeRecord,
    Placed,
    Resharded,
    input_of,
    origin_of,
    placed,
    resharded,
    timing_of,
    type_of,
)
from autopar.ir.traits import is_collective, is_reduction, is_slice, traits
from autopar.ir.types import tensor_type
from autopar.layout import DATA_AXIS, Cut, GroupCut, Layout, Owners, Partial
from autopar.layout.layout import with_placement
from autopar.layout.mesh import batch_axes
from autopar.layout.sizes import examples

aten = torch.ops.aten


def kernels_may_differ(graph: ShardedGraph) -> bool:
    return graph.device.type != "cpu" or graph.strategy.inductor


def equalize_copies(graph: ShardedGraph) -> ShardedGraph:
    """Have each element of what outlives the step come from one rank: of gradients, state, the norm and results.

    Expects transfers. Afterwards each rank keeps its part of its own copy, and gathers the rest. What has come out of a
    collective on that axis is equal already, and so is what elementwise ops have made of such values:
        like(mm(x, g): [8, 16])   becomes   like(all_gather(slice(mm(x, g)): [8@tp, 16]))
    """
    if kernels_may_differ(graph):
        _Equalizer(graph).run()
    return graph


class _Equalizer:
    def __init__(self, graph: ShardedGraph) -> None:
        self._graph = graph
        mesh = graph.mesh
        apart = {DATA_AXIS} if graph.has_own_rows else set()
        self._axes = frozenset(i for i, name in enumerate(mesh.names) if mesh.shape[i] > 1 and name not in apart)
        self._unsure: dict[fx.Node, frozenset[int]] = {}
        """The axes along which ranks that hold the same part of a value may have different bits."""
        ids = (operands(route)[0] for route in graph.calls(ops.route))
        self._routers = ancestors(ids, lambda node: [each for each in node.all_input_nodes if _is_discrete(each)])
        """The ops that pick experts. Ranks that share a token must pick the same, even at a near tie."""

    def run(self) -> None:
        for node in list(self._graph.fx.nodes):
            for value in dict.fromkeys(self._lasting(node)):
                node.replace_input_with(value, self._equal(value, node))
            self._unsure[node] = self._unsure_axes(node)

    def _lasting(self, node: fx.Node) -> list[fx.Node]:
        """The operands that are kept beyond the step, or that decide how weights change."""
        if node.op == "output":
            return [*self._graph.outputs[0], *self._graph.outputs[2]]
        if node in self._routers:
            return [value for value in operands(node) if not _is_discrete(value)]
        if node.target is ops.update:
            return [node.args[3]] if isinstance(node.args[3], fx.Node) else []
        # Once it is cut within ZeRO's groups, no gather reaches the other groups' copies.
        into_groups = is_slice(node) and isinstance(placed(node).layout[resharded(node).step.axes[0]], GroupCut)
        return operands(node)[:1] if node.target is ops.like or into_groups else []

    def _unsure_axes(self, node: fx.Node) -> frozenset[int]:
        if node.op != "call_function" or node.target is ops.updated:
            return frozenset()
        inherited = frozenset().union(*(self._unsure[value] for value in node.all_input_nodes))
        if is_collective(node):
            step = resharded(node).step
            # Groups may add in different orders, which shows from three terms on.
            terms = math.prod(self._graph.mesh.shape[axis] for axis in step.axes)
            rounds = is_reduction(node) and terms > 2 and _has_floats(node)
            return (self._axes if rounds else inherited).difference(step.axes)
        return inherited if _is_repeatable(node) else self._axes

    def _equal(self, value: fx.Node, user: fx.Node) -> fx.Node:
        graph, layout, wanted = self._graph, placed(value).layout, timing_of(user)
        axes = {axis for axis in self._unsure[value] if layout[axis] is None}
        if graph.pipeline_size > 1 and (wanted.stage, timing_of(value).stage) != (None, None):
            axes.discard(graph.pipeline_axis)
        if user.target is ops.like and input_of(ops.state_of(user)).name in graph.deferred:
            axes.difference_update(batch_axes(graph.mesh))
        if not axes or not type_of(value).numel() or any(isinstance(each, Partial) for each in layout):
            return value
        origin, dtype = replace(origin_of(value), again=False), type_of(value).dtype

        def add(target: Any, args: tuple[Any, ...], val: Tensor, layout: Layout, *more: NodeRecord) -> fx.Node:
            return graph.add(target, args, val, origin, wanted, Placed(layout, (placed(args[0]).layout,)), *more)

        made, is_scalar = value, not shape_of(value)
        with graph.fx.inserting_before(user):
            if is_scalar:
                made = add(aten.unsqueeze.default, (made, 0), tensor_type((1,), dtype), layout)
            steps = self._slices(shape_of(made), layout, sorted(axes))
            steps += [
                LayoutStep("all_gather", each.axes, each.after, each.before, SameBits()) for each in reversed(steps)
            ]
            for step in steps:
                made = add(ops.reshard, (made,), type_of(made), step.after, Resharded(step))
            if is_scalar:
                made = add(aten.squeeze.dim, (made, 0), type_of(value), layout)
        self._unsure[made] = self._unsure[value] - axes
        return made

    def _slices(self, shape: tuple[int, ...], layout: Layout, axes: list[int]) -> list[LayoutStep]:
        steps = []
        for axis in axes:
            ranks, taken = self._graph.mesh.shape[axis], {cut.dim for cut in layout if isinstance(cut, Cut)}
            waste = [(dim in taken, -(-size // ranks) * ranks / size) for dim, size in enumerate(examples(shape))]
            dim = waste.index(min(waste))
            cut = with_placement(layout, axis, Cut(dim, Owners.deal(shape[dim], [ranks])[0]))
            steps.append(LayoutStep("slice", (axis,), layout, cut, SameBits()))
            layout = cut
        return steps


def _is_repeatable(node: fx.Node) -> bool:
    """Whether equal operands give equal results with any kernel: no sum of floats is involved."""
    kind = traits(node)
    if kind.own or kind.pointwise or kind.view or kind.cast or node.target in (operator.getitem, aten.cat.default):
        return True
    return not any(map(_has_floats, node.all_input_nodes))


def _is_discrete(node: fx.Node) -> bool:
    """Also an op with several results, such as `topk`, if one of them is."""
    return not all(val is None or val.is_floating_point() or val.is_complex() for val in result_types(node))


def _has_floats(node: fx.Node) -> bool:
    return any(val is not None and (val.is_floating_point() or val.is_complex()) for val in result_types(node))
