"""A small training run that has every kind of state."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap

FUSED = {"qkv.weight": ("tp", None), "table.weight": ("tp", None), "narrow.weight": ("tp", None)}
MESHES = {
    "one": (ap.Mesh(dp=1), {}),
    "data": (ap.Mesh(dp=2), {}),
    "tensor": (ap.Mesh(tp=2), FUSED),
    "uneven": (ap.Mesh(tp=4), FUSED),
    "both": (ap.Mesh(dp=2, tp=2), {**FUSED, "table.weight": (("dp", "tp"), None), "out.weight": ("dp", "tp")}),
}
SAME = {"rtol": 0, "atol": 0}


class Model(nn.Module):
    """Fused, tied, frozen, unused, 0-d and empty weights; 11 rows, and 3 rows for 4 ranks; buffers of each kind."""

    def __init__(self, width=4):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(()) + 1)
        self.nothing = nn.Parameter(torch.zeros(0, 3))
        self.table = nn.Embedding(11, width)
        self.qkv = nn.Linear(width, 12)
        self.out = nn.Linear(4, width, bias=False).requires_grad_(False)
        self.narrow = nn.Linear(width, 3, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("ramp", torch.arange(width) / 4, persistent=False)
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, ids):
        x = self.table(ids) + self.ramp
        q, k, v = self.qkv(x).chunk(3, -1)
        x = self.norm(x + self.out(F.dropout(q * k.sigmoid() + v, 0.3)))
        self.seen += 1
        return F.cross_entropy(self.head(x) * self.gain, ids) + self.narrow(x).square().mean() / self.seen


def adamw(params):
    return torch.optim.AdamW(params, 0.05, eps=1e-3)


def batch(index):
    return torch.randint(11, (6,), generator=torch.Generator().manual_seed(index))


class Run:
    def __init__(self, mesh="one", seed=0, device="cpu", optimizer=adamw, model=Model, startup=None):
        torch.manual_seed(seed)
        with torch.device(device):
            self.model = model().double()
        self.optimizer = optimizer and optimizer(self.model.parameters())
        self.schedule = optimizer and torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.8)
        mesh, specs = MESHES[mesh]
        options = {"mesh": mesh, "specs": specs, "optimizer": self.optimizer, "device": "cpu"}
        self.program = ap.parallelize(self.model, startup, self.model, **options)

    def train(self, *indices):
        losses = []
        for index in indices:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "nothing is cut", ap.AutoparWarning)
                losses.append(self.program.step(batch(index)))
            self.schedule.step()
        return losses

    def save(self, path):
        self.program.save(path, {"schedule": self.schedule.state_dict()})
        return self

    def load(self, path):
        self.schedule.load_state_dict(self.program.load(path)["schedule"])
        return self

    def state(self):
        optimizer = self.program.optimizer_state_dict()
        return self.program.state_dict(), optimizer["state"], [group["lr"] for group in optimizer["param_groups"]]
