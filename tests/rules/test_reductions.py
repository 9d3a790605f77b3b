import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 4).sum()",
    "x(3, 4, 2).sum((0, -1), keepdim=True)",
    "x(3, 1, 2).sum(1)",
    "x(3, 0).sum(1)",
    "x().sum(-1)",
    "x(3, 4).sum([])",
    "flags(3, 4).sum(0)",
    "const(3, 4).sum(1, dtype=torch.int64)",
    "flags(3, 4).sum(1, dtype=torch.bool)",
    "x(3, 4).mean()",
    "x(3, 4, 2).mean((0, -1), keepdim=True)",
    "x(3, 1).mean(1)",
    "x(3, 0).mean(1)",
    "x().mean(0)",
    "x(3, 4).mean(None, True)",
    "ids(9, 3, 4).mean(1, dtype=torch.float64)",
    "x(3, 4, dtype=torch.bfloat16).mean(0)",
    "x(3, 4, dtype=torch.complex128).mean(0)",
    "x(3, 4).amax(1), x(3, 4).amin((0, 1), keepdim=True), x().amax(0)",
    "x(3, 4).max(), x(3, 4).min()",
    "const(3, 4, holding=[nan, inf, -inf]).amax(0), const(3, 2, holding=[-inf, -inf, nan]).amin(1)",
    "(ids(9, 3, 4) - 20).amax(1), ids(9, 3, 4).amin(), flags(3, 4).amax(0), flags(3, 4).amin(0)",
    "flags(3, 4).any(), flags(3, 4).all(), flags(3, 4).any(-1, True), flags(3, 4).all(0)",
    "ids(3, 3, 4, dtype=torch.uint8).all(0), ids(3, 3, 4, dtype=torch.uint8).any(0), const(3).any()",
    "flags(0, 2).any(0), flags(0, 2).all(0), ids(3, 0, 2, dtype=torch.uint8).all(0)",
    "const(3, 4).cumsum(-1), const().cumsum(0), flags(3, 4).cumsum(0)",
    "const(3, 4, holding=[nan]).nansum(1), ids(2, 3, 4).count_nonzero(0), flags(3).count_nonzero([0])",
    "flags(2, 3, 2).any((0, 2)), flags(2, 3).all((0, 1)), flags(2, 3).any(())",
    "const(3, 4).cumprod(0), x(3, 4).cummax(1)[0], const(3, 4).cummin(0)[1], const(3, 4).logcumsumexp(1)",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
