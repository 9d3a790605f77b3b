import pytest

from tests.random_programs import check


@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(n, marks=pytest.mark.long) for n in range(60, 300))])
def test_a_random_program_matches_one_device(seed):
    check(seed)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 60))])
def test_a_random_program_matches_at_changing_lengths(seed):
    check(seed, lengths=True)


@pytest.mark.parametrize(
    "seed", [445, 490, *range(22, 26), *(pytest.param(n, marks=pytest.mark.long) for n in range(26, 80))]
)
def test_a_random_program_with_experts_matches(seed):
    check(seed, experts=True, lengths=seed % 6 == 5)
