"""Compares a program with the same code in plain PyTorch on one device."""

import contextlib
import copy
import logging
import warnings
from collections import Counter
from unittest import mock

import torch

import autopar as ap
from autopar.ir.nodes import op_name
from autopar.passes.sharding import keys
from autopar.tree import Tree

EXACT = {"rtol": 1e-9, "atol": 1e-11, "equal_nan": True}


class Tensors(torch.nn.Module):
    """Named parameters with no code: `Tensors(w=torch.randn(4, 4)).w`."""

    def __init__(self, **tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point()))


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.5)


def parallelized(model, loss, mesh, specs=None, **options):
    """A program for `loss(model, *batch)`. Batch tensors are called `batch.0`, `batch.1` and so on."""
    return ap.parallelize(lambda *batch: loss(model, *batch), None, model, mesh=mesh, specs=specs, **options)


def assert_matches_one_device(model, loss, batches, mesh, specs=None, *, optimizer=sgd, tolerance=EXACT, **options):
    """Train a copy of `model` on each batch in turn, both ways, and compare results, gradients and state.

    `loss(model, *batch)` returns the loss, or a tuple that starts with it. Returns the program.
    """
    plain, model = copy.deepcopy(model), copy.deepcopy(model)
    plain_optimizer = optimizer(plain.parameters())
    program = parallelized(model, loss, mesh, specs, optimizer=optimizer(model.parameters()), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "nothing is cut|the program has compiled|most of the model", ap.AutoparWarning
        )
        for batch in batches:
            for method in ("value_and_grad", "step"):
                plain.zero_grad()
                expected = Tree(loss(plain, *copy.deepcopy(batch))).tensors
                expected[0].backward()
                actual = getattr(program, method)(*copy.deepcopy(batch))
                if method == "step":
                    if "clip_norm" in options:
                        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), options["clip_norm"])
                        torch.testing.assert_close(program.grad_norm, norm, **tolerance, check_device=False)
                    plain_optimizer.step()
                else:
                    actual, gradients = actual
                    wanted = {name: p.grad for name, p in plain.named_parameters() if p.requires_grad}
                    torch.testing.assert_close(gradients, wanted, **tolerance, check_device=False)
                torch.testing.assert_close(Tree(actual).tensors, expected, **tolerance, check_device=False)
        torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **tolerance)
    return program


def trace_count(program):
    """How often the program has traced a function."""
    return sum(program._engine.compiler._traces.values())


def collective_counts(program, axis, rank=0):
    """How often a step calls each kind of collective on an axis."""
    return Counter(record.kind for record in program.collectives(rank) if axis in record.axes)


def matmul_flops(program, rank):
    """The multiply-adds of one rank's matrix products."""
    total = 0
    for node in program.graph(rank).graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (
            torch.ops.aten.mm,
            torch.ops.aten.addmm,
            torch.ops.aten.bmm,
        ):
            left, right = (operand.meta["val"] for operand in node.args[-2:])
            total += left.numel() * right.shape[-1]
    return total


def calls(nodes):
    """The name of the function that each node of a rank's graph calls."""
    return [op_name(node.target) if node.op == "call_function" else node.op for node in nodes]


def peak_bytes(program, rank=0):
    """The most that the values computed in one rank's step take at a time. Views count as their base."""
    nodes = [node for node in program.graph(rank).graph.nodes if node.op == "call_function" or node.op == "output"]
    owner, sizes, last = {}, {}, {}
    for index, (node, name) in enumerate(zip(nodes, calls(nodes))):
        shares = getattr(node.target, "is_view", False) or name in ("wait", "getitem", "all_reduce", "slot", "take")
        owner[node] = owner.get(node.all_input_nodes[name == "all_reduce"]) if shares else node
        values = node.meta.get("val")
        if not shares and values is not None:
            sizes[node] = sum(value.nbytes for value in Tree(values).tensors)
        last.update({owner.get(value): index for value in [node, *node.all_input_nodes]})
    first = {node: index for index, node in enumerate(nodes)}
    return max(sum(size for node, size in sizes.items() if first[node] <= at <= last[node]) for at in range(len(nodes)))


@contextlib.contextmanager
def attending_by(way):
    """Attention takes this way to keys that `cp` cuts, whatever the cost model predicts. None leaves it the choice."""
    with mock.patch.object(keys, "fastest", lambda seconds: way) if way else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def never_giving_up_symbols():
    """Raises what would otherwise make the compiler fall back to plain sizes."""

    class Raising(logging.Handler):
        def handle(self, record):
            raise AssertionError(record.getMessage()) from record.exc_info[1]

    log, handler = logging.getLogger("autopar"), Raising()
    level = log.level
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
