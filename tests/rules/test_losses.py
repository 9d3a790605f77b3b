import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from tests.rules.harness import assert_promises_hold
from tests.support import Tensors, assert_matches_one_device, collective_counts, parallelized, randn

SAMPLES = [
    "F.cross_entropy(x(5, 4), ids(4, 5))",
    "F.cross_entropy(x(5, 4), ids(4, 5, holding=[-100]), label_smoothing=0.1)",
    "F.nll_loss(x(4), ids(4), const(4), reduction='none')",
    "F.nll_loss(x(4), ids(4, holding=[2]), ignore_index=2, reduction='sum')",
    "F.nll_loss(x(4), ids(4))",
    "F.nll_loss(x(4), ids(4), const(4))",
    "F.nll_loss(x(1, 4), ids(4, 1), reduction='none')",
    "F.nll_loss(x(3, 1), ids(1, 3), const(1))",
    "F.nll_loss(x(0, 4), ids(4, 0))",
    "F.nll_loss(x(3, 4), ids(1, 3), ignore_index=0)",
    "F.nll_loss(x(3, 4, holding=[nan, -inf]), ids(4, 3, holding=[-100]), const(4, holding=[inf]))",
    "F.nll_loss(x(3, 4, holding=[-inf, 0, -inf]), ids(4, 3, holding=[1]))",
    "F.nll_loss(x(5, 4, dtype=torch.bfloat16), ids(4, 5, holding=[-100]))",
    "F.nll_loss(x(4, dtype=torch.bfloat16), ids(4))",
    "F.nll_loss(x(2, 4, 3), ids(4, 2, 3))",
    "own.ctc(const(5, 3, 4).log_softmax(2), ids(3, 3, 2) + 1, ids(2, 3) + 4, ids(3, 3), 0, True)",
    "own.ctc(const(4, 2, 3).log_softmax(2), ids(2, 3) + 1, ids(1, 2) + 4, torch.tensor([2, 1]), 0, False)",
]
SAMPLES += [
    f"F.nll_loss({inputs}, {weight}, ignore_index=1, reduction='{reduction}')"
    for inputs in ("x(5, 4), ids(4, 5, holding=[1, 0])", "x(2, 4, 3, 2), ids(4, 2, 3, 2, holding=[1])")
    for weight in ("None", "const(4)")
    for reduction in ("none", "mean", "sum")
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)


@pytest.mark.parametrize("target", [4, -1])
@pytest.mark.parametrize("spec", [(None, "tp"), ("tp", None)])
def test_a_target_out_of_range_fails_as_on_one_device(target, spec):
    model = Tensors(scores=randn(2, 4))
    program = parallelized(model, lambda m, y: F.cross_entropy(m.scores, y), ap.Mesh(tp=2), {"scores": spec})
    program.value_and_grad(torch.tensor([0, 3]))
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        program.value_and_grad(torch.tensor([0, target]))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_ctc_with_lengths_in_the_batch_stays_cut(reduction):
    def loss(model, x, *labels):
        return F.ctc_loss((x @ model.w).log_softmax(2).transpose(0, 1), *labels, 0, reduction, True).sum()

    targets = torch.tensor([[1, 2, 2], [3, 1, 0], [2, 0, 0]])
    lengths = [([5, 4, 2], [3, 2, 1]), ([2, 5, 5], [3, 1, 0])]  # Two frames cannot hold three labels.
    batches = [(randn(3, 5, 2), targets, *map(torch.tensor, pair)) for pair in lengths]
    program = assert_matches_one_device(Tensors(w=randn(2, 4)), loss, batches, ap.Mesh(dp=2))
    assert collective_counts(program, "dp").keys() == {"all_reduce"}
