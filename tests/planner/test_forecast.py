"""The forecast against compiled plans, and the search against an expert's, on a small stack of large layers."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import autopar as ap
from autopar.planner import forecast, search
from autopar.planner.plans import as_ranges
from tests.support import parallelized

WIDTH, LAYERS, VOCABULARY = 4096, 4, 32000
MEGATRON = {"*.up.weight": ("tp", None), "embed.weight": ("tp", None), "head.weight": ("tp", None)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH, bias=False), nn.Linear(8 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x.tanh()).relu())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.head(self.blocks(self.embed(tokens))).flatten(0, 1), tokens.flatten())


with torch.device("meta"):
    MODEL, TOKENS = Stack(), torch.zeros(64, 2048, dtype=torch.int64)


def estimate(mesh, specs, **strategy):
    options = {"optimizer": torch.optim.AdamW(MODEL.parameters()), "precision": "bf16", "inputs": (TOKENS,)}
    return parallelized(MODEL, Stack.forward, mesh, specs, strategy=ap.Strategy(**strategy), **options).estimate()


@pytest.fixture
def tries(monkeypatch):
    """Each candidate that is compiled, with its estimate. The budget is a large model's."""
    seen, learn = [], search.Corrections.learn

    def spy(self, candidate, recomputed, seconds, peak):
        seen.append((candidate, candidate.at(recomputed), (seconds, peak)))
        learn(self, candidate, recomputed, seconds, peak)

    monkeypatch.setattr(search.Corrections, "learn", spy)
    monkeypatch.setattr("autopar.planner._NODES_TO_COMPILE", 0)
    return seen


@pytest.mark.parametrize("network", ["400 Gb/s", pytest.param("25 Gb/s", marks=pytest.mark.long)])
def test_five_tries_do_as_well_as_an_expert(network, tries):
    cluster, limit = ap.Cluster(network_bandwidth=network), 12 * 2**30
    plans = ap.plan(
        MODEL, MODEL, inputs=(TOKENS,), world_size=16, cluster=cluster, memory_limit=limit, precision="bf16"
    )
    experts = [
        estimate(ap.Mesh(dp=16), None, zero=3, cluster=cluster),
        estimate(ap.Mesh(dp=2, tp=8), MEGATRON, zero=1, microbatches=4, cluster=cluster),
        estimate(ap.Mesh(pp=2, dp=2, tp=4), MEGATRON, zero=1, microbatches=16, cluster=cluster),
    ]
    assert plans[0].estimate.step_seconds <= 1.03 * min(e.step_seconds for e in experts if e.peak_bytes <= limit)
    for _, expected, found in tries:
        assert found == pytest.approx(expected, rel=0.35)


@pytest.mark.parametrize("zero", [2, 3])
def test_each_microbatch_pays_for_zero_in_the_gradients_own_dtype(zero, tries):
    estimate(ap.Mesh(dp=4, tp=8), {"batch.0": ("dp", "tp")}, auto=True, zero=zero, microbatches=16)
    for _, expected, found in tries:
        assert found[0] == pytest.approx(expected[0], rel=0.35)


def test_no_plan_has_a_cut_that_cannot_spread(tries):
    estimate(ap.Mesh(tp=8), MEGATRON, auto=True, microbatches=8)
    assert not any("batch.0" in each.space._step.groups.specs(each.cuts, each.space.mesh) for each, _, _ in tries)


def test_the_search_recovers_from_a_forecast_that_is_far_off(tries, monkeypatch):
    run = lambda: estimate(ap.Mesh(dp=4, tp=4), None, auto=True, microbatches=16).step_seconds  # noqa: E731
    best, seconds = run(), forecast.Forecast.seconds
    free_zero = lambda self, setting, share: seconds(self, replace(setting, zero=1), share) * (1 - setting.zero / 20)  # noqa: E731
    monkeypatch.setattr(forecast.Forecast, "seconds", free_zero)
    assert run() <= best * 1.1


def test_recomputed_layers_are_named_by_ranges():
    names = [f"h.{index}" for index in range(22)]
    assert as_ranges([*names, "head"]) == ("h.[0-9]", "h.1[0-9]", "h.20", "h.21", "head")
