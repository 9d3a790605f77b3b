import random

import pytest
import torch

from autopar.layout import Cut, Owners
from autopar.layout.layout import held_indices
from autopar.rank.layouts import local_shape
from autopar.rank.shards import merge, shard_of, take


def spelled(owners):
    return [owner for owner, start, stop in owners.spans() for _ in range(start, stop)]


def random_owners(rng, size, ranks=3):
    repeat = rng.choice([count for count in range(1, size + 1) if size % count == 0])
    return Owners.of([(rng.randrange(ranks), 1) for _ in range(size // repeat)], repeat)


def test_units_are_dealt_evenly_and_nested_major_first():
    assert [Owners.deal(12, [5])[0].count(rank) for rank in range(5)] == [3, 3, 2, 2, 2]
    assert list(map(spelled, Owners.deal(6, [2, 2]))) == [[0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 0, 1]]


def test_equal_patterns_have_one_spelling():
    halves = Owners.deal(4, [2])[0]
    assert Owners.join([halves] * 3) == halves.embed(3, 1) == Owners(((0, 2), (1, 2)), 3)


def test_a_cut_belongs_to_a_factor_only_if_no_other_decides_ownership():
    rows = Owners.deal(4, [2])[0].embed(3, 5)
    assert rows.factor(3, 5) == Owners.deal(4, [2])[0]
    assert rows.factor(1, 20) is None
    assert rows.factor(12, 1) is None


@pytest.mark.parametrize("seed", range(40))
def test_run_arithmetic_agrees_with_listing_every_index(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 6, 12, 24])
    first, second = random_owners(rng, size), random_owners(rng, size)
    start, stop = sorted(rng.choices(range(size + 1), k=2))
    assert spelled(first.window(start, stop)) == spelled(first)[start:stop]
    assert spelled(first.among(second, 1)) == [a for a, b in zip(spelled(first), spelled(second)) if b == 1]

    tensor, layout = torch.arange(2 * size).view(2, size), (Cut(1, first), Cut(1, second))
    assert torch.equal(merge([take(tensor, 1, first, rank) for rank in range(3)], 1, first), tensor)
    held = [index for index, pair in enumerate(zip(spelled(first), spelled(second))) if pair == (2, 0)]
    assert [index for run in held_indices(tensor.shape, layout, (2, 0))[1] for index in run] == held
    assert torch.equal(shard_of(tensor, layout, (2, 0)), tensor[:, held])
    assert local_shape(tensor.shape, layout, (2, 0)) == (2, len(held))
