from types import SimpleNamespace

import pytest
import torch

import autopar as ap
from autopar.ir.emitted import Collective
from autopar.ir.graph import ShardedGraph
from autopar.ir.reasons import GatherBucket, NeedsLayout
from autopar.ir.records import Origin
from autopar.report.fit import fit_of
from autopar.report.folding import collective_groups
from tests.models.families import LLAMA_SPECS, llama, text_batch, text_loss
from tests.support import Tensors, parallelized, sgd


def test_explain_folds_layers_and_fits_a_screen():
    model, mesh = llama(num_hidden_layers=6), ap.Mesh(dp=2, tp=2)
    lines = parallelized(model, text_loss, mesh, LLAMA_SPECS, inputs=text_batch(4, 8)).explain().splitlines()
    assert len(lines) <= 45 and max(map(len, lines)) <= 120

    def line_with(*words):
        (index,) = [index for index, line in enumerate(lines) if all(word in line for word in words)]
        return index

    line_with('Predicted on the cluster "H100"', "a step", "at peak")
    line_with("layers.*.self_attn.q_proj.weight x6", '("tp", None)', 'from "*.q_proj.weight"')
    line_with("layers.*.self_attn.o_proj.weight x6", '(None, "tp")', 'follows "*.q_proj.weight"')
    reduction = line_with("forward", "6 x all_reduce@tp", "4 KiB", "modeling_llama.py:", "mlp.down_proj")
    assert "partial sum" in lines[reduction + 1]


def test_a_name_does_not_make_a_collective_a_bucket():
    def record(module, reason):
        return Collective.of("all_gather", ("tp",), 8, Origin("model.py:1", module), reason)

    own = [record(name, NeedsLayout(f"{name} in one bucket", 0, whole=True)) for name in ("query", "key")]
    buckets = [record(name, GatherBucket(count, only_weights=True)) for count, name in [(2, "up"), (3, "down")]]
    reasons = [group.reason for group in collective_groups(own + buckets)]
    assert reasons == [own[0].reason, own[1].reason, "gathers weights, a bucket at a time"]


def explained(**strategy):
    model = Tensors(cut=torch.zeros(64, 32), plain=torch.zeros(32, 8), scale=torch.zeros(()))
    options = {
        "strategy": ap.Strategy(**strategy),
        "optimizer": sgd(model.parameters()),
        "inputs": (torch.ones(8, 64),),
    }
    loss = lambda m, x: ((x @ m.cut).tanh() @ m.plain * m.scale).sum()  # noqa: E731
    program = parallelized(model, loss, ap.Mesh(dp=4, tp=2), {"cut": ("tp", None)}, **options)
    return " ".join(program.explain().split()), program.estimate().peak_bytes


def test_explain_says_whether_the_peak_fits_the_device():
    text, peak = explained()
    assert "It fits: the peak is under 1% of a device's" in text
    assert "It fits: the peak is 50% of the allowed" in explained(memory_limit=2 * peak)[0]
    assert "It barely fits: the peak is 100% of" in explained(cluster=ap.Cluster(memory=peak))[0]
    assert (
        "It does not fit: the peak is 100 B more than a device's" in explained(cluster=ap.Cluster(memory=peak - 100))[0]
    )


def test_with_no_cluster_named_the_programs_own_gpu_counts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=2**30))
    graph = ShardedGraph(torch.fx.Graph(), ap.Mesh(dp=1), torch.device("cuda", 0))
    assert fit_of(graph, 2**31).share == "1 GiB more than this GPU's 1 GiB"
    graph.strategy = ap.Strategy(cluster=ap.Cluster(memory=2**32))
    assert fit_of(graph, 2**31).share == "50% of a device's 4 GiB"


@pytest.mark.parametrize(
    ("strategy", "title", "axis"),
    [
        ({"zero": 1}, "updates", "dp"),
        ({"zero": 3}, "stores", "dp"),
        ({"zero": 3, "zero_group": 2}, "stores", "dp[within 2]"),
    ],
)
def test_explain_shows_the_cut_that_zero_adds(strategy, title, axis):
    text, _ = explained(**strategy)
    assert f"spec ZeRO {title} origin" in text
    assert f'cut [64, 32] ("tp", None) (("tp", "{axis}"), None)' in text
    assert f'plain [32, 8] (None, None) ("{axis}", None)' in text
    assert "Whole, as no cut reaches them (1): scale" in text
