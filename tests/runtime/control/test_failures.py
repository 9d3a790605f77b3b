"""Real programs whose ranks fail or fall out of step at step 2."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autopar as ap
from autopar.runtime.control import peers
from tests.runtime.ranks import ROOT, is_running, unsupervised

BACKENDS = ["shm", "gloo"]
IDS = torch.arange(8).view(4, 2)


class Job:
    """Has taken steps 0 and 1."""

    def __init__(self, backend):
        self.model = nn.Sequential(nn.Embedding(8, 3), nn.Dropout(0.1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        options = {"optimizer": self.optimizer, "backend": backend, "device": "cpu"}
        self.program = ap.parallelize(lambda ids: self.model(ids).square().mean(), None, self.model, **options)
        for _ in range(2):
            self.program.step(IDS)


def another_method(job, odd):
    (job.program.evaluate if odd else job.program.step)(IDS)


def another_batch(job, odd):
    job.program.step(IDS.flip(0) if odd else IDS)


def another_shape(job, odd):
    job.program.step(IDS[:3] if odd else IDS)


def another_plan(job, odd):
    job.model.train(not odd)
    job.program.step(IDS)


def another_rate(job, odd):
    job.optimizer.param_groups[0]["lr"] = 0.05 if odd else 0.1
    job.program.step(IDS)


def an_extra_batch(job, odd):
    for _ in range(1 + odd):
        job.program.step(ap.local(IDS[:2]))
    job.program.state_dict()


def a_skipped_batch(job, odd):
    job.program.step(list(job.program.shard_loader(DataLoader(IDS.repeat(2, 1), 4)))[odd])


def another_dataset(job, odd):
    list(job.program.shard_loader(DataLoader(IDS[odd:], 4)))


def saves_alone(job, odd):
    if odd:
        job.program.save(os.environ["CHECKPOINT"])
    job.program.step(IDS)


def local_alone(job, odd):
    job.program.step(ap.local(IDS[2:]) if odd else IDS)


def a_bad_index(job, odd):
    """Only rank 1's rows have it."""
    job.program.step(IDS + 1)


TOLD = {
    another_method: ["rank 0 step(ids: int64[4, 2]", "rank 1 evaluate(ids: int64[4, 2]", "the same methods"],
    another_batch: ["rank 0 step(ids: int64[4, 2] #", "rank 1 step(ids: int64[4, 2] #", "shard_loader", "ap.local"],
    another_shape: ["rank 0 step(ids: int64[4, 2]", "rank 1 step(ids: int64[3, 2]", "shard_loader", "ap.local"],
    another_plan: ["rank 0 step(", "rank 1 step(", "the same model, mode"],
    another_rate: ["lr 0.1,", "lr 0.05,", "change the optimizer's settings"],
    an_extra_batch: ["rank 0 state_dict(", "rank 1 a call with its part of ids from ap.local"],
    a_skipped_batch: ["rank 0 a call with its part of ids from batch 1 of", "ids from batch 2 of a sharded loader"],
    another_dataset: ["rank 0 iter(shard_loader(4 samples))", "rank 1 iter(shard_loader(3 samples))"],
    saves_alone: ["rank 0 step(", "rank 1 save("],
    local_alone: ["rank 0 step(", "rank 1 a call with its part of ids", "all or none must use ap.local"],
}


def fall_out_of_step():
    """A failure ends a world for good, so each case meets the peers anew."""
    seen = {}
    for backend in BACKENDS:
        for case in [*TOLD, a_bad_index]:
            peers._joined.clear()
            job = Job(backend)
            if backend == "gloo":
                peers.join(60).call_table = None  # As on several hosts: calls are compared over the sockets.
            store = peers.join(60).store
            store.set(f"ready {ap.rank()}", "")
            store.wait(["ready 0", "ready 1"])
            try:
                case(job, ap.rank())
            except Exception as error:
                seen[f"{backend} {case.__name__}"] = f"{type(error).__name__}: {error}"
    print(json.dumps(seen))


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    folder = tmp_path_factory.mktemp("out_of_step")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHECKPOINT", str(folder / "checkpoint"))
        with unsupervised("tests.runtime.control.test_failures", "fall_out_of_step", 2) as processes:
            outputs = [process.communicate(timeout=400) for process in processes]
    assert [(process.returncode, errors) for process, (_, errors) in zip(processes, outputs)] == [(0, "")] * 2
    assert not list(folder.iterdir())
    return [json.loads(printed) for printed, _ in outputs]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", TOLD, ids=lambda case: case.__name__)
def test_every_rank_is_told_who_did_what(told, backend, case):
    for seen in told:
        message = seen[f"{backend} {case.__name__}"]
        assert message.startswith("RankError: the ranks are out of step")
        assert [words for words in TOLD[case] if words not in message] == [], message


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_error_in_the_middle_of_a_step_reaches_the_peer(told, backend):
    peer, own = (seen[f"{backend} a_bad_index"] for seen in told)
    assert own.startswith("IndexError")
    assert peer.startswith("RankError: rank 1 failed in step(") and peer.endswith(own)


def fail_at_step_2(folder, backend, failure):
    job = Job(backend)
    Path(folder, f"{os.getpid()}.pid").touch()
    job.program.step(IDS)
    if ap.rank() == 1:
        Path(folder, "failed").touch()
        if failure == "raises":
            raise ValueError("the first cause")
        if failure == "exits":
            sys.exit()
        os.kill(os.getpid(), signal.SIGKILL if failure == "is killed" else signal.SIGSTOP)
    if failure == "stalls":
        job.program._engine._executor._world._timeout = 1  # From the start, it would be too short for a busy machine.
    job.program.step(IDS)


FIRST_CAUSES = {
    "raises": "ValueError: the first cause",
    "exits": "rank 1 exited while rank 0 was in step(",
    "is killed": "rank 1 was killed by SIGKILL",
    "stalls": "rank 1 stalled: rank 0 was in step(",
}
# A launch is slow, so each failure runs on one backend, unless EVERY_FAILURE is set.
PAIRS = [(backend, failure) for backend in BACKENDS for failure in FIRST_CAUSES]


@pytest.mark.parametrize(("backend", "failure"), PAIRS if os.environ.get("EVERY_FAILURE") else PAIRS[1::3] + PAIRS[2:3])
def test_a_rank_fails(backend, failure, tmp_path):
    script, temporary = tmp_path / "train.py", tmp_path / "temporary"
    temporary.mkdir()
    script.write_text("import sys\nfrom tests.runtime.control.test_failures import *\nfail_at_step_2(*sys.argv[1:])\n")
    command = [sys.executable, "-m", "autopar", "run", "-n", "2", script, tmp_path, backend, failure]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(temporary)}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    seconds = time.time() - (tmp_path / "failed").stat().st_mtime
    print(f"{backend}, a rank {failure}: the job ended after {seconds:.1f} s")
    assert (ended.returncode, ended.stdout, ended.stderr.count(FIRST_CAUSES[failure])) == (1, "", 1), ended.stderr
    assert seconds < 15 * max(1, os.getloadavg()[0])
    assert [is_running(path.stem) for path in tmp_path.glob("*.pid")] == [False, False]
    assert not [*temporary.glob("autopar*"), *Path("/dev/shm").glob("*autopar*")]
