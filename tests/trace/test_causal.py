"""A mask becomes a band and formulas of small operands. One that is causal by construction takes the causal kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import autopar as ap
from autopar.rank.ring import RINGS, ring_attention, ring_attention_backward
from tests.models.families import FLOAT32_INSIDE, LAYERS, LLAMA_SPECS, VOCABULARY, gpt2, llama
from tests.support import Tensors, assert_matches_one_device, collective_counts, parallelized, randn

own, S, INF = torch.ops.autopar, 6, torch.inf


def keys(count=S):
    return torch.arange(count)


def queries(count=S):
    return torch.arange(count)[:, None]


def flipped(row, column):
    mask = keys() <= queries()
    mask[row, column] = ~mask[row, column]
    return mask


def in_one_document(lengths):
    documents = torch.tensor([[0] * length + [1] * (S - length) for length in lengths])[:, None]
    return (keys() <= queries()) & (documents[..., None] == documents[:, :, None])


def with_prefix(mask):
    mask[:, :2] = True
    mask[-4:-1, 1:4] = (keys(3) + queries(3)) % 2 == 0
    return mask


CAUSAL = {
    "positions": lambda: keys() <= queries(),
    "shifted positions": lambda: ~((queries() + 8).int().expand(2, 1, S, S) < keys() + 8),
    "tril": lambda: torch.ones(S, S, dtype=torch.bool).tril(),
    "additive": lambda: torch.nn.Transformer.generate_square_subsequent_mask(S, dtype=torch.float64),
    "least number": lambda: torch.full((S, S), torch.finfo(torch.float32).min).double() * (keys() > queries()),
    "transposed": lambda: torch.ones(2, 1, S, S).triu().mT == 1,
    "cropped": lambda: torch.ones(1, 1, 9, 11).tril(1)[:, :, 2 : 2 + S, 3 : 3 + S].bool(),
    "literal": lambda: torch.tensor([[column <= row for column in range(S)] for row in range(S)]),
    "wide window": lambda: (keys() <= queries()) & (queries() - keys() < S),
    "one document": lambda: in_one_document([S, S]),
    "more keys": lambda: keys(9) <= queries(),
    "fewer keys": lambda: keys(4) <= queries(),
}
IDLE = {"ones": lambda: torch.ones(S, S).bool(), "positions from 0": lambda: (queries() >= 0).expand(2, 1, S, S)}
BANDS = {
    "one more diagonal": (lambda: keys() <= queries() + 1, None, 1),
    "anti-causal": (lambda: keys() >= queries(), 0, None),
    "window": (lambda: (keys() <= queries()) & (queries() - keys() < S - 1), 2 - S, 0),
    "last keys": (lambda: keys(9) <= queries() + 3, None, 3),
    "cropped off centre": (lambda: torch.ones(9, 9).tril()[1 : 1 + S, :S].bool(), None, 1),
    "both sides": (lambda: (queries() - keys()).abs() <= 2, -2, 2),
    "filled": (
        lambda: torch.zeros(S, S).double().masked_fill((keys() > queries()) | (keys() < queries() - 1), -INF),
        -1,
        0,
    ),
    "first row blind": (lambda: torch.ones(S, S).double().tril(-1).log(), None, -1),
}
OTHERS = {
    "first row uniform": lambda: (keys() >= queries()).double() * torch.finfo(torch.float64).min,
    "table": lambda: torch.linspace(0, 1, S).double().sin()[(queries() - keys()).abs()],
    "prefix": lambda: with_prefix(torch.ones(S, S).tril().bool()),
    "heads in the batch": lambda: (keys() <= queries() + torch.arange(4).view(4, 1, 1)).view(2, 2, S, S),
    "every other": lambda: torch.ones(2 * S, S).tril()[::2].bool(),
    "one hole": lambda: flipped(4, 2),
    "one peek": lambda: flipped(2, 4),
    "literal with a hole": lambda: torch.tensor([[c <= r and (r, c) != (4, 2) for c in range(S)] for r in range(S)]),
    "two documents in a row": lambda: in_one_document([S, 3]),
    "equal only at the border": lambda: keys() <= queries() * 2,
    "sum of positions": lambda: (keys() <= queries()) & (keys() + queries() < 9),
    "reshaped": lambda: torch.ones(4, 9).tril().reshape(S, S).bool() | (keys() == 0),
    "soft": lambda: (keys() > queries()).double() * -5,
    "biased": lambda: torch.where(keys() <= queries(), (keys() - queries()).double(), -INF),
    "one for each row": lambda: keys() <= queries() + torch.arange(2).view(2, 1, 1, 1),
}


def attention_nodes(program, rank=0):
    modules = [module for module in program.graph(rank).modules() if hasattr(module, "graph")]
    ops = own.attention.default, own.attention_backward.default, ring_attention, ring_attention_backward
    return [node for module in modules for node in module.graph.nodes if node.target in ops]


def attention_calls(program, rank=0):
    """For each call, backward included: whether it has a mask, whether it is causal, and the heads of its keys."""
    return {
        (
            bool(node.args[-1]),
            node.kwargs.get("highest") == 0,
            node.args[2 + 2 * (node.target in RINGS)].meta["val"].shape[1],
        )
        for node in attention_nodes(program, rank)
    }


def has_square(program, rank=0):
    operands = (x.meta["val"] for node in attention_nodes(program, rank) for x in node.args[-1])
    return any(x.ndim == 4 and 1 not in x.shape[2:] for x in operands)


MASKS = CAUSAL | IDLE | OTHERS | {name: make for name, (make, *_) in BANDS.items()}
DENSE = {"one hole", "one peek", "literal with a hole", "reshaped"}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_proved_mask_goes(name):
    def loss(model, q, k):
        return F.scaled_dot_product_attention(q * model.w, k * model.w, k, MASKS[name]()).square().sum()

    batch = randn(2, 2, S, 4), randn(2, 2, MASKS[name]().shape[-1], 4)
    program = assert_matches_one_device(Tensors(w=randn(4)), loss, [batch], ap.Mesh(dp=2))
    assert has_square(program) == (name in DENSE)
    for node in attention_nodes(program):
        assert bool(node.args[-1]) == (name in OTHERS)
        band = BANDS[name][1:] if name in BANDS else (None, 0 if name in CAUSAL else None)
        assert name in OTHERS or (node.kwargs.get("lowest"), node.kwargs.get("highest")) == band


def test_a_causal_mask_from_the_batch_stays():
    def loss(model, x, mask):
        return F.scaled_dot_product_attention(x * model.w, x, x, mask).square().sum()

    batches = [(randn(2, 2, S, 4), MASKS[name]().expand(2, 1, S, S)) for name in ("tril", "window")]
    assert_matches_one_device(Tensors(w=randn(4)), loss, batches, ap.Mesh(dp=2))


def repeated(x):
    return x[:, :, None].expand(2, 2, 3, S, 4).reshape(2, 6, S, 4)


@pytest.mark.parametrize(
    ("repeat", "penalty", "heads"),
    [
        (repeated, 0, 2),
        (lambda x: x.repeat_interleave(3, 1), 0, 2),
        (lambda x: repeated(x.detach()), 0, 2),
        (repeated, 1, 6),
        (lambda x: x[:, None].expand(2, 3, 2, S, 4).reshape(2, 6, S, 4), 0, 6),
    ],
    ids=["expanded", "interleaved", "frozen", "read again", "tiled"],
)
def test_repeated_heads_are_shared_again(repeat, penalty, heads):
    def loss(model, q, x):
        k, v = repeat(x * model.w), repeat(x + model.w)
        total = F.scaled_dot_product_attention(q * model.w, k, v, is_causal=True).square().sum()
        return total + k.sin().sum() if penalty else total

    batch = randn(2, 6, S, 4), randn(2, 2, S, 4)
    program = assert_matches_one_device(Tensors(w=randn(4)), loss, [batch], ap.Mesh(dp=2))
    assert attention_calls(program) == {(False, True, heads)}


def uncached_loss(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


PLANS = {
    "dp and tp": (ap.Mesh(dp=2, tp=2), LLAMA_SPECS, {}, (False, True, 1)),
    "more ranks than heads": (ap.Mesh(tp=4), LLAMA_SPECS, {}, (False, True, 1)),
    "cut sequence": (ap.Mesh(cp=3), {"batch.0": (None, "cp")}, {}, (False, True, 2)),
    "pipeline": (ap.Mesh(pp=2), None, {"microbatches": 2, "recompute": "model.layers.*"}, (False, True, 2)),
    "independent": (ap.Mesh(dp=2), None, {"microbatches": 2, "independent_microbatches": True}, (False, True, 2)),
}


@pytest.mark.parametrize(("mesh", "specs", "strategy", "call"), PLANS.values(), ids=PLANS)
def test_llama_without_a_cache(mesh, specs, strategy, call):
    batch, options = (torch.randint(VOCABULARY, (8, 7)),), {"strategy": ap.Strategy(**strategy)}
    program = assert_matches_one_device(
        llama(), uncached_loss, [batch], mesh, specs, tolerance=FLOAT32_INSIDE, **options
    )
    assert attention_calls(program, mesh.size - 1) == {call}
    if mesh.names == ("dp", "tp"):
        assert collective_counts(program, "tp") == {"all_reduce": 4 * LAYERS}


@pytest.mark.parametrize(("make", "heads"), [(llama, 2), (gpt2, 4)])
def test_under_autocast(make, heads):
    model, ids = make().float(), torch.randint(VOCABULARY, (2, 7))
    with torch.autocast("cpu", torch.bfloat16):
        expected = uncached_loss(model, ids)
    wanted = dict(zip(dict(model.named_parameters()), torch.autograd.grad(expected, [*model.parameters()])))
    program = parallelized(model, uncached_loss, ap.Mesh(dp=1), precision="bf16")
    torch.testing.assert_close(program.value_and_grad(ids), (expected, wanted), rtol=0.02, atol=0.003)
    assert attention_calls(program) == {(False, True, heads)}


def test_llama_at_4096_tokens_allocates_no_square():
    """The compile included. A square of flags would take a byte for each pair of tokens."""
    model, ids = llama(num_hidden_layers=1).float(), torch.randint(VOCABULARY, (1, 4096))
    program = parallelized(model, uncached_loss, ap.Mesh(dp=1))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        program.value_and_grad(ids)
    sizes = [event.nbytes() for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert 4096 * VOCABULARY * 4 <= max(sizes) < 4096**2 // 2
