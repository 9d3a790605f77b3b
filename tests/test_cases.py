"""Faults that users have reported against other systems. Most were silent."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.runtime.state.sharded_state import sharded_state
from tests.models.families import FLOAT32_INSIDE, LLAMA_SPECS, llama, text_batch, text_loss
from tests.support import (
    EXACT,
    Tensors,
    assert_matches_one_device,
    collective_counts,
    parallelized,
    randn,
    sgd,
    trace_count,
)

DP, TP, BOTH = ap.Mesh(dp=2), ap.Mesh(tp=2), ap.Mesh(dp=2, tp=2)


def token_loss(model, x, labels):
    return F.cross_entropy(model(x).flatten(0, 1), labels.flatten())


def shards(tensor):
    """What each rank really holds of one of the model's tensors."""
    (copy,) = sharded_state(tensor)._copies.values()
    held = copy.shards
    return held


@pytest.mark.parametrize("valid", [[8, 8, 1, 1], [8, 3, 0, 0]], ids=["mean of means", "shard with no labels"])
def test_the_denominator_counts_the_whole_batch(valid):
    labels = torch.randint(5, (4, 8)).masked_fill(torch.arange(8) >= torch.tensor(valid)[:, None], -100)
    program = assert_matches_one_device(nn.Linear(3, 5).double(), token_loss, [(randn(4, 8, 3), labels)] * 2, DP)
    assert set(collective_counts(program, "dp")) == {"all_reduce"}


@pytest.mark.parametrize("scale", [1, 1000])
def test_local_vocabulary(scale):
    def loss(model, labels):
        return F.cross_entropy(model.logits * scale, labels, label_smoothing=0.2)

    batches, specs = [(torch.randint(12, (5,)),)], {"logits": (None, "tp")}
    program = assert_matches_one_device(Tensors(logits=randn(5, 12)), loss, batches, ap.Mesh(tp=3), specs)
    assert set(collective_counts(program, "tp")) == {"all_reduce"}


def test_pending_sum():
    program = parallelized(Tensors(w=torch.ones(8)), lambda model: model.w.sum() + 3, TP, {"w": ("tp",)})
    assert program.evaluate() == 11


def test_row_cut_bias():
    program = parallelized(nn.Linear(8, 4), lambda model, x: model(x).sum(), TP, {"weight": (None, "tp")})
    assert program.value_and_grad(torch.randn(3, 8))[1]["bias"].tolist() == [3, 3, 3, 3]


@pytest.mark.parametrize(("values", "mean"), [([0.0, 1, 2, 3, 4], 2), ([7.0], 7)])
def test_uneven_mean(values, mean):
    program = parallelized(Tensors(w=torch.tensor(values)), lambda model: model.w.mean(), TP, {"w": ("tp",)})
    assert program.evaluate() == mean


def test_odd_vocabulary():
    model, given = nn.Linear(4, 11), nn.Linear(4, 11).state_dict()
    program = ap.parallelize(lambda x: model(x), given, model, mesh=ap.Mesh(tp=4), specs={"weight": ("tp", None)})
    x = torch.randn(2, 4)
    torch.testing.assert_close(program.evaluate(x), F.linear(x, **given))
    torch.testing.assert_close(program.state_dict(), dict(given), rtol=0, atol=0)
    assert [program.local_shape("weight", rank)[0] for rank in range(4)] == [3, 3, 3, 2]


@pytest.mark.parametrize("shape", [(8, 6), (4, 12), (48,)])
def test_inner_cut(shape):
    def loss(model):
        return (model.w.reshape(shape) * torch.arange(48.0).view(shape)).square().sum()

    assert_matches_one_device(Tensors(w=randn(2, 4, 6)), loss, [()], TP, {"w": (None, "tp", None)})


def test_fused_weights_keep_their_order():
    def loss(model, x):
        q, k, v = F.linear(x, model.qkv).view(2, 5, 3, 4, 2).permute(2, 0, 3, 1, 4)
        gate, up = F.linear(x, model.gate_up).chunk(2, -1)
        return F.scaled_dot_product_attention(q, k, v).mean() + (F.silu(gate) * up).mean()

    model = Tensors(qkv=randn(24, 8), gate_up=randn(12, 8))
    original = saved = copy.deepcopy(model.state_dict())
    for ranks in (2, 3):
        fresh = Tensors(qkv=randn(24, 8), gate_up=randn(12, 8))
        specs = {"qkv": ("tp", None), "gate_up": ("tp", None)}
        program = ap.parallelize(lambda x, m=fresh: loss(m, x), saved, fresh, mesh=ap.Mesh(tp=ranks), specs=specs)
        x = randn(2, 5, 8)
        torch.testing.assert_close(program.evaluate(x), loss(model, x), **EXACT)
        assert collective_counts(program, "tp") == {"all_reduce": 1}
        saved = program.state_dict()
        torch.testing.assert_close(saved, dict(original), rtol=0, atol=0)


@pytest.mark.parametrize("padded", [True, False])
def test_few_kv_heads(padded):
    ids, mask, labels = text_batch()
    batch, model = (ids, mask if padded else None, labels), llama(heads=8, kv_heads=2)
    program = assert_matches_one_device(model, text_loss, [batch], ap.Mesh(tp=4), LLAMA_SPECS, tolerance=FLOAT32_INSIDE)
    for rank in range(4):
        assert program.local_shape("model.layers.0.self_attn.q_proj.weight", rank) == (16, 64)
        attention = [node for node in program.graph(rank).graph.nodes if "attention.default" in str(node.target)]
        assert [node.args[0].meta["val"].shape[1] for node in attention] == [2, 2]


def test_replicas_do_not_drift():
    def loss(model, x):
        h = F.layer_norm(ap.shard_tensor(x, BOTH, ("dp", "tp", None)), (6,), model.scale)
        return F.rms_norm(F.linear(h, model.w).unflatten(-1, (4, 2)), (2,), model.head_scale).sin().mean()

    model = Tensors(scale=torch.randn(6), w=torch.randn(8, 6), head_scale=torch.randn(2))
    program = parallelized(model, loss, BOTH, {"w": ("tp", None)}, optimizer=torch.optim.Adam(model.parameters()))
    for _ in range(3):
        program.step(torch.randn(3, 5, 6))
    for tensor in (model.scale, model.head_scale):
        first, *others = shards(tensor)
        assert len(others) == 3 and all(torch.equal(first, other) for other in others)


def test_batch_norm():
    x = randn(5, 3) + torch.tensor([0, 0, 0, 10, 10])[:, None]
    assert_matches_one_device(nn.BatchNorm1d(3).double(), lambda m, x: (m(x).sin().sum(), m(x)), [(x,)] * 2, DP)


def test_unused_and_frozen_weights_never_move():
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("used", "unused", "frozen")}).double()
    model.frozen.requires_grad_(False)
    program = assert_matches_one_device(
        model,
        lambda m, x: m.frozen(m.used(x)).square().mean(),
        [(randn(3, 4),)] * 2,
        DP,
        optimizer=lambda params: torch.optim.AdamW(params, weight_decay=0.5),
    )
    assert all(torch.equal(program.state_dict()[f"{name}.weight"], model[name].weight) for name in ("unused", "frozen"))


def test_tied_weights_have_one_gradient():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)).double()
    model[1].weight = model[0].weight
    ids = torch.randint(7, (3, 5))
    assert_matches_one_device(model, token_loss, [(ids, ids)] * 2, BOTH, {"1.weight": ("tp", None)})


@pytest.mark.parametrize("optimizer", [torch.optim.Muon, torch.optim.Adafactor])
def test_whole_tensor_optimizers(optimizer):
    def loss(model, x):
        return ((x @ model.a).tanh() @ model.b).square().mean()

    model, batches = Tensors(a=randn(4, 6), b=randn(6, 4)), [(randn(3, 4),)] * 2
    assert_matches_one_device(model, loss, batches, BOTH, {"a": (None, "tp")}, optimizer=optimizer)


def test_dropout():
    def loss(model):
        first, second = F.dropout(model.w), F.dropout(model.w)
        return first.sum(), first, second

    def masks(mesh, spec):
        torch.manual_seed(0)
        program = parallelized(Tensors(w=torch.ones(4, 256)), loss, mesh, {"w": spec})
        (_, first, second), gradients = program.value_and_grad()
        assert torch.equal(gradients["w"], first)
        return torch.stack([first, second, program.evaluate()[1]])

    drawn = masks(BOTH, ("dp", "tp"))
    assert torch.equal(drawn, masks(ap.Mesh(tp=3), (None, "tp")))
    assert torch.equal(drawn, masks(ap.Mesh(tp=1), (None, None)))
    assert len(drawn.view(-1, 128).unique(dim=0)) == 3 * 4 * 2, "no two shards, layers or steps share a mask"


def test_start_values_do_not_depend_on_the_mesh():
    def weights(mesh, specs):
        torch.manual_seed(0)
        model = nn.Linear(4, 6, device="meta")
        program = ap.parallelize(lambda x: model(x).sum(), model.reset_parameters, model, mesh=mesh, specs=specs)
        program.evaluate(torch.ones(2, 4))
        return program.state_dict()

    torch.testing.assert_close(weights(BOTH, {"weight": ("tp", "dp")}), weights(ap.Mesh(dp=1), None), rtol=0, atol=0)


def test_a_meta_buffer_that_no_state_dict_has_is_named():
    with torch.device("meta"):
        model = llama()
    program = ap.parallelize(lambda *batch: text_loss(model, *batch), llama().state_dict(), model)
    with pytest.raises(ap.CheckpointError, match=r"rotary_emb\.inv_freq"):
        program.evaluate(*text_batch())


def test_no_scalar_is_frozen():
    x = torch.ones(2, 4, dtype=torch.float64)

    def loss(model, x, factor):
        return F.dropout(x @ model.w, 1.0, not model.training).sum() * factor / model.temperature

    model = Tensors(w=torch.zeros(4, dtype=torch.float64))
    model.temperature = 1.0
    optimizer = torch.optim.SGD(model.parameters(), 1)
    program = parallelized(model, loss, DP, optimizer=optimizer)

    def movement(rate, factor):
        optimizer.param_groups[0]["lr"], before = rate, program.state_dict()["w"]
        program.step(x, factor)
        return pytest.approx((before - program.state_dict()["w"])[0].item())

    assert [movement(rate, 2) for rate in (0.1, 0.01, 0)] == [0.4, 0.04, 0] and trace_count(program) == 1
    assert movement(1, 5) == 10
    model.temperature = 2.0
    assert movement(1, 5) == 5
    model.eval()
    assert movement(1, 5) == 0


def test_changing_shapes():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)).double()
    batches = [(torch.randint(7, shape),) * 2 for shape in [(8, 6), (8, 9), (3, 6), (1, 6)]]
    assert_matches_one_device(model, token_loss, batches, DP)


@pytest.mark.parametrize(
    "use", [lambda x: 1 if x.sum() > 0 else 2, lambda x: x.sum().item(), lambda x: x.nonzero().sum()]
)
def test_branch_on_a_trained_weight(use):
    model = Tensors(w=randn(4))
    with pytest.raises(ap.TraceError, match=r"(?s)test_cases\.py:\d+.*try"):
        parallelized(model, lambda m, x: (x @ m.w).sum() * use(x @ m.w), DP, optimizer=sgd(model.parameters())).step(
            randn(2, 4)
        )
