import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar as ap
from autopar.ir.records import Origin, find, origin_of
from autopar.runtime.measuring import meter
from tests.models.families import FLOAT32_INSIDE, LLAMA_SPECS, llama, text_batch, text_loss
from tests.support import EXACT, assert_matches_one_device, calls, matmul_flops, parallelized, peak_bytes, randn

MESH, SPECS = ap.Mesh(dp=2, tp=2), {"*.0.weight": ("tp", None)}


def blocks(dropout=0.0):
    def block():
        return nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 4), nn.BatchNorm1d(4))

    return nn.ModuleDict({"blocks": nn.ModuleList(block() for _ in range(6))}).double()


def loss_with(call):
    def loss(model, x):
        for block in model.blocks:
            x = x + call(block, x)
        return x.square().mean()

    return loss


def plain(block, x):
    return block(x)


WAYS = {
    "module": lambda model: (ap.recompute(model.blocks), plain, None),
    "function": lambda model: (model, ap.recompute(plain), None),
    "checkpoint": lambda model: (model, lambda block, x: checkpoint(block, x, use_reentrant=False), None),
    "reentrant": lambda model: (model, lambda block, x: checkpoint(block, x, use_reentrant=True), None),
    "pattern": lambda model: (model, plain, "blocks.*"),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_result_is_the_same_and_the_peak_is_lower(way):
    model, x, programs = blocks(dropout=0.3), randn(256, 4), []
    for each, (_, call, patterns) in [(copy.deepcopy(model), (None, plain, None)), (model, way(model))]:
        torch.manual_seed(1)
        programs.append(parallelized(each, loss_with(call), MESH, SPECS, strategy=ap.Strategy(recompute=patterns)))
    kept, recomputed = ((program.value_and_grad(x), program.state_dict()) for program in programs)
    torch.testing.assert_close(recomputed, kept, **EXACT)
    assert peak_bytes(programs[1]) < 0.4 * peak_bytes(programs[0])
    assert calls(programs[1].graph(0).graph.nodes).count("gelu") == 12


def test_hugging_faces_switch():
    model, batch = llama(num_hidden_layers=4), text_batch(4, 64)
    before = peak_bytes(parallelized(model, text_loss, MESH, LLAMA_SPECS, inputs=batch))
    model.gradient_checkpointing_enable()
    program = assert_matches_one_device(
        model.train(), text_loss, [batch], MESH, LLAMA_SPECS, tolerance={"rtol": 1e-4, "atol": 1e-6}
    )
    assert peak_bytes(program) < 0.5 * before


def test_a_pattern_that_matches_nothing():
    with pytest.raises(ap.SpecError, match=r'(?s)"block\.1" matches no module.*"blocks\.1"'):
        parallelized(
            blocks(), loss_with(plain), ap.Mesh(dp=1), strategy=ap.Strategy(recompute="block.1"), inputs=(randn(2, 4),)
        )


CHEAP = ap.Strategy(recompute="cheap")


def repeated(program, rank=0):
    return calls(node for node in program.graph(rank).graph.nodes if getattr(find(node, Origin), "again", False))


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_cheap_ops_lower_the_peak_with_the_same_products_and_collectives(precision):
    model, batch = llama(num_hidden_layers=4, intermediate_size=88).float(), text_batch(8, 32)
    kept, cheap = (
        parallelized(model, text_loss, MESH, LLAMA_SPECS, inputs=batch, strategy=strategy, precision=precision)
        for strategy in (ap.Strategy(), CHEAP)
    )
    assert peak_bytes(cheap) < 0.7 * peak_bytes(kept)
    assert matmul_flops(cheap, 0) == matmul_flops(kept, 0)
    assert [each.bytes for each in cheap.collectives(0)] == [each.bytes for each in kept.collectives(0)]
    assert "attention" not in repeated(cheap)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (MESH, {"zero": 3}),
        (MESH, {"microbatches": 2}),
        (ap.Mesh(pp=2, tp=2), {"microbatches": 3}),
        (ap.Mesh(pp=2, tp=2), {"microbatches": 2, "schedule": "zero_bubble", "recompute": ["cheap", "*.layers.0"]}),
    ],
    ids=str,
)
def test_cheap_ops_compose(mesh, options):
    strategy = ap.Strategy(**{"recompute": "cheap"} | options)
    assert_matches_one_device(
        llama(), text_loss, [text_batch(6)], mesh, LLAMA_SPECS, strategy=strategy, tolerance=FLOAT32_INSIDE
    )


def test_repeated_cheap_ops_draw_the_same_and_move_buffers_once():
    model, x, found = blocks(dropout=0.3), randn(256, 4), []
    for strategy in (ap.Strategy(), CHEAP):
        torch.manual_seed(1)
        program = parallelized(copy.deepcopy(model), loss_with(plain), MESH, SPECS, strategy=strategy)
        found.append((program.value_and_grad(x), program.state_dict()))
    torch.testing.assert_close(*found, **EXACT)
    assert {"gelu", "random_bits"} <= set(repeated(program))


def test_a_residual_stream_is_kept_even_where_its_terms_are_smaller():
    """Or the first op of backward would need all of it again."""
    layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)) for _ in range(6))

    def loss(layers, x):
        for layer in layers:
            x = x + layer(x)
        return x.sum()

    options = {"inputs": (torch.randn(64, 32),), "strategy": CHEAP, "precision": "bf16"}
    names = repeated(parallelized(layers, loss, ap.Mesh(dp=2), **options))
    assert names.count("native_layer_norm") == 6 and "add" not in names


def test_microbatches_share_one_cast_of_a_weight():
    strategy = ap.Strategy(recompute="cheap", microbatches=2)
    model, x = blocks().float()["blocks"][0][:4], torch.randn(8, 4)
    program = parallelized(
        model, lambda m, x: m(x).sum(), ap.Mesh(dp=1), inputs=(x,), strategy=strategy, precision="bf16"
    )
    assert any("gelu" in module.code for name, module in program.graph(0).named_children() if "backward" in name)
    assert not any(origin_of(node).again for node in program.graph(0).graph.nodes if find(node, Origin))


@pytest.mark.parametrize("precision", [None, pytest.param("bf16", marks=pytest.mark.long)])
def test_cheap_ops_lower_the_memory_that_a_whole_step_really_allocates(precision):
    def peak(strategy):
        model, ids = llama(num_hidden_layers=4, intermediate_size=88).float(), text_batch(4, 256)[0]
        options = {"optimizer": torch.optim.AdamW(model.parameters()), "strategy": strategy, "precision": precision}
        program = parallelized(model, lambda m, x: m(x, labels=x, use_cache=False).loss, None, device="cpu", **options)
        program.compile(ids)

        def start():
            program.step(ids)
            return lambda: program.step(ids)

        return meter.peak_bytes(start, torch.device("cpu"))

    assert peak(CHEAP) < 0.75 * peak(ap.Strategy())
