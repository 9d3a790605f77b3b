"""The experts' kernels on operands of any shape and strides. A CPU plays the GPU's grouped product."""

import itertools

import pytest
import torch

from autopar.rank.kernels import experts
from tests.rank.kernels import grouped_gpu


def whole_numbers(*shape):
    """Their products are exact in bfloat16."""
    return torch.randint(-2, 3, shape).bfloat16()


def in_many_strides(x):
    shifted = torch.cat([x.new_zeros(3), x.flatten()])[3:].view(x.shape)
    loose = x.as_strided(x.shape, [1 if size == 1 else stride for size, stride in zip(x.shape, x.stride())])
    return x, x.mT.contiguous().mT, shifted, loose, torch.cat([x, x], -1)[..., : x.shape[-1]]


def assert_products(lengths, k, n, forms=lambda x: [x]):
    counts = torch.tensor(lengths, dtype=torch.long)
    groups, ids = experts.RowGroups(counts, sum(lengths)), torch.repeat_interleave(counts)
    x, grad, weights = whole_numbers(len(ids), k), whole_numbers(len(ids), n), whole_numbers(len(lengths), k, n)
    for a, b in itertools.product(forms(x), forms(weights)):
        assert experts.grouped_mm(a, b, groups).equal((x[:, :, None] * weights[ids]).sum(1))
    outer = torch.zeros_like(weights).index_add(0, ids, x[:, :, None] * grad[:, None])
    for a, b in itertools.product(forms(x), forms(grad)):
        assert experts.grouped_outer(a, b, groups).equal(outer)
    experts.grouped_outer(x, grad, groups, out=weights)
    assert weights.equal(outer)
    return groups


@pytest.mark.parametrize("lengths", [[3, 0, 9, 1], [0, 0, 5, 0], [1], [0, 1]], ids=str)
def test_one_kernel_takes_any_groups_and_strides_and_reads_no_length(monkeypatch, lengths):
    calls = grouped_gpu.install(monkeypatch)
    assert "lengths" not in vars(assert_products(lengths, 8, 16, in_many_strides))
    assert len(calls) == 51


@pytest.mark.parametrize(
    ("lengths", "k", "n", "waits"),
    [
        ([2, 0, 3], 12, 8, True),
        ([2, 0, 3], 8, 1, True),
        ([1] + [0] * 1023, 8, 8, True),
        ([0, 0], 8, 8, False),
        ([], 8, 8, False),
        ([2, 1], 0, 8, False),
        ([2, 1], 8, 0, False),
    ],
    ids=["odd rows", "odd columns", "1,024 experts", "no rows", "no experts", "no inner size", "no columns"],
)
def test_what_the_kernel_would_refuse_never_reaches_it(monkeypatch, lengths, k, n, waits):
    calls = grouped_gpu.install(monkeypatch)
    assert ("lengths" in vars(assert_products(lengths, k, n))) == waits
    assert calls == []
