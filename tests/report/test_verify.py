import copy
import functools
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import autopar as ap
from tests.models.families import GPT2_SPECS, gpt2, text_batch, text_loss
from tests.support import Tensors, parallelized, sgd


def custom(name, function, rule):
    """An op with the identity as its gradient."""
    op = torch.library.custom_op(f"verified::{name}", function, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(function)
    op.register_autograd(lambda ctx, grad: grad)
    ap.register_rule(op, rule)
    return op


centre = custom("centre", lambda x: x - x.mean(1, keepdim=True), "b d -> b d")
slightly = custom("slightly", lambda x: x + 1e-3 * x.roll(1, 1), "b d -> b d")
fixed = custom("fixed", lambda x: x.reshape(-1, 6).clone().view(x.shape), "b d -> b d")


def program_with(op, mesh, spec=(None, "tp")):
    def loss(model, x):
        hidden = (x @ model.w).tanh()
        return op(hidden).square().mean()

    return parallelized(Tensors(w=torch.randn(4, 6)), loss, mesh, {"w": spec})


@pytest.mark.parametrize("op", [centre, slightly, fixed])
def test_a_wrong_rule_is_named_with_its_line(op):
    report = program_with(op, ap.Mesh(dp=2, tp=2)).verify(torch.randn(5, 4))
    assert not report
    assert op._name in report.op and report.op in str(report) and "d@tp" in str(report)
    path, line = report.source.rsplit(":", 1)
    assert os.path.samefile(path, __file__) and int(line) == program_with.__code__.co_firstlineno + 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_wrong_rule_is_not_taken_for_rounding_in_16_bits(dtype):
    model = Tensors(w=torch.randn(4, 16).to(dtype))
    program = parallelized(model, lambda m, x: centre(x @ m.w).sum(), ap.Mesh(tp=2), {"w": (None, "tp")})
    report = program.verify(torch.randn(8, 4).to(dtype))
    assert not report and centre._name in report.op


def test_the_same_rule_is_right_where_only_rows_are_cut():
    assert program_with(centre, ap.Mesh(dp=2), (None, None)).verify(torch.randn(5, 4))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rounding_and_dropout_are_no_fault(dtype):
    program = parallelized(gpt2(heads=3, dropout=0.1).to(dtype), text_loss, ap.Mesh(dp=2, tp=2), GPT2_SPECS)
    report = program.verify(*text_batch())
    assert report and "agrees" in str(report), report


def test_sums_that_cancel_are_no_fault():
    x = torch.randn(4096, 8) * 1e4
    program = parallelized(Tensors(w=torch.randn(8)), lambda m, x: (x * m.w).sum(), ap.Mesh(dp=3))
    assert program.verify(torch.cat([x, -x]))


def test_a_kernel_that_adds_in_16_bits_is_no_fault():
    model = nn.Sequential(nn.Embedding(5, 8), nn.LayerNorm(8)).bfloat16()
    program = parallelized(model, lambda m, ids: m(ids).sin().mean(), ap.Mesh(dp=4))
    report = program.verify(torch.randint(5, (1024,)))
    assert report, report


def test_verify_changes_nothing():
    def loss(model, x):
        model.calls += 1
        return F.dropout(model(x)).square().mean() + torch.randint(5, ()) + x.new_empty(3).exponential_().sum()

    def trained(verifying):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), torch.randn(5, 4)
        model.calls = 0
        program = parallelized(model, loss, ap.Mesh(dp=2), optimizer=sgd(model.parameters()))
        for _ in range(2):
            assert not verifying or program.verify(x)
            value = program.step(x)
        return value, program.state_dict(), model.calls, torch.get_rng_state()

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_state_that_no_trace_can_see_is_caught(request):
    def loss(model: nn.Module, x: Tensor):
        return model(x).sum() * sys.getrecursionlimit()  # C code keeps it.

    request.addfinalizer(functools.partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    program, x = parallelized(copy.deepcopy(nn.Linear(4, 2)), loss, ap.Mesh(dp=2)), torch.randn(4, 4)
    assert program.verify(x)
    sys.setrecursionlimit(2 * sys.getrecursionlimit())
    report = program.verify(x)
    assert not report and "result 0" in str(report)
