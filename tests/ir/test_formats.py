"""Convolutions and batch norm run in the user's memory format, and on cuDNN where there is one."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopar as ap
from autopar.rank import kernels
from autopar.rank.kernels import fused
from tests.support import EXACT, assert_matches_one_device, parallelized, randn

aten, LAST = torch.ops.aten, torch.channels_last
_WATCHED = {aten.convolution.default, aten.convolution_backward.default}
_WATCHED |= {aten.native_batch_norm.default, aten.native_batch_norm_backward.default}


class Formats(TorchDispatchMode):
    """For each watched op, whether its images and filters were channels-last. Also counts copies of images."""

    def __init__(self):
        super().__init__()
        self.seen, self.copied = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        images = [x for x in args if torch.is_tensor(x) and x.ndim == 4]
        if op in _WATCHED:
            self.seen |= {(op, x.is_contiguous(memory_format=LAST)) for x in images}
        self.copied += op is aten.clone.default and any(x.shape[-1] == 6 for x in images)
        return op(*args, **(kwargs or {}))


def network():
    first = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*first, nn.Conv2d(4, 6, 1), nn.ReLU(), nn.Conv2d(6, 2, 3, padding=1, bias=False))


def loss(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize(("weights", "inputs"), [(True, True), (True, False), (False, True), (False, False)])
def test_the_format_holds_forward_and_backward(weights, inputs, precision):
    model = network().to(memory_format=LAST) if weights else network()
    program = parallelized(model, loss, ap.Mesh(dp=1), precision=precision)
    for rows in (2, 3):  # The second trace finds the weights released.
        x = torch.randn(rows, 3, 6, 6).contiguous(memory_format=LAST if inputs else torch.contiguous_format)
        program.value_and_grad(x)
        with Formats() as formats:
            program.value_and_grad(x)
        if weights or inputs:
            assert formats.seen == {(op, True) for op in _WATCHED}
            assert formats.copied <= 3  # The batch to and fro, and the gradient of the loss.
        else:
            assert {(op, False) for op in _WATCHED} <= formats.seen and not formats.copied
    program.gather()
    assert model[0].weight.is_contiguous(memory_format=LAST) == weights


@pytest.mark.parametrize(
    ("mesh", "specs", "strategy"),
    [
        (ap.Mesh(dp=2, tp=2), {"3.weight": ("tp", None, None, None)}, {"zero": 3}),
        (ap.Mesh(pp=2), None, {"microbatches": 2}),
    ],
    ids=["cut", "pipeline"],
)
def test_the_format_survives_collectives(mesh, specs, strategy):
    model, x = network().double().to(memory_format=LAST), randn(4, 3, 6, 6).contiguous(memory_format=LAST)
    model.train("pp" not in mesh.names)
    program = assert_matches_one_device(model, loss, [(x,)], mesh, specs, strategy=ap.Strategy(**strategy))
    program.value_and_grad(x)
    with Formats() as formats:
        program.value_and_grad(x)
    assert {is_last for op, is_last in formats.seen if "convolution" in str(op)} == {True}


def test_batch_norm_gives_cudnn_what_its_schema_asks_for(monkeypatch):
    class Cudnn(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is not aten.cudnn_batch_norm_backward.default:
                return op(*args, **(kwargs or {}))
            formats.append(args[1].is_contiguous(memory_format=LAST))
            return torch._decomp.decomposition_table[op](*args)

    formats, grad, weight, bias = [], randn(2, 3, 4, 4), randn(3), randn(3)
    x = randn(2, 3, 4, 4).contiguous(memory_format=LAST)
    forward = x, weight, bias, None, None, True, 0.0, 1e-5
    out, *saved = fused.best_batch_norm(*forward)
    torch.testing.assert_close((out, *saved), aten.native_batch_norm(*forward), **EXACT)
    backward = grad, x, weight, None, None, *saved, True, 1e-5, [True] * 3
    monkeypatch.setattr(fused, "suits_cudnn_backward", lambda *_: True)
    with Cudnn():
        made = kernels.batch_norm_backward(*backward)
    torch.testing.assert_close(made, aten.native_batch_norm_backward(*backward), **EXACT)
    assert formats == [True]


def test_emitted_code_asks_for_the_best_batch_norm():
    code = parallelized(network(), loss, ap.Mesh(dp=1), inputs=(torch.randn(2, 3, 6, 6),)).graph(0).code
    assert " = batch_norm(" in code and " = batch_norm_backward(" in code and "aten.native_batch_norm" not in code
