"""ZeRO stage 3 gathers a weight in the dtype that the step reads it in."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.runtime.transports.memory import MemoryTransport
from tests.support import Tensors, parallelized, sgd


@pytest.fixture
def gathered(monkeypatch):
    """The bytes that rank 0 hands to its transport for gathers, by dtype."""
    sent, real = Counter(), MemoryTransport.all_gather

    def all_gather(self, group, out, part, sizes):
        sent[part.dtype] += part.nbytes * (self._rank == 0)
        return real(self, group, out, part, sizes)

    monkeypatch.setattr(MemoryTransport, "all_gather", all_gather)
    return sent


def trained(model, loss, batch, mesh, precision, specs=None, **strategy):
    model = copy.deepcopy(model)
    options = {"optimizer": sgd(model.parameters()), "strategy": ap.Strategy(**strategy), "precision": precision}
    program = parallelized(model, loss, mesh, specs, **options)
    return program, program.step(*batch)


def mlp():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)))


def squared(model, x):
    return model(x).float().square().mean()


@pytest.mark.parametrize(
    ("precision", "sizes", "strategy"),
    [
        ("bf16", {"dp": 2}, {}),
        ("fp16", {"dp": 2}, {"recompute": "*", "bucket_bytes": 64}),
        ("bf16", {"dp": 2}, {"microbatches": 2, "independent_microbatches": True}),
        ("bf16", {"dp": 2, "pp": 2}, {"microbatches": 2, "schedule": "zero_bubble", "recompute": "*"}),
        ("bf16", {"dp": 2, "tp": 2}, {}),
    ],
)
def test_half_the_bytes_are_sent_and_no_bit_changes(gathered, precision, sizes, strategy):
    specs = {"0.0.weight": ("tp", None)} if "tp" in sizes else None
    given = mlp(), squared, (torch.randn(8, 16),), ap.Mesh(**sizes)
    trained(*given, None, specs, zero=3, **strategy)
    wide = gathered.pop(torch.float32)
    program, loss = trained(*given, precision, specs, zero=3, **strategy)
    assert gathered == {torch.bfloat16 if precision == "bf16" else torch.float16: pytest.approx(wide / 2, rel=0.01)}
    # Stage 2 keeps the weights whole, casts them afterwards, and sums the gradients in float32.
    whole, expected = trained(*given, precision, specs, zero=2, **strategy)
    torch.testing.assert_close((loss, program.state_dict()), (expected, whole.state_dict()), rtol=0, atol=0)


def test_a_weight_that_is_read_in_float32_is_gathered_so(gathered):
    def loss(model, ids):
        hidden = model.embed(ids) * model.own.scale
        hidden = hidden + model.attention(hidden, hidden, hidden, need_weights=False)[0]
        hidden = (hidden @ model.own.both).float() + model.own.both.sum(0)
        return F.cross_entropy(model.head(hidden).float(), ids)

    parts = {"embed": nn.Embedding(32, 16), "attention": nn.MultiheadAttention(16, 2), "head": nn.Linear(16, 32, False)}
    model = nn.ModuleDict({**parts, "own": Tensors(scale=torch.rand(16), both=torch.randn(16, 16) / 4)})
    model.head.weight, ids = model.embed.weight, torch.randint(32, (6,))
    given = model, loss, (ids,), ap.Mesh(dp=2), "bf16"
    program, actual = trained(*given, zero=3)
    assert gathered[torch.bfloat16] >= 32 * 16 + 4 * 16 * 16, "the tied head, and attention"
    whole, expected = trained(*given, zero=2)
    torch.testing.assert_close((actual, program.state_dict()), (expected, whole.state_dict()), rtol=0, atol=0)
    with torch.autocast("cpu", torch.bfloat16):
        plain = loss(model, ids)
    plain.backward()
    sgd(model.parameters()).step()
    torch.testing.assert_close((actual, program.state_dict()), (plain, dict(model.state_dict())), rtol=2e-2, atol=2e-3)
