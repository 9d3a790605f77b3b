"""With the sequence cut on tp, backward keeps shards and gathers them again."""

import pytest
import torch
import transformers
from torch import nn

import autopar as ap
from autopar.passes.memory import gathers
from tests.support import (
    assert_matches_one_device,
    calls,
    collective_counts,
    never_giving_up_symbols,
    parallelized,
    randn,
)

S, TP = ap.Strategy, ap.Mesh(tp=2)
SPECS = {"*.gate.weight": ("tp", None), "*.up.weight": ("tp", None)}


class Block(nn.Module):
    def __init__(self, mesh, gathers_itself):
        super().__init__()
        self.cut = lambda x, axis: ap.shard_tensor(x, mesh, (ap.ANY, axis, None))
        self.norm, self.gathers_itself = nn.LayerNorm(4), gathers_itself
        self.gate, self.up, self.down = (nn.Linear(*sizes, bias=False) for sizes in [(4, 6), (4, 6), (6, 4)])

    def forward(self, x):
        x = self.cut(x, "tp")
        h = self.cut(self.norm(x), "tp")
        h = self.cut(h, None) if self.gathers_itself else h
        return self.cut(x + self.down(self.gate(h).tanh() * self.up(h)), "tp")


def blocks(mesh, gathers_itself=False):
    return nn.Sequential(Block(mesh, gathers_itself), Block(mesh, gathers_itself)).double()


def loss(model, x):
    return model(x).square().mean()


def repeated(program, rank=0):
    return [record for record in program.collectives(rank) if "again" in record.reason]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(gathers, "LEAST_SAVED_BYTES", 1)


def test_only_a_large_gather_is_repeated():
    for length, count in [(8, 0), (2**13, 2)]:
        program = parallelized(blocks(TP), loss, TP, SPECS, inputs=(randn(2, length, 4),))
        assert len(repeated(program)) == count
        assert collective_counts(program, "tp")["all_gather"] == 4 + count


def test_one_gather_serves_all_readers_and_runs_beside_the_input_gradients(any_size):
    program = assert_matches_one_device(blocks(TP), loss, [(randn(2, 5, 4),)], TP, SPECS)
    nodes = list(program.graph(0).graph.nodes)
    starts = [node for node in nodes if node.meta.get("collective") in repeated(program)]
    assert len(starts) == 2
    for start in starts:
        (wait,) = start.users
        between = calls(nodes[nodes.index(start) : nodes.index(wait)])
        assert between.count("mm") >= 2


@pytest.mark.parametrize(
    ("axes", "strategy", "count"),
    [
        ({"dp": 2}, S(zero=3, recompute="cheap"), 2),
        ({}, S(microbatches=2, independent_microbatches=True), 4),
        ({"pp": 2}, S(microbatches=2, schedule="zero_bubble"), 2),
        ({}, S(recompute=["*.up", "*.gate"]), 2),
        ({"pp": 2}, S(microbatches=2, recompute=["0", "1"]), 0),
    ],
)
def test_it_composes(any_size, axes, strategy, count):
    mesh = ap.Mesh(**axes, tp=2)
    program = assert_matches_one_device(blocks(mesh), loss, [(randn(4, 5, 4),)], mesh, SPECS, strategy=strategy)
    assert len(repeated(program)) == count


def test_a_plan_for_all_lengths_repeats_its_gathers_in_the_ordinary_loop():
    model, plain = blocks(TP), blocks(TP)
    plain.load_state_dict(model.state_dict())
    program = parallelized(model, loss, TP, SPECS)
    with never_giving_up_symbols():
        for length in (4, 6, 9):
            program(x := randn(2, length, 4)).backward()
            loss(plain, x).backward()
    assert program.compiles == 2
    assert len(repeated(program)) == 2
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad.cpu().clone(), theirs.grad)


@pytest.mark.parametrize("gathers_itself", [False, True])
def test_under_autocast_it_moves_16_bits_and_changes_none(monkeypatch, gathers_itself):
    x, found = torch.randn(2, 6, 4), []
    for least in (2**30, 1):
        monkeypatch.setattr(gathers, "LEAST_SAVED_BYTES", least)
        torch.manual_seed(0)
        program = parallelized(blocks(TP, gathers_itself).float(), loss, TP, SPECS, precision="bf16")
        found.append(program.value_and_grad(x))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert [record.bytes for record in repeated(program)] == [x.numel() * 2] * 2


def llama_activations(tp, layers):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=128256, use_cache=False)
    with torch.device("meta"):
        model, ids = transformers.LlamaModel(config), torch.zeros(1, 8192, dtype=torch.long)
    mesh = ap.Mesh(tp=tp)
    model.layers[0].register_forward_pre_hook(lambda _, args: ap.shard_tensor(args[0], mesh, (None, "tp", None)))
    specs = dict.fromkeys(["*.q_proj.weight", "*.gate_proj.weight", "embed_tokens.weight"], ("tp", None))
    program = parallelized(
        model, lambda model, ids: model(ids)[0].square().mean(), mesh, specs, inputs=(ids,), precision="bf16"
    )
    return program.estimate().memory["activations"]


def test_a_further_layer_of_llama_keeps_an_eighth_on_eight_ranks():
    one, eight = (llama_activations(tp, 2) - llama_activations(tp, 1) for tp in (1, 8))
    assert eight < 1.02 * one / 8


@pytest.mark.long
def test_eight_layers_of_llama_need_about_an_eighth_on_eight_ranks():
    assert llama_activations(8, 8) < 1.15 * llama_activations(1, 8) / 8
