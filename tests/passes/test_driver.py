import itertools

import pytest
from torch import nn

import autopar as ap
from autopar.passes import driver
from autopar.passes.driver import PASSES
from tests.support import parallelized, randn


def test_dump_writes_the_graph_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_DUMP", str(tmp_path / "dump"))
    parallelized(nn.Linear(4, 4).double(), lambda m, x: m(x).sum(), ap.Mesh(dp=2), inputs=(randn(4, 4),)).graph(1)
    files = {path.name.split("_", 1)[1]: path.read_text() for path in (tmp_path / "dump").rglob("*.*")}
    assert set(files) == {*(f"{name}.txt" for name in ["trace", *(run.__name__ for run in PASSES)]), "rank1.py"}
    assert "all_reduce" not in files["partition_ops.txt"]
    assert "all_reduce@dp" in files["insert_reshards.txt"]


def test_dump_replaces_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AUTOPAR_DUMP", "~")
    monkeypatch.setattr(driver, "_plan_numbers", itertools.count())
    (tmp_path / "plan0").mkdir()
    (mine := tmp_path / "plan0" / "00_trace.txt").write_text("mine")
    parallelized(nn.Linear(4, 4).double(), lambda m, x: m(x).sum(), ap.Mesh(dp=1), inputs=(randn(4, 4),))
    assert mine.read_text() == "mine"
    assert "addmm" in (tmp_path / "plan1" / "00_trace.txt").read_text()


@pytest.mark.parametrize("run", PASSES)
def test_a_pass_says_what_it_expects_and_what_holds_afterwards(run):
    assert "Expects" in run.__doc__ and "Afterwards" in run.__doc__
