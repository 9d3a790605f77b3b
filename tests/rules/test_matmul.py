import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 4) @ x(4, 5)",
    "x(1, 4) @ x(4, 1)",
    "x(3, 0) @ x(0, 2)",
    "x(2, 3, 4) @ x(2, 4, 5)",
    "x(3, 4) @ x(4)",
    "x(4) @ x(4)",
    "ids(9, 3, 4) @ ids(9, 4, 2)",
    "F.linear(x(2, 3, 4), x(5, 4), x(5))",
    "torch.addmm(x(3, 1), x(3, 4), x(4, 5), beta=0.5, alpha=-2)",
    "torch.addmm(x(), x(3, 1), x(1, 5))",
    "torch.addmm(x(3, 5), x(3, 0), x(0, 5), beta=2)",
    "torch.addmm(const(5, holding=[nan]), x(3, 4), x(4, 5), beta=0)",
    "torch.addmm(ids(9, 2), ids(9, 3, 4), ids(9, 4, 2), beta=2, alpha=3)",
    "torch.baddbmm(x(3, 5), x(2, 3, 4), x(2, 4, 5), alpha=0.5)",
    "torch.baddbmm(x(2, 1, 1), x(2, 3, 4), x(2, 4, 5), beta=0)",
    "torch.addmv(x(1), x(3, 4), x(4), beta=3)",
    "torch.addmv(x(3), x(3, 4), x(4))",
    "torch.addbmm(x(4), x(2, 3, 2), x(2, 2, 4), beta=2, alpha=3)",
    "F.bilinear(x(3, 2), x(3, 4), x(2, 2, 4), x(2))",
    "torch.addmv(ids(9, 3), ids(9, 3, 2), ids(9, 2), beta=1.5, alpha=2.5)",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
