"""Compares a program with the same code in plain PyTorch on one device."""

import copy
import warnings
from collections import Counter

import torch

import autopar as ap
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
        warnings.filterwarnings("ignore", "nothing is cut|the program has compiled", ap.AutoparWarning)
        for batch in batches:
            for method in ("value_and_grad", "step"):
                plain.zero_grad()
                expected = Tree(loss(plain, *copy.deepcopy(batch))).tensors
                expected[0].backward()
                actual = getattr(program, method)(*copy.deepcopy(batch))
                if method == "step":
                    plain_optimizer.step()
                else:
                    actual, gradients = actual
                    wanted = {name: p.grad for name, p in plain.named_parameters() if p.requires_grad}
                    torch.testing.assert_close(gradients, wanted, **tolerance, check_device=False)
                torch.testing.assert_close(Tree(actual).tensors, expected, **tolerance, check_device=False)
        torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **tolerance)
    return program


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
