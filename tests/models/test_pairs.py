"""Preference and retrieval losses on unmodified Hugging Face models."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import autopar as ap
from tests.models.families import FLOAT32_INSIDE, LLAMA_SPECS, VOCABULARY, gpt2, llama, text_batch
from tests.support import assert_matches_one_device, never_giving_up_symbols, trace_count

long = pytest.mark.long
PAIRS = 7


def log_probs(model, ids, mask, labels):
    logits, labels = model(input_ids=ids, attention_mask=mask).logits[:, :-1], labels[:, 1:]
    each = logits.log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return (each * (labels != -100)).sum(-1), logits, labels


def collated(models, *batch):
    """As TRL's DPO trainer, with its term for the chosen rows' likelihood and its rewards as results."""
    policy, logits, labels = log_probs(models["policy"], *batch)
    with torch.no_grad():
        reference = log_probs(models["reference"], *batch)[0]
    better, worse = (policy - reference).chunk(2)
    n = better.shape[0]
    likelihood = F.cross_entropy(logits[:n].flatten(0, 1), labels[:n].flatten())
    return -F.logsigmoid(0.1 * (better - worse)).mean() + likelihood, (better > worse).double().mean()


def apart(models, *batch):
    length, fills = batch[3].shape[1], (0, 0, -100)
    chosen = [F.pad(x, (0, length - x.shape[1]), value=fill) for x, fill in zip(batch, fills)]
    return collated(models, *map(torch.cat, zip(chosen, batch[3:])))


def reward(model, ids, mask, labels):
    better, worse = model(input_ids=ids, attention_mask=mask).logits.squeeze(-1).chunk(2)
    return -F.logsigmoid(better - worse).mean()


def embed(model, ids, mask):
    return F.normalize(model(input_ids=ids, attention_mask=mask).last_hidden_state[:, 0], dim=-1)


def per_query(model, *batch):
    q, p = embed(model, *batch[:2]), embed(model, *batch[3:5])
    return -(p.view(q.shape[0], 3, -1) @ q.unsqueeze(-1)).squeeze(-1).log_softmax(-1)[:, 0].mean()


def in_batch(model, *batch):
    q, p = embed(model, *batch[:2]), embed(model, *batch[3:5])
    return F.cross_entropy(q @ p.T, torch.arange(q.shape[0]) * 3)


def with_reference(make):
    return torch.nn.ModuleDict({"policy": make(), "reference": make().requires_grad_(False)})


def one_layer():
    return llama(num_hidden_layers=1)


def classifier():
    return hf.LlamaForSequenceClassification(llama(num_labels=1, pad_token_id=0).config).double()


def bert():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 44, "num_hidden_layers": 2}
    return hf.BertModel(hf.BertConfig(**sizes, vocab_size=VOCABULARY), add_pooling_layer=False).double().eval()


def joined(n, length):
    return text_batch(2 * n, length)


def with_passages(n, length):
    return *text_batch(n, length), *text_batch(3 * n, length + 2)


STEPS = {
    "apart": (lambda: with_reference(one_layer), apart, lambda n, k: (*text_batch(n, k), *text_batch(n, k + 2))),
    "collated": (lambda: with_reference(llama), collated, joined),
    "collated gpt2": (lambda: with_reference(gpt2), collated, joined),
    "reward": (classifier, reward, joined),
    "per query": (bert, per_query, with_passages),
}


def trained(name, mesh, sizes=((PAIRS, 6),), specs=None, **strategy):
    make, loss, batch = (STEPS | {"in batch": (bert, in_batch, with_passages)})[name]
    batches, strategy = [batch(*each) for each in sizes], ap.Strategy(**strategy)
    return assert_matches_one_device(make(), loss, batches, mesh, specs, strategy=strategy, tolerance=FLOAT32_INSIDE)


def most_rows(program, rank=0):
    """That an attention has at a time."""
    graphs = [module.graph for module in program.graph(rank).modules() if isinstance(module, torch.fx.GraphModule)]
    attentions = [node for graph in graphs for node in graph.nodes if "atten" in str(node.target)]
    values = [x.meta.get("val") for node in attentions for x in node.all_input_nodes]
    return max(len(value) for value in values if isinstance(value, torch.Tensor) and value.ndim == 4)


def moved_on_dp(program):
    return [each for each in program.collectives(0) if "dp" in each.axes and each.kind != "all_reduce"]


@pytest.mark.parametrize("name", ["apart", *(pytest.param(name, marks=long) for name in [*STEPS][1:])])
def test_each_rank_and_microbatch_has_its_own_samples(name):
    program = trained(name, ap.Mesh(dp=2), microbatches=2)
    assert most_rows(program) == (6 if name == "per query" else 4) and not moved_on_dp(program)


@long
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("axis", ["pp", "cp", "tp"])
def test_beside_another_axis(name, axis):
    specs = {"*.q_proj.weight": ("tp", None)} if axis == "tp" and name in ("apart", "collated", "reward") else None
    program = trained(name, ap.Mesh(dp=2, **{axis: 2}), specs=specs and LLAMA_SPECS, microbatches=2)
    assert not moved_on_dp(program)
    assert axis == "cp" or most_rows(program) == (6 if name == "per query" else 4)


@long
@pytest.mark.parametrize("name", [*STEPS, "in batch"])
def test_changing_rows_and_lengths(name):
    with never_giving_up_symbols():
        program = trained(name, ap.Mesh(dp=2), [(8, 6), (13, 9), (11, 7), (12, 10)], microbatches=2)
    assert trace_count(program) == 2


@long
@pytest.mark.parametrize("microbatches", [1, 2])
def test_passages_that_every_query_meets_are_cut_too(microbatches):
    program = trained("in batch", ap.Mesh(dp=2), [(8, 6)], microbatches=microbatches)
    assert most_rows(program) == 12 // microbatches
    assert max(each.bytes for each in moved_on_dp(program)) == 24 * 16 * 8
