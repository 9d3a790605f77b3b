import pytest
from torch import nn

import autopar as ap
from tests.rules.harness import assert_promises_hold
from tests.support import assert_matches_one_device, collective_counts, randn

RUNNING = "(m := const(3).clone()), (v := const(3).exp())"
SAMPLES = [
    f"F.batch_norm(x(4, 3), {RUNNING}, x(3), x(3), True, 0.3), m, v",
    f"F.batch_norm(x(2, 3, 4), {RUNNING}, None, None, True), m, v",
    f"F.batch_norm(x(2, 3, 4), {RUNNING}, x(3), x(3)), m, v",
    "F.batch_norm(x(1, 1, 2, 3), None, None, x(1), None, True)",
    f"F.instance_norm(x(2, 3, 4), {RUNNING}, x(3), x(3)), m, v",
    f"aten._native_batch_norm_legit(x(4, 3), x(3), x(3), {RUNNING}, True, 0.3, 0.1)[0], m, v",
    "aten._native_batch_norm_legit(x(4, 3), x(3), x(3), True, 0.3, 0.1)",
    f"aten._native_batch_norm_legit_no_training(x(4, 3), x(3), x(3), {RUNNING}, 0.3, 0.1)[0]",
    f"aten._native_batch_norm_legit_functional(const(4, 3), None, None, {RUNNING}, True, 0.3, 0.1)",
    f"aten._batch_norm_with_update(x(4, 3), x(3), x(3), {RUNNING}, 0.3, 0.1)[0], m, v",
    "F.batch_norm(x(8, 3, dtype=torch.bfloat16), None, None, x(3, dtype=torch.float32), None, True)",
]
SAMPLES += [
    f"(aten.{vendor}_batch_norm if tracing else aten.native_batch_norm)"
    f"(x(4, 3), x(3), x(3), {RUNNING}, True, 0.3, 0.1)[0], m, v"
    for vendor in ("cudnn", "miopen")
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)


def test_a_cut_batch_far_from_zero_with_an_empty_shard():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3)).double()
    batches = [(randn(2, 3, 5) + 1e4,)]
    close = {"rtol": 1e-9, "atol": 1e-9}
    program = assert_matches_one_device(model, lambda m, x: m(x).sin().sum(), batches, ap.Mesh(dp=3), tolerance=close)
    assert collective_counts(program, "dp").keys() == {"all_reduce"}
    assert collective_counts(program, "dp")["all_reduce"] <= 2 * 3 + 1
