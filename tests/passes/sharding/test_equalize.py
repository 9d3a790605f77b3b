"""With kernels that round differently on each rank, as on GPUs, every copy of a tensor still has the same bits."""

import random
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.layout.layout import held_indices
from autopar.passes.sharding import equalize
from autopar.runtime.executors import Executor
from autopar.runtime.state.sharded_state import sharded_state
from autopar.runtime.transports import memory
from autopar.torch_private import TorchDispatchMode
from tests import random_programs
from tests.support import assert_matches_one_device, collective_counts, parallelized, randn, sgd

NOISY = ("mm", "addmm", "sum", "mean", "index_add", "embedding", "native_", "_log_softmax", "nll_loss")
TP = {"blocks.*.1.weight": ("tp", None)}


class Noise(TorchDispatchMode):
    """Every op that adds floats up is off in its last bits, in another way at each call."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.__name__.startswith(NOISY):
            for each in result if isinstance(result, tuple) else [result]:
                if each is not None and each.is_floating_point():
                    each.mul_(1 + 1e-13 * random.random())
        return result


@pytest.fixture
def returned(monkeypatch):
    """Makes ranks noisy, and lets each group add in an order of its own. Gives what each run returns, by rank."""
    run, all_reduce, runs = Executor.run, memory._all_reduce, []
    random.seed(0)

    def noisy_run(self, tasks):
        with Noise():
            runs.append(run(self, tasks))
        return runs[-1]

    monkeypatch.setattr(Executor, "run", noisy_run)
    monkeypatch.setattr(memory, "_all_reduce", lambda each, ops: all_reduce(random.sample(each, len(each)), ops))
    return runs


@pytest.fixture
def as_on_gpus(monkeypatch):
    monkeypatch.setattr(equalize, "kernels_may_differ", lambda graph: True)


class Model(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.tokens = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(
            nn.Sequential(norm(6), nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6)) for _ in range(2)
        )
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.unseen = nn.Parameter(torch.randn(4, 4))
        self.double()

    def forward(self, x):
        h = self.tokens(x)
        for block in self.blocks:
            h = h + block(h)
        return h @ self.tokens.weight.T * self.scale


def loss(model, x, y):
    logits = model(x)
    return F.cross_entropy(logits, y) + (model.unseen @ model.unseen).square().mean(), logits


def batches():
    return [(torch.randint(11, (12,)), torch.randint(11, (12,))) for _ in range(3)]


def unequal_after_training(model, mesh, specs, returned, **options):
    """The names of the tensors whose copies differ."""
    program = parallelized(model, loss, mesh, specs, optimizer=sgd(model.parameters()), **options)
    copies = defaultdict(set)
    for step, batch in enumerate(batches()):
        program.step(*batch)
        for results, _, _ in returned[-1]:
            copies["results", step].add(tuple(each.numpy().tobytes() for each in results))
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        held = sharded_state(tensor).sharded(None)
        for comm, shard in zip(held.executor.comms, held.shards):
            copies[name, repr(held_indices(held.shape, held.layout, comm.coordinates))].add(shard.numpy().tobytes())
    return {name for (name, _), values in copies.items() if len(values) > 1}


CASES = {
    "tp": (ap.Mesh(tp=3), TP, {}),
    "dp": (ap.Mesh(dp=3), {}, {}),
    "dp and tp": (ap.Mesh(dp=3, tp=2), TP, {}),
    "an idle axis": (ap.Mesh(tp=2, idle=2), TP, {}),
    "zero 1": (ap.Mesh(dp=3, tp=2), TP, {"zero": 1}),
    "zero 3": (ap.Mesh(dp=2, tp=2), TP, {"zero": 3}),
    "zero group": (ap.Mesh(dp=4), {}, {"zero": 2, "zero_group": 2}),
    "pipeline": (ap.Mesh(pp=2, tp=2), TP, {"microbatches": 3}),
    "pipeline and dp": (ap.Mesh(pp=2, dp=3), {}, {"microbatches": 2, "schedule": "zero_bubble", "zero": 1}),
    "independent": (ap.Mesh(tp=2), TP, {"microbatches": 2, "independent_microbatches": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_copies_stay_equal(case, returned, as_on_gpus):
    mesh, specs, strategy = CASES[case]
    model = Model(nn.LayerNorm if "pipeline" in case else nn.BatchNorm1d)
    options = {"strategy": ap.Strategy(**strategy), "clip_norm": 0.1}
    if case != "independent":
        assert_matches_one_device(model, loss, batches()[:1], mesh, specs, **options)
    assert unequal_after_training(model, mesh, specs, returned, **options) == set()


def test_without_the_pass_they_drift(returned):
    unequal = unequal_after_training(Model(nn.BatchNorm1d), ap.Mesh(tp=2), TP, returned)
    assert {"results", "tokens.weight", "scale", "blocks.0.0.running_var"} <= unequal


def test_it_is_on_with_inductor_and_adds_nothing_to_what_collectives_have_made_equal():
    def gathers(mesh, specs, **strategy):
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 6), nn.LayerNorm(6)).double()
        options = {"optimizer": sgd(model.parameters()), "inputs": [randn(8, 6)]}
        program = parallelized(
            model, lambda model, x: model(x).square().mean(), mesh, specs, strategy=ap.Strategy(**strategy), **options
        )
        return collective_counts(program, mesh.names[0])["all_gather"]

    columns = {"0.weight": ("tp", None)}
    assert gathers(ap.Mesh(dp=4), {}, inductor=True) == gathers(ap.Mesh(dp=4), {}) == 0
    assert gathers(ap.Mesh(tp=2), columns) == 0
    assert gathers(ap.Mesh(tp=2), columns, inductor=True) == 2  # One bucket of gradients, and the loss.


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, as_on_gpus):
    random_programs.check(seed)
