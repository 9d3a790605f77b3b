"""What a trace records only on CUDA."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.ir.waits import reads_device
from tests.support import calls, parallelized


def ops_of(model, loss, batch, mesh, specs=None):
    program = parallelized(model, loss, mesh, specs, precision="bf16", device="cuda", backend="local", inputs=batch)
    module = program.graph(0)
    assert program.fallbacks() == [] and "'cpu'" not in module.code
    assert not any(map(reads_device, module.graph.nodes))
    return calls(module.graph.nodes)


def test_fused_kernels_stay_fused():
    def loss(model, x):
        y = F.dropout(model.lstm(model.norm(x))[0], 0.1)
        return model.cell(y[:, 0])[0].sum() + y.half().softmax(-1, dtype=torch.float32).square().sum()

    layers = {"norm": nn.RMSNorm(8), "lstm": nn.LSTM(8, 8, batch_first=True), "cell": nn.LSTMCell(8, 8, bias=False)}
    names = ops_of(nn.ModuleDict(layers), loss, (torch.randn(4, 3, 8),), ap.Mesh(dp=2))
    once = ["fused_rms_norm", "fused_rms_norm_backward", "recurrent", "recurrent_backward", "random_bits", "softmax"]
    assert [names.count(name) for name in (*once, "native_dropout_backward")] == [1] * len(once) + [2]


def test_every_family_has_rules_for_all_its_ops_and_never_waits():
    pytest.importorskip("peft")
    from tests.models.zoo import ZOO

    for family in ZOO.values():
        batch = tuple(x.float() if x.is_floating_point() else x for x in family.batch())
        assert "all_reduce" in ops_of(
            family.make(1).float().train(), family.loss, batch, ap.Mesh(dp=2, tp=2), family.specs
        )
