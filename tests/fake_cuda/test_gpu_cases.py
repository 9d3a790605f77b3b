"""The rows of `make test-gpu`, and NCCL's collectives, on fake CUDA tensors."""

import math
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import autopar as ap
from autopar.rank.transports.backends import NcclCollectives
from tests.fake_cuda.test_ranks import CUDA, OnTheDevice, as_on_an_h100, run_every_rank  # noqa: F401
from tests.gpu.cases import CASES, LSTM


# torch hands an LSTM straight to cuDNN, which needs a driver. A fake tensor has no counts to wait for.
@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if not (case.replays or case.waits or case.workload is LSTM)]
)
def test_every_case(name):
    case = CASES[name]
    workload, mesh = case.workload, ap.Mesh(dp=4 // math.prod(case.axes.values()), **case.axes)
    assert run_every_rank(
        workload.model(), workload.loss, workload.batch(), mesh, case.specs, case.precision, **case.strategy
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16, torch.bool])
@pytest.mark.parametrize("sizes", [[4, 4, 4], [5, 4, 0], [0, 9, 0]])
def test_no_collective_leaves_the_device(sizes, dtype):
    backend = mock.Mock(rank=lambda: 1, size=lambda: 3)
    channel = NcclCollectives(backend)
    with FakeTensorMode(), OnTheDevice():
        whole, part = (torch.empty(size, dtype=dtype, device=CUDA) for size in (sum(sizes), sizes[1]))
        channel.all_gather(whole, part, sizes).wait()
        for op in ("sum", "max"):
            channel.reduce_scatter(part, whole, sizes, op).wait()
            channel.all_reduce(whole, op).wait()
    assert len(backend.method_calls) == 5
