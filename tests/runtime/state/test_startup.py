import json
import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import autopar as ap
from autopar.runtime.state import startup as startup_module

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
    with pytest.raises(ap.SpecError, match=r'dtype of "0\.weight"'):
        started(model, model.double)


def as_checkpoint(model, path):
    ap.parallelize(lambda x: model(x).sum(), None, model, mesh=ap.Mesh(dp=3)).save(path)


def as_folder(model, path, index=False):
    path.mkdir()
    files = {name: f"part-{name[0]}.safetensors" for name in model.state_dict()}
    for file in set(files.values()):
        save_file({name: value for name, value in model.state_dict().items() if files[name] == file}, path / file)
    if index:
        save_file({"0.weight": torch.zeros(1)}, path / "unlisted.safetensors")
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


FORMATS = {
    "checkpoint": as_checkpoint,
    "safetensors": lambda model, path: save_file(model.state_dict(), path),
    "folder": as_folder,
    "indexed": lambda model, path: as_folder(model, path, index=True),
    "torch.save": lambda model, path: torch.save(model.state_dict(), path),
    "nested": lambda model, path: torch.save({"model": model.state_dict(), "epoch": 3}, path),
    "prefixed": lambda model, path: save_file(model.state_dict(prefix="base.model."), path),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_path_fills_a_meta_model_without_making_it_whole(kind, tmp_path, monkeypatch):
    monkeypatch.delattr(startup_module, "refill")
    plain = make().bfloat16()
    expected = {name: value.float() for name, value in plain.state_dict().items()}
    FORMATS[kind](plain, tmp_path / "weights")
    torch.testing.assert_close(dict(started(make("meta"), str(tmp_path / "weights"))), expected, rtol=0, atol=0)


def test_paths_mix_with_other_sources(tmp_path):
    model = make("meta")
    model[1].bias = model[0].bias
    save_file({"0.weight": torch.ones(5, 4), "1.weight": torch.ones(5)}, tmp_path / "first")
    save_file({"1.bias": torch.full((5,), 3.0), "stray": torch.ones(1)}, tmp_path / "last")
    sources = [tmp_path / "first", lambda: model[0].weight.mul_(2), {"0.bias": torch.zeros(5)}, tmp_path / "last"]
    with pytest.warns(ap.AutoparWarning, match='"stray"'):
        values = started(model, sources)
    assert [value.unique().item() for value in values.values()] == [2, 3, 1, 3]


def test_a_computed_buffer_of_a_meta_model_gets_its_value_or_is_named(tmp_path):
    def with_ramp(device):
        model = make(device)
        model.register_buffer("ramp", torch.arange(5.0, device=device), persistent=False)
        return model

    save_file(make().state_dict(), tmp_path / "file")
    as_checkpoint(with_ramp("cpu"), tmp_path / "checkpoint")
    model = with_ramp("meta")
    with pytest.raises(ap.CheckpointError, match='no value: "ramp"'):
        started(model, tmp_path / "file")
    computed = [lambda: model.ramp.copy_(torch.arange(5.0)), tmp_path / "file"]
    for each, startup in [(model, computed), (with_ramp("meta"), tmp_path / "checkpoint")]:
        ap.parallelize(lambda x: x, startup, each).gather()
        assert each.ramp.tolist() == [0, 1, 2, 3, 4]


def test_a_prefix_is_not_guessed_when_two_fit(tmp_path):
    save_file(make().state_dict(), tmp_path / "file")
    model = nn.ModuleDict({"student": make("meta"), "teacher": make("meta")})
    with pytest.raises(ap.CheckpointError, match=r'(?s)fits several of its modules.*startup={"teacher"'):
        ap.parallelize(lambda x: x, tmp_path / "file", model).state_dict()


@pytest.mark.parametrize(
    ("kind", "damage", "cause"),
    [
        ("safetensors", os.unlink, "does not exist"),
        ("safetensors", lambda path: os.truncate(path, 300), "truncated"),
        ("torch.save", lambda path: os.truncate(path, 300), "truncated"),
        ("torch.save", lambda path: torch.save([1], path), "not a state dict"),
        ("safetensors", lambda path: save_file({"0.bias": torch.ones(6)}, path), r'"0\.bias" is \[6\]'),
        ("indexed", lambda path: os.unlink(path / "part-1.safetensors"), 'lists "part-1.safetensors"'),
        ("indexed", lambda path: os.unlink(path / "model.safetensors.index.json"), "several files"),
        ("folder", lambda path: [file.unlink() for file in path.iterdir()], "holds no weights"),
    ],
)
def test_a_bad_path_is_named(kind, damage, cause, tmp_path):
    FORMATS[kind](make(), tmp_path / "weights")
    damage(tmp_path / "weights")
    with pytest.raises(ap.CheckpointError, match=cause):
        started(make(), tmp_path / "weights")


def test_a_seed_in_the_function_decides_the_random_draws_too():
    def dropped(earlier_seed):
        torch.manual_seed(earlier_seed)
        model = make("meta")
        program = ap.parallelize(lambda x: nn.functional.dropout(model(x)), lambda: initialise(model), model)
        return program.evaluate(torch.ones(8, 4))

    assert torch.equal(dropped(1), dropped(2))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64, torch.bool])
def test_integers_may_have_any_value_but_not_none(dtype):
    model, every_value = nn.Module(), torch.arange(2**16).to(dtype)
    model.register_buffer("table", every_value.to("meta"))
    model.register_buffer("empty", every_value[:0].to("meta"))
    with pytest.raises(ap.CheckpointError, match='no value: "table"\n'):
        ap.parallelize(lambda x: x, lambda: None, model).state_dict()
    values = ap.parallelize(lambda x: x, lambda: model.table.copy_(every_value), model).state_dict()
    assert torch.equal(values["table"], every_value)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_narrow_integers_may_all_equal_the_mark_but_not_be_half_set(dtype):
    model, mark = nn.Module(), torch.full((2,), 0xA5, dtype=torch.uint8).view(dtype)[0]
    model.register_buffer("table", torch.empty(100, dtype=dtype, device="meta"))
    with pytest.raises(ap.CheckpointError, match='no value: "table"'):
        ap.parallelize(lambda x: x, lambda: model.table[:50].zero_(), model).state_dict()
    assert (ap.parallelize(lambda x: x, lambda: model.table.fill_(mark), model).state_dict()["table"] == mark).all()
