"""Attention in blocks of a few tokens, against torch on the whole mask. A GPU's way runs on the CPU's kernels."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from autopar.rank.kernels import attending, blocks, blockwise, formulas
from autopar.rank.kernels.blocks import Tiling
from tests.support import EXACT, randn

SCALE, ALL = 0.3, [slice(None)] * 4
TILINGS = {"CPU": Tiling(True, 32, 2, 4), "GPU": Tiling(False, 32, 2, 4), "at once": Tiling(True, 2**20, 64, 64)}
LEAST = torch.finfo(torch.float32).min
VISIBLE = ["", "x0", "x1 == x2", "x0 & (x1 == x2)", "(x4 <= x3) | (x4 < 5)", "remainder.Scalar(x3 - x4, 3) == 1", "x5"]
BIASES = ["", "", "x6 * abs(x3 - x4)", f"to(~x0, torch.float64) * {LEAST}", "log(to(x5, torch.float64))"]
BIASES += [f"to((x4 > x3) | ~x0, torch.float64) * {LEAST}"]


@pytest.fixture(params=TILINGS)
def tiling(request, monkeypatch):
    monkeypatch.setattr(blocks, "ON_CPU", TILINGS[request.param])


def operands_for(queries, keys):
    positions = torch.arange(max(queries, keys))
    padding = (positions >= torch.randint(8, (2, 1))) & (positions < torch.randint(6, 24, (2, 1)))
    documents = (torch.rand(2, len(positions)) < 0.15).cumsum(1)
    lines = [padding[:, None, None, :keys], documents[:, None, :queries, None], documents[:, None, None, :keys]]
    lines += [positions[:queries].view(1, 1, -1, 1), positions[:keys].view(1, 1, 1, -1)]
    drawn = [torch.randint(-(2**62), 2**62, shape) for shape in ((2, 4, queries, 1), (1, 1, 1, keys))]
    return [*lines, torch.rand(2, 1, queries, keys) < 0.3, -torch.rand(1, 4, 1, 1).double(), *drawn]


def expected(grad, q, k, v, operands, lowest=None, highest=None, visible="", bias="", kept="", dropout=0.0):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    distance = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]
    seen = (distance >= (-99 if lowest is None else lowest)) & (distance <= (99 if highest is None else highest))
    seen = seen & formulas.evaluate(visible, operands, ALL) if visible else seen
    mask = torch.where(seen, formulas.evaluate(bias, operands, ALL) if bias else q.new_zeros(()), -torch.inf)
    if kept:
        scores = q @ k.repeat_interleave(2, 1).mT * SCALE + mask
        weights = torch.ops.aten._safe_softmax(scores, -1) * formulas.evaluate(kept, operands, ALL) / (1 - dropout)
        out = weights @ v.repeat_interleave(2, 1)
    else:
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=SCALE, enable_gqa=True)
    return out, *torch.autograd.grad(out, (q, k, v), grad)


def random_case(seed, biases=BIASES):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys = rng.choice([(17, 17), (17, 17), (9, 20), (14, 6)])
    mask = {"lowest": rng.choice([None, None, -1, -6, -11, 2]), "highest": rng.choice([None, 0, 0, 3, -2])}
    mask |= {"visible": rng.choice(VISIBLE) * (rng.random() < 0.7), "bias": rng.choice(biases) * (rng.random() < 0.6)}
    mask |= {"kept": "random_bits(x7, x8) < 1073741824", "dropout": 0.25} if rng.random() < 0.25 else {}
    tensors = randn(2, 4, queries, 4), randn(2, 4, queries, 4), randn(2, 2, keys, 4), randn(2, 2, keys, 4)
    return rng, tensors, operands_for(queries, keys), mask


def runs(rng, length):
    """Two shards, each as its indices and as starts and stops."""
    ends = [0, *sorted(rng.sample(range(1, length), 3)), length]
    pairs = list(itertools.pairwise(ends))
    shards = [[pairs[0], pairs[3]], [pairs[1], pairs[2]]] if rng.random() < 0.5 else [pairs[::2], pairs[1::2]]
    return [([at for run in own for at in range(*run)], [end for run in own for end in run]) for own in shards]


def cut(operands, dim, indices):
    return [x if x.shape[dim] == 1 else x.index_select(dim, torch.tensor(indices)) for x in operands]


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.long)], ids=str)
def test_shards_of_the_queries_match_torch(tiling, seeds):
    for seed in seeds:
        rng, (grad, q, k, v), operands, mask = random_case(seed)
        made = [torch.zeros_like(x) for x in (q, q, k, v)]
        for at, queries in runs(rng, q.shape[2]) if seed % 2 else [(range(q.shape[2]), None)]:
            own, options = cut(operands, 2, at), mask | {"queries": queries}
            out, lse = blockwise.attention(q[:, :, at], k, v, SCALE, own, **options)
            grads = blockwise.attention_backward(grad[:, :, at], q[:, :, at], k, v, out, lse, SCALE, own, **options)
            made[0][:, :, at], made[1][:, :, at] = out, grads[0]
            made[2:] = made[2] + grads[1], made[3] + grads[2]
            assert lse.isfinite().all()
        wanted = expected(grad, q, k, v, operands, **mask)
        torch.testing.assert_close(made, list(wanted), **EXACT, msg=lambda text: f"{seed}, {mask}: {text}")  # noqa: B023


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.long)], ids=str)
def test_parts_of_the_keys_merge(tiling, seeds):
    for seed in seeds:
        rng, (grad, q, k, v), operands, mask = random_case(seed, [text for text in BIASES if str(LEAST) not in text])
        parts = [(at, cut(operands, 3, at), mask | {"keys": keys}) for at, keys in runs(rng, k.shape[2])]
        halves = [blockwise.attention(q, k[:, :, at], v[:, :, at], SCALE, own, **how) for at, own, how in parts]
        out, lse = blockwise.merge(*halves[0], *halves[1])
        made = [out, *(torch.zeros_like(x) for x in (q, k, v))]
        for at, own, how in parts:
            term, made[2][:, :, at], made[3][:, :, at] = blockwise.attention_backward(
                grad, q, k[:, :, at], v[:, :, at], out, lse, SCALE, own, **how
            )
            made[1] += term
        wanted = expected(grad, q, k, v, operands, **mask)
        torch.testing.assert_close(made, list(wanted), **EXACT, msg=lambda text: f"{seed}, {mask}: {text}")  # noqa: B023


@pytest.fixture
def calls(monkeypatch):
    """Of the fused kernel, with blocks of 8: (batch, queries, keys, whether it has a mask, whether it is causal)."""
    made, attend = [], attending.attend

    def noting(q, k, v, mask, causal, scale):
        made.append((len(q), q.shape[2], k.shape[2], mask is not None, causal))
        return attend(q, k, v, mask, causal, scale)

    monkeypatch.setattr(blocks, "ON_CPU", Tiling(True, 128, 4, 8))
    monkeypatch.setattr(attending, "attend", noting)
    return made


def attend(operands=(), length=32, **mask):
    return blockwise.attention(randn(2, 1, length, 4), randn(2, 1, 32, 4), randn(2, 1, 32, 4), SCALE, operands, **mask)


def test_a_mask_of_ones_takes_the_causal_kernel(calls):
    attend([torch.ones(2, 1, 1, 32, dtype=torch.bool)], highest=0, visible="x0")
    assert calls == [(2, 32, 32, False, True)]


def test_a_zigzag_needs_no_mask(calls):
    attend(length=8, highest=0, queries=[4, 8, 24, 28])
    assert calls == [(2, 4, 4, False, False), (2, 4, 4, False, True), (2, 4, 24, False, False), (2, 4, 4, False, True)]


def test_each_row_skips_its_own_padding(calls):
    attend([(torch.arange(32) < torch.tensor([[32], [12]]))[:, None, None]], visible="x0")
    assert calls == [(1, 32, 32, False, False), (1, 32, 12, False, False)]


def test_other_documents_and_keys_outside_a_window_are_skipped(calls):
    documents = torch.arange(32) // 8
    attend([documents.view(1, 1, -1, 1), documents.view(1, 1, 1, -1)], highest=0, visible="x0 == x1")
    assert calls == [(2, 8, 8, False, True)] * 4
    calls.clear()
    attend(lowest=-2, highest=0)
    assert calls == [(2, 4, 4, True, False)] + [(2, 4, 6, True, False)] * 7


def test_a_gpus_way_reads_no_value_and_dropout_stays_fused(monkeypatch):
    monkeypatch.setattr(blocks, "ON_GPU", TILINGS["GPU"])
    monkeypatch.setattr(attending, "attend_on_gpu", lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:3])))
    monkeypatch.setattr(attending, "attend_backward_on_gpu", lambda grad, *rest: [x * 1 for x in rest[:3]])
    monkeypatch.setattr(attending, "by_products", None)
    q, operands = randn(2, 4, 9, 4).to("meta"), [x.to("meta") for x in operands_for(9, 9)]
    for mask in ({"visible": "x0", "kept": "random_bits(x7, x8) < 0", "dropout": 0.5}, {"bias": BIASES[3]}):
        out, lse = blockwise.attention(q, q, q, SCALE, operands, highest=0, **mask)
        grads = blockwise.attention_backward(q, q, q, q, out, lse, SCALE, operands, highest=0, **mask)
        assert [x.shape for x in (out, *grads)] == [q.shape] * 4


BOUNDED = [
    *filter(None, VISIBLE + BIASES),
    "(x1 != x2) | to(x3 - x4, torch.bool)",
    "to(x3 * 20, torch.int8) + 100 > to(x4, torch.int8)",
    "x7 * 3 + x4 > 0",
    "abs(to(x3 * 16, torch.int8)) > x4",
    "floor_divide(x3, 4) == div.Tensor_mode(x4, 4, rounding_mode='floor')",
    "(x3 - 4) / (x4 - 5)",
    "sqrt(x3 - x4) >= 0",
    "where.self(x0, x6, log(to(x5, torch.float64)) * (x3 - x4))",
    "(x3 & x4) > 2",
    "x9[x3 - x4]",
    "random_bits(x7, x8) < 0",
]


@pytest.mark.parametrize("formula", BOUNDED)
def test_no_value_is_outside_its_bounds(formula):
    operands = [*operands_for(17, 19), randn(20)]
    values = formulas.evaluate(formula, operands, ALL).expand(2, 4, 17, 19)
    ends = formulas.bounds(formula, operands, 4, 3).expand(2, 2, 5, 7)
    low, high = ends.repeat_interleave(4, 2).repeat_interleave(3, 3)[:, :, None, :17, :19]
    assert (((low <= values) & (values <= high)) | (values.isnan() & (low == -torch.inf) & (high == torch.inf))).all()


def test_a_formula_is_never_run_as_python():
    with pytest.raises(ValueError, match="no part of a mask's formula"):
        formulas.parse("x0 if x1 else x2")
