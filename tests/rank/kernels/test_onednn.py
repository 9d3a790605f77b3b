import pytest
import torch
from torch import nn

import autopar as ap
from autopar.ir import onednn
from autopar.rank.kernels import fused, onednn_mm
from tests.gpu import mixtures
from tests.support import assert_matches_one_device

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def test_any_strides():
    a, b, bias = torch.randn(40, 48), torch.randn(48, 64), torch.randn(128)[::2]
    for left in (a, a.t().contiguous().t(), a[:1].expand(40, 48)):
        for right in (b, b.t().contiguous().t(), b.repeat(1, 2)[:, :64], b[:, :1].expand(48, 64)):
            torch.testing.assert_close(onednn_mm(left, right, bias), left @ right + bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("enabled", [True, False])
def test_large_products_use_it_unless_it_is_turned_off(monkeypatch, enabled):
    monkeypatch.setattr(onednn, "_fewest_products", lambda: 2**21)
    model, batch = nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 2)), (torch.randn(256, 128),)
    with torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
        program = assert_matches_one_device(
            model, lambda m, x: m(x).square().mean(), [batch], ap.Mesh(dp=2), tolerance={}
        )
        assert program.graph(0).code.count("onednn_mm") == (2 if enabled else 0)


@pytest.mark.parametrize("specs", [None, {"*.up": ("dp", None, None)}], ids=["whole", "cut"])
def test_busy_experts_use_it_in_few_shapes(monkeypatch, specs):
    shapes, linear = set(), fused.onednn_linear
    monkeypatch.setattr(onednn, "_fewest_products", lambda: 2**15)
    monkeypatch.setattr(fused, "onednn_linear", lambda a, *rest: shapes.add(a.shape) or linear(a, *rest))
    model, batch = nn.ModuleList([mixtures.Layer(24, 24)]), mixtures.batch(4, 100, 24, [2])
    program = assert_matches_one_device(model, mixtures.loss, [batch], ap.Mesh(dp=2), specs, tolerance={})
    assert program.graph(0).code.count("onednn_from") == 5
    assert len(shapes) > 2 and all(side in (24, 48) or side % 32 == 0 for shape in shapes for side in shape)
