import pytest
import torch
from torch import nn

import autopar as ap

MESH, SPECS = ap.Mesh(dp=2, tp=2), {"0.weight": ("tp", None)}


def make(device="cpu"):
    with torch.device(device):
        return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5))


def started(model, startup):
    program = ap.parallelize(lambda x: model(x).sum(), startup, model, mesh=MESH, specs=SPECS)
    program.evaluate(torch.ones(2, 4))
    return program.state_dict()


def initialise(model):
    torch.manual_seed(3)
    for layer in model:
        layer.reset_parameters()
    nn.init.trunc_normal_(model[0].weight)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_function_runs_once_as_on_one_device(device):
    model, plain, calls = make(device), make(), []
    initialise(plain)
    values = started(model, lambda: calls.append(initialise(model)))
    torch.testing.assert_close(values, dict(plain.state_dict()), rtol=0, atol=0)
    assert len(calls) == 1


def test_later_sources_win_and_unused_keys_warn():
    model, given = make("meta"), {"0.bias": torch.arange(5.0), "stray": torch.zeros(1)}
    with pytest.warns(ap.AutoparWarning, match='"stray"'):
        values = started(model, [lambda: initialise(model), given])
    assert values["0.bias"].tolist() == [0, 1, 2, 3, 4]


def test_any_alias_fills_a_tied_tensor():
    model = make("meta")
    model[1].bias = model[0].bias
    values = started(model, {name: value for name, value in make().state_dict().items() if name != "0.bias"})
    assert not values["0.bias"].any()


@pytest.mark.parametrize("startup", [lambda model: None, lambda model: model[0].reset_parameters])
def test_a_tensor_left_with_no_value_is_named(startup):
    model = make("meta")
    with pytest.raises(ap.CheckpointError, match=r'"1\.weight"'):
        started(model, startup(model))
    assert all(param.is_meta for param in model.parameters())


def test_a_function_that_cannot_give_first_values_is_reported():
    model = make()
    with pytest.raises(ap.SpecError, match="needs arguments"):
        started(model, initialise)
    with pytest.warns(ap.AutoparWarning, match="returned a mapping"):
        started(model, make().state_dict)
    with pytest.raises(ap.SpecError, match=r'dtype of "0\.weight"'):
        started(model, model.double)
