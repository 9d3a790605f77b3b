import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "F.group_norm(x(2, 6, 3), 2, x(6), x(6))",
    "F.group_norm(x(2, 3, 2, 2), 3)",
    "F.group_norm(x(2, 4), 1, x(4))",
    "F.group_norm(x(1, 4, 4, dtype=torch.bfloat16), 2, x(4, dtype=torch.float32), x(4, dtype=torch.float32))",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
