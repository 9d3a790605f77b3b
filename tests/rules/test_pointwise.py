import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 4) + x(4)",
    "torch.sub(x(3, 1), x(1, 4), alpha=2)",
    "x(3, 4) + 2",
    "2 - x(3)",
    "torch.rsub(x(3), x(2, 3), alpha=2)",
    "x() * x(3, 4)",
    "x(0, 4) * x(1, 4)",
    "x(3, 4) * flags(4)",
    "ids(9, 3, 4) * x(4)",
    "ids(9, 3, 4) / 2",
    "x(3, 4) / x(3, 1)",
    "torch.div(const(3, 4), const(4), rounding_mode='floor')",
    "aten.mul.Scalar(x(3), 2), aten.div.Scalar(x(3), 2), -x(3).clone()",
    "x(3, 4).float()",
    "x(3, 4).long()",
    "ids(9, 3).double()",
    "ids(9, 3).bool()",
    "const(3, 4) // const(4), aten.floor_divide.Scalar(const(3), 0.3)",
    "torch.where(flags(3, 1), x(4), x())",
    "x(3, 4).masked_fill(flags(4), x())",
    "x(3, 4, holding=[nan, inf]).clamp(const(4), const(3, 1))",
    "torch.frexp(const(3, 4))",
    "torch.complex(const(3, 1), const(4)).conj() * 2",
    "aten._conj_physical(torch.complex(const(3), const(3)))",
    "torch.polar(const(3, 1), const(4))",
    "aten._neg_view(const(3, 4))",
    "F.prelu(x(2, 3, 4), x(3))",
    "F.prelu(x(2, 3), x(1))",
    "F.elu(x(3, 4)), F.leaky_relu(x(3, 4)), F.softplus(x(3, 4)), F.silu(x(3, 4)), F.gelu(x(3, 4))",
    "F.hardsigmoid(x(3, 4)), F.hardswish(x(3, 4)), F.hardtanh(x(3, 4)), F.mish(x(3, 4))",
    "F.hardshrink(x(3, 4)), F.softshrink(x(3, 4))",
    "aten.native_dropout_backward(const(3, 4), flags(3, 4), 2.0)",
    "x(3, 4).clone().copy_(x(4, dtype=torch.float32))",
    "aten.copy(const(3, 4), ids(9, 3, 1))",
    "(torch._foreach_lerp_(ema := [const(3).clone(), const(2).clone()], [const(3), const(2)], 0.1), ema)[1]",
    "torch._foreach_mul([x(3), x(2)], [2.0, 3.0]) + torch._foreach_norm([const(3)])",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
