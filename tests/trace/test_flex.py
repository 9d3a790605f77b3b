"""`flex_attention` against dense scores on one device. Torch's own has no backward on a CPU."""

import copy
import functools
import sys

import pytest
import torch
import transformers
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention

import autopar as ap
from autopar.rank.kernels import blocks
from autopar.torch_private import FakeTensor
from tests.export.test_export import exported
from tests.support import Tensors, assert_matches_one_device, parallelized, randn, sgd, trace_count
from tests.trace.test_causal import attention_nodes, has_square

B, H, S, INF = 4, 4, 12, torch.inf
HEADS = dict.fromkeys("qkv", ("tp", None, None))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "ON_CPU", blocks.Tiling(True, 64, 4, 4))


def dense(q, k, v, score_mod=None, block_mask=None, scale=None, enable_gqa=False, return_aux=None):
    """What torch's compiled kernel computes."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    at = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = scores if score_mod is None else score_mod(scores, *at)
    if block_mask is not None:
        seen = block_mask.mask_mod(*at) & listed(block_mask, block_mask.kv_num_blocks, block_mask.kv_indices)
        if block_mask.full_kv_indices is not None:
            seen |= listed(block_mask, block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
        scores = scores.masked_fill(~seen, -INF)
    out = torch.ops.aten._safe_softmax(scores, -1) @ v
    is_blind = (scores == -INF).all(-1)
    lse = scores.masked_fill(is_blind[..., None], 0).logsumexp(-1).masked_fill(is_blind, -INF)
    return (out, flex.AuxOutput(lse)) if return_aux else out


def listed(mask, counts, indices):
    table = BlockMask.from_kv_blocks(counts, indices).to_dense().bool()
    table = table.repeat_interleave(mask.BLOCK_SIZE[0], 2).repeat_interleave(mask.BLOCK_SIZE[1], 3)
    return table[..., : mask.shape[2], : mask.shape[3]]


def attend(model, x, *args, kernel=flex_attention, **options):
    q, k, v = (x[:, None] @ weight for weight in (model.q, model.k, model.v))
    return (kernel if isinstance(q, FakeTensor) else dense)(q, k, v, *args, enable_gqa=True, **options)


def layer(value_size=4, **more):
    return Tensors(q=randn(H, 3, 4) / 2, k=randn(2, 3, 4) / 2, v=randn(2, 3, value_size), **more)


def batch(length=S):
    return randn(B, length, 3), torch.randint(3, (B, length)).sort().values


def causal(b, h, q, k):
    return q >= k


def in_documents(documents, size=4):
    def same(b, h, q, k):
        return documents[b, q] == documents[b, k]

    rows, length = documents.shape
    return create_block_mask(and_masks(causal, same), rows, None, length, length, "cpu", BLOCK_SIZE=size)


def keywords(program):
    return attention_nodes(program)[0].kwargs


SLOPES = torch.linspace(0.1, 0.4, H).double()
MASKS = {
    "causal": (lambda d: causal, {"highest": 0}),
    "window": (lambda d: and_masks(causal, lambda b, h, q, k: q - k < 3), {"lowest": -2, "highest": 0}),
    "prefix": (lambda d: flex.or_masks(causal, lambda b, h, q, k: k < d[b, -1] + h), None),
    "blind rows": (lambda d: lambda b, h, q, k: (d[b, q] > d[b, k]) & (q // 2 != k // 2), None),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_mod_becomes_a_band_and_a_formula(name):
    def loss(model, x, documents):
        mask = create_block_mask(MASKS[name][0](documents), B, H, S, S, "cpu")
        return attend(model, x, block_mask=mask, scale=0.3).sin().mean()

    program = assert_matches_one_device(layer(), loss, [batch()], ap.Mesh(dp=2, tp=2), HEADS)
    assert not has_square(program)
    assert MASKS[name][1] in (None, keywords(program))


def forgetting(gates):
    return lambda s, b, h, q, k: s + gates[b, h, k] - gates[b, h, q]


SCORES = {
    "alibi": lambda m, d: lambda s, b, h, q, k: s - SLOPES[h] * (q - k).abs(),
    "logarithm": lambda m, d: lambda s, b, h, q, k: s - (q - k + 1).double().log(),
    "soft cap": lambda m, d: lambda s, b, h, q, k: 2 * torch.tanh(s / 2),
    "hiding": lambda m, d: lambda s, b, h, q, k: torch.where((d[b, q] != d[b, k]), s, -INF),
    "least number": lambda m, d: lambda s, b, h, q, k: torch.where((d[b, q] != d[b, k]), s, -1e300),
    "trained": lambda m, d: lambda s, b, h, q, k: s * m.gain.exp() + m.table[h, q - k] * m.slopes[h],
    "four dims": lambda m, d: lambda s, b, h, q, k: s + m.deep[h, d[b, q] - 1, d[b, k], (q - k) % 2],
    "forgetting": lambda m, d: forgetting(m.slopes.sin()[:, None] * d[:, None].cumsum(2)),
    "detached": lambda m, d: lambda s, b, h, q, k: s * m.table[h, q - k].detach() + m.table[0, k],
}


def scored(name, model, x, documents, **options):
    mask = create_block_mask(causal, None, None, x.shape[1], x.shape[1], "cpu")
    total = attend(model, x, SCORES[name](model, documents), mask, **options).sin().mean()
    return total + sum(weight.square().mean() for weight in model.parameters())


def with_tables():
    return layer(table=randn(H, 20), slopes=randn(H), gain=randn(1)[0], deep=randn(H, 3, 3, 2))


@pytest.mark.parametrize("name", SCORES)
def test_a_score_mod(name):
    loss = functools.partial(scored, name)
    program = assert_matches_one_device(with_tables(), loss, [batch()], ap.Mesh(dp=2, tp=2), HEADS)
    assert not has_square(program) and keywords(program)["highest"] == 0
    assert ("score" in keywords(program)) == (name not in ("alibi", "logarithm"))


PLANS = {
    "cut sequence": (ap.Mesh(cp=2), None, {}),
    "cut through a group": (ap.Mesh(tp=4), {"q": HEADS["q"], "table": ("tp", None)}, {}),
    "microbatches": (ap.Mesh(dp=2), None, {"microbatches": 2, "zero": 3}),
    "independent": (ap.Mesh(dp=1), None, {"microbatches": 2, "independent_microbatches": True}),
    "inductor": pytest.param(ap.Mesh(dp=1), None, {"inductor": True}, marks=pytest.mark.long),
}


@pytest.mark.parametrize(("mesh", "specs", "strategy"), PLANS.values(), ids=PLANS)
def test_documents_tables_and_sinks_on_any_plan(mesh, specs, strategy):
    def loss(model, x, documents):
        options = {"kernel": torch.compile(flex_attention, fullgraph=True), "return_aux": AuxRequest(lse=True)}
        out, aux = attend(model, x, SCORES["trained"](model, documents), in_documents(documents), **options)
        return (out * (aux.lse - model.slopes[:, None]).sigmoid()[..., None]).sin().mean()

    model = layer(6, table=randn(H, 20), slopes=randn(H), gain=randn(1)[0])
    program = assert_matches_one_device(model, loss, [batch()], mesh, specs, strategy=ap.Strategy(**strategy))
    assert not has_square(program)
    assert program.estimate() and "score becomes" in str(program.explain())


def test_the_log_sum_exp_of_a_fused_call_and_of_blind_rows():
    def loss(model, x, documents):
        mask = create_block_mask(MASKS["blind rows"][0](documents), B, None, S, S, "cpu")
        out, aux = attend(model, x, None, mask, return_aux=AuxRequest(lse=True))
        return out.sin().mean() + aux.lse.sigmoid().mean(), aux.lse

    program = assert_matches_one_device(layer(2), loss, [batch()], ap.Mesh(dp=2))
    assert "score" not in keywords(program)


def test_lengths_change_without_a_compile_for_each():
    def loss(model, x, documents):
        def score_mod(s, b, h, q, k):
            return s.tanh() + model.table[h, (q - k) * 4 // 3] * ((q + k) < x.shape[1])

        return attend(model, x, score_mod, in_documents(documents)).sin().mean()

    model = layer(table=randn(H, 20))
    program = assert_matches_one_device(model, loss, [batch(n) for n in (6, 7, 9, 13)], ap.Mesh(dp=2))
    assert trace_count(program) <= 4 and not has_square(program)


@pytest.mark.parametrize("mesh", [ap.Mesh(dp=2), ap.Mesh(cp=2)], ids=["dp", "cp"])
def test_a_new_mask_in_each_batch(mesh):
    def loss(model, x, mask):
        return attend(model, x, block_mask=mask).sin().mean()

    batches = [(x, in_documents(documents)) for x, documents in (batch() for _ in range(3))]
    program = assert_matches_one_device(layer(), loss, batches[:1], mesh)
    assert not has_square(program)
    assert trace_count(assert_matches_one_device(layer(), loss, batches, mesh)) == trace_count(program)


def test_masks_in_the_batch_change_their_lengths_without_a_compile_for_each():
    def loss(model, x, mask):
        return attend(model, x, block_mask=mask).sin().mean()

    batches = [(x, in_documents(documents)) for x, documents in map(batch, (7, 10, 13, 18))]
    program = assert_matches_one_device(layer(), loss, batches, ap.Mesh(dp=2))
    assert trace_count(program) <= 4
    with pytest.raises(ap.TraceError, match="is for scores of"):
        program.value_and_grad(batch(17)[0], batches[-1][1])


def test_an_export_takes_new_masks_of_the_same_function(tmp_path, monkeypatch):
    def loss(model, x, mask):
        return attend(model, x, block_mask=mask).sin().mean()

    def masked(mod):
        return randn(B, S, 3), create_block_mask(mod, B, None, S, S, "cpu", BLOCK_SIZE=4)

    def within(documents):
        return lambda b, h, q, k: documents[b, q] == documents[b, k]

    def after(documents):
        return lambda b, h, q, k: documents[b, q] >= documents[b, k]

    monkeypatch.setattr(sys, "path", list(sys.path))
    model = layer()
    program = parallelized(model, loss, ap.Mesh(dp=1), optimizer=sgd(model.parameters()))
    trainer = exported(program.compile(*masked(within(batch()[1]))), tmp_path)
    for given in (masked(within(batch()[1])) for _ in range(2)):
        torch.testing.assert_close(trainer.step(*given), program.step(*given))
    with pytest.raises(Exception, match="is part of the exported code"):  # The folder has its own class of errors.
        trainer.step(*masked(after(batch()[1])))


def test_a_mask_that_is_replaced_between_steps():
    model = layer()
    program = parallelized(model, lambda model, x: attend(model, x, block_mask=model.mask).sin().mean(), ap.Mesh(dp=2))
    for _ in range(3):
        x, documents = batch()
        model.mask = in_documents(documents)
        torch.testing.assert_close(program.evaluate(x), attend(model, x, block_mask=model.mask).sin().mean())


def test_a_mask_that_the_step_caches():
    cached = functools.lru_cache(create_block_mask)

    def loss(model, x):
        return attend(model, x, block_mask=cached(causal, None, None, S, S, "cpu")).sin().mean()

    model, (x, _) = layer(), batch()
    program = parallelized(copy.deepcopy(model), loss, ap.Mesh(dp=2))
    for _ in range(3):
        torch.testing.assert_close(program.evaluate(x), loss(model, x))
    assert keywords(program) == {"highest": 0}


@pytest.mark.parametrize("inside", [False, True])
def test_listed_blocks_hide_more_and_full_ones_less(inside):
    counts, indices = torch.randint(2, (2, B, 1, 3)).int(), torch.rand(B, 1, 3, 4).argsort().int()

    def make():
        lists = counts[0] + 1, indices, counts[1], indices.flip(-1)
        return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=(4, 3), mask_mod=causal)

    def loss(model, x, mask=make()):  # noqa: B008
        return attend(model, x, block_mask=make() if inside else mask).sin().mean()

    assert not has_square(assert_matches_one_device(layer(), loss, [batch()[:1]], ap.Mesh(dp=2)))


def test_the_reference_agrees_with_torch():
    q, k, v, mask = randn(B, H, S, 4), randn(B, 2, S, 4), randn(B, 2, S, 6), in_documents(batch()[1])
    given, options = (q, k, v, SCORES["alibi"](None, None), mask), {"enable_gqa": True}
    program = ap.parallelize(lambda *args: flex_attention(*args, *given[3:], **options), None, {}, mesh=ap.Mesh(dp=2))
    torch.testing.assert_close(program.evaluate(q, k, v), dense(*given))
    with pytest.warns(UserWarning, match="without torch.compile"):  # And it is torch's again after a trace.
        torch.testing.assert_close(flex_attention(*given, **options), dense(*given))


REFUSED = {
    "reads its argument in Python": {"score_mod": lambda s, b, h, q, k: s if q > k else -s},
    "draws random numbers": {"score_mod": lambda s, b, h, q, k: s + torch.rand_like(s)},
    "not for one element": {"score_mod": lambda s, b, h, q, k: (s * SLOPES).sum()},
    "by more than integers": {"score_mod": lambda s, b, h, q, k: s + SLOPES[None][:, h]},
    "no max_scores": {"return_aux": AuxRequest(max_scores=True)},
    "is for scores of": {"mask": (causal, None, None, S + 1, S)},
    "made with H=None": {"mask": (lambda b, h, q, k: q >= k + h, None, None, S, S)},
}


@pytest.mark.parametrize("problem", REFUSED)
def test_refusals(problem):
    def loss(model, x, mask=None, **options):
        return attend(model, x, block_mask=mask and create_block_mask(*mask), **options).sum()

    program = parallelized(layer(), lambda model, x: loss(model, x, **REFUSED[problem]), ap.Mesh(dp=2))
    with pytest.raises(ap.TraceError, match=problem):
        program.value_and_grad(batch()[0])


@pytest.mark.parametrize(
    ("family", "axes"), [("Llama", {"dp": 2}), pytest.param("Gemma2", {"cp": 2, "tp": 2}, marks=pytest.mark.long)]
)
def test_transformers(family, axes):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=32, num_hidden_layers=2, head_dim=4, sliding_window=5, attn_logit_softcapping=0.01, **sizes
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config).double()
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    model.set_attn_implementation("flex_attention")

    def loss(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss

    program = parallelized(model, loss, ap.Mesh(**axes), {"*.q_proj.weight": ("tp", None)} if "tp" in axes else None)
    for _ in range(3):
        given = torch.randint(32, (B, S)), (torch.arange(S) < torch.randint(9, S, (B, 1))).long()
        expected = loss(eager, *given)
        wanted = dict(zip(dict(eager.named_parameters()), torch.autograd.grad(expected, [*eager.parameters()])))
        torch.testing.assert_close(program.value_and_grad(*given), (expected, wanted), rtol=1e-4, atol=1e-6)
    assert trace_count(program) <= 2 and not has_square(program) and keywords(program)["highest"] == 0
