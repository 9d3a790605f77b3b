"""Each rank's code on fake CUDA tensors: mixed devices, waits and bad arguments of a kernel all raise."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import autopar as ap
from autopar.rank import collectives
from autopar.rank.kernels import fused
from autopar.rank.layouts import local_shape
from autopar.rank.update.scaling import Scaling
from autopar.runtime.executors import RankComm
from autopar.runtime.inductor import as_it_runs, backend
from tests.models.families import GPT2_SPECS, LLAMA_SPECS, gpt2, llama, text_batch, text_loss
from tests.support import parallelized

CUDA = torch.device("cuda", 0)
DONE = SimpleNamespace(wait=lambda: None)


class OnTheDevice(TorchDispatchMode):
    """Fake tensors refuse `.item()` and mixed devices by themselves, but not a copy between the host and the device."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        made = op(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, made)) if isinstance(each, torch.Tensor)]
        if op.__name__.partition(".")[0] in ("_to_copy", "copy_", "lift_fresh"):
            assert len({each.device.type for each in tensors}) == 1, f"{op} copies between the host and the device"
        self.names.add(op.__name__.partition(".")[0])
        return made


class Transport:
    """Holds the calls to what NCCL takes."""

    def buffer(self, group, numel, dtype):
        return torch.empty(numel, dtype=dtype, device=CUDA)

    def takes_pieces(self, group):
        return False

    def __getattr__(self, name):
        def start(group, *args):
            assert all(x.is_cuda and x.ndim == 1 and x.is_contiguous() for x in args if isinstance(x, torch.Tensor))
            return DONE

        return start


class Optimizer:
    def step(self, updates, squared_norm):
        assert all(
            p.is_cuda and (p.shape, p.dtype, p.device) == (g.shape, g.dtype, g.device) for p, g in updates.values()
        )
        Scaling(1.0, None).apply([grad for _, grad in updates.values()], squared_norm)


def on_device(program):
    constants = {name: torch.empty_like(x, device=CUDA) for name, x in program.constants.items()}
    return replace(program, constants=constants, pieces={name: on_device(p) for name, p in program.pieces.items()})


def run_every_rank(model, loss, batch, mesh, specs=None, precision="bf16", **strategy):
    """Returns the names of the ops that ran."""
    options = {"optimizer": torch.optim.AdamW(model.float().parameters()), "clip_norm": 1.0, "precision": precision}
    options |= {"strategy": ap.Strategy(**strategy), "device": "cuda", "backend": "local", "inputs": batch}
    (plan,) = parallelized(model, loss, mesh, specs, **options)._engine.inspected[0].plans.values()
    graph, watch = plan.graph, OnTheDevice()
    for rank in range(mesh.size):
        program, comm = plan.rank(rank), RankComm(mesh, rank, Transport(), CUDA)
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            task, inputs = as_it_runs(on_device(program), graph).task, []
            for node in map(graph.placeholders.__getitem__, program.inputs):
                shape = local_shape(node.meta["val"].shape, graph.stored(node), comm.coordinates)
                inputs.append(torch.empty(shape, dtype=node.meta["val"].dtype, device=CUDA))
            with watch, pytest.raises(StopIteration) as stop:
                running = task(comm, Optimizer(), *inputs, *map(comm.bucket, program.buckets))
                started = next(running)
                while True:
                    started = running.send(collectives.wait(started))
        assert all(result.is_cuda for result in stop.value.value[0])
    return watch.names


@pytest.fixture(autouse=True)
def as_on_an_h100(monkeypatch):
    def choice(q, k, mask, causal):
        return SDPBackend.CUDNN_ATTENTION if q.itemsize == 2 else SDPBackend.EFFICIENT_ATTENTION

    def uncompiled(function, like):
        return lambda inputs: function(*inputs)

    monkeypatch.setattr(fused, "attention_backend", choice)
    monkeypatch.setattr(backend, "compile_function", uncompiled)


def unmasked(model, ids, mask, labels):
    return model(input_ids=ids, labels=labels, use_cache=False).loss


STRATEGIES = {
    "dp": ({"dp": 2}, {}),
    "tp": ({"tp": 2}, {"recompute": "cheap"}),
    "zero 1": ({"dp": 2, "tp": 2}, {"zero": 1}),
    "zero 2": ({"dp": 3}, {"zero": 2, "microbatches": 2}),
    "zero 3": ({"dp": 4}, {"zero": 3, "zero_group": 2, "recompute": "*.layers.*"}),
    "pipeline": ({"pp": 2, "tp": 2}, {"microbatches": 2, "schedule": "zero_bubble"}),
}


@pytest.mark.parametrize("inductor", [False, True])
@pytest.mark.parametrize("name", STRATEGIES)
def test_llama(name, inductor):
    sizes, strategy = STRATEGIES[name]
    specs = LLAMA_SPECS | {"lm_head.weight": ("tp", None), "*.embed_tokens.weight": ("tp", None)}
    given = llama(), unmasked, text_batch(6, 16), ap.Mesh(**sizes), specs if "tp" in sizes else None
    names = run_every_rank(*given, inductor=inductor, **strategy)
    assert "_scaled_dot_product_cudnn_attention_backward" in names and "bmm" not in names


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_mask_and_dropout(precision):
    model = gpt2(dropout=0.1, attn_pdrop=0.0)
    names = run_every_rank(model, text_loss, text_batch(), ap.Mesh(dp=2, tp=2), GPT2_SPECS, precision, inductor=True)
    assert any(name.startswith("_scaled_dot_product") and name.endswith("backward") for name in names)


def test_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3))
    batch = torch.randn(4, 3, 8, 8), torch.zeros(4, 1, 1, dtype=torch.int64)
    model = model.to(memory_format=torch.channels_last)
    assert "convolution_backward" in run_every_rank(
        model, lambda m, x, y: F.cross_entropy(m(x), y), batch, ap.Mesh(dp=2)
    )


@pytest.mark.parametrize(
    "fault",
    [lambda x: x.sum().item(), lambda x: x + torch.ones(2), lambda x: torch.ones(2).to(CUDA), lambda x: x.cpu()],
)
def test_the_check_finds_what_it_is_for(fault):
    with FakeTensorMode(), pytest.raises((RuntimeError, AssertionError)), OnTheDevice():
        fault(torch.empty(2, device=CUDA))
