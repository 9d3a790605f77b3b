"""The `autopar` command."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time

import pytest

import autopar as ap
from autopar import cli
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
from autopar.runtime import launch
from autopar.runtime.control import world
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


SETUP = """
import sys, torch, autopar as ap
model = torch.nn.Linear(3, 2, device="meta")
def make(**options):
    optimizer = torch.optim.SGD(model.parameters())
    return ap.parallelize(lambda x: model(x).sum(), lambda: 1 / 0, model, optimizer=optimizer, **options)
"""


class Ended(BaseException):
    pass


@pytest.fixture
def explain(tmp_path, capsys, monkeypatch):
    """Runs the command in this process, and gives its status, output and errors."""

    def end(status):
        raise Ended(status)

    def run(text, *args):
        try:
            status = main(["explain", script(tmp_path, SETUP + text), *args])
        except Ended as ended:
            (status,) = ended.args
        return status, *capsys.readouterr()

    monkeypatch.setattr(os, "_exit", end)
    monkeypatch.setattr(multiprocessing, "active_children", list)
    return run


def test_explain_ends_a_script_that_catches_everything(tmp_path):
    text = """
import contextlib, io, os
print(sys.argv[1:], ap.world_size())
os.chdir("..")
while True:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            make().step(torch.ones(8, 3))
    except BaseException:
        pass
    finally:
        sys.exit("went on")
"""
    command = ["explain", script(tmp_path, SETUP + text), "--html", "plan.html", "-n", "4", "--lr", "1", "-n", "5"]
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    ended = subprocess.run(
        [sys.executable, "-m", "autopar", *command],
        cwd=tmp_path,
        env=variables,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.startswith("['--lr', '1', '-n', '5'] 4\n")
    assert "dp=4" in ended.stdout
    assert "<html" in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "make(inputs=(torch.ones(8, 3),))",
        "with torch.no_grad(): make(backend='gloo').evaluate(torch.ones(8, 3))",
        "p = make(); p.step(ap.local(torch.ones(8 // p.data_size, 3)))",
        "p = make(); p.step(*p.shard_loader(torch.utils.data.DataLoader(torch.ones(8, 3), 8)))",
        "make(mesh=ap.Mesh(dp=-1)).verify(torch.ones(8, 3))",
    ],
)
def test_explain_shows_the_step_however_the_script_gets_there(explain, text):
    status, shown, errors = explain(text, "-n", "4")
    assert (status, errors) == (0, "")
    assert "dp=4" in shown
    assert re.search(r"x\s+\[8, 3\]", shown)
    assert "all_reduce" in shown


def test_explain_runs_a_launched_function_here(explain):
    text = "assert sys.argv[1:] == ['-n', '7']\nap.launch(lambda rows: make().step(torch.ones(rows, 3)), 3, (6,))"
    status, shown, _ = explain(text, "--", "-n", "7")
    assert (status, "dp=3" in shown) == (0, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ended without compiling a step.*call ap.parallelize"),
        ("make(); sys.exit(0)", "ended without compiling a step.*inputs="),
        ("sys.exit(3)", r"exited before it compiled a step.*exit\(3\)"),
        ("{}['key']", r"^Traceback[^\n]*\n[^\n]*train.py.*KeyError.*failed before it compiled a step"),
        ("make().step(torch.ones(8, 4))", "^TraceError: .*train.py"),
        ("make().load('checkpoint')", "uses the weights before it compiles a step.*train.py:7.*inputs="),
        ("make().function(model)(torch.ones(8, 3))", "uses the weights before"),
    ],
)
def test_explain_says_why_there_is_no_plan(explain, text, message):
    status, shown, errors = explain(text)
    assert (status, shown) == (1, "")
    assert re.search(message, errors, re.S)


@pytest.mark.parametrize("batch", ["torch.ones(8, 3, device='meta')", "ap.local(torch.ones(2, 3))"])
def test_measure_runs_one_rank_without_the_startup(explain, batch):
    text = f"make(mesh=ap.Mesh(dp=-1), strategy=ap.Strategy(zero=3)).step({batch})"
    status, shown, _ = explain(text, "-n", "4", "--rank", "3", "--measure")
    assert status == 0
    assert re.search(r"dp=4.*Rank 3 of 4 .*measured +predicted.*step +[\d.]+ [mu]s .*peak +\d", shown, re.S)


def test_measure_reads_a_part_that_every_rank_is_taken_to_have(explain):
    text = """
model.register_buffer("least", torch.tensor(0))
loss = lambda x: model(x)[x[:, 0] > model.least].sum()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
ap.parallelize(loss, None, model, optimizer=optimizer).step(ap.local(torch.tensor([[1.0] * 3, [0.0] * 3])))
"""
    status, shown, errors = explain(text, "-n", "4", "--measure")
    assert status == 0, errors
    assert re.search(r"nonzero#0 +\[4, 1\].*Rank 0 of 4", shown, re.S)


def test_rank_is_the_scripts_own_option_without_measure(explain):
    assert explain("assert sys.argv[1:] == ['--rank', '8']\nmake().step(torch.ones(8, 3))", "--rank", "8")[0] == 0
    assert main(["explain", "--rank", "1", "train.py"]) == 1


@pytest.mark.parametrize(
    ("text", "rank", "message"),
    [
        ("make().step(torch.ones(8, 3))", "4", "no rank 4.*from 0 to 3"),
        ("make().step(torch.ones(8, 3))", "-1", "no rank -1"),
        ("make().step(torch.ones(2**44, 3, device='meta'))", "1", "rank 1 does not fit.*TiB.*are free"),
        ("ap.parallelize(lambda x: model(x).sum(), None, model, inputs=torch.ones(8, 3))", "0", "without an optimizer"),
    ],
)
def test_measure_says_why_it_cannot(explain, text, rank, message):
    status, shown, errors = explain(text, "-n", "4", "--measure", "--rank", rank)
    assert (status, "measured" in shown) == (1, False)
    assert re.search(message, errors, re.S)


def test_calibrate_saves_what_it_measures(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "calibrate", lambda nprocs: ap.Cluster(devices_per_host=nprocs))
    assert main(["calibrate", "-n", "3", "-o", str(tmp_path / "mine.json")]) == 0
    assert ap.Cluster.load(tmp_path / "mine.json").devices_per_host == 3
    assert main(["calibrate", "-o", str(tmp_path / "missing" / "mine.json")]) == 1


def test_calibrate_replaces_an_edited_file_only_if_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "calibrate", lambda nprocs: ap.Cluster(devices_per_host=nprocs))
    monkeypatch.chdir(tmp_path)
    assert main(["calibrate", "-n", "2"]) == main(["calibrate", "-n", "3"]) == 0
    assert ap.Cluster.load("cluster.json").devices_per_host == 3
    (tmp_path / "cluster.json").write_text("mine")
    assert main(["calibrate", "-n", "2"]) == 1 and (tmp_path / "cluster.json").read_text() == "mine"
    assert main(["calibrate", "-n", "2", "-o", "cluster.json"]) == 0
    assert ap.Cluster.load("cluster.json").devices_per_host == 2
