"""The `autopar` command."""

import os
import signal
import subprocess
import sys
import time

import pytest

from autopar.cli import main
from tests.runtime.ranks import ROOT, is_running


def script(tmp_path, text):
    path = tmp_path / "train.py"
    path.write_text(text)
    return str(path)


def test_run_is_like_python_on_every_rank(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    (tmp_path / "beside.py").write_text("")
    text = """
import os, pickle, sys, beside
class Settings: pass
if __name__ == "__main__":
    pickle.dumps(Settings())
    print(os.environ["RANK"], os.environ["OMP_NUM_THREADS"], sys.argv[1:])
    sys.exit(0)
"""
    assert main(["run", "-n", "2", script(tmp_path, text), "-n", "5", "--help"]) == 0
    printed, errors = capfd.readouterr()
    assert sorted(printed.splitlines()) == ["0 3 ['-n', '5', '--help']", "[rank 1] 1 3 ['-n', '5', '--help']"]
    assert errors == ""


def test_rank_that_never_joins_ends_the_job(tmp_path, capfd):
    text = """
import torch
from autopar.runtime import launch, world
if launch.rank() == 0:
    world.connect("shm", torch.device("cpu"), 600)
"""
    assert main(["run", "-n", "2", script(tmp_path, text)]) == 1
    assert capfd.readouterr().err.count("rank 1 exited before joining") == 1


def test_bad_commands(capsys):
    assert main(["run", "-n", "2", "missing.py"]) == 1
    assert 'LaunchError: there is no script "missing.py"' in capsys.readouterr().err
    assert main(["run", "-n", "0", __file__]) == 1
    assert "at least 1" in capsys.readouterr().err
    for argv in [[], ["walk"], ["run", "train.py"], ["run", "-n", "2"]]:
        with pytest.raises(SystemExit, match="2"):
            main(argv)


@pytest.mark.parametrize(
    ("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_stopping_the_launcher_ends_every_rank(tmp_path, stop, code):
    path = script(tmp_path, "import os, time\nprint(os.getpid())\ntime.sleep(100)\n")
    with subprocess.Popen(
        [sys.executable, "-m", "autopar", "run", "-n", "2", path],
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run that was started in the background ignores Ctrl-C, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as launcher:
        pids = [int(launcher.stdout.readline().split()[-1]) for _ in range(2)]
        launcher.send_signal(stop)
        assert launcher.communicate(timeout=30) == ("", "")
    assert launcher.returncode == code
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list(tmp_path.glob("autopar*"))
