"""Experts whose hidden values keep a dim for the tokens and one for their choices."""

import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from tests.support import Tensors, assert_matches_one_device, collective_counts, never_giving_up_symbols, randn

EXPERTS, WIDTH, INNER = 3, 4, 6
STAY = {
    "gated": lambda h, gates, x: F.silu(h[..., :INNER]) * h[..., INNER:] * gates[..., None],
    "normed": lambda h, gates, x: F.layer_norm(h, (2 * INNER,)).softmax(-1)[..., ::2],
    "by the token": lambda h, gates, x: h.unflatten(-1, (2, INNER))[..., 0, :] * x[..., None, :1],
}
TRAVEL = {
    "over the choices": lambda h, gates, x: h[..., :INNER].softmax(-2),
    "over the samples": lambda h, gates, x: h[..., :INNER].softmax(0) + h[..., INNER:].flip(0),
    "by the choice": lambda h, gates, x: h[..., :INNER] * torch.arange(1, 3)[:, None],
    "in groups": lambda h, gates, x: F.group_norm(h[..., :INNER], h.shape[1]),
}


def program_of(between, shapes):
    def loss(model, x):
        x = x @ model.first
        gates, ids = (x @ model.router).softmax(-1).topk(2)
        hidden = between(torch.einsum("bsw,bskiw->bski", x, model.up[ids]), gates, x)
        return (torch.einsum("bski,bskwi->bskw", hidden, model.down[ids]) * gates[..., None]).sum(2).sin().mean()

    up, down = randn(EXPERTS, 2 * INNER, WIDTH), randn(EXPERTS, WIDTH, INNER)
    model = Tensors(first=randn(WIDTH, WIDTH), router=randn(WIDTH, EXPERTS), up=up, down=down)
    batches = [(randn(*shape, WIDTH),) for shape in shapes]
    return assert_matches_one_device(model, loss, batches, ap.Mesh(ep=2), {"up": ("ep", None, None)})


@pytest.mark.parametrize("case", STAY)
def test_rows_stay_with_their_experts(case):
    with never_giving_up_symbols():
        program = program_of(STAY[case], [(2, 3), (2, 5)] if case == "gated" else [(2, 3)])
    narrow = {"gated": 2, "normed": 0, "by the token": 2}[case]  # A number for each row, and its gradient.
    assert collective_counts(program, "ep")["all_to_all"] == 5 + narrow


@pytest.mark.parametrize("case", TRAVEL)
@pytest.mark.parametrize("samples", [1, pytest.param(2, marks=pytest.mark.long)])
def test_ops_that_tell_rows_apart(case, samples):
    program_of(TRAVEL[case], [(samples, 3)])


@pytest.mark.parametrize("has_residual", [False, True])
def test_the_gradients_of_two_projections_come_back_as_one(has_residual):
    def loss(model, x):
        x = x @ model.first
        gates, ids = (x @ model.router).softmax(-1).topk(2)
        gate, up = (torch.einsum("tw,tkiw->tki", x, each[ids]) for each in (model.gate, model.up))
        out = (torch.einsum("tki,tkiw->tkw", F.silu(gate) * up, model.down[ids]) * gates[..., None]).sum(1)
        return (x + out if has_residual else out).sin().mean()

    experts = {name: randn(EXPERTS, INNER, WIDTH) for name in ("gate", "up", "down")}
    model, specs = (
        Tensors(first=randn(WIDTH, WIDTH), router=randn(WIDTH, EXPERTS), **experts),
        {"up": ("dp", None, None)},
    )
    program = assert_matches_one_device(model, loss, [(randn(5, WIDTH),)], ap.Mesh(dp=2), specs)
    assert collective_counts(program, "dp")["all_to_all"] == 5
