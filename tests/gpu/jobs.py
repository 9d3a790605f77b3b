"""What the ranks of `test_jobs.py` run. Without a GPU, NCCL is a mock."""

import faulthandler
import functools
import json
import os
import signal
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import autopar as ap
from autopar.runtime.control.world import connect, default_device
from tests.gpu import cases
from tests.runtime.transports import mock_nccl, test_nccl

GPUS = torch.cuda.device_count()
RANKS = 4 if GPUS == 1 else max(2, GPUS // 2 * 2)
_STUCK_SECONDS = 150


def join(staged=False):
    """Ranks that outnumber the GPUs pass for hosts of their own, or NCCL would refuse them."""
    faulthandler.dump_traceback_later(_STUCK_SECONDS, exit=True)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if not cases.ON_GPU:
        mock_nccl.install(lambda rank: 0 if staged else rank)
    elif staged:
        os.environ["LOCAL_RANK"] = "0"
    elif ap.world_size() > GPUS:
        os.environ.update(NCCL_HOSTID=f"rank{ap.rank()}", NCCL_NET="Socket")


def _all_reduce_without_autopar():
    join()
    faulthandler.dump_traceback_later(45, exit=True)
    torch.cuda.set_device(device := default_device())
    dist.init_process_group("nccl", timeout=timedelta(seconds=30), device_id=device)
    dist.all_reduce(total := torch.ones(1, device=device))
    assert total.item() == ap.world_size()
    dist.destroy_process_group()


@functools.cache
def _refusal():
    try:
        ap.launch(_all_reduce_without_autopar, GPUS + 1)
    except ap.RankError as error:
        return str(error)[-500:]


def require_nccl(ranks):
    if cases.ON_GPU and ranks > GPUS and _refusal():
        pytest.skip(f"NCCL does not let ranks share a GPU here: {_refusal()}")


def run_cases(names, folder, staged):
    """Each rank leaves a file for each case, so that those before a failure still count."""
    join(staged)
    for name in names:
        faulthandler.dump_traceback_later(_STUCK_SECONDS, exit=True)
        outcome = cases.run(name, ap.world_size(), "nccl", folder)
        report = {"differences": outcome.differences, "digest": outcome.digest, "wait": None}
        assert connect("nccl", default_device(), 120).transport.can_be_captured != staged
        try:
            if not staged:
                outcome.take_steady_steps()
        except Exception:
            report["wait"] = traceback.format_exc()
            raise
        finally:
            (folder / f"{name}-{ap.rank()}").write_text(json.dumps(report))


def reports(names, folder, ranks, staged=False):
    """For each case: every rank's report, or the error that ended the job. The rest then get a new job."""
    found, waiting = {}, list(names)
    for _ in range(3):
        failure = None
        try:
            ap.launch(run_cases, ranks, (waiting, folder, staged))
        except ap.RankError as error:
            failure = error
        for name in list(waiting):
            files = [folder / f"{name}-{rank}" for rank in range(ranks)]
            waiting.remove(name)
            if not all(file.exists() for file in files):
                found[name], failure = failure, None
                break
            found[name] = [json.loads(file.read_text()) for file in files]
            if any(report["wait"] for report in found[name]):
                failure = None
                break
        if failure:  # In no case, and so at exit.
            raise failure
        if not waiting:
            break
    return found | dict.fromkeys(waiting, RuntimeError("not run, as three jobs had failed before it"))


def check_collectives():
    join()
    world = connect("nccl", device := default_device(), 60)
    with device:
        test_nccl.run_checks(world)


def train_until_rank_1_is_killed():
    """It dies inside a step, once it has agreed to take it, and so leaves its peer in a collective."""
    join()
    case = cases.CASES["dp"]
    model, batches = cases.prepare(case)
    trainer = cases.Parallel(case, model, 2, "nccl")
    trainer.step(batches[0])[0].item()
    if ap.rank() == 1:
        transport = connect("nccl", default_device(), 120).transport
        transport.all_reduce = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
    print(trainer.step(batches[0])[0].item())
