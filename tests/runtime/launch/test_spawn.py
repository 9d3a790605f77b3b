"""Jobs that `launch` starts."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from autopar.errors import LaunchError, RankError
from autopar.runtime.control.world import connect
from autopar.runtime.launch import launch, launched, rank, world_size
from tests.runtime.ranks import ROOT, is_running

CPU = torch.device("cpu")


@pytest.fixture
def temporary_files(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def listening_addresses(pid):
    links = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        if path.exists():
            links.append(os.readlink(path))
    rows = [line.split() for name in ["tcp", "tcp6"] for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    listening = "0A"
    return {row[1].partition(":")[0] for row in rows if row[3] == listening and f"socket:[{row[9]}]" in links}


def healthy_job(scale):
    world = connect("gloo", CPU, 60)
    dist.init_process_group("gloo")
    total = scale * (rank() + 1)
    dist.all_reduce(total)
    addresses = listening_addresses(os.getpid()) | listening_addresses(os.getppid())
    dist.destroy_process_group()
    world.transport.all_reduce((0, 1), total, "sum").wait()
    print(f"job {scale.item():g} says hello from {rank()}")
    facts = (launched(), rank(), world_size(), torch.get_num_threads(), addresses, total.item())
    return facts, torch.full((2_000_000,), rank())


def test_two_jobs_at_once_return_results_and_leave_nothing(capfd, monkeypatch, temporary_files):
    for name in ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "GLOO_SOCKET_IFNAME"]:
        monkeypatch.delenv(name, raising=False)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(launch, healthy_job, 2, (torch.tensor(10.0),))
        jobs = {1: launch(healthy_job, 2, (torch.tensor(1.0),)), 10: other.result()}
    threads, loopback = max(1, len(os.sched_getaffinity(0)) // 2), "0100007F"
    for scale, results in jobs.items():
        assert [facts for facts, _ in results] == [(True, own, 2, threads, {loopback}, 6 * scale) for own in (0, 1)]
        assert [large.sum().item() for _, large in results] == [0, 2_000_000]
    printed, errors = capfd.readouterr()
    assert errors == ""
    assert sorted(printed.splitlines()) == sorted(
        line for job in jobs for line in [f"job {job} says hello from 0", f"[rank 1] job {job} says hello from 1"]
    )
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    assert not list(temporary_files.glob("autopar*"))


def test_bad_arguments_start_nothing():
    def nested():
        pass

    for fn in [nested, lambda: None]:
        with pytest.raises(LaunchError, match=r"(?s)cannot import.*top level of a file"):
            launch(fn, 2)
    for nprocs in [0, -1, 1.5, "2", True, None]:
        with pytest.raises(LaunchError, match="whole number of at least 1"):
            launch(rank, nprocs)
    with pytest.raises(LaunchError, match="needs a function"):
        launch("train.py", 2)
    with pytest.raises(LaunchError, match="args must be a tuple"):
        launch(print, 2, args="text")
    with pytest.raises(LaunchError, match="arguments of print cannot be sent"):
        launch(print, 2, args=(threading.Lock(),))


def failing_job(folder, backend, failure):
    helper = subprocess.Popen(["sleep", "60"])
    Path(folder, f"{os.getpid()}.pid").touch()
    Path(folder, f"{helper.pid}.pid").touch()
    world = connect(backend, CPU, 60)
    for step in range(5):
        with world.call("step()"):
            if (step, world.rank) == (2, 1):
                if failure == "raise":
                    raise ValueError("the first cause")
                if failure == "exit":
                    os._exit(0)
                os.kill(os.getpid(), signal.SIGKILL)
            world.transport.all_reduce((0, 1), torch.ones(50_000), "sum").wait()


@pytest.mark.parametrize(
    ("backend", "failure", "message"),
    [
        ("gloo", "raise", r"(?s)^rank 1 raised ValueError.*in failing_job.*ValueError: the first cause$"),
        ("shm", "kill", r"^rank 1 was killed by SIGKILL"),
        ("shm", "exit", r"^rank 1 exited before its function returned$"),
    ],
)
def test_failure_ends_the_job_and_shows_only_the_first_cause(
    backend, failure, message, tmp_path, capfd, temporary_files
):
    with pytest.raises(RankError, match=message):
        launch(failing_job, 2, (str(tmp_path), backend, failure))
    assert capfd.readouterr() == ("", "")
    pids = [path.stem for path in tmp_path.glob("*.pid")]
    assert len(pids) == 4
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list(temporary_files.glob("autopar*"))


def test_unguarded_script_is_told_to_add_a_guard(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from autopar.runtime.launch import launch\ndef main(): pass\nlaunch(main, 1)\n")
    ended = subprocess.run([sys.executable, script], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert 'put the call under `if __name__ == "__main__":`' in ended.stderr


def waits_at_a_barrier_of_its_own():
    torch.distributed.init_process_group("gloo")
    if rank() == 0:
        raise RankError("rank 1 stalled")
    torch.distributed.barrier()


@pytest.mark.long
def test_a_connection_that_the_first_cause_closed_is_not_blamed():
    with pytest.raises(RankError, match="rank 1 stalled"):
        launch(waits_at_a_barrier_of_its_own, 2)
