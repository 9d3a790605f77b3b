"""The planner's candidates share passes. Each must still be what a compile of its own gives."""

import pytest
import torch
from torch import nn

import autopar as ap
from autopar import planner


def block(hidden):
    return nn.Sequential(nn.Linear(64, hidden), nn.GELU(), nn.Linear(hidden, 64))


@pytest.mark.parametrize("widths, selects", [([256, 32, 256], False), ([256], True)], ids=["unlike layers", "mask"])
def test_a_plan_has_the_estimate_of_its_own_compile(widths, selects, monkeypatch):
    monkeypatch.setattr(planner, "_NODES_TO_COMPILE", 0)
    monkeypatch.setattr(planner, "_PLANS_WANTED", 2)
    torch.manual_seed(0)
    model, inputs = nn.Sequential(*map(block, widths)), (torch.randn(512, 64), torch.arange(512) % 3 == 0)

    def loss(x, mask):
        return model(x[mask] if selects else x).square().mean()

    plans = ap.plan(loss, model, inputs=inputs, world_size=2)
    assert plans
    for plan in plans:
        optimizer = torch.optim.AdamW(model.parameters())
        options = {"mesh": plan.mesh, "specs": plan.specs, "strategy": plan.strategy, "optimizer": optimizer}
        program = ap.parallelize(loss, None, model, inputs=inputs, **options)
        program.graph(0)
        assert program.estimate() == plan.estimate
