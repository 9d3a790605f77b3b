"""What a step writes outside `params` is saved and resumed."""

import copy
import enum
import threading
from collections import Counter, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autopar as ap
from tests.support import EXACT, sgd

X = torch.arange(12.0, dtype=torch.float64).view(4, 3).sin()


class Run:
    """The loss moves a centre, and reads a teacher that another function moves."""

    def __init__(self, dp, width=2):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).double()
        self.teacher = teacher = copy.deepcopy(model).requires_grad_(False)
        self.centre = centre = torch.zeros(width, dtype=torch.float64)

        def loss(x):
            centre.lerp_(model(x).detach().mean(0), 0.5)
            return (model(x) - centre - teacher(x) / 2).square().mean()

        self.program = ap.parallelize(loss, None, model, mesh=ap.Mesh(dp=dp), optimizer=sgd(model.parameters()))
        self.follow = self.program.function(lambda: teacher.weight.lerp_(model.weight, 0.5).sum())
        self.count = count = torch.zeros(())
        self.tick = self.program.function(lambda: count.add_(1))

    def step(self):
        return self.program.step(X), self.follow(), self.tick()


def test_it_goes_on_as_the_run_that_never_stopped(tmp_path):
    first, second, third = Run(2), Run(3), Run(1)
    first.step()
    first.program.save(tmp_path / "one")
    second.program.load(tmp_path / "one")
    assert torch.equal(second.centre, first.centre)
    second.program.save(tmp_path / "two")  # With the count, which no call has asked for yet.
    third.program.load(tmp_path / "two")
    expected = [first.step(), first.step()]
    first.program.load(tmp_path / "one")
    for run in (first, second, third):
        torch.testing.assert_close([run.step(), run.step()], expected, **EXACT)


def test_a_stored_checkpoint_of_format_2_opens():
    first, second = Run(2), Run(1)
    first.step()
    second.program.load(Path(__file__).parent / "version_2")
    torch.testing.assert_close(second.step(), first.step(), rtol=1e-6, atol=1e-7)


def test_another_shape_or_name_is_refused(tmp_path):
    (first := Run(2)).step()
    first.program.save(tmp_path / "saved")
    with pytest.raises(ap.CheckpointError, match=r'"centre", which the step writes, is \[2\]'):
        Run(2, width=3).program.load(tmp_path / "saved")
    model, middle = nn.Linear(3, 2).double(), torch.zeros(2, dtype=torch.float64)
    renamed = ap.parallelize(
        lambda x: (model(x) - middle.add_(1)).mean(), None, model, optimizer=sgd(model.parameters())
    )
    renamed.load(tmp_path / "saved")
    with pytest.raises(ap.CheckpointError, match=r'writes "middle", but .* "loss:centre"'):
        renamed.step(X)


def test_counters_in_python_go_on_counting(tmp_path):
    def build():
        torch.manual_seed(0)
        model, heat, calls = nn.Linear(3, 2).double(), [1.0], 0
        model.steps = model.cached_rows = 0

        def loss(x):
            model.steps += 1
            heat[0] = heat[0] * 0.5
            if len(x) > model.cached_rows:  # This number describes a cache, which is not saved.
                model.cached_rows, model.table = len(x), torch.arange(len(x))
            return (model(x).sum(1) * model.table).square().mean() * model.steps * heat[0]

        def numbered(x):
            nonlocal calls
            calls += 1
            return x * calls

        program = ap.parallelize(loss, None, model, mesh=ap.Mesh(dp=2), optimizer=sgd(model.parameters()))
        number = program.function(numbered)
        return model, program, lambda: (program.step(X), number(X))

    (_, first, go_on), (model, second, resume) = build(), build()
    go_on(), go_on()
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert (model.steps, model.cached_rows) == (2, 0)
    torch.testing.assert_close([resume(), resume()], [go_on(), go_on()], **EXACT)


class Phase(enum.Enum):
    EARLY, LATE = 0, 1


def scheduled():
    torch.manual_seed(0)
    model = nn.Linear(3, 2).double()
    state = SimpleNamespace(steps=0, phase=Phase.EARLY, mode="sum", heat=1.0, sizes=Counter(), latest=deque(maxlen=2))
    state.history, state.kinds = defaultdict(list), set()

    def loss(x):
        state.steps += 1
        state.heat *= 0.5
        if state.steps == 2:
            state.phase, state.mode, model.is_warm = Phase.LATE, "mean", True
        value = getattr(model(x).square(), state.mode)() * (state.heat + state.phase.value + hasattr(model, "is_warm"))
        state.sizes[len(x)] += 1
        state.latest.append(state.steps)
        state.kinds.add(state.mode)
        state.history["loss"].append(value.detach())
        state.last = value.detach()
        return value

    return ap.parallelize(loss, None, model, optimizer=sgd(model.parameters())), state


@pytest.mark.parametrize("stored", [False, True])
def test_flags_names_and_lists_are_resumed(stored, tmp_path):
    (first, state), (second, resumed) = scheduled(), scheduled()
    first.step(X), first.step(X)
    first.save(tmp_path / "saved")
    second.load(Path(__file__).parent / "version_2_python" if stored else tmp_path / "saved")
    torch.testing.assert_close(second.step(X), first.step(X), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(vars(resumed).pop("history"), vars(state).pop("history"), rtol=1e-6, atol=1e-7)
    assert vars(resumed) | {"last": 0} == vars(state) | {"last": 0}


def test_a_counter_that_two_functions_share_is_set_once(tmp_path):
    def build():
        model, counts = nn.Linear(3, 2).double(), {"calls": 0}

        def loss(x):
            counts["calls"] += 1
            return model(x).mean()

        program = ap.parallelize(loss, None, model, optimizer=sgd(model.parameters()))
        predict = program.function(lambda x: loss(x))
        return program, counts, lambda: (program.step(X), predict(X))

    (first, _, go_on), (second, counts, resume) = build(), build()
    go_on()
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    resume()
    assert counts == {"calls": 4}


def test_a_list_that_a_defaultdict_makes_is_the_steps_while_another_thread_runs(tmp_path):
    def make():
        model, log = nn.Linear(3, 2).double(), defaultdict(list)

        def loss(x):
            log["rows"].append(len(x))
            log["loss"].append((value := model(x).sum()).detach())
            return value

        return ap.parallelize(loss, None, model, optimizer=sgd(model.parameters())), log

    (first, log), (second, resumed), done = make(), make(), threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    try:
        first.step(X), first.step(X)
        first.save(tmp_path)
        second.load(tmp_path)
        second.step(X)
    finally:
        done.set()
    assert log["rows"] == [len(X)] * 2 and resumed["rows"] == [len(X)] * 3
    assert (len(log["loss"]), len(resumed["loss"])) == (2, 3)
