import pytest
import torch
from torch._decomp import decomposition_table

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 4).softmax(-1)",
    "x(3, 4, 2).softmax(1)",
    "x(3, 4).log_softmax(0)",
    "x().softmax(0), x().log_softmax(-1)",
    "x(3, 1).softmax(1)",
    "x(3, 0).softmax(1), x(3, 0).log_softmax(1), x(0, 3).softmax(1)",
    "(x(3, 4) * 1000).log_softmax(1)",
    "x(4, 2, holding=[-inf, -inf, -inf, 0, inf, 0]).softmax(1)",
    "x(4, 2, holding=[-inf, -inf, -inf, 0, nan, 0]).log_softmax(1)",
    "x(3, 4, dtype=torch.bfloat16).softmax(1), x(3, 4, dtype=torch.float16).log_softmax(1)",
    "aten._safe_softmax(x(4, 2, holding=[-inf, -inf, -inf, 0, nan, -inf]), 1)",
    "aten._safe_softmax(const(3, 4, dtype=torch.float32), 0, torch.float64)",
    "F.layer_norm(x(2, 3, 4), [4], x(4), x(4))",
    "F.layer_norm(x(2, 3, 4), [3, 4], x(3, 4), eps=0.1)",
    "F.layer_norm(x(3, 4), [4], None, x(4))",
    "F.layer_norm(x(3, 4), [4])",
    "F.layer_norm(const(3, 4), [4], x(4), x(4))",
    "F.layer_norm(x(4), [4], x(4), x(4))",
    "F.layer_norm(x(3, 1, 4), [1, 4], x(1, 4), x(1, 4))",
    "F.layer_norm(x(0, 4), [4], x(4), x(4))",
    "F.layer_norm(x(3, 0), [0], x(0), x(0))",
    "F.layer_norm(x(3, 8, dtype=torch.bfloat16), [8], x(8, dtype=torch.float32), x(8, dtype=torch.float32))",
    "F.rms_norm(x(3, 4), [4], x(4))",
    "torch._weight_norm(x(3, 4), x(3, 1), 0), torch._weight_norm(x(2, 3, 4), x(1, 1, 4), 2)",
]
# A GPU has kernels for these two ops, and so its trace records them.
_kernels = torch.library.Library("aten", "IMPL", "CPU")
_kernels.impl("_fused_rms_norm_backward", decomposition_table[torch.ops.aten._fused_rms_norm_backward.default])
_FUSED_RMS_NORM = "(lambda below, *given: aten._fused_rms_norm(*given))(torch._C._AutoDispatchBelowAutograd(), {})"
SAMPLES += [
    _FUSED_RMS_NORM.format("const(3, 4), [4], const(4), 0.1"),
    _FUSED_RMS_NORM.format("const(2, 3, 2), [3, 2], None, None"),
    "(lambda g, v, w: aten._fused_rms_norm_backward(g, v, [4], (v * v).mean(1, True).rsqrt(), w, [True, True]) "
    "if tracing else torch.func.vjp(lambda v, w: F.rms_norm(v, [4], w, 0), v, w)[1](g))"
    "(const(3, 4), const(3, 4), const(4))",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
