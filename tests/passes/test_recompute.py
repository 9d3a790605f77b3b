import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar as ap
from tests.models.families import LLAMA_SPECS, llama, text_batch, text_loss
from tests.support import EXACT, assert_matches_one_device, calls, parallelized, peak_bytes, randn

MESH, SPECS = ap.Mesh(dp=2, tp=2), {"*.0.weight": ("tp", None)}


def blocks(dropout=0.0):
    def block():
        return nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 4), nn.BatchNorm1d(4))

    return nn.ModuleDict({"blocks": nn.ModuleList(block() for _ in range(6))}).double()


def loss_with(call):
    def loss(model, x):
        for block in model.blocks:
            x = x + call(block, x)
        return x.square().mean()

    return loss


def plain(block, x):
    return block(x)


WAYS = {
    "module": lambda model: (ap.recompute(model.blocks), plain, None),
    "function": lambda model: (model, ap.recompute(plain), None),
    "checkpoint": lambda model: (model, lambda block, x: checkpoint(block, x, use_reentrant=False), None),
    "reentrant": lambda model: (model, lambda block, x: checkpoint(block, x, use_reentrant=True), None),
    "pattern": lambda model: (model, plain, "blocks.*"),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_result_is_the_same_and_the_peak_is_lower(way):
    model, x, programs = blocks(dropout=0.3), randn(256, 4), []
    for each, (_, call, patterns) in [(copy.deepcopy(model), (None, plain, None)), (model, way(model))]:
        torch.manual_seed(1)
        programs.append(parallelized(each, loss_with(call), MESH, SPECS, strategy=ap.Strategy(recompute=patterns)))
    kept, recomputed = ((program.value_and_grad(x), program.state_dict()) for program in programs)
    torch.testing.assert_close(recomputed, kept, **EXACT)
    assert peak_bytes(programs[1]) < 0.4 * peak_bytes(programs[0])
    assert calls(programs[1].graph(0).graph.nodes).count("gelu") == 12


def test_hugging_faces_switch():
    model, batch = llama(num_hidden_layers=4), text_batch(4, 64)
    before = peak_bytes(parallelized(model, text_loss, MESH, LLAMA_SPECS, inputs=batch))
    model.gradient_checkpointing_enable()
    program = assert_matches_one_device(
        model.train(), text_loss, [batch], MESH, LLAMA_SPECS, tolerance={"rtol": 1e-4, "atol": 1e-6}
    )
    assert peak_bytes(program) < 0.5 * before


def test_a_pattern_that_matches_nothing():
    with pytest.raises(ap.SpecError, match=r'(?s)"block\.1" matches no module.*"blocks\.1"'):
        parallelized(
            blocks(), loss_with(plain), ap.Mesh(dp=1), strategy=ap.Strategy(recompute="block.1"), inputs=(randn(2, 4),)
        )
