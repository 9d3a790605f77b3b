import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 7)[:, 2:5]",
    "x(3, 7)[:, -3:]",
    "x(7)[3:4]",
    "x(7)[5:2]",
    "x(7)[-99:99]",
    "x(7)[9:]",
    "x(1, 3)[1:]",
    "x(0, 3)[:2]",
    "x(3, 7)[:, 1::2]",
    "x(3, 6)[:, -5::2], x(9, 2)[:7:3], x(3, 2)[:, ::2], x(3, 6)[:, 2::2]",
    "x(3, 6).slice_scatter(x(3, 3), 1, 1, None, 2)",
    "aten.slice(x(3, 5), -1, None, -1)",
    "torch.slice_scatter(x(3, 7), x(3, 2), -1, 4, 6)",
    "torch.slice_scatter(x(3, 7), x(3, 3), 1, 1, None, 2)",
    "torch.slice_scatter(x(3, 2), x(3, 2))",
    "x(3, 7).split(3, -1)",
    "x(6).split([1, 0, 5])",
    # Torch 2.11 cannot split an empty fake tensor by a size above 0.
    "x(0, 2).split(2 * (torch.__version__ >= '2.13')) + x(0, 2).split(0)",
    "x(5, 2).chunk(3)",
    "x(5).unsafe_split(2) + x(5).unsafe_split_with_sizes([2, 3])",
    "x(3, 2).unbind(-1)",
    "torch.cat([x(2, 3), x(2, 1), x(2, 0), x(2, 4)], -1)",
    "torch.cat([x(1, 3), x(1, 3)])",
    "torch.cat([x(0), x(2, 3), x(2, 2)], -1)",
    "torch.cat([x(0), x(2, 3, dtype=torch.float32)], 1)",
    "torch.cat([x(0), x(0)])",
    "torch.cat([ids(9, 3), x(2), flags(2)])",
    "torch.cat([x(3)] * 2)",
    "torch.stack([x(2, 3), x(2, 3)], -1)",
    "torch.stack([x(), x(), x()])",
    "F.pad(x(3, 4), (2, 1))",
    "F.pad(x(3, 4), (0, 3, 2, 0), value=1.5)",
    "F.pad(x(1, 2), (0, 0, 2, 2), value=-inf)",
    "F.pad(x(0, 2), (1, 1, 2, 0), value=2)",
    "F.pad(x(3, 4), (-1, 2, 1, 1))",
    "F.pad(x(3, 4), (-1, -1, 0, -3))",
    "F.pad(x(3, 4), (0, 0))",
    "F.pad(ids(9, 3), (0, 1), value=-100)",
    "x(3, 4, 2)[:, -1], x(1, 3)[0], x(3)[1]",
    "torch.select_scatter(x(3, 4), x(3), -1, 2)",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
