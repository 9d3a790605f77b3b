"""What the rules' samples do not reach: the quality of random draws."""

import pytest
import torch

from autopar.rank import kernels


def bits(*shape, key=0, draw=1):
    return kernels.random_bits(torch.tensor(key), draw, [torch.arange(size) for size in shape])


def signs(drawn, bit=31):
    return ((drawn >> bit) & 1).double() * 2 - 1


@pytest.mark.parametrize("shape", [(2**16,), (2**16, 1), (256, 256), (16, 16, 16, 16)])
@pytest.mark.parametrize("shift", [0, 8, 16, 24])
def test_every_byte_is_uniform(shape, shift):
    counts = ((bits(*shape) >> shift) & 255).flatten().bincount(minlength=256)
    chi_squared = ((counts - 256) ** 2 / 256).sum()
    assert abs(chi_squared - 255) < 5 * 510**0.5


@pytest.mark.parametrize("bit", [31, 30, 24, 16, 8])
@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(lambda: bits(256, 1024), id="rows"),
        pytest.param(lambda: bits(1024, 256).t(), id="columns"),
        pytest.param(lambda: bits(16, 16, 1024).flatten(0, 1), id="leading dims"),
        pytest.param(lambda: torch.stack([bits(32, 32, key=key).flatten() for key in range(256)]), id="steps"),
        pytest.param(lambda: torch.stack([bits(1024, key=n // 16, draw=n % 16) for n in range(256)]), id="draws"),
    ],
)
def test_no_two_are_correlated(draw, bit):
    """Scaled like this, the correlations of independent vectors are standard normal."""
    vectors = signs(draw(), bit)
    scores = (vectors @ vectors.t() / 32)[tuple(torch.triu_indices(256, 256, 1))]
    assert scores.abs().max() < 5.5
    assert abs(scores.var() - 1) < 0.05


def test_a_draw_is_not_a_product_of_a_row_and_a_column():
    drawn = signs(bits(512, 512))
    corners = drawn[::2, ::2] * drawn[1::2, ::2] * drawn[::2, 1::2] * drawn[1::2, 1::2]
    assert abs(corners.mean()) < 5 / 256


def test_no_two_of_very_many_rows_or_columns_are_equal():
    for drawn in (bits(2**18, 2), bits(2, 2**18).t()):
        assert len(drawn.contiguous().view(torch.int64).unique()) == 2**18


def test_seeded_draws_differ_between_neighbouring_steps():
    def seeded(key, draw):
        return kernels.seeded(torch.ops.aten.poisson.default, torch.tensor(key), draw, torch.full((9,), 99.0), None)[0]

    assert seeded(0, 2).equal(seeded(0, 2))
    assert not seeded(0, 2).equal(seeded(1, 1))
