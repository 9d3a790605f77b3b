"""The same script gives the same numbers in one process, under our launcher, and under torchrun."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
import torch.nn.functional as F
from torch import nn

import autopar as ap

ENV = {**os.environ, "PYTHONPATH": os.path.dirname(os.path.dirname(__file__))}
LAYOUTS = {
    "data": ({"dp": 2}, {}),
    "tensor": ({"tp": 2}, {"1.weight": ("tp", None)}),
    "reshards": ({"tp": 2}, {"ids": ("tp", None), "1.weight": (None, "tp"), "4.weight": ("tp", None)}),
}


def train(sizes, specs, backend=None):
    torch.manual_seed(ap.rank())  # Weights and draws must be rank 0's.
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 7), nn.GELU(), nn.Dropout(0.2), nn.Linear(7, 9)).double()
    borrowed = torch.rand(9, dtype=torch.float64)

    def loss(ids):
        return F.cross_entropy((model(ids) * borrowed).flatten(0, 1), ids.flatten())

    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    options = {"mesh": ap.Mesh(**sizes), "specs": specs, "optimizer": optimizer, "backend": backend, "device": "cpu"}
    program = ap.parallelize(loss, None, model, **options)
    data = torch.Generator().manual_seed(0)
    losses = [program.step(torch.randint(9, (rows, 4), generator=data)) for rows in (5, 5, 1)]
    program.gather(rank=1)
    losses.append(program.step(torch.randint(9, (5, 4), generator=data)))
    _, gradients = program.value_and_grad(torch.randint(9, (3, 4), generator=data))
    assert bool(program.state_dict(rank=0)) == (ap.rank() == 0)
    program.gather()
    return losses, gradients, dict(model.state_dict()), program.optimizer_state_dict()["state"]


def train_every_way():
    return {(name, backend): train(*layout, backend) for name, layout in LAYOUTS.items() for backend in ("shm", "gloo")}


def test_launched_ranks_match_one_process():
    expected = train({"dp": 2}, {})
    first, second = ap.launch(train_every_way, 2)
    torch.testing.assert_close(first, dict.fromkeys(first, expected), rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def with_collectives_left_in():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double(), torch.randn(6, 4, dtype=torch.float64)
    calls = [
        ("allreduce", dist.all_reduce),
        ("allreduce", lambda y: dist.all_reduce(torch.tensor(ap.rank()), dist.ReduceOp.MAX)),
        ("allgather", lambda y: dist.all_gather([torch.zeros_like(y), torch.zeros_like(y)], y)),
        ("all_reduce", lambda y: functional_collectives.all_reduce(y, "sum", dist.group.WORLD)),
        ("broadcast", lambda y: dist.broadcast(torch.tensor(ap.rank()), 0)),
    ]
    for name, call in calls:
        with pytest.raises(ap.TraceError, match=f"torch.distributed's {name}"):
            ap.parallelize(lambda x, call=call: call(model(x).detach()), None, model, inputs=(x,))
    with pytest.raises(ap.TraceError, match="distributed's all_reduce"):  # Each replica has its own maximum.
        ap.parallelize(
            lambda x: model(x).sum() / functional_collectives.all_reduce(x.max(), "max", dist.group.WORLD),
            None,
            model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            strategy=ap.Strategy(sync=ap.Decentralized()),
            inputs=(x,),
        )
    expected, wrapped = model(x).exp().mean().detach(), nn.parallel.DistributedDataParallel(model)
    value, _ = ap.parallelize(lambda x: wrapped(x).exp().mean(), None, model).value_and_grad(x)
    dist.destroy_process_group()
    return value, expected


def test_the_losses_own_collectives_are_refused_unless_they_change_nothing():
    for value, expected in ap.launch(with_collectives_left_in, 2):
        torch.testing.assert_close(value, expected, rtol=1e-9, atol=1e-11)


def with_idle_collectives():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, x, world = nn.Linear(4, 3).double(), torch.randn(6, 4, dtype=torch.float64), dist.group.WORLD

    def loss(x):
        y = model(x)
        top = y.detach().abs().max()
        dist.all_reduce(top, dist.ReduceOp.MAX)
        top = top + functional_collectives.all_reduce(x.mean(), "min", world)
        if dist.get_world_size() == 1:
            y = functional_collectives.all_reduce(y, "sum", world)
            top = top + functional_collectives.all_gather_tensor(x, 0, world).sum()
        return (y / top).exp().mean()

    expected = loss(x)
    expected = expected.detach(), torch.autograd.grad(expected, [*model.parameters()])
    value, gradients = ap.parallelize(loss, None, model).value_and_grad(x)
    dist.destroy_process_group()
    return (value, [*gradients.values()]), expected


@pytest.mark.parametrize("ranks", [1, 2])
def test_collectives_that_change_nothing_are_left_out(ranks):
    for found, expected in ap.launch(with_idle_collectives, ranks):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def test_one_script_three_ways(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import json, sys, autopar as ap\n"
        "from tests.test_processes import LAYOUTS, train\n"
        "losses = [float(loss) for loss in train(*LAYOUTS['tensor'])[0]]\n"
        "if ap.rank() == 0:\n"
        "    json.dump([ap.world_size(), losses], open(sys.argv[1], 'w'))\n"
    )
    expected = torch.stack(train(*LAYOUTS["tensor"])[0]).tolist()
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for launcher in (["-m", "autopar", "run", "-n", "2"], torchrun):
        subprocess.run([sys.executable, *launcher, script, tmp_path / "out"], check=True, timeout=200, env=ENV)
        torch.testing.assert_close(json.loads((tmp_path / "out").read_text()), [2, expected])
