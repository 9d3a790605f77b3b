"""Lists of optimizers, and checkpoints and stops in the ordinary loop, against plain PyTorch."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import autopar as ap
from tests.program.test_optimizer_step import Side, adamw
from tests.program.test_ordinary_loop import batch

SAMPLE = Path(__file__).parent.parent / "checkpoint" / "version_3"


def two(params):
    """Adafactor needs whole tensors, as Muon does, and does not compute in 16 bits."""
    params = list(params)
    return [torch.optim.Adafactor([p for p in params if p.ndim == 2]), adamw([p for p in params if p.ndim < 2])]


def train(side, seeds, in_loop=False):
    for seed in seeds:
        torch.manual_seed(seed)
        if side.program and not in_loop:
            side.program.step(batch())
            continue
        side.backward(batch())
        if not side.program:
            nn.utils.clip_grad_norm_(side.model.parameters(), 0.3)
        for optimizer in side.optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return side.weights()


@pytest.mark.parametrize(
    ("first", "second"), [pytest.param("zero2 with tp", "pipeline", marks=pytest.mark.long), ("zero3", "dp")]
)
def test_a_list_is_stepped_with_one_norm_and_resumes_on_another_mesh(first, second, tmp_path):
    plain, before, after = (Side(plan, two, given=True, clip_norm=0.3) for plan in (None, first, second))
    train(before, [0])
    assert_close(train(before, [1], in_loop=True), train(plain, [0, 1]))
    before.program.save(tmp_path)
    after.program.load(tmp_path)
    train(after, [2], in_loop=True)
    assert_close(train(after, [3]), train(plain, [2, 3]))
    states = [each["state"] for each in after.program.optimizer_state_dict()]
    assert_close(states, [each.state_dict()["state"] for each in plain.optimizer])


def test_a_stored_checkpoint_of_format_3_opens():
    side = Side("dp", two, given=True, clip_norm=0.3)
    side.program.load(SAMPLE)
    assert_close(train(side, [1]), train(Side(None, two), [0, 1]))


def test_a_list_may_not_overlap_and_is_not_exported(tmp_path):
    with pytest.raises(ap.SpecError, match="0 and 1 both have"):
        Side("dp", lambda params: [adamw(params := list(params)), adamw(params[:1])], given=True)
    program = Side("dp", two, given=True).program.compile(batch())
    with pytest.raises(ap.PlanError, match="list of optimizers"):
        program.export(tmp_path)


def lbfgs(params):
    return torch.optim.LBFGS(params, max_iter=2)


@pytest.mark.parametrize("make", [adamw, pytest.param(lbfgs, marks=pytest.mark.long)])
def test_an_optimizer_that_was_never_passed_is_resumed(make, tmp_path):
    plain, before, after = (Side(plan, make) for plan in (None, "zero3", "tp"))
    first, second = batch(), batch()
    for side in (plain, before):
        side.optimizer.step(side.closure(first))
    before.program.save(tmp_path)
    after.program.load(tmp_path)
    for side in (plain, after):
        side.optimizer.step(side.closure(second))
    assert_close(after.weights(), plain.weights())
    late = Side("dp", lambda _: None)
    late.program.load(tmp_path)
    late.optimizer = make(late.model.parameters())
    with pytest.raises(ap.CheckpointError, match=r"made after program\.load"):
        late.optimizer.step(late.closure(second))


def test_each_program_saves_its_part_of_a_shared_optimizer(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)).double()
        optimizer = adamw(model.parameters())
        ap.wrap(model[0], mesh=ap.Mesh(tp=2), specs={"weight": ("tp", None)}, optimizer=optimizer)
        ap.wrap(model[2], mesh=ap.Mesh(tp=2), specs={"weight": (None, "tp")})

        def step():
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return model, step

    x, (first, step), (second, resume) = batch(), build(), build()
    step()
    second[1].load_state_dict(first[1].state_dict())
    for index in (0, 2):
        ap.program_of(first[index]).save(tmp_path / str(index))
        ap.program_of(second[index]).load(tmp_path / str(index))
    assert_close([resume(), resume()], [step(), step()])


@pytest.mark.parametrize("plan", ["dp", "pipeline"])
def test_load_drops_gradients_and_ends_a_pending_backward(plan, tmp_path):
    side, plain = Side(plan, adamw), Side(None, adamw)
    side.program.save(tmp_path)
    side.backward(batch())
    loss = side.program(batch())["loss"]
    side.program.load(tmp_path)
    with pytest.raises(ap.PlanError, match=r"before program\.load"):
        loss.backward()
    side.optimizer.step()
    assert_close(side.weights(), plain.weights())


@pytest.mark.parametrize("sharded", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_signal_stops_only_between_updates(sharded, tmp_path):
    rows = batch(24)

    def run(side, signal_at=None, resumes=False):
        loader, done = DataLoader(rows, batch_size=4), 0
        loader = side.program.shard_loader(loader) if sharded and side.program else loader
        if signal_at is not None:
            side.program.save_on_signal(tmp_path / "saved", lambda: (done, sharded and loader.state_dict()))
        if resumes:
            done, position = side.program.load(tmp_path / "saved")
            assert done == 3
            loader.load_state_dict(position) if sharded else (loader := list(loader)[done:])
        for x in loader:
            loss = side.call(x)["loss"]
            if done == signal_at:
                os.kill(os.getpid(), signal.SIGUSR1)
            loss.backward()
            if (done := done + 1) % 3 == 0:
                side.optimizer.step()
                side.optimizer.zero_grad()
        return side.weights()

    with pytest.raises(SystemExit):
        run(Side("dp", adamw), signal_at=0)
    assert_close(run(Side("tp", adamw), resumes=True), run(Side(None, adamw)))


def test_a_gan_of_two_wrapped_modules_stops_between_rounds(tmp_path):
    maker, critic = (ap.wrap(nn.Linear(6, 6).double()) for _ in range(2))
    optimizers, rounds = {each: adamw(each.parameters()) for each in (maker, critic)}, 0
    loader = ap.program_of(maker).shard_loader(DataLoader(batch(16), batch_size=4))
    for name, each in (("maker", maker), ("critic", critic)):
        ap.program_of(each).save_on_signal(tmp_path / name)
    with pytest.raises(SystemExit):
        for x in loader:
            for each, optimizer in reversed(optimizers.items()):
                optimizer.zero_grad()
                critic(maker(x).detach() if each is critic else maker(x)).mean().backward()
                if rounds == 1:
                    os.kill(os.getpid(), signal.SIGUSR1)
                optimizer.step()
            rounds += 1
    assert rounds == 2
