from collections import Counter

import pytest
import torch
from torch import nn
from torch.profiler import profile

import autopar as ap


@pytest.mark.parametrize(
    ("mesh", "specs", "strategy"),
    [
        (ap.Mesh(dp=2, tp=2), {"0.weight": ("tp", None)}, ap.Strategy(zero=3)),
        (ap.Mesh(dp=2, pp=2), None, ap.Strategy(microbatches=2)),
    ],
)
def test_a_profile_names_the_step_and_each_collective(mesh, specs, strategy):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    program = ap.parallelize(
        lambda x: model(x).square().mean(), None, model, mesh=mesh, specs=specs, strategy=strategy, optimizer=optimizer
    )
    first = program.step(x)
    with profile() as profiler:
        program.step(x)
    ranges = Counter(event.name[9:] for event in profiler.events() if event.name.startswith("autopar::"))
    records = [record for rank in range(mesh.size) for record in program.collectives(rank)]
    labels = {f"{record.kind}({', '.join(record.axes)})" for record in records}
    assert set(ranges) == {"step", *labels, *(f"wait {label}" for label in labels)}
    assert ranges["step"] == 1 and all(ranges[label] == ranges[f"wait {label}"] for label in labels)
    assert program.step(x) < first
