"""Small graphs, run through the passes up to one of them and shown as text."""

import textwrap
from dataclasses import replace

import torch

from autopar.ir.strategy import Strategy
from autopar.ir.text import as_text
from autopar.passes.driver import PASSES
from autopar.trace.batch import Batch, signature_of
from autopar.trace.params import Params
from autopar.trace.specs import Specs
from autopar.trace.step import trace_step
from autopar.trace.traced import Options


def after(last, function, mesh, *, trained=(), strategy=None, update=None, **inputs):
    """The graph of `function` after the pass `last`. An input is written as "8, 32@tp"; `trained` ones are weights."""
    parsed = {name: [dim.strip().split("@") for dim in text.split(",")] for name, text in inputs.items()}
    tensors = {name: torch.zeros([int(size) for size, *_ in dims]) for name, dims in parsed.items()}
    specs = {name: [tuple(axes) for _, *axes in dims] for name, dims in parsed.items() if "@" in inputs[name]}
    weights = {name: tensors.pop(name).requires_grad_() for name in trained}

    def call(**batch):
        return function(**batch, **weights)

    batch = Batch(signature_of(call), (), tensors)
    traced = trace_step(
        call,
        Params(weights, call),
        batch,
        Options(torch.device("cpu"), strategy or Strategy()),
        "train" if trained else "evaluate",
    )
    Specs(specs, mesh, None, "the test").apply(traced, is_loss=True)
    graph = replace(traced.graph, update=update)
    for run in PASSES[: [each.__name__ for each in PASSES].index(last) + 1]:
        graph = run(graph)
    return graph


def assert_prints(graph, expected):
    """The ops of the graph, without its inputs and its output."""
    lines = [line for line in as_text(graph).splitlines() if " = " in line]
    assert "\n".join(lines) == textwrap.dedent(expected).strip(), "\n" + "\n".join(lines)


def two_layers(x, up, down):
    return ((x @ up).relu() @ down).sum()
