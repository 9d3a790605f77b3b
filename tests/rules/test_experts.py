import pytest
import torch

from autopar.ir.kernels import own
from tests.rules.harness import assert_promises_hold
from tests.support import randn

SAMPLES = [
    "own.routed_mm(const(5, 4), const(3, 4, 2), ids(3, 5))",
    "own.routed_mm(const(1, 4), const(1, 4, 1), ids(1, 1))",
    "own.routed_outer(const(5, 4), const(5, 2), ids(3, 5), 4)",
    "own.routed_rows(const(3, 4), ids(3, 5))",
    "own.routed_rows(const(3), ids(3, 5))",
    "own.routed_sum(const(5, 2, 3), ids(3, 5), 3)",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)


@pytest.mark.parametrize("ids", [[2, 0, 2, 3, 0], [1] * 5, []], ids=["mixed", "one expert", "no rows"])
def test_the_products_are_those_of_each_rows_own_weights(ids):
    ids = torch.tensor(ids, dtype=torch.int64)
    x, weights, grad = randn(len(ids), 3), randn(4, 3, 2).requires_grad_(), randn(len(ids), 2)
    expected = torch.bmm(x[:, None], weights[ids])[:, 0]
    torch.testing.assert_close(own.routed_mm(x, weights.detach(), ids), expected)
    torch.testing.assert_close(own.routed_outer(x, grad, ids, 4), torch.autograd.grad(expected, weights, grad)[0])


@pytest.mark.parametrize("bad", [-1, 4])
def test_an_expert_that_does_not_exist_is_an_error(bad):
    with pytest.raises(RuntimeError, match="out of bounds"):
        own.routed_mm(randn(2, 3), randn(4, 3, 2), torch.tensor([0, bad]))
