"""Jobs that srun or mpirun starts, by their variables, and meetings in a store that has been used before."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import autopar as ap
from autopar.runtime.control import job
from autopar.runtime.control.launchers import current_launch, first_host
from autopar.runtime.control.link import Rendezvous
from tests.runtime.ranks import ROOT

BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
STEP = f"{BATCH_SCRIPT} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST=n[08-09]"
TASK = f"{STEP} SLURM_PROCID=2 SLURM_LOCALID=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"


def variables(text):
    return dict(each.split("=") for each in text.split())


@pytest.fixture
def under(monkeypatch):
    return lambda text: monkeypatch.setattr(os, "environ", variables(text))


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (BATCH_SCRIPT, None),
        (f"{STEP} SLURM_STEP_ID=4294967290", None),
        (f"{STEP} SLURM_STEP_NUM_TASKS=1", None),
        (f"{STEP} SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=3", None),
        (TASK, (2, 3, 1)),
        (f"{TASK} PMI_RANK=2 PMI_SIZE=3", (2, 3, 1)),
        (f"{TASK} {OPEN_MPI}", (5, 8, 1)),
        (f"{BATCH_SCRIPT} PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1", (3, 4, 1)),
        (f"{TASK} RANK=9 WORLD_SIZE=12 LOCAL_RANK=3", (9, 12, 3)),
    ],
)
def test_the_innermost_launcher_gives_the_place(under, text, place):
    under(text)
    assert job.launched() == (place is not None)
    assert (ap.rank(), ap.world_size(), job.local_rank()) == (place or (0, 1, 0))


def test_where_the_ranks_meet(under):
    def address(text):
        under(text)
        return current_launch().address()

    assert [first_host(hosts) for hosts in ["a,b", "g[07-09,12],c1", "r[1,2]n[3-4]-ib"]] == ["a", "g07", "r1n3-ib"]
    assert address(STEP) == address(TASK) != address(f"{TASK} SLURM_STEP_ID=1")
    assert (address(TASK)[0], address(f"{TASK} SLURM_STEP_NODELIST=n08")[0]) == ("n08", "127.0.0.1")
    assert address(f"{TASK} MASTER_ADDR=other MASTER_PORT=5") == ("other", 5)
    assert address(f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=8 PMIX_NAMESPACE=a")[0] == "127.0.0.1"
    with pytest.raises(ap.LaunchError, match="mpirun started 8 processes, which need MASTER_ADDR to find"):
        address(f"{OPEN_MPI} PMIX_NAMESPACE=a")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who made a socket")
def test_the_ranks_of_mpich_on_one_host_meet_at_a_port_that_follows_from_their_proxy(under):
    ours, proxys = socket.socketpair()
    with ours, proxys:
        under(f"PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 PMI_FD={ours.fileno()}")
        assert (current_launch().job_name, current_launch().address()[0]) == (f"hydra{os.getpid()}", "127.0.0.1")
    with pytest.raises(ap.LaunchError, match="need MASTER_PORT"):
        current_launch().address()


def test_an_absurd_job_is_refused(under):
    under("RANK=0 WORLD_SIZE=1000000000")
    with pytest.raises(ap.SpecError, match="WORLD_SIZE is 1,000,000,000"):
        ap.world_size()


def test_a_large_job_raises_the_limit_of_open_files(monkeypatch):
    resource, asked = pytest.importorskip("resource"), []
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 4096))
    monkeypatch.setattr(resource, "setrlimit", lambda kind, limits: asked.append(limits))
    job.allow_sockets(8)
    job.allow_sockets(1000)
    assert asked == [(4096, 4096)]


def sum_the_ranks():
    program = ap.parallelize(lambda x: x.sum(), None, torch.nn.Linear(1, 1), device="cpu", timeout=100)
    print(program.evaluate(ap.local(torch.tensor([1.0 + ap.rank()]))).item())


@pytest.mark.long
def test_the_tasks_of_srun_join_one_job():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        step = f"{STEP} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=here MASTER_PORT={unused.getsockname()[1]}"
    command = [sys.executable, "-c", "from tests.runtime.control.test_launchers import *; sum_the_ranks()"]
    environments = [os.environ | variables(f"{step} SLURM_PROCID={rank} SLURM_LOCALID={rank}") for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        printed = pool.map(lambda env: subprocess.check_output(command, env=env, cwd=ROOT, timeout=200), environments)
    assert list(printed) == [b"3.0\n"] * 2


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("earlier", [[0], [1], [0, 2], [1, 2], [0, 1, 2]])
def test_ranks_meet_whatever_an_earlier_attempt_left_in_the_store(earlier, late):
    store = dist.HashStore()

    def meet(rank, size, timeout, delay=0):
        time.sleep(delay)
        sockets = Rendezvous(store, rank, size, timeout).open_sockets([peer for peer in range(size) if peer != rank])
        for connection in sockets.values():
            connection.close()
        return list(sockets)

    with ThreadPoolExecutor(3) as pool:
        first = [pool.submit(meet, rank, 3, 60 if len(earlier) == 3 else 0.05) for rank in earlier]
        assert {type(each.exception()) for each in first} == {type(None) if len(earlier) == 3 else ap.RankError}
        assert list(pool.map(lambda rank: meet(rank, 2, 60, 0.05 * (rank == late)), range(2))) == [[1], [0]]
