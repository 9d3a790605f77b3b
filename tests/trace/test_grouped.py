import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from tests.models.families import text_batch, text_loss
from tests.models.zoo import ZOO
from tests.support import Tensors, assert_matches_one_device, collective_counts

FLOAT32 = {"rtol": 1e-4, "atol": 1e-5}
MESH = ap.Mesh(dp=2, tp=2)


@pytest.mark.parametrize("spec", [("tp", None, None), (None, "tp", None), (None, None, "tp")])
def test_any_grouping_of_the_rows(spec):
    def loss(model, x, ends):
        return F.grouped_mm(x + model.shift, model.w, offs=ends).sin().mean()

    groupings = [[2, 4, 7], [0, 0, 7], [7, 7, 7], [1, 2, 7], [4, 4, 7]]
    batches = [(torch.randn(7, 4), torch.tensor(ends, dtype=torch.int32)) for ends in groupings]
    model = Tensors(w=torch.randn(3, 4, 8), shift=torch.randn(7, 4))
    program = assert_matches_one_device(model, loss, batches, MESH, {"w": spec}, tolerance=FLOAT32)
    assert program.fallbacks() == []


def test_a_mixture_of_experts_as_it_comes():
    model, specs = ZOO["Mixtral"].make(1), ZOO["Mixtral"].specs
    program = assert_matches_one_device(model, text_loss, [text_batch()], MESH, specs, tolerance=FLOAT32)
    assert collective_counts(program, "tp") == {"all_reduce": 4}
