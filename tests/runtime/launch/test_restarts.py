"""A job under `torchrun --max-restarts` that loses a host."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import autopar as ap
from tests.runtime.launch.test_hosts import new_run, on_one_device
from tests.runtime.ranks import ROOT


def train():
    """Two epochs of two steps. The doomed host is lost in the last step, so the job resumes within an epoch."""
    is_resumed = Path("checkpoint").exists()
    if ap.world_size() < 3 and not is_resumed:
        time.sleep(300)  # The third agent is late, and restarts this rank when it comes.
    model, optimizer, plain, loss = new_run(seed=is_resumed)
    program = ap.parallelize(loss, None, model, optimizer=optimizer, strategy=ap.Strategy(zero=3), device="cpu")
    loader, first_epoch, losses, sizes = program.shard_loader(plain), 0, [], []
    if is_resumed:
        first_epoch, position, losses, sizes = program.load("checkpoint")
        loader.load_state_dict(position)
    for epoch in range(first_epoch, 2):
        for ids in loader:
            if len(losses) == 3 and "DOOMED" in os.environ:
                os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            losses.append(program.step(ids))
            sizes.append(ap.world_size())
            program.save("checkpoint", [epoch, loader.state_dict(), losses, sizes])
    torch.save((sizes, losses, dict(program.state_dict())), f"{ap.rank()}.pt")


@pytest.mark.long
def test_three_ranks_go_on_as_two_with_the_numbers_of_a_run_that_never_stopped(tmp_path):
    (tmp_path / "train.py").write_text("from tests.runtime.launch.test_restarts import train\ntrain()\n")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with socket.create_server(("127.0.0.1", 0)) as unused:
        flags = f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{unused.getsockname()[1]} --local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3", *flags.split()]
    with contextlib.ExitStack() as cleanup, open(tmp_path / "log", "w") as log:
        agents = []
        for host in range(3):
            settings = f"--rdzv-conf=is_host={int(host == 0)},last_call_timeout=3,keep_alive_interval=2"
            own = environment | ({"DOOMED": "1"} if host == 2 else {})
            agent = subprocess.Popen([*command, settings, "train.py"], cwd=tmp_path, env=own, stdout=log, stderr=log)
            agents.append(cleanup.enter_context(agent))
            cleanup.callback(agent.terminate)
        codes = [agent.wait(300) for agent in agents]
    assert codes == [0, 0, -signal.SIGKILL], (tmp_path / "log").read_text()
    for rank in range(2):
        sizes, *numbers = torch.load(tmp_path / f"{rank}.pt")
        assert sizes == [3, 3, 3, 2]
        torch.testing.assert_close(tuple(numbers), on_one_device(), rtol=1e-9, atol=1e-11)
