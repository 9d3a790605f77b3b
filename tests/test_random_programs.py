import pytest

from tests.random_programs import check


@pytest.mark.parametrize("seed", range(150))
def test_a_random_program_matches_one_device(seed):
    check(seed)
