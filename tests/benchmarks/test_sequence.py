"""`make bench-sequence`, at a tiny size."""

import re
import subprocess
import sys

import pytest

from tests.runtime.ranks import ROOT


@pytest.mark.long
def test_every_way_gives_one_ranks_losses_and_about_its_predicted_peak():
    command = [sys.executable, "-m", "benchmarks.sequence", "--tokens", "2048", "--layers", "1", "--rounds", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    errors = re.findall(r"\(([+-]\d+)%\)", done.stdout)
    assert len(errors) == 4 and all(abs(int(each)) <= 15 for each in errors), done.stdout
