"""What `torch.autograd.detect_anomaly()` does for a step: it finds the op that makes the first NaN."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from autopar.errors import AutoparError
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import nodes_freeing, op_name
from autopar.ir.records import KEY, Input, input_of, marked, origin_of
from autopar.rank.kernels import listed


def is_detecting() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def check_for_nans(traced: ShardedGraph, values: Mapping[Input, Tensor], eagerly: Callable[..., object]) -> None:
    """Raise where one device would. Torch itself decides that, since an op's backward may make a NaN and mask it."""
    for microbatch in range(traced.microbatches if traced.strategy.independent_microbatches else 1):
        if first := _first_nan(traced, values, microbatch):
            break
    else:
        return
    try:
        with warnings.catch_warnings(action="ignore"):  # Its own report has the frames of autopar.
            eagerly(values)
    except RuntimeError as error:
        if "returned nan values" not in str(error):
            raise
        origin, torchs = origin_of(first), str(error).splitlines()[0]
        if first.op == "placeholder":
            raise AutoparError(f'"{input_of(first).name}" holds a NaN before the step', torch=torchs) from None
        raise AutoparError(
            f"{op_name(first.target)} makes the step's first NaN, in the {origin.phase} pass; nothing was updated",
            at=" in ".join(filter(None, [origin.source, origin.module])),
            torch=torchs,
        ) from None


def _first_nan(traced: ShardedGraph, values: Mapping[Input, Tensor], microbatch: int) -> fx.Node | None:
    """Where the NaN comes from that backward meets first. One that forward masks again is passed over."""
    graph = traced.copy()
    if graph.shorter and graph.is_shorter(microbatch):
        graph.fx = graph.shorter
    graph.remove_unused()
    known: dict[fx.Node, Any] = {}
    makers: dict[fx.Node, fx.Node] = {}
    found = None
    with torch.no_grad(), torch.autocast(graph.device.type, enabled=False):
        for node in nodes_freeing(graph.fx, known):
            if node.op == "output" or node.target is ops.write:
                continue
            known[node] = _value(node, known, values, graph, microbatch)
            is_unset = "empty" in op_name(node.target)
            if not is_unset and any(each is not None and each.isnan().any() for each in listed(known[node])):
                makers[node] = min((makers[value] for value in node.all_input_nodes if value in makers), default=node)
                if node.target is ops.like and origin_of(node).phase == "backward":
                    return makers[node]
                if origin_of(node).phase == "backward":
                    found = found or makers[node]
    return found


def _value(
    node: Any, known: Mapping[fx.Node, Any], values: Mapping[Input, Tensor], graph: ShardedGraph, microbatch: int
) -> Any:
    if node.op == "get_attr":
        return graph.constants[node.target]
    if node.op == "placeholder":
        value, rows = values[input_of(node)], marked(node).rows
        if input_of(node) == KEY:
            return value + microbatch
        return value.split(list(graph.part_rows))[microbatch] if rows else value
    args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
    return node.target(*args, **kwargs)
