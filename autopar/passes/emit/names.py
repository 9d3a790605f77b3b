"""Names for emitted values, taken from the user's modules and tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import op_name, operands, producer
from autopar.ir.printer import RESERVED
from autopar.ir.records import carried_on, input_of, origin_of, resharded
from autopar.ir.traits import is_collective, is_slice, is_view, view_source

_ROWS: dict[object, str] = {ops.route: "routing", ops.dispatch: "dispatched", ops.combine: "combined"}


def value_names(graph: ShardedGraph) -> dict[fx.Node, str]:
    """For example `h_0_mlp_c_fc_weight`, `h_0_mlp_c_fc` for that module's result, and `d_h_0_mlp_mul` in backward."""
    names: dict[fx.Node, str] = {}
    for node in graph.fx.nodes:
        if node.op == "placeholder":
            names[node] = _identifier(input_of(node).name)
        elif node.op == "call_function":
            names[node] = _identifier(_computed_name(graph, node))
    for node in graph.calls(ops.unpack):
        member = _member(node)
        names[node] = f"{names[member]}_{'whole' if member.op == 'placeholder' else 'fused'}"
    for node in graph.calls(ops.like):
        suffix = "grad" if origin_of(node).phase == "backward" else "next"
        name = f"{names[ops.state_of(node)]}_{suffix}"
        names.update(zip(_made_by(operands(node)[0]), [name, *[f"{name}_term"] * 3]))
    return names


def total_labels(nodes: Iterable[fx.Node], names: dict[fx.Node, str]) -> dict[fx.Node, str]:
    """Distinct names for what the loop keeps from one microbatch to the next."""
    labels: dict[fx.Node, str] = {}
    used = Counter[str]()
    for node in nodes:
        if node.target is ops.accumulate and len(node.args) > 1:
            labels[node] = labels[operands(node)[1]]
        elif node.target in (ops.accumulate, ops.previous):
            name = names[operands(node)[0] if node.target is ops.previous else next(iter(node.users))]
            used[name] += 1
            labels[node] = f"{name} {used[name]}".removesuffix(" 1")
    return labels


def _computed_name(graph: ShardedGraph, node: fx.Node) -> str:
    origin, maker = origin_of(node), producer(node)[0]
    what = op_name(maker.target).removeprefix("native_").removesuffix("_backward")
    if node.target in _ROWS and not is_collective(node):
        what = _ROWS[node.target]
    elif node.target is ops.wait and operands(node)[0].target in _ROWS:
        what = _ROWS[operands(node)[0].target]
    elif is_collective(node):
        what = "bucket_started" if node.target is ops.bucket else "started"
    elif node.target is ops.total:
        what = "all_microbatches" if carried_on(node) == graph.time_axis else "all_trips"
    elif node.target is ops.pack:
        what = "slot"
    elif node.target is ops.wait:
        kind = resharded(operands(node)[0]).step.kind
        what = "gathered" if kind in ("all_gather", "all_to_all") else "reduced" if "reduce" in kind else "received"
    elif is_slice(node):
        what = "shard"
    elif origin.module and origin.phase == "forward" and _leaves_module(node):
        what = ""
    prefix = "again" if origin.again else "d" if origin.phase == "backward" else ""
    return "_".join(filter(None, [prefix, _short(origin.module), what]))


def _leaves_module(value: fx.Node) -> bool:
    module = origin_of(value).module
    users = [user for user in value.users if origin_of(user).phase == "forward"]
    return any(origin_of(user).module != module or (is_view(user) and _leaves_module(user)) for user in users)


def _made_by(value: fx.Node) -> list[fx.Node]:
    """The node that a reader sees hold a gradient, through views; and this rank's term of it, if that is scattered."""
    value = view_source(value)
    if value.target is ops.total:
        return [value, *_made_by(operands(operands(value)[0])[0])]
    if value.target is not ops.unpack:
        return [value] if value.op == "call_function" else []
    member = _member(value)
    if member.target is ops.pack and operands(member)[0].target is ops.total:
        return _made_by(operands(member)[0])
    return [member] if member.target is ops.pack else [value, *_made_by(member)]


def _member(unpacked: fx.Node) -> fx.Node:
    """What went into a bucket for this result."""
    bucket = operands(operands(unpacked)[0])[0]
    return operands(bucket)[unpacked.args[1]]  # type: ignore[index]


def _short(path: str) -> str:
    """Without the outer names that every layer shares: "model.layers.3.mlp" is "layers.3.mlp"."""
    parts = path.split(".")
    numbered = next((index for index, part in enumerate(parts) if part.isdigit()), 0)
    return ".".join(parts[max(0, numbered - 1) :])


def _identifier(text: str) -> str:
    name = re.sub(r"[^0-9a-zA-Z]+", "_", _short(text)).strip("_") or "value"
    return f"layer_{name}" if name[0].isdigit() else f"{name}_" if name in RESERVED else name
