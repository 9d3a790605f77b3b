import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 4).softmax(-1)",
    "x(3, 4, 2).softmax(1)",
    "x(3, 4).log_softmax(0)",
    "x().softmax(0), x().log_softmax(-1)",
    "x(3, 1).softmax(1)",
    "x(3, 0).softmax(1), x(3, 0).log_softmax(1), x(0, 3).softmax(1)",
    "(x(3, 4) * 1000).log_softmax(1)",
    "x(4, 2, holding=[-inf, -inf, -inf, 0, inf, 0]).softmax(1)",
    "x(4, 2, holding=[-inf, -inf, -inf, 0, nan, 0]).log_softmax(1)",
    "x(3, 4, dtype=torch.bfloat16).softmax(1), x(3, 4, dtype=torch.float16).log_softmax(1)",
    "aten._safe_softmax(x(4, 2, holding=[-inf, -inf, -inf, 0, nan, -inf]), 1)",
    "aten._safe_softmax(const(3, 4, dtype=torch.float32), 0, torch.float64)",
    "F.layer_norm(x(2, 3, 4), [4], x(4), x(4))",
    "F.layer_norm(x(2, 3, 4), [3, 4], x(3, 4), eps=0.1)",
    "F.layer_norm(x(3, 4), [4], None, x(4))",
    "F.layer_norm(x(3, 4), [4])",
    "F.layer_norm(const(3, 4), [4], x(4), x(4))",
    "F.layer_norm(x(4), [4], x(4), x(4))",
    "F.layer_norm(x(3, 1, 4), [1, 4], x(1, 4), x(1, 4))",
    "F.layer_norm(x(0, 4), [4], x(4), x(4))",
    "F.layer_norm(x(3, 0), [0], x(0), x(0))",
    "F.layer_norm(x(3, 8, dtype=torch.bfloat16), [8], x(8, dtype=torch.float32), x(8, dtype=torch.float32))",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
