import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "F.conv1d(x(2, 3, 5), x(4, 3, 2), x(4), padding=1)",
    "F.conv1d(const(2, 4, 5), x(6, 2, 2), x(6), groups=2, stride=2)",
    "F.conv1d(x(3, 5), const(1, 3, 2), x(1))",
    "F.conv2d(x(2, 3, 4, 4), x(3, 1, 3, 3), x(3), groups=3, padding=1)",
    "F.conv2d(x(1, 2, 3, 4), x(4, 1, 1, 2), groups=2)",
    "F.conv3d(x(2, 2, 3, 3, 3), x(1, 2, 2, 2, 2), dilation=2)",
    "F.conv_transpose1d(x(2, 4, 3), x(4, 3, 2), x(6), stride=2, output_padding=1, groups=2)",
    "F.conv_transpose2d(x(1, 2, 3, 3), x(2, 3, 2, 1))",
    "F.conv2d(x(2, 3, 3, 2).permute(0, 3, 1, 2), x(3, 2, 2, 2))",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
