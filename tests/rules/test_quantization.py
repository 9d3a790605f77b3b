import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "torch.fake_quantize_per_tensor_affine(x(3, 4), 0.1, 2, -8, 7)",
    "torch.fake_quantize_per_tensor_affine(x(3, 4), const(1).float().exp() / 8, ids(4, 1, dtype=torch.int32), -8, 7)",
    "torch.fake_quantize_per_tensor_affine(x(3), const().float().exp() / 8, ids(4).int(), -8, 7)",
    "torch.fake_quantize_per_channel_affine(x(3, 4), const(3).float().exp() / 8, ids(4, 3).int(), 0, -8, 7)",
    "torch.fake_quantize_per_channel_affine(x(2, 4, 3), const(4).float().exp() / 8, ids(4, 4).int(), 1, -8, 7)",
    "torch.fake_quantize_per_channel_affine(x(1, 4), const(1).float().exp() / 8, ids(4, 1).int(), 0, -8, 7)",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
