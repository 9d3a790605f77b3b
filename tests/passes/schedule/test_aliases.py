import pytest
import torch

import autopar as ap
from tests.support import Tensors, assert_matches_one_device, parallelized, randn


def test_a_result_survives_the_next_step():
    model = Tensors(w=randn(4))
    program = parallelized(
        model, lambda m, x: ((x * m.w).sum(), m.w), ap.Mesh(dp=2), optimizer=torch.optim.SGD(model.parameters(), 1)
    )
    first = program.step(randn(2, 4))
    kept = [tensor.clone() for tensor in first]
    program.step(randn(2, 4))
    torch.testing.assert_close(list(first), kept, rtol=0, atol=0)


def test_parameters_that_share_a_gradient_each_get_their_own():
    def nesterov(params):  # Its foreach form writes into the gradients.
        return torch.optim.SGD(params, 0.1, momentum=0.9, nesterov=True, foreach=True)

    model, batches = Tensors(a=randn(4), b=randn(4)), [(randn(3, 4),)] * 2
    assert_matches_one_device(model, lambda m, x: ((m.a + m.b) * x).sum(), batches, ap.Mesh(dp=2), optimizer=nesterov)


def test_buffers_that_swap_values_do_not_overwrite_each_other():
    def loss(model, x):
        model.first, model.second = model.second, model.first
        return (model.w * model.first * x).sum()

    model = Tensors(w=randn(4))
    model.register_buffer("first", randn(4))
    model.register_buffer("second", randn(4))
    assert_matches_one_device(model, loss, [(randn(2, 4),)] * 2, ap.Mesh(dp=2))


class WholeSGD(torch.optim.SGD):
    """A subclass is stepped on whole tensors."""


@pytest.mark.parametrize(("zero", "kind"), [(1, torch.optim.SGD), (3, WholeSGD)])
@pytest.mark.parametrize("swaps", [False, True])
def test_parameters_that_the_step_writes_are_stepped_apart(swaps, zero, kind):
    def loss(model, x):
        with torch.no_grad():
            mean = (model.a + model.b) / 2
            model.a.copy_(model.b if swaps else mean)
            model.b.copy_(mean)
        return (x @ model.a + model.b.sum(0)).tanh().sum(), mean

    model, batches = Tensors(a=randn(4, 4), b=randn(4, 4)), [(randn(3, 4),)] * 2
    options = {"optimizer": lambda params: kind(params, 0.1), "strategy": ap.Strategy(zero=zero)}
    assert_matches_one_device(model, loss, batches, ap.Mesh(dp=2), **options)


def test_a_copy_of_a_weight_is_not_what_the_optimizer_steps():
    model, before = Tensors(w=randn(4, 4)), randn(4, 4)

    def loss(model, x):
        before.copy_(model.w.detach())
        return (x @ model.w).sum(), model.w.detach().to(torch.float64, copy=True)

    first = model.w.detach().clone()
    program = parallelized(model, loss, ap.Mesh(tp=2), {"w": ("tp", None)}, optimizer=WholeSGD(model.parameters(), 1))
    assert torch.equal(program.step(randn(3, 4))[1], first) and torch.equal(before, first)
