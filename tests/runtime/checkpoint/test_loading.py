import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

import autopar as ap
from autopar.runtime.checkpoint import boxes, metadata
from tests.runtime.checkpoint.runs import SAME, Model, Run, batch
from tests.support import EXACT

SAMPLE = Path(__file__).parent / "version_1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run on one rank, and the checkpoints that a run on another mesh leaves at steps 0 and 2."""
    run = Run()
    losses = run.train(0, 1, 2, 3)

    @functools.cache
    def saved(mesh):
        folder, stopped = tmp_path_factory.mktemp(mesh), Run(mesh)
        stopped.save(folder / "0").train(0, 1)
        return folder, stopped.save(folder / "2").state()

    return losses, run.state(), saved


@pytest.mark.parametrize(
    ("before", "after", "step", "device", "compiled"),
    [
        ("tensor", "both", 2, "meta", False),
        ("both", "uneven", 2, "meta", True),
        ("uneven", "one", 2, "cpu", False),
        ("both", "data", 0, "cpu", True),
    ],
)
def test_a_resumed_run_equals_the_one_that_never_stopped(unbroken, before, after, step, device, compiled):
    losses, state, saved = unbroken
    folder, stopped = saved(before)
    run = Run(after, seed=7, device=device, startup=lambda: pytest.fail("load takes the place of startup"))
    if compiled:
        run.program.compile(batch(0))
    run.load(folder / str(step))
    if step == 2:
        assert_close(run.state(), stopped, **SAME)
    assert_close(run.train(*range(step, 4)), losses[step:], **EXACT)
    assert_close(run.state(), state, **EXACT)


def test_a_running_program_goes_back_bit_for_bit(tmp_path):
    run = Run("tensor")
    run.train(0)
    expected = run.save(tmp_path).train(1, 2), run.state()
    groups = list(run.optimizer.param_groups)
    run.program.gather()
    assert_close((run.load(tmp_path).train(1, 2), run.state()), expected, **SAME)
    assert all(now is before for now, before in zip(run.optimizer.param_groups, groups, strict=True))


def test_a_checkpoint_survives_being_loaded_and_saved_before_any_batch(unbroken, tmp_path):
    losses, _, saved = unbroken
    Run("uneven", seed=1, device="meta").load(saved("tensor")[0] / "2").save(tmp_path)
    assert_close(Run(seed=2).load(tmp_path).train(2), losses[2:3], **EXACT)


class Counting(torch.optim.Optimizer):
    """Keeps a count in an attribute, and state that is no tensor of the parameter's shape."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.count = 0

    def step(self):
        self.count += 1
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            state = self.state[param]
            state["norms"], state[0] = [*state.get("norms", []), param.grad.norm()], state.get(0, 0) + 1
            param.data -= self.param_groups[0]["lr"] * param.grad / (sum(state["norms"]) + self.count + state[0])


@pytest.mark.parametrize("optimizer", [torch.optim.Adafactor, torch.optim.Adagrad, torch.optim.NAdam, Counting])
def test_other_optimizers_resume(optimizer, tmp_path):
    run = Run("tensor", optimizer=optimizer)
    run.train(0)
    expected = run.save(tmp_path).train(1, 2)
    assert_close(Run(seed=1, device="meta", optimizer=optimizer).load(tmp_path).train(1, 2), expected, **EXACT)


def test_torch_opens_a_checkpoint_with_the_models_names_and_order(unbroken, tmp_path):
    folder, (weights, optimizer, _) = unbroken[2]("both")
    dcp_to_torch_save(folder / "2", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt", weights_only=True)
    assert list(whole["model"]) == list(Model().state_dict())
    assert_close(whole["model"], weights, **SAME)
    assert_close(whole["optimizer"]["state"]["qkv.weight"], optimizer[3], **SAME)
    assert whole["extra"]["schedule"]["last_epoch"] == 2


def test_shards_are_boxes_in_the_original_order(unbroken):
    items = metadata.read(unbroken[2]("uneven")[0] / "2")
    rows = {name: sorted(record.box[0].start for record in items["model", name].records) for name in
            ("qkv.weight", "table.weight", "narrow.weight", "unused.weight", "nothing")}  # fmt: skip
    assert rows == {
        "qkv.weight": list(range(12)),
        "table.weight": [0, 3, 6, 9],
        "narrow.weight": [0, 1, 2],
        "unused.weight": [0],
        "nothing": [],
    }
    assert items["model", "head.weight"] == items["model", "table.weight"]


def test_large_shards_are_split(monkeypatch, tmp_path):
    monkeypatch.setattr(boxes, "BOX_BYTES", 24)
    run = Run("data").save(tmp_path)
    assert max(boxes.volume(record.box) for item in metadata.read(tmp_path).values() for record in item.records) == 3
    assert_close(Run("both", seed=1).load(tmp_path).state(), run.state(), **SAME)


def test_a_computed_buffer_stays_the_models_own_unless_a_step_writes_it(unbroken):
    run = Run(seed=1)
    run.model.ramp.fill_(5)
    run.load(unbroken[2]("tensor")[0] / "2").program.gather()
    assert (run.model.ramp.tolist(), run.model.seen.item()) == ([5] * 4, 2)


def test_values_are_cast_and_an_optimizer_is_optional(unbroken):
    folder, (weights, _, _) = unbroken[2]("tensor")
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    for program in (ap.parallelize(model, None, model), ap.parallelize(model, None, model, optimizer=optimizer)):
        program.load(folder / "2")
        assert_close(program.state_dict()["qkv.weight"], weights["qkv.weight"].float(), **SAME)
    assert_close(program.step(batch(2)), unbroken[0][2].float(), rtol=1e-4, atol=1e-4)


class Tagged(nn.Linear):
    tag = None

    def get_extra_state(self):
        return {"tag": self.tag}

    def set_extra_state(self, state):
        self.tag = state["tag"]
        if self.tag == "bad":
            raise ValueError("a bad tag")


def tagged(*tags):
    model = nn.Sequential(*(Tagged(2, 2) for _ in tags))
    for layer, tag in zip(model, tags):
        layer.tag = tag
    return model, ap.parallelize(lambda x: model(x).sum(), None, model)


def test_extra_state_of_modules_is_restored_or_left_alone(tmp_path):
    model, program = tagged("a", "b")
    tagged("c", "d")[1].save(tmp_path / "good")
    tagged("e", "bad")[1].save(tmp_path / "bad")
    assert [key[1] for key in metadata.read(tmp_path / "good") if key[0] == "model"] == list(model.state_dict())
    with pytest.raises(ap.CheckpointError, match="a bad tag"):
        program.load(tmp_path / "bad")
    assert [layer.tag for layer in model] == ["a", "b"]
    program.load(tmp_path / "good")
    assert [layer.tag for layer in model] == ["c", "d"]


def test_extra_comes_back(tmp_path):
    run = Run()
    milestones = torch.optim.lr_scheduler.MultiStepLR(run.optimizer, [2, 5]).state_dict()
    plain = {"epoch": 3, 7: [None, 1.5, "text", (b"bytes", {1, 2})], "big": 2**70, "schedule": milestones}
    run.program.save(str(tmp_path), {**plain, "best": np.float64(0.25), "random": torch.get_rng_state()})
    extra = run.program.load(str(tmp_path))
    assert torch.equal(extra.pop("random"), torch.get_rng_state())
    assert extra == {**plain, "best": 0.25}
    run.program.save(tmp_path)
    assert run.program.load(tmp_path) is None


def test_a_checkpoint_of_format_version_1_still_opens():
    """It is of `sample()` after one step, cut by rows on 2 ranks, and must never be written anew."""
    plain, optimizer, loss = sample()
    for _ in range(2):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    model, optimizer, loss = sample()
    program = ap.parallelize(loss, None, model, optimizer=optimizer)
    assert program.load(SAMPLE) == {"step": 1}
    program.step()
    assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)


def sample():
    model = nn.ParameterDict({"weight": torch.arange(6.0, dtype=torch.float64).view(3, 2)})
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), lambda: model["weight"].square().sum()
