"""What the tensors of a batch are to each other: one object, or as long as each other only by chance."""

import warnings

import pytest
import torch
from torch import nn

import autopar as ap
from tests.support import EXACT, assert_matches_one_device, parallelized, randn, sgd

DP = ap.Mesh(dp=2)
IN_PARTS = {
    "independent": ap.Strategy(microbatches=2, independent_microbatches=True),
    "replicas": ap.Strategy(sync=ap.Decentralized()),
}


def with_images(model, ids, images):
    mixed = model.words(ids).masked_scatter((ids == 0)[..., None], model.vision(images))
    return mixed.sum(1).square().mean()


@pytest.mark.parametrize("strategy", IN_PARTS.values(), ids=IN_PARTS)
def test_each_part_must_use_exactly_its_own_images(strategy):
    def batch(*counts):
        return torch.randint(1, 9, (4, 5)).masked_fill(torch.arange(5) < torch.tensor(counts)[:, None], 0), randn(4, 3)

    model = nn.ModuleDict({"words": nn.Embedding(9, 4), "vision": nn.Linear(3, 4)}).double()
    program, good = (
        parallelized(model, with_images, DP, strategy=strategy, optimizer=sgd(model.parameters())),
        batch(2, 0, 1, 1),
    )
    expected = with_images(model, *good).detach()
    for counts in [(2, 1, 0, 1), (1, 0, 1, 1)]:
        with pytest.raises(ap.PlanError, match=r'own rows of "batch.1", at .*test_rows.py'):
            program.step(*batch(*counts))
    torch.testing.assert_close(program.step(*good), expected, **EXACT)


@pytest.mark.parametrize("strategy", IN_PARTS.values(), ids=IN_PARTS)
def test_a_table_is_not_dealt_with_the_rows(strategy):
    def loss(model, x, labels, weights):
        picked = model(x)[torch.arange(len(x)), labels] + model(x).gather(1, labels[:, None])[:, 0]
        return (picked * weights.flatten()[labels]).mean()

    model, x, labels, weights = nn.Linear(3, 4).double(), randn(4, 3), torch.tensor([1, 0, 0, 1]), randn(4)
    expected = loss(model, x, labels, weights).detach()
    program = parallelized(model, loss, DP, strategy=strategy, optimizer=sgd(model.parameters()))
    with pytest.raises(ap.PlanError, match=r'"batch.1" picks rows of "batch.2"'):
        program.step(x, labels, weights)
    torch.testing.assert_close(program.step(x, labels, weights[None]), expected, **EXACT)


@pytest.mark.parametrize("strategy", [ap.Strategy(), IN_PARTS["independent"]], ids=["whole", "independent"])
def test_one_tensor_passed_twice_is_one_object(strategy):
    def loss(model, a, b):
        return (model(a) if a is b else model(a) - b).square().mean()

    x = randn(4, 3)
    assert_matches_one_device(nn.Linear(3, 3).double(), loss, [(x, x), (x, x.clone()), (x, x)], DP, strategy=strategy)


def test_only_a_first_batch_with_too_few_rows_warns():
    def program():
        return parallelized(nn.Linear(3, 2).double(), lambda model, x: model(x).mean(), ap.Mesh(dp=3))

    with pytest.warns(ap.AutoparWarning, match='2 of 3 data ranks have no work, as "batch.0" has only 1'):
        program().compile(randn(1, 6, 3))
    with warnings.catch_warnings(action="error"):
        program().compile(randn(3, 3)).compile(randn(1, 3))


@pytest.mark.parametrize("strategy", IN_PARTS.values(), ids=IN_PARTS)
def test_a_length_that_matches_in_only_some_calls_is_refused(strategy):
    def loss(model, x, prototypes):
        return (model(x) @ prototypes.T).logsumexp(1).mean()

    model = nn.Linear(3, 2).double()
    program = parallelized(model, loss, DP, strategy=strategy, optimizer=sgd(model.parameters()))
    program.step(randn(6, 3), randn(4, 2))
    with pytest.raises(ap.PlanError, match=r'"batch.1" is as long as the batch only by chance'):
        program.step(randn(4, 3), randn(4, 2))


def test_edges_are_not_dealt_with_the_rows():
    def loss(model, x, edges):
        return (model(x) * torch.bucketize(x, edges)).mean()

    program = parallelized(nn.Linear(3, 3).double(), loss, DP, strategy=IN_PARTS["independent"])
    with pytest.raises(ap.PlanError, match=r'"batch.0" picks rows of "batch.1"'):
        program.compile(randn(4, 3), torch.arange(4.0).double())
