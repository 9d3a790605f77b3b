"""ZeRO's stages on real processes, and checkpoints between them."""

import itertools
from unittest import mock

import torch
from torch import nn
from torch.testing import assert_close

import autopar as ap
from autopar.runtime.state import paging
from tests.support import EXACT, randn


def program_for(zero, mesh, backend=None):
    """Sizes that do not divide, and a weight that is large enough for startup's file."""

    def startup():
        torch.manual_seed(ap.rank())
        for layer in model[::2]:
            layer.reset_parameters()

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(5, 91), nn.Tanh(), nn.Linear(91, 93), nn.Tanh(), nn.Linear(93, 1)).double()
    return ap.parallelize(
        lambda x: (model(x) - x[:, :1]).square().mean(),
        startup,
        model,
        mesh=mesh,
        specs={"0.weight": ("tp", None)} if "tp" in mesh.names else None,
        strategy=ap.Strategy(zero=zero, bucket_bytes=2**10),
        optimizer=torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3),
        clip_norm=0.1,
        device="cpu",
        backend=backend,
    )


def train(program, steps):
    results = []
    for step in steps:
        with torch.random.fork_rng():
            torch.manual_seed(step)
            batch = randn(7, 5)
        results.append((program.step(batch), program.grad_norm))
    return results, dict(program.state_dict()), program.optimizer_state_dict()["state"]


def train_every_stage():
    with mock.patch.object(paging, "RESIDENT_BYTES", 0):
        ways = itertools.product((1, 2, 3), ("shm", "gloo"))
        return {(zero, backend): train(program_for(zero, ap.Mesh(dp=2), backend), range(3)) for zero, backend in ways}


def test_every_stage_on_processes_starts_from_rank_0_and_matches_one_device():
    expected = train(program_for(0, ap.Mesh(dp=1)), range(3))
    assert all(norm > 0.1 for _, norm in expected[0]), "every step is clipped"
    first, second = ap.launch(train_every_stage, 2)
    assert_close(first, dict.fromkeys(first, expected), **EXACT)
    assert_close(second, first, rtol=0, atol=0)


def test_a_checkpoint_moves_between_any_two_stages_and_meshes(tmp_path):
    unbroken = program_for(0, ap.Mesh(dp=1))
    train(unbroken, [0])
    expected = train(unbroken, [1])
    meshes = [ap.Mesh(dp=3), ap.Mesh(dp=2, tp=2)]
    for zero in range(4):
        train(program := program_for(zero, meshes[zero % 2]), [0])
        program.save(tmp_path / str(zero))
    for after, mesh in itertools.product(range(4), meshes):
        program = program_for(after, mesh)
        for before in range(4):  # The first load comes before there is a plan.
            program.load(tmp_path / str((after + before + 1) % 4))
            assert_close(train(program, [1]), expected, **EXACT)
