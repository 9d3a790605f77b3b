"""The ends of a step that the ordinary loop runs on their own: reducing accumulated terms, their norm, and the update.

They know only how each tensor is stored, in which a stage is a cut like any other. So they serve every batch and plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph, Update
from autopar.ir.records import NO_VALUE, ONCE, Input, Marked, Origin, Placed, Role, attach, set_val
from autopar.ir.strategy import Strategy
from autopar.ir.types import tensor_type
from autopar.layout import Layout, Mesh, Shape
from autopar.passes.schedule.aliases import copy_aliases
from autopar.passes.schedule.overlap import overlap_collectives
from autopar.passes.sharding.reshard import insert_reshards
from autopar.passes.update import add_update, squared_norm

TailEnd = Literal["reduce", "measure", "step"]


class TailWeight(NamedTuple):
    name: str
    shape: Shape
    dtype: torch.dtype
    stored: Layout
    given: Layout
    """Of the gradient that is handed over, which may be a partial sum."""
    wanted: Layout
    """Of the gradient that is returned or stepped."""


def tail_graph(
    weights: Sequence[TailWeight], mesh: Mesh, device: torch.device, strategy: Strategy, end: TailEnd
) -> ShardedGraph:
    """Lays out the gradients as they are wanted, and then returns them, returns their squared norm, or steps."""
    names = {each.name for each in weights}
    update = Update(names, names, False) if end == "step" else None
    plain = Strategy(bucket_bytes=strategy.bucket_bytes, cluster=strategy.cluster)
    graph = ShardedGraph(fx.Graph(), mesh, device, plain, update=update)
    origin = Origin(phase="backward")

    def placeholder(weight: TailWeight, name: str, role: Role, layout: Layout) -> fx.Node:
        node = set_val(graph.fx.placeholder("input"), tensor_type(weight.shape, weight.dtype))
        return attach(node, Origin(), ONCE, Input(name, role), Placed(layout, ()))

    states = [placeholder(each, each.name, "state", each.stored) for each in weights]
    terms = [placeholder(each, f"{each.name}.grad", "gradient", each.given) for each in weights]
    gradients = [
        graph.add_beside(
            term, ops.like, (term, state), origin, Placed(each.wanted, (each.wanted, each.stored)), _GRADIENT
        )
        for each, state, term in zip(weights, states, terms)
    ]
    results = [squared_norm(graph, gradients, origin)] if end == "measure" else []
    graph.gradient_names = [] if results else [each.name for each in weights]
    output = graph.fx.output((results, [] if results else gradients, []))
    attach(output, replace(origin, phase="update"), ONCE, NO_VALUE)
    return overlap_collectives(copy_aliases(insert_reshards(add_update(graph))))


_GRADIENT = Marked(purpose="the gradient")
