import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 4).sort(0)",
    "const(3, 4).sort(stable=True)",
    "x(3, 4).topk(2)",
    "x(3, 4).flip(0), x(3, 4).roll(1, -1), const(3, 4).roll(2)",
    "const(3, 4).kthvalue(2)[0], const(3, 4).median(0)[0], const(3, 4).nanmedian(0)[0], ids(2, 3, 4).mode()[0]",
    "x(3, 4).max(1)",
    "ids(2, 3, 4).min(0, True)",
    "const(3, 4, holding=[0, nan, inf, nan]).max(-1)",
    "ids(2, 3, 4).argmax(), const(3, 4, holding=[0, nan]).argmin(-1, True), const().argmax()",
    "torch.isin(ids(5, 3, 4), ids(5, 2)), torch.bucketize(const(3, 4), torch.arange(3.0))",
    "torch.searchsorted(torch.arange(3.0), const(3, 4)), torch.searchsorted(const(3, 4).sort()[0], const(3, 2))",
    "const(3, 4).histc(5, -1, 1)",
    "x(3, 3).median(), const(3, holding=[nan]).nanmedian()",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
