"""`make bench-experts`, at a tiny size."""

import re
import subprocess
import sys

import pytest

from tests.runtime.ranks import ROOT


@pytest.mark.long
def test_every_row_gives_one_devices_losses_and_autopar_about_its_predicted_peak():
    flags = "--width", "64", "--tokens", "192", "--layers", "1", "--rounds", "1"
    command = [sys.executable, "-m", "benchmarks.experts", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("losses agree") == 9 and done.stdout.count("| transformers, ") == 3
    errors = re.findall(r"\(([+-]\d+)%\)", done.stdout)
    assert len(errors) == 3 and all(abs(int(each)) <= 15 for each in errors), done.stdout
