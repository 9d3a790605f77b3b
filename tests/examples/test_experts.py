import os
import re
import runpy
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT

EXAMPLE, FLAGS = str(ROOT / "examples" / "experts.py"), ["--experts", "5", "--layers", "1", "--steps", "8"]


def losses(output):
    return [float(each) for each in re.findall(r"loss (\S+)", output)]


@pytest.mark.long
def test_two_processes_share_the_experts_and_learn_as_one_does(monkeypatch, capsys):
    command = [sys.executable, "-m", "autopar", "run", "-n", "2", EXAMPLE, *FLAGS]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "experts on each rank: [3, 2]" in done.stdout
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *FLAGS])
    runpy.run_path(EXAMPLE, run_name="__main__")
    alone = losses(capsys.readouterr().out)
    assert len(alone) == 8 and alone[-1] < alone[0] - 0.5
    assert losses(done.stdout) == pytest.approx(alone, abs=2e-4)
