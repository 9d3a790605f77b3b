import argparse
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import step_time
from benchmarks.contenders import ROWS


def test_every_row_agrees_with_one_device_and_is_timed():
    flags = ["--sizes", "64/2/4", "--rounds", "1", "--block-seconds", "0"]
    command = [sys.executable, "-m", "benchmarks.step_time", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "losses agree" in done.stderr
    for row in ROWS.values():
        assert f"| {row.label} " in done.stdout


@pytest.mark.parametrize("loss", [1.001, float("nan")])
def test_a_row_with_other_losses_stops_the_benchmark(monkeypatch, loss):
    monkeypatch.setattr(step_time, "losses", lambda step, batches: torch.tensor([loss]))
    step_time.check({"dp-limit": None}, torch.ones(1), [])
    with pytest.raises(RuntimeError, match="dp gives the losses"):
        step_time.check({"dp": None}, torch.ones(1), [])


def test_speed_up_is_of_medians_and_needs_the_peer():
    assert step_time.cell("dp", {"ddp": [0.03, 0.03, 9.0], "dp": [0.02, 0.02, 0.001]}) == "20.0 ms (1.50×)"
    assert step_time.cell("dp", {"dp": [0.02]}) == "20.0 ms"


@pytest.mark.parametrize("text", ["128/8", "96/8/32", "128/3/32", "128/8/0", "a/b/c"])
def test_refuses_a_size_that_the_peers_cannot_split(text):
    with pytest.raises(argparse.ArgumentTypeError):
        step_time.parse_size(text)
