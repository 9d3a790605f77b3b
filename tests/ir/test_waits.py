import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import autopar as ap
from autopar.ir.waits import reads_device
from autopar.rank import kernels
from tests.support import Tensors, parallelized, randn

READS = {
    "poisson draws": lambda y: y * torch.poisson(y.detach().abs()),
    "log_normal draws": lambda y: y * torch.empty_like(y).log_normal_(),
    "ctc reads": lambda y: F.ctc_loss(y[:, None].log_softmax(2), torch.ones(1, 2).long(), [4], [2]),
    "linalg_check_errors reads": torch.linalg.inv,
    "index_put counts": lambda y: y.index_put((y[0] > 0, torch.tensor([0])), y[0, 0].detach()),
    "isin reads": lambda y: y * torch.isin(y.long(), torch.arange(99)),
    "histc reads": lambda y: y * y.detach().histc(4),
}


def reasons(function):
    program = parallelized(Tensors(w=randn(4, 4)), lambda m, x: function(x * m.w).sum(), ap.Mesh(dp=1))
    program.evaluate(torch.eye(4, dtype=torch.float64) + 1)
    return [reason for node in program.graph(0).graph.nodes if (reason := reads_device(node))]


@pytest.mark.parametrize("words", READS)
def test_a_call_that_needs_the_host_is_named(words):
    assert [reason[: len(words)] for reason in reasons(READS[words])] == [words]


def test_common_ops_need_no_host():
    def common(y):
        ids = y.argmax(1)
        y = F.dropout(F.embedding(ids, y) + y[ids], 0.1).masked_fill(y > 1, y.mean()).index_fill(0, ids, y.sum())
        return F.cross_entropy(y, ids) * torch.isin(ids, torch.tensor([1, 2]))

    assert reasons(common) == []


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        made = op(*args, **(kwargs or {}))
        assert all(x.is_meta for x in kernels.listed(made)), f"{op} makes a tensor on the host"
        return made


def test_own_kernels_leave_the_host_alone():
    """A meta tensor has no value to read."""
    x, ids, held, key = (torch.empty(shape, device="meta") for shape in ((3, 4), (3, 4), (4,), ()))
    ids, held, key = ids.long(), held.long(), key.long()
    with OnlyMeta():
        made = [
            kernels.lookup(x.t(), ids, held, 9),
            kernels.lookup_backward(x, ids[:, 0], held, 9),
            kernels.pick(x, 1, ids, held, 9),
            kernels.place(x, 1, ids, held, 9),
            kernels.overwrite(x, 1, ids, x, held, 9),
            kernels.index_along(x, [None, ids], [-2, 0, 2]),
            kernels.index_sum([3, 4], [None, ids], [-2, 0, 2], x),
            kernels.random_bits(key, 1, [held, held]),
        ]
    assert [each.shape[-1] for each in made] == [3] + [4] * 7
