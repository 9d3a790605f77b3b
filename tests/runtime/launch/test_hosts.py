"""Two hosts of two ranks each under torchrun: network namespaces where they may be made, else agents on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import autopar as ap
from tests.runtime.ranks import ROOT

ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def new_run(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 7), nn.GELU(), nn.Linear(7, 9)).double()
    loader = DataLoader(torch.arange(40).view(10, 4) % 9, 5, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return model, optimizer, loader, lambda ids: F.cross_entropy(model(ids).mT, ids)


def on_every_rank(folder):
    """The second epoch resumes with the axes swapped, so that each of them crosses the hosts once."""
    losses = []
    for epoch, mesh in enumerate([ap.Mesh(dp=2, tp=2), ap.Mesh(tp=2, dp=2)]):
        model, optimizer, plain, loss = new_run(seed=ap.rank() + epoch)
        specs = {"1.weight": ("tp", None)}
        program = ap.parallelize(loss, None, model, mesh=mesh, specs=specs, optimizer=optimizer, device="cpu")
        loader = program.shard_loader(plain)
        if epoch:
            loader.load_state_dict(program.load(Path(folder, "checkpoint")))
        losses += [program.step(ids) for ids in loader]
        program.save(Path(folder, "checkpoint"), loader.state_dict())
    torch.save((losses, program.state_dict()), Path(folder, f"{ap.rank()}.pt"))


def on_one_device():
    model, optimizer, loader, loss = new_run(seed=0)
    losses = []
    for ids in [*loader, *loader]:
        losses.append(loss(ids))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses, dict(model.state_dict())


@contextlib.contextmanager
def two_networks():
    """A command prefix for each of two joined namespaces, or None. They have no names, and end with their processes."""
    tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    if not tools or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        yield None
        return
    with contextlib.ExitStack() as cleanup:
        hold = ["unshare", "--net", "sh", "-c", "echo; read line"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [cleanup.enter_context(subprocess.Popen(hold, **pipes)) for _ in ADDRESSES]
        assert all(holder.stdout.readline() for holder in holders)
        inside = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
        cable = f"ip link add name wire0 type veth peer name wire1 netns {holders[1].pid}"
        if subprocess.run([*inside[0], *cable.split()], capture_output=True).returncode:
            yield None
            return
        for host, address in enumerate(ADDRESSES):
            up = f"ip link set lo up && ip address add {address}/24 dev wire{host} && ip link set wire{host} up"
            subprocess.run([*inside[host], "sh", "-c", up], check=True)
        yield inside


def test_two_hosts_give_one_devices_numbers(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"from tests.runtime.launch.test_hosts import on_every_rank\non_every_rank({str(tmp_path)!r})\n")
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    environment |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with two_networks() as inside, contextlib.ExitStack() as cleanup, open(tmp_path / "log", "w") as log:
        print("hosts are", "network namespaces" if inside else "agents on loopback")
        master, agents = ADDRESSES[0] if inside else "127.0.0.1", []
        for host, prefix in enumerate(inside or [[], []]):
            flags = f"--nnodes=2 --nproc-per-node=2 --node-rank={host} --master-addr={master} --master-port={port}"
            command = [*prefix, sys.executable, "-m", "torch.distributed.run", *flags.split(), script]
            agents.append(cleanup.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log)))
            cleanup.callback(agents[-1].terminate)
        deadline = time.monotonic() + 400
        while None in (codes := [agent.poll() for agent in agents]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
    assert codes == [0, 0], (tmp_path / "log").read_text()
    expected = on_one_device()
    for rank in range(4):
        losses, weights = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close((losses, dict(weights)), expected, rtol=1e-9, atol=1e-11)
