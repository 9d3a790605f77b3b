"""Leaves the logits that a wrapped module returns beside its loss uncomputed, until something reads them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import copy_node, operands, set_operands
from autopar.ir.records import Placed, attach, choices_of, completed, origin_of, placed, timing_of
from autopar.ir.traits import traits, view_source
from autopar.layout import DATA_AXIS, Layout, Partial
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.passes.memory.heads import Head
from autopar.passes.sharding.equalize import kernels_may_differ
from autopar.rules.facts import facts_of


def return_recipes(graph: ShardedGraph, head: Head) -> None:
    """Only for results that get no gradient. A recipe has copies of the weights, so it outlasts the optimizer's step:

    mark(tanh(mm(x, w)))   becomes   mark(recipe(tanh(mm(clone(x), clone(w)))))
    """
    strategy = graph.strategy
    if not (graph.own_batch and graph.ending) or strategy.independent_microbatches or strategy.cuda_graphs:
        return
    for index, mark in enumerate(graph.outputs[0]):
        if index not in graph.incoming and (chain := _chain(graph, head, mark)):
            with graph.fx.inserting_after(chain[-1]):
                end = graph.add_beside(chain[-1], ops.recipe, (chain[-1],), Placed.alike(placed(mark).layout))
            with graph.fx.inserting_before(end):
                end.update_arg(0, _copied(graph, chain))
            attach(end, replace(origin_of(end), region=0))
            mark.update_arg(0, end)
            graph.remove_unused()


def _chain(graph: ShardedGraph, head: Head, mark: fx.Node) -> list[fx.Node]:
    """The ops from the product to a result, if each rank can run them alone, each on the result of the one before."""
    chain, mesh = [mark], slice(graph.time_axis)
    while (node := chain[-1]) is not head.product:
        value, *others = operands(node) or [node]
        if not node.args or node.args[0] is not value or not choices_of(value) or not placed(value).layout:
            return []
        kind, layout = traits(value), placed(value).layout[mesh]
        is_plain = not (kind.random or kind.impure or facts_of(value).fallback or facts_of(value).rule.contiguous)
        is_local = layout == placed(node).needs[0][mesh] and not any(isinstance(each, Partial) for each in layout)
        is_near = timing_of(value).stage == timing_of(head.product).stage
        if not (is_plain and is_local and is_near and head.is_wide(value)) or any(map(head.is_wide, others)):
            return []
        chain.append(value)
    sizes = zip(graph.mesh.names, graph.mesh.shape, placed(mark).layout)
    has_copies = any(size > 1 and cut is None and name not in (DATA_AXIS, PIPELINE_AXIS) for name, size, cut in sizes)
    return [] if has_copies and kernels_may_differ(graph) else chain[:0:-1]


def _copied(graph: ShardedGraph, chain: list[fx.Node]) -> fx.Node:
    """For the whole batch at once."""

    def at_once(layout: Layout) -> Layout:
        return (*layout[: graph.time_axis], *(None for _ in graph.time_axes))

    def lasting(node: fx.Node, value: fx.Node, need: Layout) -> fx.Node:
        if traits(view_source(value)).cast and graph.microbatches == 1:  # As of a weight, under autocast.
            return value
        records = replace(origin_of(node), region=0), timing_of(node), Placed.alike(need)
        return graph.add_beside(value, torch.ops.aten.clone.default, (value,), *records)

    made = None
    for node in chain:
        needs = tuple(map(at_once, placed(node).needs))
        given = [lasting(node, *each) for each in list(zip(operands(node), needs))[bool(made) :]]
        values, made = [made, *given] if made else given, copy_node(graph.fx, node)
        set_operands(made, values)
        choices = (*choices_of(node)[: graph.time_axis], *(None for _ in graph.time_axes))
        attach(made, Placed(at_once(placed(node).layout), needs), replace(completed(node), choices=choices))
        attach(made, replace(origin_of(node), region=0))
    assert made is not None
    return made
