"""A diffusion model with a moving average of its weights, in plain PyTorch."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 6


def timestep_embedding(t, dim):
    half = dim // 2
    frequencies = torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float32) / half).to(t.device)
    angles = t[:, None].float() * frequencies[None]
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.time = nn.Linear(16, outputs)
        self.norm = nn.GroupNorm(2, outputs)
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, embedding):
        h = self.first(x)
        h += self.time(F.silu(embedding))[:, :, None, None]
        return self.second(F.silu(self.norm(h))) + self.skip(x)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 16))
        self.down, self.middle, self.up = Block(1, 8), Block(8, 8), Block(16, 8)
        self.out = nn.Conv2d(8, 1, 1)

    def forward(self, x, t):
        embedding = self.time(timestep_embedding(t, 8))
        skip = self.down(x, embedding)
        h = self.middle(F.avg_pool2d(skip, 2), embedding)
        h = F.interpolate(h, scale_factor=2, mode="nearest")
        return self.out(self.up(torch.cat([h, skip], dim=1), embedding))


@torch.no_grad()
def update_ema(ema, model, decay=0.8):
    for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
        average.mul_(decay).add_(weight.data, alpha=1 - decay)


@torch.no_grad()
def sample(model, betas, alphas_bar):
    x = torch.randn(2, 1, 8, 8)
    for t in reversed(range(STEPS)):
        noise = model(x, torch.full((2,), t))
        x = (x - betas[t] / (1 - alphas_bar[t]).sqrt() * noise) / (1 - betas[t]).sqrt()
        if t > 0:
            x += betas[t].sqrt() * torch.randn_like(x)
    return x


def main(seed, path):
    torch.manual_seed(0)
    model = UNet()
    ema = copy.deepcopy(model).requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    betas = torch.linspace(1e-2, 0.2, STEPS)
    alphas_bar = torch.cumprod(1 - betas, 0)
    torch.manual_seed(seed)
    log = []
    model.train()
    for images in torch.randn(11, 1, 8, 8).split(4):
        t = torch.randint(0, STEPS, (len(images),))
        noise = torch.randn_like(images)
        kept = alphas_bar[t].view(-1, 1, 1, 1)
        loss = F.mse_loss(model(kept.sqrt() * images + (1 - kept).sqrt() * noise, t), noise)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        update_ema(ema, model)
        log += [loss.item(), float(norm)]
    samples = sample(ema, betas, alphas_bar)
    torch.save({"model": model.state_dict(), "ema": ema.state_dict(), "samples": samples, "log": log}, path)
