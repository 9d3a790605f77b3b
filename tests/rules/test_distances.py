import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "F.mse_loss(x(3, 4), x(3, 4), reduction='none'), F.mse_loss(x(3), const(3), reduction='sum')",
    "F.mse_loss(x(4, dtype=torch.bfloat16), const(4, dtype=torch.bfloat16))",
    "F.binary_cross_entropy(x(3, 4).sigmoid(), const(3, 4).sigmoid(), const(4))",
    "F.binary_cross_entropy_with_logits(x(3, 4), const(3, 4), const(3, 1), pos_weight=const(4))",
    "F.kl_div(x(3, 4), const(3, 4).exp(), reduction='batchmean')",
    "F.logsigmoid(x(3, 4))",
    "F.glu(x(3, 8)), F.glu(x(2, 3), 0)",
    "torch.dist(x(3, 4), x(4), 3)",
    "torch.cdist(x(2, 3, 2), x(4, 2), 1), torch.cdist(x(3, 2), x(2, 2))",
    "torch.cdist(x(3, 2), x(4, 2), compute_mode='use_mm_for_euclid_dist')",
]
SAMPLES += [f"F.{name}_loss(x(3, 4), const(3, 4))" for name in ("mse", "l1", "smooth_l1", "huber", "soft_margin")]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
