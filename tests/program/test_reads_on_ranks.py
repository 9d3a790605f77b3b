"""Launched ranks that load different parts of a batch read the whole one, and so take the same branches."""

import pytest
import torch

import autopar as ap
from tests.support import parallelized, sgd
from tests.trace.test_reads import branching, labelled_only, tagged, tagger

SETUPS = {
    "data": (ap.Mesh(dp=2), ap.Strategy(zero=1)),
    "stages": (ap.Mesh(pp=2), ap.Strategy()),
    "replicas": (ap.Mesh(dp=2), ap.Strategy(sync=ap.Decentralized())),
}


def loss(model, ids, labels):
    model.seen += (labels >= 0).sum()
    weight = 2 if model.seen % 2 else 3
    return branching(model, ids, labels) + weight * labelled_only(model, ids, labels)


def train(mesh, strategy):
    torch.manual_seed(0)
    model = tagger()
    model.register_buffer("seen", torch.tensor(ap.rank()))  # Rank 0's counts.
    program = parallelized(model, loss, mesh, strategy=strategy, optimizer=sgd(model.parameters()), device="cpu")
    batches = [tagged(0, 0, 0, 2), tagged(0, 0, 0, 4), tagged(2, 0, 0, 0), tagged(0, 0, 0, 0), tagged(1, 1, 4, 2)]
    if ap.rank() == 1:
        program.compile(*batches[1])
    parts = [[each.chunk(program.data_size)[program.data_rank] for each in batch] for batch in batches]
    losses = [program.step(*ap.local(part)) for part in parts]
    return losses, program.state_dict()


def train_every_way():
    return {name: train(*setup) for name, setup in SETUPS.items()}


@pytest.mark.long
def test_ranks_read_what_one_process_reads():
    expected = train_every_way()
    for found in ap.launch(train_every_way, 2):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)
