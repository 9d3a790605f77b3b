"""The mesh, and each tensor's cuts. The page works out any rank's tile from those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import shape_of
from autopar.ir.records import input_of, placed, timing_of, type_of
from autopar.layout import DATA_AXIS, Cut, GroupCut, Layout
from autopar.passes.driver import CompiledStep
from autopar.report.folding import gradients_of, label, tensor_groups, zero_title


def mesh_data(graph: ShardedGraph) -> dict[str, Any]:
    mesh, per_host = graph.mesh, graph.strategy.machines.devices_per_host
    return {
        "names": mesh.names,
        "shape": mesh.shape,
        "ranks": mesh.groups(mesh.names)[0],
        "perHost": per_host,
        "crossesHosts": [
            any(len({rank // per_host for rank in group}) > 1 for group in mesh.groups([name])) for name in mesh.names
        ],
    }


def replica_plans(plan_of: Callable[[int], CompiledStep]) -> dict[CompiledStep, list[int]]:
    """Each distinct plan, with the coordinates on the data axis that run it. They differ only by a replica's rows."""
    first = plan_of(0)
    if first.graph.replicas == 1:
        return {first: []}
    plans = defaultdict(list)
    for replica, rank in enumerate(first.graph.mesh.groups([DATA_AXIS])[0]):
        plans[plan_of(rank)].append(replica)
    return plans


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensors_data(plan_of: Callable[[int], CompiledStep]) -> list[dict[str, Any]]:
    """The folded groups. A tensor has a view for each way in which the step lays it out."""
    graph, plans = plan_of(0).graph, replica_plans(plan_of)
    nodes, gradients = {input_of(node).name: node for node in graph.placeholders}, gradients_of(graph)

    def tensor(name: str) -> dict[str, Any]:
        node = nodes[name]
        own_rows = input_of(node).role == "batch" and len(plans) > 1
        return {
            "name": name,
            "role": "parameter" if input_of(node) in graph.parameters else input_of(node).role,
            "dtype": dtype_name(type_of(node).dtype),
            "itemsize": type_of(node).itemsize,
            "apart": graph.replicas > 1,
            "views": _replica_views(plans, node) if own_rows else _views(graph, node, gradients.get(name)),
        }

    return [
        {
            "label": label(group.names),
            "shape": group.shape,
            "spec": group.spec,
            "origin": group.origin,
            "zero": group.zero and f"{zero_title(graph)} {group.zero}",
            "members": [tensor(name) for name in group.names],
        }
        for group in tensor_groups(graph)
    ]


def _views(graph: ShardedGraph, node: fx.Node, gradient: fx.Node | None) -> list[dict[str, Any]]:
    stored = _view(graph, node, placed(node).layout)
    views = [{"title": "stored", **stored}]
    sizes = zip(graph.input_layouts[input_of(node)], graph.mesh.shape)
    used = _view(graph, node, tuple(placement if size > 1 else None for placement, size in sizes))
    if graph.strategy.zero == 3 and input_of(node) in graph.parameters and used != stored:
        views.append({"title": "gathered for use", **used})
    if gradient is not None and (stepped := _view(graph, gradient, placed(gradient).layout)) != stored:
        views.append({"title": "optimizer's part" if not graph.gradient_names else "gradient", **stepped})
    return views


def _replica_views(plans: dict[CompiledStep, list[int]], node: fx.Node) -> list[dict[str, Any]]:
    views = []
    for plan, replicas in plans.items():
        graph = plan.graph
        own = next(each for each in graph.placeholders if input_of(each) == input_of(node))
        view = _view(graph, own, placed(own).layout)
        view["only"].append([graph.mesh.names.index(DATA_AXIS), replicas])
        views.append({"title": f"replica {', '.join(map(str, replicas))}", **view})
    return views


def _view(graph: ShardedGraph, node: fx.Node, layout: Layout) -> dict[str, Any]:
    """`only` lists the axes on which just some coordinates hold anything. A cut repeats every `count` coordinates."""
    stage = timing_of(node).stage
    return {
        "shape": shape_of(node),
        "cuts": [
            {
                "axis": axis,
                "name": cut.peers(graph.mesh.names[axis]),
                "count": cut.group if isinstance(cut, GroupCut) else graph.mesh.shape[axis],
                "dim": cut.dim,
                "runs": cut.owners.runs,
                "repeat": cut.owners.repeat,
            }
            for axis, cut in enumerate(layout[: graph.time_axis])
            if isinstance(cut, Cut)
        ],
        "stage": stage,
        "only": [] if stage is None else [[graph.pipeline_axis, [graph.coordinate_of(stage)]]],
    }
