"""One rank of a job, run alone."""

from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import autopar as ap
from autopar.cli import one_rank
from autopar.cli.one_rank import OneRank, measure
from autopar.runtime.measuring import meter
from autopar.runtime.measuring.alone import CopyingTransport
from autopar.runtime.state.sharded_state import sharded_state
from examples.gpt import GPT, next_token_loss
from tests.gpu import mixtures

MEGATRON = {"*.q.weight": ("tp", None), "*.up.weight": ("tp", None), "tokens.weight": ("tp", None)}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(one_rank, "_MOST_STEPS", 1)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its scratch space is no part of the prediction.


def alone(mesh, rank, specs=None, device="meta", rows=8, **strategy):
    with torch.device(device):
        model, tokens = GPT(250, 64, 2, 32), torch.randint(250, (rows, 32))
    program = ap.parallelize(
        partial(next_token_loss, model),
        None,
        model,
        mesh=ap.Mesh(**mesh),
        specs=specs,
        strategy=ap.Strategy(**strategy),
        optimizer=torch.optim.AdamW(model.parameters()),
        device="cpu",
    )
    return OneRank(program._engine, program._engine.batch((tokens, tokens), {}), rank), model


@pytest.mark.parametrize(("ranks", "rank", "idle"), [(7, 3, ()), (2, 1, ()), (7, 0, (0, 1, 2, 3, 4)), (8, 7, ())])
def test_cut_experts_get_about_their_share_of_the_tokens_however_the_router_picks(ranks, rank, idle):
    with torch.device("meta"):
        model = torch.nn.ModuleList([mixtures.Layer(32, 16)])
    options = {"specs": {"*.up": ("dp", None, None)}, "optimizer": torch.optim.AdamW(model.parameters())}
    options["strategy"] = ap.Strategy(cluster=ap.Cluster(shared_memory=ranks != 7))
    program = ap.parallelize(
        partial(mixtures.loss, model), None, model, mesh=ap.Mesh(dp=ranks), device="cpu", **options
    )
    one = OneRank(program._engine, program._engine.batch(mixtures.batch(ranks, 512, 32, idle), {}), rank)
    assert measure(one).peak_bytes == pytest.approx(one.predicted().peak_bytes, rel=0.1)
    assert one.take_step().isfinite()


@pytest.mark.parametrize(
    ("mesh", "rank", "options"),
    [
        ({"dp": 64}, 63, {"zero": 3, "rows": 128}),
        ({"dp": 4}, 1, {"zero": 1, "device": "cpu", "cluster": ap.Cluster(shared_memory=True)}),
        ({"dp": 2, "tp": 2}, 3, {"specs": MEGATRON, "recompute": "blocks.*"}),
        ({"pp": 3}, 1, {"microbatches": 4, "schedule": "zero_bubble"}),
        ({"pp": 2, "dp": 2}, 3, {"microbatches": 2, "zero": 2}),
        ({"dp": 4}, 2, {"sync": ap.Decentralized(peers="shift_one")}),
        ({"dp": 4}, 3, {"zero": 3, "zero_group": 2, "recompute": "cheap"}),
        pytest.param({"dp": 2}, 1, {"inductor": True, "microbatches": 2}, marks=pytest.mark.long),
    ],
)
def test_a_rank_holds_its_own_shards_and_needs_what_was_predicted(mesh, rank, options):
    one, model = alone(mesh, rank, **options)
    measured = measure(one)
    assert measured.peak_bytes == pytest.approx(one.predicted().peak_bytes, rel=0.1)
    assert one.take_step().isfinite()
    for name, param in model.named_parameters():
        (shard,) = sharded_state(param).sharded(one.connected()).shards
        shape = ap.Program(one).local_shape(name, rank)
        assert shard.numel() == 0 if shape is None else shard.shape == shape
        assert shard.isfinite().all()


def test_no_whole_weight_is_ever_allocated():
    layer = torch.nn.Linear(1024, 1024, bias=False, device="meta")
    optimizer, specs = torch.optim.AdamW(layer.parameters()), {"weight": ("tp", None)}
    program = ap.parallelize(
        lambda x: layer(x).sum(), None, layer, mesh=ap.Mesh(tp=16), specs=specs, optimizer=optimizer, device="cpu"
    )
    one = OneRank(program._engine, program._engine.batch((torch.ones(2, 1024),), {}), 5)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        one.take_step()
    assert max(event.nbytes() for event in recorded.profiler.kineto_results.events()) == 1024 * 1024 * 4 // 16


def test_running_out_of_memory_is_an_error_that_names_the_rank(monkeypatch):
    def exhausted():
        raise torch.OutOfMemoryError("CUDA out of memory")

    one, _ = alone({"dp": 2}, 1)
    monkeypatch.setattr(one, "take_step", exhausted)
    with pytest.raises(ap.LaunchError, match=r"(?s)rank 1 does not fit.*ran out of memory"):
        measure(one)


def test_what_arrives_is_made_of_the_ranks_own_values():
    transport, group = CopyingTransport(1, torch.device("cpu"), False), (0, 1, 2)
    out = torch.full((8,), -1)
    transport.all_gather(group, out, torch.tensor([4, 5, 6]), [3, 3, 2])
    assert out.tolist() == [4, 5, 6, 4, 5, 6, 4, 5]
    out[3:6] = torch.tensor([7, 8, 9])
    transport.all_gather(group, out, out[3:6], [3, 3, 2])
    assert out.tolist() == [7, 8, 9, 7, 8, 9, 7, 8]
    transport.reduce_scatter(group, out[:2], torch.arange(5), [2, 2, 1], "sum")
    transport.recv(group, out[2:], 0)
    assert out.tolist() == [2, 3, 0, 0, 0, 0, 0, 0]


def test_on_a_gpu_the_host_waits_only_around_the_steps_and_the_peak_leaves_out_the_first(monkeypatch):
    calls, device = [], torch.device("cuda", 1)
    for owner, name in [(torch.accelerator, "synchronize"), (torch.cuda, "reset_peak_memory_stats")]:
        monkeypatch.setattr(owner, name, lambda given, name=name: calls.append((name, given)))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", {device: 77}.get)
    assert meter.peak_bytes(lambda: calls.append("first") or (lambda: calls.append("step")), device) == 77
    waits = ("synchronize", device)
    assert calls == ["first", ("reset_peak_memory_stats", device), waits, *["step"] * meter.WARM_UP_STEPS, waits]
