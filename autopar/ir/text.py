"""The shared graph as text, for dumps and tests."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import op_name, ring_of
from autopar.ir.records import FactorCut, Placed, Resharded, choices_of, find, input_of, resharded, timing_of, val_of
from autopar.layout.layout import describe, whole


def compared_nodes(graph: ShardedGraph) -> list[fx.Node]:
    """All but the unused inputs of the batch, which ranks compare by itself."""
    unused = {node for node in graph.placeholders if input_of(node).role == "batch" and not node.users}
    return [node for node in graph.fx.nodes if node not in unused]


def as_text(graph: ShardedGraph, to_compare: bool = False) -> str:
    """One line for each node, such as `mm = mm(x, w) : [8, 16] sum@tp`.

    A text `to_compare` between ranks lacks a GPU's index, and all traces of ops that one rank ran for a log.
    """
    nodes = compared_nodes(graph) if to_compare else graph.fx.nodes
    names = {node: f"%{number}" if to_compare else node.name for number, node in enumerate(nodes)}

    def name(node: fx.Node) -> str:
        return input_of(node).name if node.op == "placeholder" else names[node]

    def shown(argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(shown, argument))}]"
        if isinstance(argument, dict) and to_compare:
            return shown([*argument.items()])
        if isinstance(argument, torch.device) and to_compare:
            return argument.type
        return name(argument) if isinstance(argument, fx.Node) else str(argument)

    lines, axes = [], graph.axes
    for node in nodes:
        arguments = ", ".join([*map(shown, node.args), *(f"{key}={shown(v)}" for key, v in node.kwargs.items())])
        if node.op == "output":
            lines.append(f"return {arguments}")
            continue
        line = name(node)
        if node.op == "call_function":
            step = resharded(node).step if find(node, Resharded) else None
            called = f"{step.kind}@{'@'.join(step.peers(axes))}" if step else op_name(node.target)
            line += f" = {called}({arguments})"
        layouts, timing = find(node, Placed), timing_of(node)
        if isinstance(val := val_of(node), Tensor):
            line += f" : {describe(val.shape, layouts.layout if layouts else whole(axes), axes)}"
        line += " with its keys in a ring" if ring_of(node) else ""
        if timing.stage is not None:
            line += f" on stage {timing.stage}"
        if timing.part != "before":
            line += f" in the last {timing.part}" if timing.last else f" in {timing.part}"
        cut = [f"{c.factor}@{axis}" for c, axis in zip(choices_of(node), axes.names) if isinstance(c, FactorCut)]
        line = "    " * len(timing.loops) + line
        lines.append(f"{line}  # cut on {', '.join(cut)}" if cut and not layouts else line)
    return "\n".join(lines)
