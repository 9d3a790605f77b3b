"""One process for each rank: over NCCL, on as many GPUs as there are, and through the host on one GPU."""

import os
import re
import subprocess
import sys

import pytest

import autopar as ap
from tests.gpu import cases, jobs
from tests.runtime.ranks import ROOT, unsupervised

FITTING = [name for name, case in cases.CASES.items() if cases.fits(case, jobs.RANKS)]
QUICK = [
    "dp",
    "vocabulary",
    "sequence",
    "ring-pp",
    "zero2-clip",
    "zero3-bf16",
    "pp-interleaved",
    "graphs-pp",
    "checkpoint",
    "experts-cut-idle-bf16",
]
needs_gpu = pytest.mark.skipif(not cases.ON_GPU, reason="needs a GPU; other tests run this on CPUs")
long_on_cpus = (lambda test: test) if cases.ON_GPU else pytest.mark.long


def chosen(request, fixture):
    """The cases that this run of pytest takes from a fixture, so that one job can serve them all."""
    return [item.callspec.params["name"] for item in request.session.items if fixture in item.fixturenames]


@pytest.fixture(scope="module")
def over_nccl(request, tmp_path_factory):
    jobs.require_nccl(jobs.RANKS)
    return jobs.reports(chosen(request, "over_nccl"), tmp_path_factory.mktemp("nccl"), jobs.RANKS)


@pytest.fixture(scope="module")
def through_the_host(request, tmp_path_factory):
    return jobs.reports(chosen(request, "through_the_host"), tmp_path_factory.mktemp("staged"), 2, staged=True)


def assert_all_ranks_match(reports):
    if isinstance(reports, Exception):
        raise reports
    assert [report["differences"] for report in reports] == [[]] * len(reports)
    assert len({report["digest"] for report in reports}) == 1, "the ranks' losses or weights differ in some bits"
    for report in reports:
        assert report["wait"] is None, report["wait"]


@pytest.mark.parametrize("name", cases.rows(FITTING, QUICK))
def test_nccl_matches_plain_pytorch_with_equal_copies_and_no_host_wait(over_nccl, name):
    assert_all_ranks_match(over_nccl[name])


@pytest.mark.parametrize("name", cases.rows(["tp", "zero3-bf16", "pp-1f1b", "experts-cut-idle-bf16"], []))
def test_ranks_that_share_a_gpu_match_plain_pytorch(through_the_host, name):
    assert_all_ranks_match(through_the_host[name])


@needs_gpu
def test_every_collective_on_every_dtype():
    jobs.require_nccl(3)
    ap.launch(jobs.check_collectives, 3)


@long_on_cpus
def test_a_killed_rank_ends_the_job_with_no_launcher_to_help():
    jobs.require_nccl(2)
    with unsupervised(jobs.__name__, "train_until_rank_1_is_killed", 2) as ranks:
        printed, errors = ranks[0].communicate(timeout=100)  # Less than the program's timeout.
    assert ranks[0].returncode != 0 and not re.search(r"(?m)^\d\.\d+$", printed)
    # torch's own watchdog may hear of a closed socket first.
    assert re.search("rank 1 died|ncclRemoteError", errors), errors


def run_on_one_gpu(script, *arguments):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": first, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "autopar", "run", "-n", "2", str(script), *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_gpu
def test_the_readmes_script_runs_with_two_ranks_on_one_gpu(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1])
    assert re.search(r"loss 0\.1\d \(None, 'tp'\)", run_on_one_gpu(script))


@needs_gpu
def test_the_demo_runs_on_one_gpu():
    pytest.importorskip("rich")
    assert "A sample from the trained model" in run_on_one_gpu(ROOT / "examples/demo.py", "--steps", "20")
