"""The shared graph as text, for dumps and tests."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir.graph import ShardedGraph, op_name
from autopar.ir.records import FactorCut, Placed, Resharded, choices_of, find, input_of, resharded, timing_of, val_of
from autopar.layout.layout import describe, whole


def as_text(graph: ShardedGraph, devices: bool = True) -> str:
    """One line for each node, such as `mm = mm(x, w) : [8, 16] sum@tp`."""

    def name(node: fx.Node) -> str:
        return input_of(node).name if node.op == "placeholder" else node.name

    def shown(argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(shown, argument))}]"
        if isinstance(argument, torch.device) and not devices:
            return argument.type
        return name(argument) if isinstance(argument, fx.Node) else str(argument)

    lines, axes = [], graph.axes
    for node in graph.fx.nodes:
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
        if timing.stage is not None:
            line += f" on stage {timing.stage}"
        if timing.part != "before":
            line += f" in the last {timing.part}" if timing.last else f" in {timing.part}"
        cut = [f"{c.factor}@{axis}" for c, axis in zip(choices_of(node), axes.names) if isinstance(c, FactorCut)]
        line = "    " * len(timing.loops) + line
        lines.append(f"{line}  # cut on {', '.join(cut)}" if cut and not layouts else line)
    return "\n".join(lines)
