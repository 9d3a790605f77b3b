import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "sdpa(x(2, 3, 4, 2), x(2, 3, 5, 2), x(2, 3, 5, 2))",
    "sdpa(x(2, 2, 4, 2), x(2, 2, 4, 2), x(2, 2, 4, 2), is_causal=True, scale=0.3)",
    "sdpa(x(1, 2, 3, 2), x(1, 2, 5, 2), x(1, 2, 5, 2), is_causal=True)",
    "sdpa(x(1, 1, 5, 2), x(1, 1, 3, 2), x(1, 1, 3, 2), is_causal=True)",
    "sdpa(x(2, 2, 1, 2), x(2, 2, 3, 2), x(2, 2, 3, 2), is_causal=True)",
    "sdpa(x(2, 6, 3, 2), x(2, 2, 3, 2), x(2, 2, 3, 2), enable_gqa=True)",
    "sdpa(x(1, 6, 3, 2), x(1, 3, 3, 2), x(1, 3, 3, 2), is_causal=True, enable_gqa=True)",
    "sdpa(x(2, 3, 3, 2), x(2, 1, 3, 2), x(2, 1, 3, 2), enable_gqa=True)",
    "sdpa(x(2, 6, 3, 2), x(2, 2, 4, 2), x(2, 2, 4, 2), const(2, 6, 3, 4), enable_gqa=True)",
    "sdpa(x(2, 4, 3, 2), x(2, 2, 4, 2), x(2, 2, 4, 2), flags(2, 1, 1, 4), enable_gqa=True)",
    "sdpa(x(2, 2, 3, 2), x(2, 2, 2, 2), x(2, 2, 2, 2), const(3, 2, holding=[-inf, -inf, -inf]))",
    "sdpa(x(2, 2, 3, 2), x(2, 2, 4, 2), x(2, 2, 4, 2), const(2, 3, 1))",
    "sdpa(x(2, 2, 3, 2), x(2, 2, 4, 2), x(2, 2, 4, 2), const(4, 3).t())",
    # From torch 2.14, the eager kernel takes only one of a mask and is_causal.
    "sdpa(x(2, 2, 3, 2), x(2, 2, 3, 2), x(2, 2, 3, 2), const(2, 1, 3, 3) + (0 if tracing else"
    " torch.full((3, 3), -inf).triu(1)), is_causal=tracing)",
    "sdpa(x(2, 2, 2, 3).mT, x(1, 1, 4, 2).expand(2, 2, 4, 2), x(2, 2, 4, 1).expand(2, 2, 4, 2))",
    "own.attention(const(2, 4, 5, 2), const(2, 2, 5, 2), const(2, 2, 5, 2), 0.3,"
    " [ids(2, 2, 1, 5, 1), ids(2, 2, 1, 1, 5), const(2), const(), flags(2, 4, 5, 5)],"
    " lowest=-2, highest=1, visible='x0 == x1', bias='x2[x0 - x1] * x3', kept='x4', dropout=0.5)",
    "own.attention_operand_gradients(const(2, 4, 5, 2), const(2, 4, 5, 2), const(2, 2, 5, 2), const(2, 2, 5, 2),"
    " const(2, 4, 5, 2), const(2, 4, 5), 0.3, [const(1, 4, 1, 1), const(2), ids(2, 2, 1, 5, 1), const(2, 1, 5, 5)],"
    " trained=[0, 1, 3], highest=0, score='tanh(score * x0) + x1[x2] * x3')",
    "sdpa(x(2, 3, 2), x(2, 4, 2), x(2, 4, 3), x(3, 4))",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
