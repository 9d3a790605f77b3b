"""Writes one rank's program: the shared graph with that rank's sizes, and real collectives."""

from __future__ import annotations

from typing import Any

from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import shape_of
from autopar.ir.rank_program import RankProgram
from autopar.ir.records import input_of, placed, set_val, type_of, val_of
from autopar.ir.types import tensor_type
from autopar.layout import Cut
from autopar.passes.emit import compute, experts, loop, messages, ring, totals  # noqa: F401  They register emitters.
from autopar.passes.emit.emitter import Emitter
from autopar.passes.emit.names import value_names
from autopar.rank.layouts import local_shape
from autopar.rank.shards import local_owners, take


def emit(
    graph: ShardedGraph, rank: int, names: dict[fx.Node, str] | None = None, kind: type[Emitter] = Emitter
) -> RankProgram:
    """Expects a checked graph. Local shapes come from layouts, so this costs the same on any mesh."""
    at = graph.mesh.coordinates(rank)
    nodes = [node for node in graph.fx.nodes if graph.runs_on(node, at)]
    step = kind(graph, (*at, *(0 for _ in graph.time_axes)), names or value_names(graph))
    step.begin_step(nodes)
    messages.lay_out_buckets(step, nodes)
    step.emit(nodes)
    return step.finish()


def emit_startup(graph: ShardedGraph, rank: int) -> fx.GraphModule:
    """A module from each state's whole first value to the shard that `rank` keeps."""
    out, at, names = fx.Graph(), graph.mesh.coordinates(rank), value_names(graph)
    held = [node for node in graph.inputs("state") if graph.runs_on(node, at)]
    states, shards = {node: out.placeholder(names[node]) for node in held}, {}
    for node, value in states.items():
        layout, dtype = placed(node).layout, type_of(node).dtype
        set_val(value, val_of(node))
        for axis, cut in enumerate(layout):
            if isinstance(cut, Cut):
                arguments: Any = (value, cut.dim, local_owners(cut, layout[:axis], at), cut.owner_at(at[axis]))
                value = out.create_node("call_function", take, arguments, name=f"{names[node]}_shard")
                set_val(value, tensor_type(local_shape(shape_of(node), layout[: axis + 1], at), dtype))
        shards[input_of(node).name] = value
    out.output(shards)
    return RankProgram(out, {}).module()
