"""Mixed precision, and the loss scale of fp16."""

import copy

import pytest
import torch
from torch import nn

import autopar as ap
from autopar.rank.update import scaling
from tests.support import Tensors, parallelized

MESH, SPECS = ap.Mesh(dp=2, tp=2), {"0.weight": ("tp", None)}


def squared(model, x):
    return model(x).float().square().mean()


@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_training_follows_autocast_on_one_device(precision, dtype, zero):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))
    plain, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    optimizer, plain_optimizer = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain))
    options = {"precision": precision, "clip_norm": 0.3, "strategy": ap.Strategy(zero=zero)}
    program = parallelized(model, squared, MESH, SPECS, optimizer=optimizer, **options)
    close = {"rtol": 4 * torch.finfo(dtype).eps, "atol": torch.finfo(dtype).eps}
    for x in torch.randn(4, 6, 8):
        plain.zero_grad()
        with torch.autocast("cpu", dtype):
            expected = squared(plain, x)
        scaler.scale(expected).backward()
        scaler.unscale_(plain_optimizer)
        torch.testing.assert_close(program.value_and_grad(x)[1]["3.weight"], plain[3].weight.grad, **close)
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        scaler.step(plain_optimizer)
        scaler.update()
        torch.testing.assert_close((program.step(x), program.grad_norm), (expected, norm), **close)
    torch.testing.assert_close(program.state_dict(), plain.state_dict(), **close)
    assert program.function(model)(x).dtype == dtype and program.verify(x)
    products = [node for node in program.graph(0).graph.nodes if "mm.default" in str(node.target)]
    assert {node.meta["val"].dtype for node in products} == {dtype}


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("zero", [0, 2])
def test_gradients_are_reduced_in_float32(weights, zero):
    model = nn.Linear(1, 1, bias=False, dtype=weights)
    program = parallelized(
        model, lambda m, x: m(x).sum(), ap.Mesh(dp=3), precision="bf16", strategy=ap.Strategy(zero=zero)
    )
    # In bfloat16, 256 + 1 is 256.
    assert program.value_and_grad(torch.tensor([[256.0], [1], [1]]))[1]["weight"] == 258


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_an_overflow_in_one_shard_makes_every_rank_skip_the_step(zero, monkeypatch):
    monkeypatch.setattr(scaling, "STEPS_TO_GROW", 2)
    model = Tensors(w=torch.ones(4, 2))
    options = {
        "optimizer": torch.optim.Adam(model.parameters()),
        "precision": "fp16",
        "strategy": ap.Strategy(zero=zero),
    }
    program = parallelized(model, lambda m, x: (x @ m.w).float().sum() / 2**10, MESH, {"w": ("tp", None)}, **options)
    x = torch.ones(2, 4)
    program.step(x.index_put((torch.tensor(1), torch.tensor(3)), torch.tensor(6e4)))
    assert program.state_dict()["w"].eq(1).all() and not program.optimizer_state_dict()["state"]
    assert program.loss_scale == 2**15 and not program.grad_norm.isfinite()
    program.step(x)
    program.step(x)
    assert program.state_dict()["w"].lt(1).all() and program.loss_scale == 2**16


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": "fp8"}, '"bf16"'), ({"clip_norm": -1}, "positive"), ({"clip_norm": 1.0}, "optimizer")],
)
def test_bad_options(options, message):
    with pytest.raises(ap.SpecError, match=message):
        parallelized(nn.Linear(2, 2), squared, MESH, **options)


def test_the_scale_is_in_the_checkpoint(tmp_path):
    def program():
        model = Tensors(w=torch.ones(4, 2))
        options = {"optimizer": torch.optim.SGD(model.parameters()), "precision": "fp16"}
        return parallelized(model, lambda m, x: (x @ m.w).float().sum(), ap.Mesh(dp=2), **options)

    saved, loaded = program(), program()
    for _ in range(2):
        saved.step(torch.full((2, 4), 6e4))
    saved.save(tmp_path / "checkpoint")
    loaded.load(tmp_path / "checkpoint")
    assert loaded.loss_scale == 2**14


def test_value_and_grad_lowers_the_scale_until_the_gradients_are_finite():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), torch.randn(4, 4)
    plain = copy.deepcopy(model)
    program = parallelized(model, lambda m, x: 100 * squared(m, x), ap.Mesh(dp=2), precision="fp16")
    (100 * squared(plain, x)).backward()
    expected = {name: param.grad for name, param in plain.named_parameters()}
    torch.testing.assert_close(program.value_and_grad(x)[1], expected, rtol=0.02, atol=0.2)
    torch.testing.assert_close(program.state_dict(), plain.state_dict())
    assert program.loss_scale == 2**16 and not program.value_and_grad(x / 0)[1]["1.bias"].isfinite()
