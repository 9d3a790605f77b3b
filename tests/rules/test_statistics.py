import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 4).var(1), const(3, 4).std()",
    "torch.var_mean(const(3, 4), 0, correction=0, keepdim=True)",
    "torch.std_mean(const(3, 4, dtype=torch.complex128), 1)",
    "x(3, 4).norm(dim=1), const(3, 4).norm(3), const(3, 4).norm(0, 0), const(3, 4).norm(-inf, 1, True)",
    "x(3, 4).logsumexp(1), const(3, 2, holding=[-inf, -inf, inf, 0]).logsumexp(1)",
    "const(3, 4).prod(), const(3, 4).prod(1)",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
