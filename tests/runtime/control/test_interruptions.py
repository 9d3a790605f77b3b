"""Signals in the middle of a call, and `save_on_signal`."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autopar as ap
from autopar.runtime.control.preemption import listener
from autopar.runtime.optimizer.ranks import RankOptimizer
from tests.runtime.ranks import ROOT

DATA = torch.randn(12, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Descent(torch.optim.Optimizer):
    """Does what is in `midway` when half of the weights are new."""

    midway = []  # noqa: RUF012

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for index, param in enumerate(self.param_groups[0]["params"]):
            while index == 2 and self.midway:
                self.midway.pop()()
            param.sub_(param.grad, alpha=0.1)


def parts(kind, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    return model, kind(model.parameters()), lambda x: model(x).square().mean()


def build(kind=Descent, seed=0, dp=2):
    model, optimizer, loss = parts(kind, seed)
    return ap.parallelize(loss, None, model, optimizer=optimizer, mesh=ap.Mesh(dp=dp), device="cpu")


def after(steps, kind=Descent):
    model, optimizer, loss = parts(kind)
    for number in range(steps):
        optimizer.zero_grad()
        loss(DATA[number % len(DATA)]).backward()
        optimizer.step()
    return model.state_dict()


def holds(program, expected):
    return all(
        torch.allclose(value, expected[name], atol=1e-10, rtol=0) for name, value in program.state_dict().items()
    )


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def handlers():
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD]
    before = {number: signal.getsignal(number) for number in numbers}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    listener.close()
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_handler_saves_a_whole_step(tmp_path):
    program, reader = build(), build(seed=1)
    signal.signal(signal.SIGTERM, handler := lambda *_: program.save(tmp_path / "latest"))
    Descent.midway.append(lambda: signal.raise_signal(signal.SIGTERM))
    program.step(DATA[0])
    reader.load(tmp_path / "latest")
    assert holds(reader, after(1)) and signal.getsignal(signal.SIGTERM) is handler


def test_a_save_inside_a_step_is_refused(tmp_path):
    program = build()
    Descent.midway.append(lambda: program.save(tmp_path / "latest"))
    with pytest.raises(ap.CheckpointError, match="in the middle of step"):
        program.step(DATA[0])
    assert not list(tmp_path.iterdir())


def test_ctrl_c_at_any_moment_leaves_a_whole_step():
    program, wholes = build(), [after(steps) for steps in range(2)]

    def interrupted(moment):
        calls = itertools.count()
        sys.setprofile(lambda frame, event, arg: event == "call" and next(calls) == moment and ctrl_c())
        try:
            program.step(DATA[0])
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        (steps,) = [steps for steps, whole in enumerate(wholes) if holds(program, whole)]
        program.gather()
        with torch.no_grad():
            for param, start in zip(program._engine.optimizer.param_groups[0]["params"], wholes[0].values()):
                param.copy_(start)
        return steps, next(calls)

    interrupted(None)
    count = interrupted(None)[1]
    assert {interrupted(moment)[0] for moment in [*range(12), *range(12, count, count // 30)]} == {0, 1}


def test_a_second_ctrl_c_does_not_wait_and_asks_for_a_load(tmp_path):
    program = build()
    program.step(DATA[0])
    program.save(tmp_path / "latest")
    Descent.midway += [ctrl_c, ctrl_c]
    with pytest.raises(KeyboardInterrupt):
        program.step(DATA[1])
    for call in [lambda: program.step(DATA[1]), program.state_dict, lambda: program.save(tmp_path / "latest")]:
        with pytest.raises(ap.CheckpointError, match=r"(?s)step was interrupted.*load"):
            call()
    program.load(tmp_path / "latest")
    program.step(DATA[1])
    assert holds(program, after(2))


def fail(*_):
    raise TimeoutError


def test_a_second_ctrl_c_asks_for_a_load_whatever_its_handler_raises():
    program = build()
    signal.signal(signal.SIGINT, fail)
    Descent.midway += [ctrl_c, ctrl_c]
    with pytest.raises(TimeoutError):
        program.step(DATA[0])
    with pytest.raises(ap.CheckpointError, match="step was interrupted"):
        program.state_dict()


@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize("moment", ["pre", "midway", "post"])
def test_training_goes_on_as_on_one_device_after_the_optimizer_raised(moment, zero):
    def train(optimizer, step):
        hook = None if moment == "midway" else getattr(optimizer, f"register_step_{moment}_hook")(fail)
        Descent.midway += [fail] * (hook is None)
        with pytest.raises(TimeoutError):
            step(DATA[0])
        hook and hook.remove()
        step(DATA[1])

    plain, optimizer, loss = parts(Descent)
    train(optimizer, lambda x: [optimizer.zero_grad(), loss(x).backward(), optimizer.step()])
    model, optimizer, loss = parts(Descent)
    options = {"mesh": ap.Mesh(dp=2), "strategy": ap.Strategy(zero=zero), "device": "cpu"}
    program = ap.parallelize(loss, None, model, optimizer=optimizer, **options)
    train(optimizer, program.step)
    assert holds(program, plain.state_dict())


def test_a_failure_between_two_ranks_updates_asks_for_a_load(monkeypatch):
    """As when the second one's state does not fit in memory."""
    program, updates = build(torch.optim.Adam), iter([RankOptimizer._update, fail])
    monkeypatch.setattr(RankOptimizer, "_update", lambda *args: next(updates)(*args))
    with pytest.raises(TimeoutError):
        program.step(DATA[0])
    with pytest.raises(ap.CheckpointError, match="step was interrupted"):
        program.state_dict()


def test_a_program_that_trains_without_step_replaces_its_checkpoint_on_a_signal(tmp_path):
    program = build()
    program.save(tmp_path / "latest", "early")
    program.save_on_signal(tmp_path / "latest", "late")
    program.value_and_grad(DATA[0])
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        program.value_and_grad(DATA[1])
    assert build().load(tmp_path / "latest") == "late"


@pytest.mark.parametrize("moment", ["in a step", "between steps", "after a batch is drawn"])
def test_save_on_signal_skips_and_repeats_no_batch(tmp_path, moment):
    def train(program, loader):
        for x in loader:
            if torch.equal(x, DATA[2]) and moment == "in a step":
                Descent.midway.append(lambda: signal.raise_signal(signal.SIGUSR1))
            if torch.equal(x, DATA[2]) and moment == "after a batch is drawn":
                signal.raise_signal(signal.SIGUSR1)
            program.evaluate(x)
            program.step(x)
            if torch.equal(x, DATA[2]) and moment == "between steps":
                signal.raise_signal(signal.SIGUSR1)

    program, resumed, before = build(), build(seed=1), signal.getsignal(signal.SIGTERM)
    loader, rest = (each.shard_loader(DataLoader(DATA.flatten(0, 1), 6)) for each in (program, resumed))
    program.save_on_signal(tmp_path / "latest", loader.state_dict)
    with pytest.raises(SystemExit) as stop:
        train(program, loader)
    assert (stop.value.code, signal.getsignal(signal.SIGTERM)) == (128 + signal.SIGUSR1, before)
    rest.load_state_dict(resumed.load(tmp_path / "latest"))
    assert holds(resumed, after(3))
    train(resumed, rest)
    assert holds(resumed, after(12))


def test_every_program_is_saved_but_a_new_one_replaces_nothing(tmp_path):
    first, second, new, reader = build(), build(), build(seed=1), build(seed=2)
    first.step(DATA[0])
    first.save(tmp_path / "new")
    for name, program in {"first": first, "second": second, "new": new}.items():
        program.save_on_signal(tmp_path / name)
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        first.evaluate(DATA[0])
    for name, steps in {"first": 1, "second": 0, "new": 1}.items():
        reader.load(tmp_path / name)
        assert holds(reader, after(steps))


@pytest.mark.parametrize("signals", [(), "SIGTERM", [signal.SIGKILL], [0], [True], None])
def test_bad_signals_are_refused(signals):
    with pytest.raises(ap.SpecError, match="that a process can catch"):
        build().save_on_signal("latest", signals=signals)


def train_until_stopped():
    program, done = build(torch.optim.Adam, dp=-1), 0
    program.save_on_signal("latest", lambda: done)
    for x in itertools.cycle(DATA):
        program.step(x)
        done += 1
        if done == 3:
            print(os.getpid(), flush=True)


@pytest.mark.long
@pytest.mark.parametrize(("receiver", "number"), [("launcher", signal.SIGUSR1), ("one rank", signal.SIGTERM)])
def test_a_signal_stops_all_ranks_after_one_step(tmp_path, receiver, number):
    Path(tmp_path, "train.py").write_text(
        "from tests.runtime.control.test_interruptions import *\ntrain_until_stopped()\n"
    )
    command = [sys.executable, "-m", "autopar", "run", "-n", "2", "train.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as launcher:
        try:
            rank = int(launcher.stdout.readline().split()[-1])
            os.kill(launcher.pid if receiver == "launcher" else rank, number)
            assert (launcher.communicate(timeout=200)[1], launcher.returncode) == ("", 128 + number)
        finally:
            launcher.kill()
    resumed = build(torch.optim.Adam, seed=1, dp=3)
    steps = resumed.load(tmp_path / "latest")
    resumed.step(DATA[steps % len(DATA)])
    assert holds(resumed, after(steps + 1, torch.optim.Adam))


@pytest.mark.long
def test_the_save_survives_a_signal_that_also_ends_the_loaders_workers(tmp_path):
    """As Slurm and torchrun send it."""

    def signal_all():
        signal.raise_signal(signal.SIGTERM)
        for worker in set(multiprocessing.active_children()) - others:
            subprocess.run(["sh", "-c", f"kill {worker.pid}"], check=True)  # It exits quietly if its parent asks.
            worker.join(60)

    program, resumed, others = build(), build(seed=1), set(multiprocessing.active_children())
    program.save_on_signal(tmp_path / "latest")
    Descent.midway.append(signal_all)
    with pytest.raises(SystemExit):
        for x in program.shard_loader(DataLoader(DATA.flatten(0, 1), 6, num_workers=1)):
            program.step(x)
    resumed.load(tmp_path / "latest")
    assert holds(resumed, after(1))


@pytest.mark.parametrize("moment", ["after an epoch's last step", "between epochs"])
def test_a_signal_at_the_end_of_an_epoch_keeps_the_shuffled_order(tmp_path, moment):
    def train(stops):
        program, seen, epoch = build(), [], 0
        loader = program.shard_loader(DataLoader(DATA[0], 3, shuffle=True))
        if (tmp_path / "latest").exists():
            epoch, seen, position = program.load(tmp_path / "latest")
            loader.load_state_dict(position)
        program.save_on_signal(tmp_path / "latest", lambda: [epoch, seen, loader.state_dict()])
        while epoch < 3:
            for x in loader:
                program.step(x)
                seen.append(x.tolist())
                if stops and len(seen) == 2 and moment != "between epochs":
                    signal.raise_signal(signal.SIGTERM)
            epoch += 1
            if stops:
                signal.raise_signal(signal.SIGTERM)
        return seen

    expected = train(stops=False)
    with pytest.raises(SystemExit):
        train(stops=True)
    assert train(stops=False) == expected
