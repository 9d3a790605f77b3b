"""The exported folder, and all that one rank can show."""

import ast
import copy
import math
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import autopar as ap
from tests.passes.schedule.test_loops import in_blocks  # noqa: F401
from tests.support import EXACT, Tensors, parallelized, randn, sgd

ONE = ap.Mesh(dp=1)


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def square(model, x):
    return model(x).square().mean()


def compiled(mesh=ONE, loss=square, optimizer=sgd, model=None, **options):
    model = model or nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    optimizer = optimizer and optimizer(model.parameters())
    return parallelized(model, loss, mesh, optimizer=optimizer, **options).compile(randn(4, 3))


def driver(folder):
    return runpy.run_path(str(folder / "train.py"))


def exported(program, folder, **options):
    program.export(folder)
    return driver(folder)["Trainer"](**options)


def raises(kind, message):
    """The folder has error classes of its own."""
    return pytest.raises(Exception, match=message, check=lambda error: type(error).__name__ == kind)


def test_the_files_hold_the_code_that_the_program_shows(tmp_path):
    program = compiled(ap.Mesh(dp=2, pp=2), strategy=ap.Strategy(microbatches=2))
    program.export(tmp_path)
    for rank in range(4):
        module = program.graph(rank)
        assert module.code in (tmp_path / f"ranks/rank_{rank}.py").read_text()
        pieces = dict(module.named_children())
        assert len(pieces) >= 2
        for name, piece in pieces.items():
            assert piece.code in (tmp_path / f"ranks/rank_{rank}_{name}.py").read_text()
    nodes = [node for path in tmp_path.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "rank_support"}
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt", weights_only=True), dict(program.state_dict()))


def test_the_support_folder_is_autopars_own(tmp_path):
    def files(folder):
        return {path.relative_to(folder): path.read_text() for path in folder.rglob("*.py")}

    compiled().export(tmp_path)
    assert files(tmp_path / "rank_support") == files(Path(ap.__file__).parent / "rank")


def test_two_folders_run_beside_autopar_even_if_the_first_is_gone(tmp_path):
    def loss(model, x):
        y = nn.functional.dropout(model(x)[0], 0.5).view(4, 1, 2, 2)
        return nn.functional.scaled_dot_product_attention(y, y, y).square().mean()

    for name in [name for name in sys.modules if name.startswith("rank_support")]:
        del sys.modules[name]
    programs, x = [compiled(), compiled(model=nn.GRU(3, 4).double(), loss=loss)], randn(4, 3)
    first = exported(programs[0], tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    for trainer, program in zip([first, exported(programs[1], tmp_path / "second")], programs):
        torch.testing.assert_close(trainer.step(x), program.step(x), **EXACT)
        torch.testing.assert_close(trainer.state_dict(), dict(program.state_dict()), **EXACT)


def test_loops_within_a_loop_are_bound(tmp_path, in_blocks):  # noqa: F811
    in_blocks((4, 2), (7, 3))
    model = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 2)).double()
    program, x = compiled(model=model, strategy=ap.Strategy(microbatches=2)), randn(4, 3)
    trainer = exported(program, tmp_path)
    assert max(name.count(".") for name, _ in program.graph(0).named_modules()) == 2
    torch.testing.assert_close(trainer.step(x), program.step(x), **EXACT)
    torch.testing.assert_close(trainer.state_dict(), dict(program.state_dict()), **EXACT)


def test_a_sweep_is_exported(tmp_path):
    program = compiled(loss=lambda model, x: square(model, x).sqrt(), strategy=ap.Strategy(microbatches=2))
    trainer, x = exported(program, tmp_path), randn(4, 3)
    assert (tmp_path / "ranks/rank_0_sweep_0.py").exists()
    torch.testing.assert_close(trainer.step(x), program.step(x), **EXACT)
    torch.testing.assert_close(trainer.state_dict(), dict(program.state_dict()), **EXACT)


def by_length(model, x):
    y = model(x) / math.ceil(x.shape[1] / 2) ** 0.5
    return (y[:, 1:] * (2 if x.shape[1] < 9 else 3)).square().mean(), y.detach()


def varying(loss, lengths, mesh=ONE, **options):
    model = nn.Linear(3, 2).double()
    program = parallelized(model, loss, mesh, optimizer=sgd(model.parameters()), varying={"batch.0": (0, 1)}, **options)
    for length in lengths:
        program.compile(randn(6, length, 3))
    return program


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_step_with_symbols_takes_the_sizes_that_meet_its_guards(tmp_path, microbatches):
    program = varying(by_length, [5], strategy=ap.Strategy(microbatches=microbatches))
    trainer = exported(program, tmp_path)
    with raises("SpecError", r'(?s)only if batch_0__1 < 9.*batch_0__1 is 9 \(dim 1 of "batch.0"'):
        trainer.step(randn(6, 9, 3))
    for misfit in (randn(6, 5, 4), randn(6), randn(6, 5, 3).float()):
        with raises("SpecError", "but was exported as"):
            trainer.step(misfit)
    for x in (randn(7, 4, 3), randn(6, 5, 3), randn(9, 8, 3)):
        torch.testing.assert_close(trainer.step(x), program.step(x), **EXACT)
    torch.testing.assert_close(trainer.state_dict(), dict(program.state_dict()), **EXACT)
    assert program.compiles == 1


def test_a_masks_formula_and_attention_dropout_serve_all_sizes(tmp_path):
    def loss(model, x):
        y, window = model(x)[:, None], torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-5)
        mask = window & (x[:, None, None, :, 0] > -1)
        return nn.functional.scaled_dot_product_attention(y, y, y, mask, dropout_p=0.2).square().mean()

    program = varying(loss, [5, 7])
    trainer = exported(program, tmp_path)
    assert "lowest=-5" in program.graph(0).code and "visible='x0'" in program.graph(0).code
    for x in (randn(6, 4, 3), randn(6, 600, 3)):
        torch.testing.assert_close(trainer.step(x), program.step(x), **EXACT)


def test_a_guard_that_needs_the_graph_limits_the_folder_to_the_sizes_seen(tmp_path):
    def loss(model, x):
        y, positions = model(x)[:, None], torch.ones(x.shape[1], dtype=torch.int64).cumsum(0)
        return nn.functional.scaled_dot_product_attention(y, y, y, positions <= positions[:, None]).square().mean()

    program = varying(loss, [5, 7])
    with pytest.warns(ap.AutoparWarning, match="takes only the sizes of 2 calls"):
        trainer = exported(program, tmp_path)
    with raises("SpecError", "only if the sizes are among"):
        trainer.step(randn(6, 8, 3))
    for x in (randn(6, 5, 3), randn(6, 7, 3)):
        torch.testing.assert_close(trainer.step(x), program.step(x), **EXACT)


def test_a_read_of_a_tensor_that_follows_from_sizes_is_checked_for_each(tmp_path):
    def loss(model, x):
        return model(x).square().mean() * (2 if (torch.arange(x.shape[1]) < 8).all() else 3)

    program = varying(loss, [5, 7])
    trainer = exported(program, tmp_path)
    with raises("SpecError", r"(?s)only if Python reads True, but it reads False.*test_export\.py"):
        trainer.step(randn(6, 9, 3))
    torch.testing.assert_close(trainer.step(x := randn(6, 8, 3)), program.step(x), **EXACT)


def test_code_that_fails_a_ranks_guard_is_exported_for_the_latest_sizes(tmp_path):
    program, x = varying(by_length, [5, 7]), randn(6, 7, 3)
    program._engine.inspected[0].traced.graph.sizes.rank_guards.found["short"] = lambda values: values[1] < 6
    with pytest.warns(ap.AutoparWarning, match="only the latest call's sizes"):
        trainer = exported(program, tmp_path)
    with raises("SpecError", "but was exported as"):
        trainer.step(randn(6, 5, 3))
    torch.testing.assert_close(trainer.step(x), program.step(x), **EXACT)


def test_a_step_that_returns_a_size_is_exported_for_the_latest_sizes(tmp_path):
    program = varying(lambda model, x: (model(x).sum(), x.shape[1] * 2), [5, 7])
    trainer = exported(program, tmp_path)
    with raises("SpecError", "but was exported as"):
        trainer.step(randn(6, 5, 3))
    assert trainer.step(randn(6, 7, 3))[1] == 14


def test_names_stay_text(tmp_path):
    name = 'w"""\'\nraise SystemExit #\\ é'
    model, x = Tensors(**{name: randn(3)}), randn(4, 3)

    def loss(**batch):
        return {"loss": (batch[name] @ getattr(model, name)).sum(), name: (name, float("inf"), object())}

    program = ap.parallelize(loss, None, model, optimizer=sgd([{"params": model.parameters(), name: name}]))
    trainer = exported(program.compile(**{name: x}), tmp_path)
    assert trainer.step(**{name: x}) == {"loss": program.step(**{name: x})["loss"], name: (name, float("inf"), None)}
    torch.testing.assert_close(trainer.state_dict(), dict(program.state_dict()), **EXACT)


def test_other_tensors_that_the_loss_reads_and_writes(tmp_path):
    weight, seen = torch.tensor(2.0), torch.zeros(())

    def loss(model, x):
        seen.add_(1)
        return (square(model, x.mul_(2)) * torch.tensor([1.0, 3.0])).sum() * weight

    program, x = compiled(loss=loss), randn(4, 3)
    trainer, y = exported(program, tmp_path), x.clone()
    weight.fill_(5), trainer.borrowed["weight"].fill_(5)
    torch.testing.assert_close((trainer.step(y), y, trainer.borrowed["seen"]), (program.step(x), x, seen), **EXACT)


def test_the_default_dtype_is_that_of_the_trace(tmp_path):
    x = randn(4, 3)
    torch.set_default_dtype(torch.float64)
    try:
        program = compiled(loss=lambda model, x: square(model, x) * (x.argmax() + 1).sqrt().div(7))
        program.export(tmp_path)
        expected = program.step(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert driver(tmp_path)["Trainer"]().step(x) == expected


def test_fp16_skips_the_same_steps_and_a_scheduler_works(tmp_path):
    model = nn.Linear(3, 2)
    optimizer = optim.AdamW(model.parameters(), lr=torch.tensor(0.1))
    program, x = parallelized(model, square, ONE, optimizer=optimizer, precision="fp16"), torch.randn(4, 3) * 3
    trainer = exported(program.compile(x), tmp_path)
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in (optimizer, trainer.optimizer)]
    for _ in range(8):
        assert trainer.step(x) == program.step(x)
        for scheduler in schedulers:
            scheduler.step()
    assert 0 < trainer.optimizer_state_dict()["state"][0]["step"] < 8
    torch.testing.assert_close(trainer.state_dict(), dict(program.state_dict()), **EXACT)
    program.export(tmp_path)
    with raises("PlanError", "had a scheduler"):
        driver(tmp_path)["Trainer"]().step(x)
    assert driver(tmp_path)["Trainer"](constant=True).step(x) == program.step(x)


def test_a_scheduler_that_leaves_no_mark_in_the_optimizer_is_noticed(tmp_path):
    model, x = nn.Linear(3, 2).double(), randn(4, 3)
    schedule = optim.lr_scheduler.ReduceLROnPlateau(sgd(model.parameters()))
    with raises("PlanError", "had a scheduler"):
        exported(compiled(model=model, optimizer=lambda _: schedule.optimizer), tmp_path).step(x)


def test_given_weights_have_no_hole_and_one_value_for_a_tie(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
    model[1].weight = model[0].weight
    values = copy.deepcopy(model.state_dict())
    compiled(model=model).export(tmp_path)
    trainer_class = driver(tmp_path)["Trainer"]
    with raises("CheckpointError", "is tied to"):
        trainer_class(weights=values | {"1.weight": randn(3, 3)})
    del values["0.weight"]
    assert torch.equal(trainer_class(weights=values).state_dict()["0.weight"], values["1.weight"])
    del values["1.bias"]
    with raises("CheckpointError", 'lack "1.bias"'):
        trainer_class(weights=values)


def test_a_place_that_cannot_be_saved_to_is_refused_before_the_training(tmp_path, capsys):
    compiled().export(tmp_path)
    assert driver(tmp_path)["main"](["--save", str(tmp_path / "weights.pt")]) == 1
    said = capsys.readouterr()
    assert "is no folder" in said.err and "step 1" not in said.out


def test_what_changes_in_python_is_not_exported(tmp_path):
    class Noted(dict):
        pass

    def counting(model, x):
        model.steps += 1
        return square(model, x) * model.steps

    model, batch = nn.Linear(3, 2).double(), Noted(x=randn(4, 3))
    model.steps, batch.scale = 0, 2.0
    with pytest.raises(ap.PlanError, match="steps changed"):
        compiled(model=model, loss=counting).export(tmp_path)
    program = ap.parallelize(lambda b: square(model, b["x"]) * b.scale, None, model, inputs=(batch,))
    with pytest.raises(ap.PlanError, match=r"b\.scale"):
        program.export(tmp_path)
    assert not any(tmp_path.iterdir())


def test_one_tensor_for_two_arguments_stays_one(tmp_path):
    model, x = nn.Linear(3, 3).double(), randn(4, 3)
    options = {"optimizer": sgd(model.parameters()), "inputs": (x, x)}
    program = ap.parallelize(lambda x, y: (model(x) - y).square().mean(), None, model, **options)
    trainer = exported(program, tmp_path)
    assert trainer.step(x, x.clone()) == program.step(x, x)
    with raises("SpecError", '"y" differs from "x"'):
        trainer.step(x, x + 1)


def test_without_an_optimizer_it_gives_gradients(tmp_path):
    model, x = nn.Linear(3, 2).double(), randn(4, 3)
    model.unused = nn.Parameter(randn(1))
    program = compiled(model=model, optimizer=None)
    trainer = exported(program, tmp_path)
    torch.testing.assert_close(trainer.value_and_grad(x), program.value_and_grad(x), **EXACT)
    with raises("PlanError", "without an optimizer"):
        trainer.step(x)


def test_a_meta_model_exports_its_code_and_says_what_is_missing(tmp_path):
    real, x = nn.Linear(3, 2).double(), randn(4, 3)
    with pytest.warns(ap.AutoparWarning, match='no values yet: "weight", "bias"'):
        compiled(model=copy.deepcopy(real).to("meta")).export(tmp_path)
    trainer_class = driver(tmp_path)["Trainer"]
    with raises("CheckpointError", 'no values for "bias"'):
        trainer_class(weights={"weight": real.weight})
    with raises("CheckpointError", r'"bias" must be .* \[2\]'):
        trainer_class(weights={"bias": real.weight})
    torch.testing.assert_close(trainer_class(weights=real.state_dict()).step(x), square(real, x), **EXACT)

    meta = copy.deepcopy(real).to("meta")
    program = ap.parallelize(lambda x: square(meta, x), real.state_dict(), meta, inputs=(x,))
    torch.testing.assert_close(exported(program, tmp_path).state_dict(), dict(real.state_dict()))


def test_a_batch_that_does_not_fit(tmp_path):
    model, x = nn.Linear(3, 2).double(), randn(4, 3)

    def loss(batch, scale=1.0):
        return square(model, batch["x"]) * scale

    program = ap.parallelize(loss, None, model, optimizer=sgd(model.parameters()), inputs=({"x": x}, 2.0))
    trainer = exported(program, tmp_path)
    for args, message in [
        (({"x": x[:2]},), r'"batch.x" is float64\[2, 3\], but was exported as float64\[4, 3\]'),
        (({"x": x.float()},), r"is float32\[4, 3\]"),
        (({},), 'no tensor "batch.x"'),
        (({"x": x, "y": x},), '"batch.y", which the exported step does not take'),
        (({"x": x}, 3.0), '"scale" is part of the exported code, as 2.0'),
        (({"x": x}, 2.0, 1), "too many positional arguments"),
    ]:
        with raises("SpecError", message):
            trainer.step(*args)
    assert trainer.step(batch={"x": x}, scale=2.0) == program.step({"x": x}, 2.0)


def test_the_script_reports_a_wrong_world_and_a_missing_file(tmp_path, capsys):
    compiled(ap.Mesh(dp=2)).export(tmp_path)
    assert driver(tmp_path)["main"]([]) == 1
    assert "LaunchError: this step was exported for 2 ranks, but the job has 1" in capsys.readouterr().err
    compiled().export(tmp_path)
    assert driver(tmp_path)["main"](["--batches", str(tmp_path / "none.pt")]) == 1
    assert "No such file" in capsys.readouterr().err


def test_only_an_earlier_exports_files_are_replaced(tmp_path):
    compiled(ap.Mesh(dp=2)).export(tmp_path)
    for name in ("notes.txt", "ranks/rank_2.py"):
        (tmp_path / name).write_text("mine")
    compiled().export(tmp_path)
    assert sorted(path.name for path in (tmp_path / "ranks").iterdir()) == ["rank_0.py", "rank_2.py"]
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ap.CheckpointError, match=r'rank_2.py" exists, and is not as an earlier export'):
        compiled(ap.Mesh(dp=3)).export(tmp_path)
    with pytest.raises(ap.CheckpointError, match="is no folder"):
        compiled().export(tmp_path / "notes.txt")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    assert before[tmp_path / "notes.txt"] == b"mine"


@torch.library.custom_op("export_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class AdamW(optim.AdamW):
    pass


def saves_more(params):
    (optimizer := sgd(params)).register_state_dict_post_hook(lambda *args: None)
    return optimizer


def hooked(params):
    (optimizer := sgd(params)).register_step_post_hook(lambda *args: None)
    return optimizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda model, x: square(model, twice(x))}, "(?s)custom op export_test::twice.*test_export.py"),
        ({"optimizer": AdamW}, "AdamW is not part of torch"),
        ({"optimizer": hooked}, "step hooks"),
        ({"optimizer": saves_more}, "hooks for its state dict"),
        ({"optimizer": lambda params: sgd([{"params": params, "rule": abs}])}, 'setting "rule"'),
        ({"mesh": ap.Mesh(dp=2), "strategy": ap.Strategy(sync=ap.Decentralized())}, "decentralized"),
        ({"optimizer": None, "precision": "fp16"}, "fp16 without an optimizer"),
    ],
)
def test_what_cannot_be_exported(tmp_path, options, message):
    with pytest.raises(ap.PlanError, match=message):
        compiled(**options).export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["value_and_grad", "verify"])
def test_replicas_are_refused_even_if_only_the_whole_batch_was_traced(tmp_path, method):
    model, strategy = nn.Linear(3, 2).double(), ap.Strategy(sync=ap.Decentralized())
    options = {"mesh": ap.Mesh(dp=2), "strategy": strategy, "optimizer": sgd(model.parameters())}
    program = ap.parallelize(lambda x: square(model, x), None, model, **options)
    getattr(program, method)(randn(4, 3))
    with pytest.raises(ap.PlanError, match="decentralized"):
        program.export(tmp_path / "out")


def test_a_step_that_depends_on_the_order_of_dims_in_memory_takes_only_that_order(tmp_path):
    def loss(model, x):
        y = x.exp()
        y.contiguous().mul_(2)
        return square(model, y)

    program, x = compiled(loss=loss), randn(4, 6)[:, :3]
    trainer = exported(program, tmp_path)
    torch.testing.assert_close(trainer.step(x), program.step(x))
    with raises("SpecError", r"in the order \(0, 1\) in memory"):
        trainer.step(randn(3, 4).T)
