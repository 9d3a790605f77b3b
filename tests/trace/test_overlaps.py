import pytest
import torch

import autopar as ap
from tests.support import Tensors, parallelized, randn

MESH = ap.Mesh(dp=2)


def product(model, x):
    return (x @ model.a @ model.b).sum()


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.t])
def test_trained_parameters_in_the_same_memory_are_refused(view):
    weight = randn(3, 3)
    model = Tensors(a=weight, b=view(weight))
    with pytest.raises(ap.TraceError, match=r'"a" changes in a step, and shares its memory with "b"'):
        parallelized(model, product, MESH).compile(randn(2, 3))
    parallelized(model.requires_grad_(False), product, MESH).evaluate(randn(2, 3))


@pytest.mark.parametrize("dim", [0, 1])
def test_separate_parts_of_one_tensor_are_accepted(dim):
    a, b = randn(2, 2, 2).unbind(dim)
    parallelized(Tensors(a=a, b=b), product, MESH).value_and_grad(randn(2, 2))


def test_a_written_batch_tensor_may_not_be_passed_twice():
    program, x = parallelized(Tensors(w=randn(3)), lambda m, a, b: (m.w * a.mul_(2) * b).sum(), MESH), randn(2, 3)
    program.evaluate(x, x.clone())
    with pytest.raises(ap.TraceError, match="shares its memory"):
        program.evaluate(x, x)
