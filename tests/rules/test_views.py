import itertools
import math

import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 2).diag_embed(1, 0, -1)",
    "x(6, 4).reshape(2, 12)",
    "x(6, 4).reshape(4, 6)",
    "x(2, 6, 4, 3).reshape(2, 4, 6, 3)",
    "x(2, 3, 4).flatten()",
    "x(3, 1, 4).reshape(1, 3, 2, 1, 2)",
    "x().reshape(1, 1), x(1).reshape(())",
    "x(0, 4).reshape(2, 0, 3)",
    "x(3, 4).t().reshape(12)",
    "x(2, 3, 4).permute(-1, 0, 1), x().permute(())",
    "x(3, 4).t(), x(3).t(), x().t()",
    "x(2, 3, 4).transpose(0, -1), x(3, 4).transpose(1, 1), x().transpose(0, -1)",
    "x(3, 1).expand(2, -1, 4)",
    "x().expand(3), x(1).expand(0), x().expand(())",
    "x(2, 3).repeat(2, 2)",
    "x(3).repeat(2, 1), x().repeat(3), x(2).repeat(0), x().repeat(())",
    "torch.view_as_real(torch.view_as_complex(x(3, 4, 2)))",
    "const(3, 4).view(torch.int64), const(3, 4).view(torch.int32)",
    "x(3, 2, 4).diagonal(1, 0, -1), const(2, 3, 3).diagonal_scatter(const(2, 3), 0, 1, 2)",
    "x(3, 5).unfold(-1, 3, 2), x().unfold(0, 1, 1)",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)


def test_every_reshape_of_twelve_elements():
    sizes = (2, 3, 4, 6, 12)
    shapes = [s for rank in (1, 2, 3) for s in itertools.product(sizes, repeat=rank) if math.prod(s) == 12]
    for before, after in itertools.permutations(shapes, 2):
        assert_promises_hold(f"const(*{before}).reshape({after})")
