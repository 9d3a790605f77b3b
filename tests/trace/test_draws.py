"""Draws have their distribution, are the same on every mesh, and cost a rank only its shard."""

import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from tests.support import Tensors, parallelized

SHAPE = (201, 300)
DRAWS = {
    "rand": (torch.rand_like, 0.5, 1 / 12),
    "randn": (lambda x: torch.randn(x.shape), 0, 1),
    "uniform": (lambda x: torch.empty_like(x).uniform_(1, 3), 2, 1 / 3),
    "normal": (lambda x: torch.normal(x, 0.5), 1, 0.25),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.16),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.25),
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.25),
    "randint": (lambda x: torch.randint(-1, 2, x.shape), 0, 2 / 3),
    "randint from 0": (lambda x: torch.randint(2, x.shape), 0.5, 0.25),
}


def program_of(draw, mesh):
    def loss(model, x):
        drawn = draw(x) * x * model.w
        return drawn.sum(), drawn

    torch.manual_seed(0)
    return parallelized(Tensors(w=torch.ones(SHAPE[1])), loss, mesh, {"w": ("tp",)})


@pytest.mark.parametrize(("draw", "mean", "variance"), DRAWS.values(), ids=DRAWS)
def test_a_draw(draw, mean, variance):
    cut, alone, x = program_of(draw, ap.Mesh(dp=2, tp=3)), program_of(draw, ap.Mesh(tp=1)), torch.ones(SHAPE)
    drawn = cut.evaluate(x)[1]
    assert torch.equal(drawn, alone.evaluate(x)[1])
    assert (drawn.mean(), drawn.var()) == pytest.approx((mean, variance), abs=0.02)
    bits = [node for node in cut.graph(5).graph.nodes if "random_bits" in str(node.target)]
    assert {node.meta["val"].shape for node in bits} == {(100, 100)}
    assert cut.verify(x)


def test_other_draws_run_whole_from_one_seed():
    def draw(x):
        return torch.poisson(x) + torch.randperm(x.shape[1])

    cut, alone, x = program_of(draw, ap.Mesh(dp=2, tp=3)), program_of(draw, ap.Mesh(tp=1)), torch.ones(SHAPE)
    first = cut.evaluate(x)[1]
    assert torch.equal(first, alone.evaluate(x)[1]) and not torch.equal(first, cut.evaluate(x)[1])


def test_programs_draw_apart_and_a_seed_repeats_them():
    def noises():
        torch.manual_seed(3)
        model, x = Tensors(w=torch.ones(2)), torch.ones(4, 2)
        state = torch.get_rng_state()
        programs = [parallelized(model, lambda m, x: (m.w.sum(), torch.rand_like(x)), ap.Mesh(dp=2)) for _ in range(3)]
        drawn = [tuple(program.evaluate(x)[1].flatten().tolist()) for program in programs]
        assert torch.equal(torch.get_rng_state(), state)
        return drawn

    assert noises() == noises() and len(set(noises())) == 3
