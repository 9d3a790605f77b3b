import itertools
import math

import pytest

import autopar as ap
from tests.rules.harness import assert_promises_hold
from tests.support import Tensors, assert_matches_one_device, randn

SAMPLES = [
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
    "x(3, 5).unfold(-1, 3, 2), x().unfold(0, 1, 1)",
    "torch.expand_copy(x(3, 1), (3, 2)), const(3, 4).narrow_copy(1, 1, 2), torch.permute_copy(x(2, 3), (1, 0))",
    "[torch.view_copy(x(3, 4), (6, 2)), *torch.unbind_copy(x(2, 3))]",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)


def test_every_reshape_of_twelve_elements():
    sizes = (2, 3, 4, 6, 12)
    shapes = [s for rank in (1, 2, 3) for s in itertools.product(sizes, repeat=rank) if math.prod(s) == 12]
    for before, after in itertools.permutations(shapes, 2):
        assert_promises_hold(f"const(*{before}).reshape({after})")


def test_a_view_is_returned_after_its_base_was_written():
    def loss(model):
        base = model.w * 2
        row = base[0]
        return base.mul_(3).sum(), row

    assert_matches_one_device(Tensors(w=randn(4, 2)), loss, [()], ap.Mesh(tp=2), {"w": ("tp", None)})
