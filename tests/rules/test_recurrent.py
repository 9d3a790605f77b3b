import pytest
import torch

from tests.rules.harness import assert_promises_hold

# Torch learns these ops' shapes by running their CUDA kernels.
_shapes = torch.library.Library("aten", "IMPL", "Meta")
_shapes.impl("_thnn_fused_gru_cell", lambda i, h, state, *_: (state.clone(), state.repeat(1, 5)))
_shapes.impl(
    "_thnn_fused_gru_cell_backward",
    lambda g, *_: (g.repeat(1, 3), g.repeat(1, 3), g.clone(), g[0].repeat(3), g[0].repeat(3)),
)


def _cell(name, gates, state, fused_state):
    """The fused cell while tracing, and the CPU's cell to compare it with."""
    fused = f"aten._thnn_fused_{name}_cell(i @ wi.t(), h @ wh.t(), {fused_state}, bi, bh)[:-1]"
    inputs = f"x(3, 2), x(3, 2), x(3, 2), x({2 * gates}, 2), x({2 * gates}, 2), x({2 * gates}), x({2 * gates})"
    plain = f"torch.{name}_cell(i, {state}, wi, wh, bi, bh)"
    return f"(lambda i, h, c, wi, wh, bi, bh: {fused} if tracing else {plain})({inputs})"


SAMPLES = [_cell("lstm", 4, "(h, c)", "c"), _cell("gru", 3, "h", "h")]
SAMPLES += [
    "(lambda i, h, c: aten._thnn_fused_lstm_cell(i, h, c)[:-1] if tracing"
    " else torch.lstm_cell(i, (h[:, :2], c), torch.eye(8), torch.zeros(8, 2), h.mean(0), None))"
    "(x(3, 8), const(1, 8).expand(3, 8), x(3, 2))"
]
_LAYER = (
    "const(2, 3, 2), [const(3, 2) for _ in range({})], [const({n}, 2), const({n}, 2), const({n}), const({n})], {!r}"
)
SAMPLES += [
    f"own.recurrent({_LAYER.format(2, 'lstm', n=8)}, False)",
    f"own.recurrent_backward([const(2, 3, 2), const(3, 2)], None, {_LAYER.format(2, 'lstm', n=8)})",
    f"own.recurrent_backward([const(2, 3, 2)], const(2, 3, 2), {_LAYER.format(1, 'gru', n=6)})",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
