import pytest
import torch

import autopar as ap
from tests.rules.harness import assert_promises_hold
from tests.support import Tensors, assert_matches_one_device, parallelized, randn

SAMPLES = [
    "torch.full((3, 4), 2.5), torch.full((), 2), torch.full((0, 2), True)",
    "torch.zeros(3, 4), torch.ones(3, dtype=torch.int32), torch.ones(())",
    "torch.arange(5), torch.arange(2, 5), torch.arange(1, 2, 0.3), torch.arange(1), torch.linspace(0, 1, 4)",
    "torch.scalar_tensor(3)",
    "torch.full_like(ids(9, 3), 2.5), torch.full_like(x(3), 2, dtype=torch.int32)",
    "torch.zeros_like(x(3, 2)), torch.ones_like(flags(3)), torch.ones_like(x(2), dtype=torch.bool)",
    "x(2).new_full((3, 2), 4), ids(9, 2).new_zeros(3), x(2).new_ones(3, dtype=torch.int8)",
    "x(3, 2).clone().fill_(2), x(3, 2).clone().zero_()",
    "x(3, 2).clone().fill_(x())",
    "ids(9, 3).clone().fill_(const())",
    "aten._efficientzerotensor([3, 2]).clone()",
    "[torch.zeros_like(t) for t in (torch.empty(3, 2), torch.empty_like(x(3)), ids(9, 2).new_empty(3))]",
    "[torch.zeros_like(t) for t in (torch.empty_strided((3, 2), (1, 3)), torch.empty_permuted((3, 2), (1, 0)))]",
    "torch.zeros_like(x(2).new_empty_strided((3, 2), (1, 3), dtype=torch.int32))",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)


def test_memory_that_was_never_written_holds_zeros():
    def loss(model):
        return model.w.sum(), torch.empty(99), torch.empty_like(model.w), model.w.new_empty(99)

    program = parallelized(Tensors(w=randn(99)), loss, ap.Mesh(tp=2), {"w": ("tp",)})
    assert not any(tensor.any() for tensor in program.evaluate()[1:])


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_constant_is_sliced_where_its_user_is_cut(ranks):
    def loss(model):
        return (model.w * torch.tensor([1.0, 2.0, 3.0, 4.0])).sum()

    assert_matches_one_device(Tensors(w=randn(3, 4)), loss, [()], ap.Mesh(tp=ranks), {"w": (None, "tp")})
