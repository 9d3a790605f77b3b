"""The shared graph as text, for dumps and tests."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir.graph import ShardedGraph, op_name
from autopar.layout.layout import describe, whole


def as_text(graph: ShardedGraph, devices: bool = True) -> str:
    """One line for each node, such as `mm = mm(x, w) : [8, 16] sum@tp`."""

    def name(node: fx.Node) -> str:
        return node.meta["input"].name if node.op == "placeholder" else node.name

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
            step = node.meta.get("step")
            called = f"{step.kind}@{'@'.join(step.peers(axes))}" if step else op_name(node.target)
            line += f" = {called}({arguments})"
        if isinstance(val := node.meta["val"], Tensor):
            line += f" : {describe(val.shape, node.meta.get('layout') or whole(axes), axes)}"
        origin = node.meta["origin"]
        line += "" if origin.stage is None else f" on stage {origin.stage}"
        line += "" if origin.part == "before" else f" in {'the last ' * origin.last}{origin.part}"
        cut = [
            f"{c.factor}@{axis}" for c, axis in zip(node.meta.get("choices", ()), axes.names) if hasattr(c, "factor")
        ]
        lines.append(f"{line}  # cut on {', '.join(cut)}" if cut and "needs" not in node.meta else line)
    return "\n".join(lines)
