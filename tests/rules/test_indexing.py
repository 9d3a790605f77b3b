import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from tests.rules.harness import assert_promises_hold
from tests.support import Tensors, parallelized, randn

SAMPLES = [
    "F.embedding(ids(5, 2, 3), x(5, 4))",
    "F.embedding(ids(5), x(5, 4))",
    "F.embedding(ids(5, 0), x(5, 4))",
    "F.embedding(ids(1, 3), x(1, 4))",
    "F.embedding(ids(5, 4, dtype=torch.int32), x(5, 1))",
    "F.embedding(ids(5, 2, 3, holding=[4, 4]), x(5, 4), padding_idx=-1)",
    "F.embedding(ids(3, 2, 4), x(5, 4), padding_idx=1, scale_grad_by_freq=True)",
    "F.embedding(ids(1, 3) + 1, x(5, 2, holding=[nan, inf]))",
    "x(5, 4)[ids(5, 2, 3)]",
    "x(3, 5)[:, ids(5, 4) - 5]",
    "x(3, 5)[ids(3, 1)]",
    "x(3, 4, 5)[ids(3, 2, 1), :, ids(5, 3)]",
    "x(2, 3, 4, 2)[:, ids(3, 5), ids(4, 5)]",
    "x(2, 3, 2, 4)[:, ids(3, 5), :, ids(4, 1)]",
    "x(4, 5)[torch.arange(4), ids(5, 4)]",
    "x(4, 5)[torch.arange(4)[:, None], ids(5, 4, 3)]",
    "x(4, 5)[torch.arange(4)[:, None, None], torch.arange(5)]",
    "x(4, 4)[torch.arange(4), torch.arange(4)]",
    "x(4, 3, 5)[torch.arange(4), :, ids(5, 2, 1)]",
    "x(2, 4, 5)[:, torch.arange(4), ids(5, 4)]",
    "x(1, 5)[torch.arange(1), ids(5, 4)]",
    "x(1, 5)[torch.arange(1)[:, None], ids(5, 4, 3)]",
    "x(5, 4).index_put((torch.tensor([3, 0]),), x(4))",
    "x(5, 4).index_put((ids(5, 6),), x(6, 1), accumulate=True)",
    "x(5, 4).index_put((ids(5, 6),), x(), accumulate=True)",
    "x(4, 5).index_put((torch.arange(4), ids(5, 4)), x(4))",
    "x(4, 5, 2).index_put((torch.arange(4), ids(5, 3, 1)), x(2), accumulate=True)",
    "own.random_bits(ids(99), 3, [torch.arange(3), torch.arange(2), torch.arange(4)])",
    "own.row_hashes(ids(99), 3, [torch.arange(3), torch.arange(2)]), own.column_hashes(ids(99), 3, torch.arange(4))",
    "own.random_bits(ids(99), 3, [torch.arange(1), torch.arange(4)]), own.random_bits(ids(99), 3, [])",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)


@pytest.mark.parametrize("row", [4, -1])
def test_an_id_out_of_range_fails_as_on_one_device(row):
    model = Tensors(table=randn(4, 2))
    program = parallelized(model, lambda m, i: F.embedding(i, m.table).sum(), ap.Mesh(tp=2), {"table": ("tp", None)})
    program.value_and_grad(torch.tensor([0, 3]))
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        program.value_and_grad(torch.tensor([0, row]))
