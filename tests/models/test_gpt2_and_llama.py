import copy

import pytest
import torch

import autopar as ap
from tests.models.families import FLOAT32_INSIDE, GPT2_SPECS, LAYERS, LLAMA_SPECS, gpt2, llama, text_batch, text_loss
from tests.support import assert_matches_one_device, collective_counts, matmul_flops, parallelized, sgd

FAMILIES = [pytest.param(gpt2, GPT2_SPECS, id="gpt2"), pytest.param(llama, LLAMA_SPECS, id="llama")]
TENSOR_MESHES = [ap.Mesh(tp=2), ap.Mesh(dp=2, tp=2)]


@pytest.mark.parametrize("mesh", [ap.Mesh(dp=2), *TENSOR_MESHES], ids=str)
@pytest.mark.parametrize(("make", "specs"), FAMILIES)
def test_training_matches_one_device(make, specs, mesh):
    batches = [text_batch(), text_batch(), text_batch(rows=1, length=5)]
    specs = specs if "tp" in mesh.names else None
    program = assert_matches_one_device(make(), text_loss, batches, mesh, specs, tolerance=FLOAT32_INSIDE)
    assert program.fallbacks() == []


@pytest.mark.parametrize(
    ("model", "specs", "ranks", "name", "rows"),
    [
        (lambda: gpt2(heads=3), GPT2_SPECS, 2, "transformer.h.0.attn.c_proj.weight", [16, 8]),
        (lambda: gpt2(heads=2), GPT2_SPECS, 3, "transformer.h.0.attn.c_proj.weight", [8, 8, 0]),
        (lambda: llama(heads=9, kv_heads=3), LLAMA_SPECS, 2, "model.layers.0.self_attn.q_proj.weight", [48, 24]),
    ],
)
def test_heads_that_do_not_divide_are_dealt_whole(model, specs, ranks, name, rows):
    mesh = ap.Mesh(dp=2, tp=ranks)
    program = assert_matches_one_device(model(), text_loss, [text_batch()], mesh, specs, tolerance=FLOAT32_INSIDE)
    assert [program.local_shape(name, rank)[0] for rank in range(ranks)] == rows
    assert collective_counts(program, "tp") == {"all_reduce": 4 * LAYERS}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("mesh", TENSOR_MESHES, ids=str)
@pytest.mark.parametrize(("make", "specs"), FAMILIES)
def test_two_patterns_give_the_experts_plan(make, specs, mesh, attention):
    model, batch = make(attn_implementation=attention), text_batch(rows=4)
    program = parallelized(model, text_loss, mesh, specs, inputs=batch)
    alone = parallelized(model, text_loss, ap.Mesh(dp=1), inputs=batch)
    head = 3 * batch[0].numel() * model.lm_head.weight.numel()  # No pattern cuts it on tp.
    data_ranks = mesh.size // 2
    for rank in range(mesh.size):
        assert collective_counts(program, "tp", rank) == {"all_reduce": 4 * LAYERS}
        assert set(collective_counts(program, "dp", rank)) <= {"all_reduce"}
        assert matmul_flops(program, rank) - head // data_ranks == (matmul_flops(alone, 0) - head) // mesh.size


def test_dropout_is_the_same_on_every_mesh():
    model, batch, trained = gpt2(dropout=0.2), text_batch(), []
    for mesh, specs in [(ap.Mesh(dp=1), None), (ap.Mesh(dp=2, tp=2), GPT2_SPECS)]:
        torch.manual_seed(1)
        copied = copy.deepcopy(model)
        program = parallelized(copied, text_loss, mesh, specs, optimizer=sgd(copied.parameters()))
        trained.append(([program.step(*batch) for _ in range(3)], program.state_dict()))
    torch.testing.assert_close(trained[1], trained[0], **FLOAT32_INSIDE)
    assert collective_counts(program, "tp") == {"all_reduce": 4 * LAYERS}
    assert trained[0][0][0] != text_loss(model.eval(), *batch)


def test_the_model_itself_can_be_the_loss():
    model, (ids, mask, labels) = llama(), text_batch()
    expected = model(input_ids=ids, attention_mask=mask, labels=labels)
    program = ap.parallelize(model, None, model, mesh=ap.Mesh(dp=2, tp=2), specs=LLAMA_SPECS)
    output, _ = program.value_and_grad(input_ids=ids, attention_mask=mask, labels=labels)
    torch.testing.assert_close((output.loss, output["logits"]), (expected.loss, expected.logits), **FLOAT32_INSIDE)
    assert program.spec("input_ids") == ("dp", None)
