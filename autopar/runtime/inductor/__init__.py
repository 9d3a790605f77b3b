"""`Strategy(inductor=True)`: a rank's program with its compute handed to Inductor, one run of ops at a time."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autopar.ir.emitted import emitted
from autopar.ir.graph import ShardedGraph
from autopar.ir.rank_program import RankProgram
from autopar.ir.records import attach, origin_of, set_val, val_of
from autopar.layout.sizes import Sizes
from autopar.rank import loop
from autopar.runtime.inductor import backend
from autopar.runtime.inductor.compiled import compiled_run
from autopar.runtime.inductor.runs import Run, cut

__all__ = ["as_it_runs"]


def as_it_runs(program: RankProgram, graph: ShardedGraph) -> RankProgram:
    """A rank's program of `graph`, or a copy that calls Inductor if the strategy says so. Nothing is compiled yet."""
    if not graph.strategy.inductor:
        return program
    backend.check_compiler(graph.device)
    return _with_runs(program, graph.device, graph.sizes)


def _with_runs(program: RankProgram, device: torch.device, sizes: Sizes | None) -> RankProgram:
    """`c = tanh(a + b)` becomes `operands = bundle([a, b]);  del a, b` and `[c] = self.run__0.call(operands)`."""
    out, values = fx.Graph(), dict[fx.Node, fx.Node]()
    attributes: dict[str, Any] = dict(program.constants)
    for item in cut(program.graph):
        if not isinstance(item, Run):
            values[item] = out.node_copy(item, values.__getitem__)
            if (constant := emitted(item).constant) is not None:
                attributes[str(item.target)] = constant
            continue
        name = f"run__{len(attributes) - len(program.constants)}"
        attributes[name] = compiled_run(item, device, sizes)
        # The run empties the bundle, so it can free an input at its last use.
        operands = out.create_node("call_function", loop.bundle, ([values[n] for n in item.inputs],), name="operands")
        numbers = [out.create_node("get_attr", "sizes")] if sizes else []
        call = out.call_method("call", (out.create_node("get_attr", name), operands, *numbers))
        attach(set_val(call, [val_of(node) for node in item.outputs]), origin_of(item.nodes[-1]))
        for position, node in enumerate(item.outputs):
            values[node] = out.create_node("call_function", operator.getitem, (call, position), name=node.name)
            set_val(values[node], val_of(node))
    pieces = {name: _with_runs(piece, device, sizes) for name, piece in program.pieces.items()}
    return replace(program, graph=out, constants=attributes, pieces=pieces)
