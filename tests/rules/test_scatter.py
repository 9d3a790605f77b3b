import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from tests.rules.harness import assert_promises_hold
from tests.support import Tensors, assert_matches_one_device, collective_counts, randn

SAMPLES = [
    "x(3, 5).gather(-1, ids(5, 3, 2))",
    "x(3, 5, holding=[nan, inf]).gather(0, ids(3, 1, 5))",
    "const(3, 5).gather(1, ids(5, 2, 4)), flags(4).gather(0, ids(4, 3))",
    "x(3, 5).index_select(-1, ids(5, 4)), x(3).index_select(0, ids(3))",
    "x(3, 5).index_add(0, ids(3, 4, dtype=torch.int32), x(4, 5), alpha=2)",
    "x(3, 5).scatter(1, ids(5, 3, 1), x(3, 1)), const(4).scatter(0, ids(4, 6), const(6))",
    "x(3, 5).scatter(-1, ids(5, 3, 2), 1.5), flags(4).scatter(0, ids(4, 2), True)",
    "x(3, 4).index_copy(1, torch.tensor([3, 0]), x(3, 2))",
    "x(3, 4).index_fill(1, ids(4, 2) - 4, 2), const(3).index_fill(0, ids(3), const())",
    "x(3, 4).scatter_reduce(1, ids(4, 3, 2), x(3, 2), 'amax', include_self=False)",
    "const(3, 4).index_reduce(1, ids(4, 2), const(3, 2), 'mean')",
    "const(3, 4).scatter(1, ids(4, 3, 2), const(3, 2), reduce='add')",
    "const(3, 4).scatter(1, ids(4, 3, 2), 2.0, reduce='multiply')",
    "F.one_hot(ids(4, 3), 4)",
    "x(3, 4, 3).scatter_add(1, ids(4, 2, 3, 2), x(2, 3, 2)), x(3, 4).scatter(1, ids(4, 2, 2), 0.5)",
    "const(3, 4).scatter(0, ids(3, 1, 2), const(2, 4)), const(3, 4).scatter(0, ids(3, 2, 2), 2.0, reduce='add')",
    "const(3, 4).scatter(1, ids(4, 2, 2), const(3, 3), reduce='multiply')",
    "x(3, 4).scatter_reduce(1, ids(4, 2, 3), x(2, 3), 'mean', include_self=False)",
    "x(3, 4).gather(1, ids(4, 2, 3)), x(3, 4).gather(0, ids(3, 0))",
    "x(3, 4).take(ids(24, 2, 3) - 12), x(3, 2).put(ids(6, 4), x(2, 2), True), x(3).put(torch.tensor([-1]), x(1))",
    "x(2, 3, 2).masked_scatter(flags(2, 3, 1), x(7, 2)), x().masked_scatter(flags(), x(2))",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)


WEIGHT = torch.linspace(1, 2, 7, dtype=torch.float64)
LOSSES = {
    "gather": lambda scores, y: scores.log_softmax(-1).gather(-1, y.unsqueeze(-1)),
    "max": lambda scores, y: scores.max(-1).values * (scores.argmax(-1) == y) - scores.logsumexp(-1),
    "weighted": lambda scores, y: F.cross_entropy(scores.flatten(0, 1), y.flatten(), WEIGHT, ignore_index=2),
    "smoothed": lambda scores, y: F.cross_entropy(scores.mT, y, ignore_index=2, label_smoothing=0.1),
    "both": lambda scores, y: F.cross_entropy(scores.mT, y, WEIGHT, ignore_index=2, label_smoothing=0.1),
    "unreduced": lambda scores, y: F.cross_entropy(scores.mT, y, WEIGHT, reduction="none", label_smoothing=0.1),
    "soft": lambda scores, y: F.cross_entropy(scores.mT, F.one_hot(y, 7).mT.double(), WEIGHT, label_smoothing=0.1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_logits_cut_on_the_vocabulary_are_never_gathered(name):
    def loss(model, ids):
        return LOSSES[name](F.embedding(ids, model.table) @ model.table.t(), ids).sum()

    batches = [(torch.tensor([[0, 2, 6], [3, 3, 5]]),)]
    program = assert_matches_one_device(
        Tensors(table=randn(7, 4)), loss, batches, ap.Mesh(tp=2), {"table": ("tp", None)}
    )
    assert collective_counts(program, "tp").keys() == {"all_reduce"}
