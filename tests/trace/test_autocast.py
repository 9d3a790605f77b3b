"""A plan for a GPU that the machine lacks is traced on the CPU, and still has the GPU's dtypes."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from autopar.trace.batch import Batch
from autopar.trace.params import Params
from autopar.trace.step import trace_step
from autopar.trace.traced import Options
from tests.models.zoo import ZOO
from tests.support import Tensors

BF16, F32 = torch.bfloat16, torch.float32
OPS = {
    "layer_norm": (lambda y, w: F.layer_norm(y, [4], w[0], w[0]), BF16, F32),
    "softmax": (lambda y, w: y.softmax(-1), BF16, F32),
    "pow": (lambda y, w: y**3, BF16, F32),
    "sum": (lambda y, w: y.sum(0), BF16, F32),
    "sum as asked": (lambda y, w: y.sum(0, dtype=torch.float16), torch.float16, torch.float16),
    "mv": (lambda y, w: torch.mv(w, w[0]), F32, BF16),
    "integers": (lambda y, w: y.long().cumsum(0), torch.int64, torch.int64),
    "neither": (lambda y, w: y.relu(), BF16, BF16),
}


def result_dtypes(model, function, batch, device):
    def loss(*batch):
        return function(model, *batch)

    options = Options(torch.device("cpu"), precision=BF16, planned_device=torch.device(device))
    traced = trace_step(loss, Params(model, loss), Batch(inspect.signature(loss), batch, {}), options, "train")
    return [value.meta["val"].dtype for value in traced.graph.outputs[0]]


@pytest.mark.parametrize(("op", "on_cpu", "on_cuda"), OPS.values(), ids=OPS)
def test_each_device_has_its_own_lists(op, on_cpu, on_cuda):
    def loss(model, x):
        made = op(x @ model.w, model.w)
        return (made * model.w).mean(), made

    given = Tensors(w=torch.randn(4, 4)), loss, (torch.randn(4, 4),)
    assert [result_dtypes(*given, device)[1] for device in ("cuda", "cpu")] == [on_cuda, on_cpu]


@pytest.mark.parametrize(
    "name", ["GPT-2", "U-Net", *(pytest.param(n, marks=pytest.mark.long, id=f"{n} too") for n in ZOO)]
)
def test_a_model_traces(name):
    family = ZOO[name]
    batch = tuple(x.float() if x.is_floating_point() else x for x in family.batch())
    assert result_dtypes(family.make(1).float(), family.loss, batch, "cuda") == [F32]
