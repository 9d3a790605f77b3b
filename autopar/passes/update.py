"""Ends a step with the optimizer's update."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.records import (
    NO_VALUE,
    ONCE,
    Marked,
    Origin,
    Placed,
    amend,
    attach,
    input_of,
    origin_of,
    placed,
    timing_of,
    type_of,
)
from autopar.ir.types import tensor_type
from autopar.layout import Cut, Layout, Partial
from autopar.layout.layout import copies_along, whole
from autopar.rank import collectives


def add_update(graph: ShardedGraph) -> ShardedGraph:
    """Hand the gradients to the optimizer instead of returning them.

    Expects layouts. Afterwards an elementwise optimizer steps the part of each parameter that the rank has the gradient
    of, and any other steps whole tensors. Where that is not how the parameter is stored, the result is resharded back.
    """
    if (update := graph.update) is None:
        return graph
    results, gradients, written = graph.outputs
    graph.output.args, graph.gradient_names = ((results, [], written),), ()
    taken = [grad for grad in gradients if input_of(ops.state_of(grad)).name in update.names]
    params = [ops.state_of(grad) for grad in taken]
    latest: dict[object, Any] = {node.args[0]: node.args[1] for node in graph.calls(ops.write)}
    origin = Origin(origin_of(graph.output).source, phase="update")

    def add(target: Any, value: fx.Node, model: fx.Node, *more: fx.Node, purpose: str = "") -> fx.Node:
        """An op with the layout and the stage of `model`."""
        layouts = Placed(placed(model).layout, tuple(placed(each).layout for each in (model, *more)))
        records = timing_of(model), layouts, Marked(purpose=purpose)
        return graph.add(target, (value, *more), type_of(value), origin, *records)

    with graph.fx.inserting_before(graph.output):
        stepped = list(params)
        for index, (param, grad) in enumerate(zip(params, taken)):
            if input_of(param).name not in update.elementwise:
                attach(grad, ONCE, Placed(whole(graph.axes), (whole(graph.axes), placed(grad).needs[1])))
                amend(grad, Marked, purpose="this optimizer")
            if graph.stored(grad) != graph.stored(param):
                value = latest.get(param, param)
                if graph.replicas > 1:
                    value = add(ops.averaged, param, param)
                elif value is not param:  # What the step wrote may share memory with anything, even another parameter.
                    with graph.fx.inserting_after(value):
                        value = add(torch.ops.aten.clone.default, value, param)
                stepped[index] = add(ops.mark, value, grad, purpose="this optimizer")
        norm = squared_norm(graph, gradients, origin) if update.needs_norm and gradients else None
        names = [input_of(param).name for param in params]
        graph.add(ops.update, (names, stepped, taken, norm), None, origin, ONCE, NO_VALUE)
        for param, value in zip(params, stepped):
            if value is not param:
                new = add(ops.updated, value, value)
                stored = add(ops.like, new, param, param, purpose="the next step")
                graph.add(ops.write, (param, stored), None, origin, timing_of(param), NO_VALUE)
    graph.remove_unused()
    return graph


def squared_norm(graph: ShardedGraph, gradients: list[fx.Node], origin: Origin) -> fx.Node:
    """Each element counts once: a rank's sum is partial on just the axes that cut or place its gradients.

    Where ZeRO's groups each have a copy, all of them are summed and then divided, so every rank gets the same bits.
    """
    by_axes: dict[tuple[Layout, int], list[fx.Node]] = defaultdict(list)
    for grad in gradients:
        partial = tuple(Partial() if isinstance(cut, Cut) else None for cut in graph.stored(grad))
        copies = math.prod(copies_along(cut, size) for cut, size in zip(graph.stored(grad), graph.mesh.shape) if cut)
        by_axes[partial + placed(grad).layout[graph.time_axis :], copies].append(grad)
    precise = any(type_of(grad).dtype in (torch.float64, torch.complex128) for grad in gradients)
    val, everywhere = tensor_type((), torch.float64 if precise else torch.float32), whole(graph.axes)
    total = graph.add(torch.ops.aten.full.default, ([], 0), val, origin, ONCE, Placed(everywhere, ()))
    total.kwargs = {"dtype": val.dtype, "device": graph.device}
    for (layout, copies), members in by_axes.items():
        layouts = Placed(layout, tuple(placed(grad).layout for grad in members))
        term = graph.add(collectives.sum_of_squares, (members, val.dtype), val, origin, ONCE, layouts)
        records = Placed.alike(everywhere, 2), Marked(purpose="the gradient's norm")
        total = graph.add_beside(total, torch.ops.aten.add.Tensor, (total, term), *records)
        total.kwargs = {"alpha": 1 / copies} if copies > 1 else {}
    return total
