"""A small mixture of experts, as a user might write it."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import randn

WIDTH, INNER = 6, 10


class Experts(nn.Module):
    def __init__(self, count, bias):
        super().__init__()
        self.up, self.down = (
            nn.Parameter(randn(count, 2 * INNER, WIDTH) / 3),
            nn.Parameter(randn(count, WIDTH, INNER) / 3),
        )
        self.up_bias = nn.Parameter(randn(count, 2 * INNER)) if bias else None
        self.down_bias = nn.Parameter(randn(count, WIDTH)) if bias else None

    def forward(self, x, ids):
        def linear(x, weight, bias):
            out = torch.bmm(weight[ids], x[..., None])[..., 0]
            return out if bias is None else out + bias[ids]

        hidden = linear(x, self.up, self.up_bias)
        gate, up = (hidden[:, ::2], hidden[:, 1::2]) if self.up_bias is not None else hidden.chunk(2, -1)
        return linear(F.silu(gate) * up, self.down, self.down_bias)


class Layer(nn.Module):
    def __init__(self, experts, chosen, bias, shared, favoured):
        super().__init__()
        self.router, self.experts, self.chosen = nn.Linear(WIDTH, experts), Experts(experts, bias), chosen
        self.norm = nn.LayerNorm(WIDTH)
        self.shared = nn.Sequential(nn.Linear(WIDTH, 4), nn.Tanh(), nn.Linear(4, WIDTH)) if shared else None
        self.register_buffer("favour", torch.zeros(experts).index_fill(0, torch.tensor(favoured, dtype=int), 9))

    def forward(self, x):
        tokens = self.norm(x).flatten(0, 1)
        scores = self.router(tokens).sigmoid()
        ids = (scores + self.favour).topk(self.chosen).indices
        out = self.experts(tokens[:, None].expand(-1, self.chosen, -1).reshape(-1, WIDTH), ids.flatten())
        out = (out.view(-1, self.chosen, WIDTH) * scores.gather(1, ids)[..., None]).sum(1)
        return x + (out + self.shared(tokens) if self.shared else out).view(x.shape)


def mixture(experts=4, chosen=2, layers=2, bias=False, shared=False, favoured=()):
    """Every token picks the `favoured` experts first."""
    return nn.Sequential(*(Layer(experts, chosen, bias, shared, favoured) for _ in range(layers))).double()


def loss(model, x):
    return model(x).square().mean()


def batch(rows=4, length=5):
    return (randn(rows, length, WIDTH),)


def cut_on(axes, tp=None):
    return {"*.experts.up": (axes, tp, None)}
