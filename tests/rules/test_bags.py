import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from tests.rules.harness import assert_promises_hold
from tests.support import Tensors, assert_matches_one_device, collective_counts, randn

SAMPLES = [
    "torch.embedding_renorm_(const(5, 3).clone(), ids(5, 2, 2), 1.0, 2.0)",
    "F.embedding_bag(ids(5, 2, 3), x(5, 4), mode='mean', padding_idx=0)",
    "F.embedding_bag(ids(5, 6), x(5, 4), torch.tensor([0, 2, 2]), mode='sum', per_sample_weights=x(6))",
    "F.embedding_bag(ids(5, 6), const(5, 4), torch.tensor([0, 2, 2, 6]), include_last_offset=True)",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda ids, table: F.embedding(ids, table, padding_idx=3, max_norm=1.0, scale_grad_by_freq=True),
        lambda ids, table: F.embedding_bag(ids, table, max_norm=1.0),
    ],
)
def test_a_table_cut_on_the_vocabulary_is_never_gathered(look_up):
    model, batches = Tensors(table=randn(7, 4)), [(torch.tensor([[0, 6, 6], [3, 3, 5]]),)]
    mesh, specs = ap.Mesh(dp=2, tp=2), {"table": ("tp", None)}
    program = assert_matches_one_device(model, lambda m, ids: look_up(ids, m.table).sin().sum(), batches, mesh, specs)
    assert collective_counts(program, "tp").keys() == {"all_reduce"}
