"""Jobs that torchrun starts."""

import subprocess
import sys

import pytest

from autopar.errors import LaunchError
from autopar.runtime.launch import launch
from tests.runtime.ranks import ROOT

SCRIPT = """
import os, torch
from autopar.runtime.launch import launch, rank
from autopar.runtime.control.world import connect

def main(start):
    total = torch.tensor([start + rank()])
    connect("shm", torch.device("cpu"), 60).transport.all_reduce((0, 1), total, "sum").wait()
    return os.getpid(), total * (rank() + 1)

results = launch(main, 2, (10,))
assert results[rank()][0] == os.getpid()
os.write(1, f"{rank()} got {[total.item() for _, total in results]}\\n".encode())
"""


def test_launch_under_torchrun_spawns_nothing_and_returns_all_results(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ended = subprocess.run(
        [*torchrun, "--nproc-per-node=2", script], cwd=ROOT, capture_output=True, text=True, timeout=100
    )
    assert ended.returncode == 0, ended.stderr
    assert sorted(ended.stdout.splitlines()) == ["0 got [21, 42]", "1 got [21, 42]"]


def test_another_number_of_processes_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(LaunchError, match=r"2 processes were asked for, but .* a job of 4"):
        launch(print, 2)
