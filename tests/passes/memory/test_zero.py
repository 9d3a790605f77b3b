import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.ir.emitted import Collective
from autopar.ir.records import require
from autopar.runtime.optimizer import sharded_optimizer
from tests.models.families import FLOAT32_INSIDE, GPT2_SPECS, LLAMA_SPECS, gpt2, llama, text_batch, text_loss
from tests.program.test_program import OPTIMIZERS, SignOfCentred
from tests.support import Tensors, assert_matches_one_device, calls, collective_counts, parallelized, peak_bytes, randn

STAGES = [1, 2, 3]


def layers(count=4, width=7):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count))).double()


def squared(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.parametrize(
    ("make", "specs", "mesh"),
    [
        (gpt2, None, ap.Mesh(dp=3)),
        (lambda: gpt2(heads=3), GPT2_SPECS | {"*.wte.weight": ("tp", None)}, ap.Mesh(dp=2, tp=2)),
        (llama, LLAMA_SPECS, ap.Mesh(tp=2, dp=3)),
    ],
    ids=["dp", "fused and tied", "tp first"],
)
def test_each_stage_matches_one_device_with_clipping_and_recompute(make, specs, mesh, zero):
    strategy = ap.Strategy(zero=zero, recompute=["*.h.*" if make is not llama else "*.layers"], bucket_bytes=2**14)
    options = {"strategy": strategy, "clip_norm": 0.5, "tolerance": FLOAT32_INSIDE}
    program = assert_matches_one_device(make(), text_loss, [text_batch(), text_batch()], mesh, specs, **options)
    assert {"reduce_scatter", "all_gather"} <= set(collective_counts(program, "dp"))
    assert all(
        record.bytes <= 16 for record in program.collectives(0) if (record.kind, record.axes) == ("all_reduce", ("dp",))
    )


@pytest.mark.parametrize("zero", [1, 3])
@pytest.mark.parametrize("make", [*(getattr(torch.optim, name) for name in [*OPTIMIZERS, "Muon"]), SignOfCentred])
def test_every_optimizer(make, zero):
    model, batches = Tensors(a=randn(4, 5), b=randn(5, 2)), [(randn(4, 4),)] * 2
    options = {"optimizer": make, "strategy": ap.Strategy(zero=zero), "clip_norm": 1.0}
    mesh, specs = ap.Mesh(dp=3, tp=2), {"a": (None, "tp")}
    assert_matches_one_device(
        model, lambda m, x: ((x @ m.a).tanh() @ m.b).square().sum(), batches, mesh, specs, **options
    )


@pytest.mark.parametrize("zero", STAGES)
def test_groups_and_frozen_unused_tied_scalar_and_renormed_weights(zero):
    def loss(model, ids):
        return F.cross_entropy(model.head(model.frozen(model.embed(ids))) * model.scale, ids)

    def optimizer(params):
        first, *rest = params
        return torch.optim.AdamW([{"params": [first], "lr": 0.1}, {"params": rest}], weight_decay=0.5)

    names = {"embed": nn.Embedding(7, 4, max_norm=1.5), "head": nn.Linear(4, 7), "unused": nn.Linear(4, 4)}
    model = nn.ModuleDict({**names, "frozen": nn.Linear(4, 4).requires_grad_(False)}).double()
    model.head.weight, model.scale = model.embed.weight, nn.Parameter(randn())
    options = {"optimizer": optimizer, "strategy": ap.Strategy(zero=zero), "clip_norm": 0.1}
    program = assert_matches_one_device(model, loss, [(torch.randint(7, (5,)),)] * 2, ap.Mesh(dp=2), **options)
    assert all(torch.equal(program.state_dict()[f"{name}.weight"], model[name].weight) for name in ("unused", "frozen"))
    assert program.local_shape("frozen.weight", 1) == ((2, 4) if zero == 3 else (4, 4))
    assert program.spec("frozen.weight") == (None, None)


@pytest.mark.parametrize("ranks", [2, 3, 4, 7])
@pytest.mark.parametrize("table", [(1001, 70), (3, 23357)])
def test_optimizer_state_is_balanced_when_one_tensor_is_most_of_the_model(ranks, table):
    model = Tensors(table=randn(*table), **{f"w{index}": randn(61, 49) for index in range(10)}, bias=randn(5))
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"optimizer": optimizer, "strategy": ap.Strategy(zero=1)}
    parallelized(model, lambda m, x: sum(p.sum() for p in m.parameters()) * x.sum(), ap.Mesh(dp=ranks), **options).step(
        randn(8)
    )
    held = [
        sum(state["exp_avg"].numel() for state in rank.inner.state.values())
        for rank in sharded_optimizer(optimizer).ranks
    ]
    assert sum(held) == sum(param.numel() for param in model.parameters())
    assert max(held) <= 1.02 * min(held)


def compiled(zero, count=8):
    model = layers(count, 64)
    strategy = ap.Strategy(zero=zero, bucket_bytes=65 * 64 * 8)
    options = {"strategy": strategy, "optimizer": torch.optim.SGD(model.parameters()), "inputs": (randn(4, 64),)}
    return parallelized(model, squared, ap.Mesh(dp=4), **options)


@pytest.mark.parametrize("zero", STAGES)
def test_compute_runs_between_each_buckets_start_and_its_wait(zero):
    nodes = list(compiled(zero).graph(0).graph.nodes)
    products = [index for index, name in enumerate(calls(nodes)) if name in ("mm", "addmm")]
    overlapped = {"reduce_scatter_many": [], "all_gather_many": []}
    for start, (name, node) in enumerate(zip(calls(nodes), nodes)):
        if name in overlapped and require(node, Collective).phase != "update":
            (wait,) = node.users
            overlapped[name].append(any(start < index < nodes.index(wait) for index in products))
    # Nothing is left to compute after the last gradient, or can be computed before the first weights.
    assert overlapped["reduce_scatter_many"] == [True] * 7 + [False]
    assert overlapped["all_gather_many"] == ([False] + [True] * 13 if zero == 3 else [])


@pytest.mark.parametrize("bucket_bytes", [2**10, 2**24])
def test_a_norms_gather_does_not_hold_up_that_of_a_matrix(bucket_bytes):
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64, False)) for _ in range(4)))
    options = {"strategy": ap.Strategy(zero=3, bucket_bytes=bucket_bytes), "inputs": (torch.randn(4, 64),)}
    nodes = list(
        parallelized(model, lambda m, x: m(x).float().sum(), ap.Mesh(dp=4), precision="bf16", **options)
        .graph(0)
        .graph.nodes
    )
    names = calls(nodes)
    matrices = [node for node, name in zip(nodes, names) if name == "all_gather_many" and "dtype" in node.kwargs]
    assert len(matrices) >= 6
    assert all("mm" in names[nodes.index(node) : nodes.index(*node.users)] for node in matrices[1:])


@pytest.mark.parametrize("zero", [2, 3])
def test_only_a_few_layers_are_whole_at_a_time(zero):
    layer = 65 * 64 * 8
    shallow, deep = (peak_bytes(compiled(zero, count)) for count in (8, 16))
    assert deep - shallow < 8 * layer / 4 * 1.2, "a layer adds only its gradient's shard"
    assert shallow < 8 * layer / 4 + 5 * layer


def test_stage_1_never_holds_more_than_the_whole_gradients():
    assert peak_bytes(compiled(1, 16)) < 16 * 65 * 64 * 8


def test_zero_needs_a_data_axis():
    with pytest.raises(ap.PlanError, match='"dp"'):
        parallelized(layers(), squared, ap.Mesh(tp=1), strategy=ap.Strategy(zero=1), inputs=(randn(2, 7),))
    with pytest.raises(ap.SpecError, match="0, 1, 2 or 3"):
        ap.Strategy(zero=4)


@pytest.mark.parametrize("zero", [0, *STAGES])
def test_the_norm_counts_cut_and_replicated_gradients_once(zero):
    model = Tensors(cut=torch.zeros(9), whole=torch.zeros(16))
    options = {"optimizer": torch.optim.SGD(model.parameters(), 1), "strategy": ap.Strategy(zero=zero), "clip_norm": 1}
    program = parallelized(
        model, lambda m, x: (m.cut.sum() + m.whole.sum()) * x.mean(), ap.Mesh(dp=2, tp=2), {"cut": ("tp",)}, **options
    )
    assert program.grad_norm is None
    program.step(torch.ones(4))
    assert program.grad_norm == 5
    assert math.isclose(torch.cat(list(program.state_dict().values())).norm(), 1, rel_tol=1e-5)


def test_evaluate_function_verify_and_gather_at_stage_3():
    model, x = layers(), randn(5, 7)
    expected, weights = model(x), {name: value.clone() for name, value in model.state_dict().items()}
    program = parallelized(model, squared, ap.Mesh(dp=2), strategy=ap.Strategy(zero=3))
    torch.testing.assert_close((program.evaluate(x), program.function(model)(x)), (expected.square().mean(), expected))
    assert program.verify(x)
    program.gather()
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
