"""A mixture of experts in plain torch, whose picks no rounding can change."""

import torch
import torch.nn.functional as F
from torch import nn

EXPERTS, CHOSEN = 7, 2


class Layer(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.router = nn.Linear(width, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, 2 * inner, width) / width**0.5)
        self.bias = nn.Parameter(torch.randn(EXPERTS, 2 * inner) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, inner, width) / inner**0.5)

    def forward(self, x, ranking):
        scores = self.router(x).sigmoid()
        chosen = (scores + ranking).topk(CHOSEN).indices
        ids, order = chosen.flatten().sort()
        ends = ids.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        dtype = scores.dtype  # Autocast's.

        def product(rows, weights):
            """torch's grouped product refuses sides that are not multiples of 16 bytes."""
            if any(side % 8 for side in weights.shape[1:]):
                return torch.bmm(rows[:, None], weights.to(dtype)[ids]).squeeze(1)
            return torch._grouped_mm(rows, weights.to(dtype), ends)

        gate, up = (product(x.to(dtype)[order // CHOSEN], self.up.mT) + self.bias[ids]).chunk(2, -1)
        rows = product((F.silu(gate) * up).to(dtype), self.down)
        rows = torch.empty_like(rows).index_copy(0, order, rows).view(len(x), CHOSEN, -1)
        return x + (rows * scores.gather(1, chosen)[..., None]).sum(1)


def loss(layers, x, ranking):
    x, ranking = x.flatten(0, 1), ranking.flatten(0, 1)
    for layer in layers:
        x = layer(x, ranking)
    return x.square().mean()


def batch(rows, length, width, idle):
    """Each token comes with a ranking of the experts, in steps that are wider than any score."""
    draws = torch.rand(rows, length, EXPERTS).index_fill(2, torch.tensor(idle, dtype=torch.long), -1)
    return torch.randn(rows, length, width), 2.0 * draws.argsort().argsort()
