"""Masks and attention dropout of unmodified models keep their structure. Blocks have a few tokens, but for memory."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.profiler import ProfilerActivity, profile

import autopar as ap
from autopar.rank.kernels import blocks
from tests.models.families import FLOAT32_INSIDE, LLAMA_SPECS, VOCABULARY, gpt2, llama
from tests.support import Tensors, assert_matches_one_device, never_giving_up_symbols, parallelized, randn
from tests.trace.test_causal import attention_calls, attention_nodes, has_square

long = pytest.mark.long
ON_CPUS = ap.Strategy(cluster=ap.Cluster(asynchronous=False))
SIZES = {"hidden_size": 16, "intermediate_size": 12, "vocab_size": VOCABULARY, "num_attention_heads": 4}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "ON_CPU", blocks.Tiling(True, 32, 2, 4))


def decoder(name, layers=1, **options):
    config = hf.AutoConfig.for_model(name, **SIZES, num_hidden_layers=layers, num_key_value_heads=2, **options)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").double()


def bert(dropout=0.0):
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": dropout}
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES, **rates, num_hidden_layers=1)).double()


def padded(length, rows=4):
    """The first row has no padding, and the others have it on both sides."""
    mask = (torch.arange(length) >= torch.arange(rows)[:, None]) & (
        torch.arange(length) < length - torch.arange(rows)[:, None] * 2
    )
    return torch.randint(VOCABULARY, (rows, length)), mask.long()


def packed(length, rows=4):
    positions = [torch.cat([torch.arange(3 + row), torch.arange(2), torch.arange(length)]) for row in range(rows)]
    return torch.randint(VOCABULARY, (rows, length)), torch.stack([each[:length] for each in positions])


def padded_loss(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, labels=ids).loss


def packed_loss(model, ids, positions):
    return model(input_ids=ids, position_ids=positions, labels=ids, use_cache=False).loss


def structures(program, rank=0):
    names = "lowest", "highest", "visible"
    return {tuple(map(node.kwargs.get, names)) for node in attention_nodes(program, rank)}


MIXED = {"layers": 2, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 4}
MODELS = [
    pytest.param(lambda: decoder("mistral", sliding_window=5), [(-4, 0)], id="Mistral"),
    pytest.param(lambda: decoder("llama"), [(None, 0)], id="Llama", marks=long),
    pytest.param(lambda: decoder("qwen3", head_dim=4), [(None, 0)], id="Qwen", marks=long),
    pytest.param(lambda: gpt2(n_layer=1), [(None, 0)], id="GPT-2", marks=long),
    pytest.param(lambda: decoder("gemma3_text", **MIXED), [(-4, 0), (None, 0)], id="Gemma 3", marks=long),
]


@pytest.mark.parametrize(("make", "bands"), MODELS)
@pytest.mark.parametrize(
    ("loss", "batch", "formula"),
    [(padded_loss, padded, "x0"), (packed_loss, packed, "x0 == x1")],
    ids=["padded", "packed"],
)
def test_a_decoder_with_its_queries_cut(small_blocks, make, bands, loss, batch, formula):
    mesh, specs = ap.Mesh(cp=2), {"batch.*": (None, "cp")}
    program = assert_matches_one_device(make(), loss, [batch(13)], mesh, specs, tolerance=FLOAT32_INSIDE)
    assert structures(program, 1) == {(*band, formula) for band in bands} and not has_square(program, 1)
    assert {tuple(node.kwargs["queries"]) for node in attention_nodes(program, 0)} == {(0, 3, 9, 13)}
    assert {heads for *_, heads in attention_calls(program)} == {getattr(make().config, "num_key_value_heads", 4)}


@long
def test_an_encoder_with_padding(small_blocks):
    program = assert_matches_one_device(bert(), padded_loss, [padded(13)], ap.Mesh(dp=2), tolerance=FLOAT32_INSIDE)
    assert structures(program) == {(None, None, "x0")} and not has_square(program)


@long
@pytest.mark.parametrize(("loss", "batch"), [(padded_loss, padded), (packed_loss, packed)], ids=["padded", "packed"])
@pytest.mark.parametrize(("mesh", "rows"), [(ap.Mesh(dp=2), 4), (ap.Mesh(cp=2), 1)], ids=str)
def test_one_plan_serves_lengths_on_both_sides_of_the_window(small_blocks, loss, batch, mesh, rows):
    model, batches = (
        decoder("mistral", sliding_window=11, use_cache=False),
        [batch(length, rows) for length in (8, 9, 14, 23)],
    )
    specs = {"batch.*": (None, "cp")} if rows == 1 else None
    with never_giving_up_symbols():
        program = assert_matches_one_device(model, loss, batches[:2], mesh, specs, tolerance=FLOAT32_INSIDE)
        before = program.compiles
        program.gather()
        results = [program.value_and_grad(*each)[0] for each in batches[2:]]
    assert program.compiles == before and all(each.isfinite() for each in results)
    assert_matches_one_device(model, loss, batches, mesh, specs, tolerance=FLOAT32_INSIDE)


@long
@pytest.mark.parametrize(
    ("mesh", "specs", "strategy"),
    [
        (ap.Mesh(tp=4), LLAMA_SPECS, {"recompute": "cheap"}),
        (ap.Mesh(pp=2), None, {"microbatches": 2, "recompute": "model.layers.*"}),
        (ap.Mesh(dp=2, cp=2), {"batch.*": ("dp", "cp")}, {"zero": 3, "microbatches": 2}),
    ],
    ids=["tp", "pp", "cp"],
)
def test_dropout_and_a_window_are_the_same_on_every_mesh(small_blocks, mesh, specs, strategy):
    def program(mesh, specs=None, **options):
        torch.manual_seed(0)
        layers = strategy.get("microbatches", 1)
        return parallelized(
            decoder("mistral", layers, sliding_window=5, attention_dropout=0.3), padded_loss, mesh, specs, **options
        )

    batch = padded(13)
    expected = program(ap.Mesh(dp=1)).value_and_grad(*batch)
    cut = program(mesh, specs, strategy=ap.Strategy(**strategy))
    torch.testing.assert_close(cut.value_and_grad(*batch), expected, **FLOAT32_INSIDE)
    assert not has_square(cut) and cut.verify(*batch)


def alibi(x, slopes):
    distance = torch.arange(x.shape[2]) - torch.arange(x.shape[2])[:, None]
    return (slopes.view(-1, 1, 1) * distance).masked_fill(distance > 0, -torch.inf)


def prefix(x, lengths):
    mask = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool).tril()
    return (mask | (torch.arange(x.shape[2]) < lengths[:, None, None])).unsqueeze(1)


def least(x, lengths):
    """Left padding, where a row that sees no key is uniform over all of them."""
    mask = x.new_full((x.shape[2], x.shape[2]), torch.finfo(x.dtype).min).triu(1)[None, None].repeat(2, 1, 1, 1)
    return mask.masked_fill((torch.arange(x.shape[2]) < lengths[:, None])[:, None, None], torch.finfo(x.dtype).min)


@pytest.mark.parametrize(
    ("make", "given", "highest"),
    [
        (alibi, torch.tensor([0.5, 0.25]).double(), 0),
        (prefix, torch.tensor([3, 7]), None),
        (least, torch.tensor([0, 6]), None),
    ],
    ids=["ALiBi", "prefix", "least"],
)
def test_masks_written_by_hand(small_blocks, make, given, highest):
    def loss(model, x, given):
        return F.scaled_dot_product_attention(x * model.w, x + model.w, x * model.w, make(x, given)).square().sum()

    batches, specs = [(randn(2, 2, length, 4), given) for length in (11, 14, 9)], {"batch.0": (None, None, "cp", None)}
    with never_giving_up_symbols():
        program = assert_matches_one_device(Tensors(w=randn(4)), loss, batches, ap.Mesh(cp=2), specs)
    assert not has_square(program) and {node.kwargs.get("highest") for node in attention_nodes(program)} == {highest}
    assert program.verify(*batches[0])


def test_dropout_draws_what_the_whole_scores_would(small_blocks):
    def by_hand(q, k, v, dropout_p, is_causal):
        scores = (q @ k.mT / 2).masked_fill(torch.ones(11, 11).triu(1).bool(), -torch.inf)
        return F.dropout(scores.softmax(-1), dropout_p) @ v

    def program(attend, mesh):
        def loss(model, x):
            return attend(x * model.w, x + model.w, x * model.w, dropout_p=0.3, is_causal=True).square().sum()

        torch.manual_seed(0)
        return parallelized(Tensors(w=randn(4)), loss, mesh)

    x = randn(2, 3, 11, 4)
    expected = program(by_hand, ap.Mesh(dp=1)).value_and_grad(x)
    cut = program(lambda *args, **options: F.scaled_dot_product_attention(*args, **options), ap.Mesh(dp=2))
    torch.testing.assert_close(cut.value_and_grad(x), expected)
    assert "1 x the step: causal, dropout 0.3; in blocks" in cut.explain()


@long
def test_inductor_calls_the_blocks(small_blocks):
    def loss(model, x, lengths):
        q = (x * model.w).sin()
        return F.scaled_dot_product_attention(q, q, q, prefix(x, lengths)).square().sum()

    batches = [(randn(2, 2, length, 4), torch.tensor([3, 7])) for length in (11, 14)]
    assert_matches_one_device(Tensors(w=randn(4)), loss, batches, ap.Mesh(dp=1), strategy=ap.Strategy(inductor=True))


def test_a_gradient_penalty_sees_the_same_dropout(small_blocks, monkeypatch):
    def loss(model, x):
        q = x * model.w
        out = F.scaled_dot_product_attention(q, q, q, prefix(x, torch.tensor([2, 4])), 0.3).square().sum()
        return out + torch.autograd.grad(out, q, create_graph=True)[0].square().sum()

    def step():
        torch.manual_seed(0)
        program = parallelized(Tensors(w=randn(4)), loss, ap.Mesh(dp=2))
        return program.value_and_grad(randn(2, 2, 7, 4)), bool(attention_nodes(program))

    made, is_in_blocks = step()
    monkeypatch.undo()
    expected, is_short_in_blocks = step()
    torch.testing.assert_close(made, expected)
    assert is_in_blocks and not is_short_in_blocks


@long
def test_a_mask_function_under_vmap(small_blocks):
    def loss(model, x, mask, starts):
        def is_prefix(row, head, query, key):
            return key < starts[row]

        config = hf.LlamaConfig(attn_implementation="sdpa")
        made = hf.masking_utils.create_causal_mask(config, x[:, 0], mask, None, or_mask_function=is_prefix)
        return F.scaled_dot_product_attention(x * model.w, x, x, made).square().sum()

    batch = randn(4, 2, 13, 4), padded(13)[1], torch.tensor([3, 5, 0, 9])
    assert not has_square(assert_matches_one_device(Tensors(w=randn(4)), loss, [batch], ap.Mesh(dp=2)))


def test_torchs_own_layer_with_both_masks(small_blocks):
    def loss(model, x, is_padding):
        future = torch.ones(9, 9, dtype=torch.bool).triu(1)
        return model(x, x, x, is_padding, need_weights=False, attn_mask=future)[0].square().sum()

    model, batch = nn.MultiheadAttention(8, 2, batch_first=True).double(), (randn(4, 9, 8), padded(9)[1] == 0)
    program = assert_matches_one_device(model, loss, [batch], ap.Mesh(dp=2))
    assert structures(program) == {(None, 0, "~x0")} and not has_square(program)


def allocations(program, *batch):
    """The largest block and the peak, in bytes, of a compile and a step."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        program.value_and_grad(*batch)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return int(sizes.max()), int(sizes.cumsum(0).max())


@pytest.mark.parametrize(
    ("make", "loss", "batch"),
    [
        pytest.param(lambda: llama(num_hidden_layers=1), padded_loss, lambda: padded(4096, 1), id="ones", marks=long),
        pytest.param(
            lambda: decoder("mistral", sliding_window=1024), padded_loss, lambda: padded(4096, 2), id="window"
        ),
        pytest.param(lambda: decoder("llama"), packed_loss, lambda: packed(4096, 2), id="packed", marks=long),
    ],
)
def test_4096_tokens_allocate_no_square(make, loss, batch):
    """A square of flags would take a byte for each pair of tokens."""
    largest, _ = allocations(parallelized(make().float(), loss, ap.Mesh(dp=1)), *batch())
    assert 4096 * VOCABULARY * 4 <= largest < 4096**2 // 2


@pytest.mark.parametrize(("length", "limit"), [(1536, 32), pytest.param(4096, 128, marks=long)])
def test_a_layer_with_attention_dropout_stays_small(length, limit):
    model, x = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True), torch.randn(1, length, 64)
    program = parallelized(model, lambda model, x: model(x).square().mean(), ap.Mesh(dp=1), strategy=ON_CPUS)
    _, peak = allocations(program, x)
    assert peak < limit * 2**20
    assert program.estimate().peak_bytes == pytest.approx(peak, rel=0.25)
