import io
import sys

import pytest
import torch
from torch import nn

import autopar as ap
from autopar import progress
from autopar.runtime.control import job


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """As they stand in the end."""
        return [line.rpartition("\r")[2].rstrip() for line in self.getvalue().split("\n")[:-1]]


@pytest.fixture
def slow(monkeypatch):
    """Every compile counts as a long one."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_DRAWS", 0)
    monkeypatch.setenv("COLUMNS", "200")


def shown(work, stream=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", stream := Terminal() if stream is None else stream)
        work()
    return stream


def program_of(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return ap.parallelize(lambda x: model(x).sum(), None, model, mesh=ap.Mesh(dp=2), optimizer=optimizer)


def test_a_long_compile_says_why_it_runs_and_how_far_it_is(slow):
    program = program_of(nn.Linear(3, 3))
    first = shown(lambda: program.step(torch.ones(4, 3)))
    why, end = first.lines()
    assert why == "autopar: compiling, because the call is the first of its kind"
    assert end.startswith("autopar: compiled in ")
    assert all(text in first.getvalue() for text in ("tracing forward", "tracing backward", "complete_cuts", "rank 1"))
    assert shown(lambda: program.step(torch.ones(4, 3))).getvalue() == ""
    longer = shown(lambda: program.compile(torch.ones(6, 3)))
    assert longer.lines()[0] == "autopar: compiling, because the argument x changed"


def test_the_planner_shares_the_line(slow):
    model = nn.Linear(3, 3)
    terminal = shown(lambda: ap.plan(lambda x: model(x).sum(), model, inputs=(torch.ones(2, 3),), world_size=1))
    assert terminal.lines()[0] == "autopar: compiling, because ap.plan compares plans for 1 ranks"
    assert len(terminal.lines()) == 2
    assert "solving mesh 1 of 1" in terminal.getvalue() and "plan 1 of about" in terminal.getvalue()


def test_a_failed_compile_ends_its_line(slow):
    def fail():
        with pytest.raises(ap.TraceError):
            program_of(nn.Sequential(nn.Linear(3, 3), nn.Linear(4, 3))).compile(torch.ones(4, 3))

    assert shown(fail).lines()[-1].startswith("autopar: stopped after ")


@pytest.mark.parametrize("case", ["quick", "in a file", "on another rank"])
def test_otherwise_nothing_is_shown(case, slow, monkeypatch):
    program = program_of(nn.Linear(3, 3))
    if case == "quick":
        monkeypatch.setattr(progress, "QUIET_SECONDS", 1e6)
    if case == "on another rank":
        monkeypatch.setattr(job, "rank", lambda: 1)
    stream = io.StringIO() if case == "in a file" else Terminal()
    assert shown(lambda: program.compile(torch.ones(4, 3)), stream).getvalue() == ""
