"""A step with all ranks in one process."""

import itertools
import sys

import torch
from torch import nn

import autopar as ap


def calls_in_a_step(ranks):
    model = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 50))
    options = {"mesh": ap.Mesh(dp=ranks), "strategy": ap.Strategy(zero=3), "device": "cpu"}
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(64, 3)
    program = ap.parallelize(lambda x: model(x).square().mean(), None, model, optimizer=optimizer, **options)
    program.step(x)
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        program.step(x)
    finally:
        sys.setprofile(None)
    return next(calls)


def test_the_calls_of_a_step_grow_with_the_ranks_and_not_their_square():
    assert calls_in_a_step(32) < 4.2 * calls_in_a_step(8)
