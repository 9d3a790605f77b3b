import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from tests.support import assert_matches_one_device, randn

ONE = ap.Mesh(dp=1)
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]


class Net(nn.Module):
    def __init__(self, width=6, layers=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.routers = nn.ModuleList(nn.Linear(width, 3, bias=False) for _ in range(layers))
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("seen", torch.zeros(3))
        self.double()

    def forward(self, x, scores=None):
        for layer, router in zip(self.layers, self.routers):
            gates = router(x).softmax(-1)
            x = x + layer(x).tanh() * gates.amax(-1, keepdim=True)
            if scores is not None:
                scores.append(gates.flatten(0, -2))
        return x


def balance(model, gates):
    counts = gates.argmax(-1).bincount(minlength=3).double()
    model.seen += counts
    return (counts / gates.shape[0] * gates.mean(0)).sum()


def switch(model, x):
    out = model(x, scores := [])
    return out.square().mean() + sum(balance(model, gates) for gates in scores)


def joined(model, x):
    return model(x, scores := []).square().mean() + balance(model, torch.cat(scores))


def info_nce(model, x):
    a, b = (F.normalize(model(view)[:, 0], dim=-1) for view in (x, x.cos()))
    logits, labels = model.temperature.exp() * a @ b.T, torch.arange(x.shape[0])
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels), logits.argmax(1)


def dice(model, x):
    p, t = model(x).sigmoid(), (x > 0).double()
    return 1 - (2 * (p * t).sum((0, 1)) / (p.sum((0, 1)) + t.sum((0, 1)))).mean()


def scaled_midway(model, x):
    h = model.layers[0](x)
    return model(h / h.detach().abs().amax()).square().mean()


STEPS = {
    "switch": switch,
    "joined": joined,
    "info_nce": info_nce,
    "dice": dice,
    "scaled midway": scaled_midway,
    "root of a mean": lambda m, x: m(x).square().mean().sqrt(),
    "last batch norm": lambda m, x: F.batch_norm(m(x)[:, 1], None, None, training=True).exp().sum(),
    "neighbours": lambda m, x: ((y := m(x))[1:] * y[:-1]).sum(),
    "softmax over samples": lambda m, x: ((y := m(x).mean(1)).softmax(0) * y.sin()).sum(),
}


def check(loss, mesh, specs=None, rows=(7,), **strategy):
    batches = [(randn(count, 4, 6),) for count in rows]
    return assert_matches_one_device(Net(), loss, batches, mesh, specs, strategy=ap.Strategy(**strategy))


def pieces(program, rank=0):
    return [node.target for node in program.graph(rank).graph.nodes if node.op == "call_module"]


MESHES = [ONE, ap.Mesh(dp=2), ap.Mesh(pp=2), ap.Mesh(pp=2, dp=2, tp=2)]


@pytest.mark.long
@pytest.mark.parametrize("mesh", MESHES, ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_every_strategy(name, mesh):
    specs = {"layers.*.weight": ("tp", None)} if "tp" in mesh.names else None
    zeros = itertools.cycle([3, 0, 2, 1, 3] if mesh.size > 2 or mesh == ap.Mesh(dp=2) else [0])
    for schedule, again in itertools.product(SCHEDULES if "pp" in mesh.names else ["1f1b"], [0, 1]):
        loss = ap.recompute(STEPS[name]) if again and schedule != "interleaved" else STEPS[name]
        options = {"recompute": "cheap"} if again and schedule != "gpipe" else {}
        program = check(loss, mesh, specs, microbatches=3, schedule=schedule, zero=next(zeros), **options)
        assert pieces(program)[0].startswith("sweep_0")
