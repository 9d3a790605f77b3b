import itertools
import random

import pytest

from autopar.passes.pipeline.balance import ChainLink, balance


def slowest(links, stages):
    return max(sum(link.work for link, at in zip(links, stages) if at == stage) for stage in set(stages))


@pytest.mark.parametrize("seed", range(20))
def test_the_slowest_stage_is_near_the_best(seed):
    draw = random.Random(seed)
    links = [ChainLink(work=draw.choice([1, 1, 2, 9]) + draw.random(), bytes_in=draw.randint(1, 3)) for _ in range(9)]
    count = draw.randint(2, 4)
    cuts = itertools.combinations(range(1, 9), count - 1)
    best = min(slowest(links, [sum(at >= cut for cut in each) for at in range(9)]) for each in cuts)
    stages = balance(links, count)
    assert stages == sorted(stages) and len(set(stages)) == count and slowest(links, stages) <= 1.03 * best


def test_of_equal_cuts_the_one_that_sends_least():
    links = [
        ChainLink(work=50),
        ChainLink(work=1, bytes_in=3),
        ChainLink(work=1, bytes_in=1),
        ChainLink(work=51, bytes_in=3),
    ]
    assert balance(links, 2) == [0, 0, 1, 1]


def test_large_tables_are_spread_although_they_take_no_work():
    links = [*(ChainLink(memory=100) for _ in range(8)), *(ChainLink(work=1, memory=1) for _ in range(8))]
    assert balance(links, 4)[:8].count(0) <= 4


def test_pins_may_leave_a_stage_empty():
    assert balance([ChainLink(pin=0, work=1), ChainLink(floor=2, pin=2, work=1), ChainLink(floor=2, work=1)], 3) == [
        0,
        2,
        2,
    ]
