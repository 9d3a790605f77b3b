"""Recurrent layers as a GPU traces them, run on the CPU."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import autopar as ap
from autopar.ir import printer
from autopar.rank.kernels import recurrence
from autopar.trace import recurrent
from tests.support import assert_matches_one_device, calls, collective_counts, parallelized, randn

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(3, 4, 2, bias=False),
    "tanh": lambda: nn.RNN(3, 4, bidirectional=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", batch_first=True),
}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(recurrent, "FUSING_DEVICES", {"cpu"})


def loss(model, x):
    out, last = model(x if model.batch_first else x.transpose(0, 1))
    return out.sin().sum() + sum(each.square().sum() for each in last)


def layer_ops(program):
    return [name for name in calls(program.graph(0).graph.nodes) if name.startswith("recurrent")]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_op_when_the_batch_is_cut(name):
    model = LAYERS[name]().double()
    program = assert_matches_one_device(model, loss, [(randn(5, 6, 3),)], ap.Mesh(dp=2))
    count = model.num_layers * (1 + model.bidirectional)
    assert layer_ops(program) == ["recurrent"] * count + ["recurrent_backward"] * count
    assert set(collective_counts(program, "dp")) == {"all_reduce"}


def test_cut_weights_give_the_plan_of_single_steps(monkeypatch):
    model, batch, specs = nn.LSTM(3, 4).double(), (randn(4, 3, 3),), {"weight_*": ("tp", None)}
    program = assert_matches_one_device(model, loss, [batch], ap.Mesh(tp=2), specs)
    monkeypatch.setattr(recurrent, "FUSING_DEVICES", set())
    by_steps = parallelized(model, loss, ap.Mesh(tp=2), specs, inputs=batch)
    assert layer_ops(program) == [] and collective_counts(program, "tp") == collective_counts(by_steps, "tp")


def test_in_a_pipeline_with_zero():
    strategy = ap.Strategy(microbatches=2, zero=3)
    model = LAYERS["lstm"]().double()
    assert_matches_one_device(model, loss, [(randn(4, 3, 3),)], ap.Mesh(dp=2, pp=2), strategy=strategy)


@pytest.mark.parametrize(("wrap", "runs"), [(lambda f, x: f(x), [1, 0]), (checkpoint, [0, 1])], ids=["kept", "again"])
@pytest.mark.filterwarnings("ignore:torch.utils.checkpoint", "ignore:None of the inputs")
def test_backward_runs_forward_again_only_to_recompute(monkeypatch, wrap, runs):
    def counted(*args):
        seen[bool(phase)] += 1
        return run(*args)

    seen, phase, run, backward = [0, 0], [], recurrence.run_for_backward, recurrence.recurrent_backward
    monkeypatch.setattr(recurrence, "run_for_backward", counted)
    monkeypatch.setitem(printer._SCOPE, "recurrent_backward", lambda *args: phase.append(1) or backward(*args))
    program = parallelized(nn.GRU(3, 4), lambda m, x: wrap(lambda x: m(x)[0], x).sum(), ap.Mesh(dp=1))
    program.value_and_grad(torch.randn(2, 2, 3))
    assert seen == runs


def test_torch_gets_one_block_of_weights_in_cudnns_order_and_takes_its_vendor_kernel():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mkldnn_rnn_layer.default:
                blocks.append([(each.untyped_storage().size() // 4, each.storage_offset()) for each in args[1:5]])
            return op(*args, **(kwargs or {}))

    blocks, x = [], torch.randn(2, 2, 3)
    program = parallelized(nn.LSTM(3, 4), loss, ap.Mesh(dp=1), inputs=(x,))
    with Spy():
        program.value_and_grad(x)
    assert blocks == [[(144, 0), (144, 48), (144, 112), (144, 128)]] * torch.backends.mkldnn.is_available()


def test_a_gradient_penalty():
    def penalised(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(loss(model, x), x, create_graph=True)[0].square().sum()

    assert_matches_one_device(nn.GRU(3, 2).double(), penalised, [(randn(2, 2, 3),)], ap.Mesh(dp=2))


def test_dropout_between_layers_and_verify():
    torch.manual_seed(0)
    model, x = nn.LSTM(3, 4, 2, dropout=0.5).double(), randn(4, 3, 3)
    without = loss(model.eval(), x)
    program = parallelized(model.train(), loss, ap.Mesh(dp=2))
    assert program.evaluate(x) != without and program.verify(x)


def test_a_projection_is_traced_step_by_step():
    program = assert_matches_one_device(nn.LSTM(3, 4, proj_size=2).double(), loss, [(randn(2, 2, 3),)], ap.Mesh(dp=2))
    assert layer_ops(program) == []


def test_under_autocast():
    model, x = nn.GRU(3, 4), torch.randn(2, 3, 3)
    expected = loss(model, x)
    wanted = dict(zip(dict(model.named_parameters()), torch.autograd.grad(expected, [*model.parameters()])))
    value, gradients = parallelized(model, loss, ap.Mesh(dp=1), precision="bf16").value_and_grad(x)
    assert value.dtype == torch.bfloat16
    torch.testing.assert_close((value.float(), gradients), (expected, wanted), rtol=0.05, atol=0.05)
