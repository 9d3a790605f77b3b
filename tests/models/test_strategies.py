"""Vocabulary, sequence, context and expert parallelism, each from specs alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from tests.models.families import FLOAT32_INSIDE, LAYERS, VOCABULARY, text_batch, text_loss
from tests.models.zoo import ROWS, ZOO
from tests.support import Tensors, assert_matches_one_device, collective_counts, matmul_flops, parallelized, randn

MESH = ap.Mesh(dp=2, tp=2)


def trained(family, specs, batch=None, model=None, mesh=MESH):
    model = model or ZOO[family].make(LAYERS).double()
    return assert_matches_one_device(model, text_loss, [batch or text_batch()], mesh, specs, tolerance=FLOAT32_INSIDE)


def local_values(program, rank=0):
    values = [node.meta["val"] for node in program.graph(rank).graph.nodes]
    return [value for value in values if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize(
    ("family", "tables"), [("GPT-2", ["*.wte.weight"]), ("Llama", ["*.embed_tokens.weight", "lm_head.weight"])]
)
def test_vocabulary_parallelism_never_gathers_logits(family, tables):
    program = trained(family, ZOO[family].specs | dict.fromkeys(tables, ROWS))
    assert set(collective_counts(program, "tp")) == {"all_reduce"}
    assert not any(value.ndim > 1 and VOCABULARY in value.shape for value in local_values(program))


@pytest.mark.parametrize("embedding", [{}, {"padding_idx": 2}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize("options", [{"label_smoothing": 0.1, "weight": True}, {"ignore_index": 3, "reduction": "sum"}])
def test_every_option_on_a_cut_vocabulary(embedding, options):
    def loss(model, ids):
        logits = F.linear(model.table(ids).tanh(), model.table.weight.clone())
        weights = {"weight": model.weights} if "weight" in options else {}
        return F.cross_entropy(logits.mT, ids, **options | weights)

    model = nn.ModuleDict({"table": nn.Embedding(11, 4, **embedding)}).double()
    model.register_buffer("weights", randn(11).abs())
    program = assert_matches_one_device(model, loss, [(torch.randint(11, (5, 3)),)], MESH, {"table.weight": ROWS})
    assert set(collective_counts(program, "tp")) == {"all_reduce"}


@pytest.mark.parametrize("family", ["GPT-2", "Llama", "BERT"])
def test_sequence_parallelism_from_one_mark(family):
    def mark(layer, args):
        ap.shard_tensor(args[0], MESH, ("dp", "tp", None))

    model = ZOO[family].make(LAYERS).double()
    next(module for module in model.modules() if isinstance(module, nn.ModuleList))[0].register_forward_pre_hook(mark)
    program = trained(family, ZOO[family].specs, model=model)
    counts = collective_counts(program, "tp")
    assert (counts["all_gather"], counts["reduce_scatter"]) == (4 * LAYERS, 4 * LAYERS)
    reduced = [record for record in program.collectives(0) if record.kind == "all_reduce" and "tp" in record.axes]
    assert all(record.bytes <= 8 or "bucket" in record.reason for record in reduced)


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("family", ["GPT-2", "Llama"])
def test_context_parallelism_keeps_queries_cut(family, padded):
    ids, mask, labels = text_batch(length=8)
    specs = {"batch.*": ("dp", "cp")}
    program = trained(family, specs, (ids, mask if padded else None, labels), mesh=ap.Mesh(dp=2, cp=3))
    for rank, length in enumerate([3, 3, 2]):
        calls = [node for node in program.graph(rank).graph.nodes if "attention.default" in str(node.target)]
        assert [[operand.meta["val"].shape[2] for operand in call.args[:2]] for call in calls] == [[length, 8]] * LAYERS


@pytest.mark.long
@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("family", ["GPT-2", "Llama", "Gemma 2", "BERT", "T5"])
def test_cp_needs_no_specs_and_divides_all_products(family, padded):
    ids, _, labels = text_batch(rows=2, length=12)
    mask = (torch.arange(12) < torch.tensor([[12], [10]])).long()  # No window sees only padding.
    model, batch = ZOO[family].make(LAYERS).double(), (ids, mask if padded else None, labels)
    program = trained(family, None, batch, model, ap.Mesh(cp=3))
    whole = parallelized(model, text_loss, ap.Mesh(dp=1), inputs=batch)
    assert program.spec("batch.0") == program.spec("batch.2") == (None, "cp")
    assert 3 * matmul_flops(program, 0) == matmul_flops(whole, 0)
    assert all(each.bytes <= labels.nbytes for each in program.collectives(0) if each.kind == "all_to_all")


@pytest.mark.parametrize(("mesh", "axis"), [(MESH, "tp"), (ap.Mesh(dp=2), "dp")], ids=str)
def test_experts_picked_by_index_stay_on_their_ranks(mesh, axis):
    program = trained("Mixtral", {"*.experts.*": (axis, None, None)}, mesh=mesh)
    one_expert = 44 * 32 * 8
    assert program.local_shape("model.layers.0.mlp.experts.down_proj", 1) == (2, 32, 44)
    assert not any(value.shape[:1] == (4,) and value.nbytes >= 4 * one_expert for value in local_values(program))
    moved = [record for record in program.collectives(0) if record.module.endswith("experts")]
    assert [(record.kind, record.axes) for record in moved] == [("all_to_all", (axis,))] * 5 * LAYERS


def test_experts_with_a_capacity_compute_only_their_share():
    def loss(model, x):  # [groups, tokens, width]
        gates = (x @ model.router).softmax(-1)
        chosen = F.one_hot(gates.argmax(-1), 4)
        place = chosen.cumsum(1) * chosen - 1
        dispatch = (place.unsqueeze(-1) == torch.arange(3)).double()
        hidden = torch.einsum("egcd,edf->egcf", torch.einsum("gsec,gsd->egcd", dispatch, x), model.up).relu()
        out = torch.einsum("egcf,efd->egcd", hidden, model.down)
        return torch.einsum("gsec,egcd->gsd", dispatch * gates.unsqueeze(-1), out).square().mean()

    model, batch = Tensors(router=randn(8, 4), up=randn(4, 8, 16), down=randn(4, 16, 8)), (randn(4, 6, 8),)
    specs = {"up": ("dp", None, None), "down": ("dp", None, None)}
    program = assert_matches_one_device(model, loss, [batch], ap.Mesh(dp=2), specs)
    assert collective_counts(program, "dp") == {"all_to_all": 3, "all_reduce": 1}
    assert 2 * matmul_flops(program, 0) == matmul_flops(parallelized(model, loss, ap.Mesh(dp=1), inputs=batch), 0)


def test_unequal_fused_sections_stay_local():
    program = trained("Phi-3", ZOO["Phi-3"].specs)
    assert program.local_shape("model.layers.0.self_attn.qkv_proj.weight", 1) == (16 + 8 + 8, 32)
    assert collective_counts(program, "tp") == {"all_reduce": 4 * LAYERS}


def test_heads_on_two_axes():
    specs = dict.fromkeys(("*.query.weight", "*.intermediate.dense.weight"), (("a", "b"), None))
    program = trained("BERT", specs, mesh=ap.Mesh(a=2, b=2))
    assert program.spec("bert.encoder.layer.0.attention.output.dense.weight") == (None, ("a", "b"))
    assert [record.axes for record in program.collectives(3)] == [("a", "b")] * 4 * LAYERS
