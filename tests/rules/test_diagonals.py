import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 2).diag_embed(1, 0, -1)",
    "x(3, 2, 4).diagonal(1, 0, -1), const(2, 3, 3).diagonal_scatter(const(2, 3), 0, 1, 2)",
    "x(2, 3, 4).tril(), x(4, 3).triu(1), x(3, 3).tril(-1), x(1, 3).triu(-5)",
    "flags(3, 4).triu(), const(3, 3, holding=[nan, nan, inf]).tril(), x(0, 3).tril()",
    "x(4, 2).diagonal(-1), x(2, 3).diagonal(-4), x(3, 2).diagonal(3), x(2, 2, holding=[0, nan]).diagonal()",
    "flags(3, 3).diagonal(), flags(2).diag_embed(-1), x(3, 2).diagonal_scatter(x(2), -1)",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
