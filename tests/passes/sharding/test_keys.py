"""Attention with its keys cut on `cp`: in a ring, with heads exchanged, or gathered."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import autopar as ap
from autopar.cost.attention import Shaped
from autopar.cost.ring import LocalAttention, laps_of
from autopar.layout import Owners
from autopar.rank.kernels import attending, blocks
from autopar.rank.kernels.blockwise import MaskFunction
from autopar.rank.kernels.crops import positions_of
from autopar.rank.ring import KeyRing, ring_attention
from autopar.runtime.measuring.intercept import intercepted
from tests.runtime.transports import mock_nccl
from tests.support import (
    EXACT,
    Tensors,
    assert_matches_one_device,
    attending_by,
    collective_counts,
    never_giving_up_symbols,
    parallelized,
    randn,
)
from tests.trace import test_flex

long, S, LEAST = pytest.mark.long, ap.Strategy, torch.finfo(torch.float64).min
SENDS = {"ring": {"ring"}, "heads": {"all_to_all"}, "gather": {"all_gather", "reduce_scatter"}}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, request):
    if "real_blocks" not in request.fixturenames:
        monkeypatch.setattr(blocks, "ON_CPU", blocks.Tiling(True, 32, 2, 4))


@pytest.fixture
def real_blocks():
    pass


def layer(kv=4):
    return Tensors(q=randn(3, 2 * kv * 2), k=randn(3, kv * 2), v=randn(3, kv * 2), out=randn(2 * kv * 2, 3) / 4)


def attend(model, x, mask=None, memory=None, **options):
    memory = x if memory is None else memory
    q, k, v = (each.unflatten(2, (-1, 2)).transpose(1, 2) for each in (x @ model.q, memory @ model.k, memory @ model.v))
    return (
        F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options).transpose(1, 2).flatten(2) @ model.out
    )


def batch(length, rows=2):
    """With each token's document. Document 0 is padding, so a row's first queries see no key."""
    documents = torch.randint(1, 4, (rows, length)).sort().values
    documents[0, : length // 3] = 0
    return randn(rows, length, 3), documents


def distance(ids):
    at = torch.arange(ids.shape[1])
    return at[:, None] - at


def padding(ids):
    return (ids > 0)[:, None, None] & (distance(ids) >= 0)


def additive(visible, hiding):
    return torch.zeros((), dtype=torch.float64).where(visible, hiding)


MASKS = {
    "none": lambda ids: None,
    "causal": lambda ids: distance(ids) >= 0,
    "window": lambda ids: (distance(ids) >= 0) & (distance(ids) < 3),
    "padding": padding,
    "packed": lambda ids: (ids[:, None, :, None] == ids[:, None, None]) & (distance(ids) >= 0),
    "least": lambda ids: additive(padding(ids), LEAST),
    "two-sided": lambda ids: distance(ids).abs() < 3,
    "future": lambda ids: distance(ids) < 0,
    "-inf": lambda ids: additive(padding(ids), -torch.inf),
    "-1e9": lambda ids: additive(padding(ids), -1e9),
    "least keys": lambda ids: additive((ids > 9 * (ids[:, :1] == 0))[:, None, None], LEAST),
    "alibi": lambda ids: -distance(ids).abs() * torch.arange(1, 9, dtype=torch.float64).view(8, 1, 1) / 8,
}


def masked(name, **options):
    return lambda model, x, ids: attend(model, x, MASKS[name](ids), **options).sin().mean()


def check(way, loss, batches, mesh, specs=None, model=None, **options):
    with attending_by(way):
        program = assert_matches_one_device(model or layer(), loss, batches, mesh, specs, **options)
    assert SENDS[way] <= set(collective_counts(program, "cp"))
    assert ("ring" in collective_counts(program, "cp")) == (way == "ring")
    return program


@pytest.mark.parametrize("name", [pytest.param(n, marks=[long] if at > 5 else []) for at, n in enumerate(MASKS)])
def test_every_mask_in_a_ring(name):
    # Where 1e9 is added, a score keeps only 7 digits.
    check(
        "ring",
        masked(name),
        [batch(17)],
        ap.Mesh(cp=3),
        tolerance={"rtol": 1e-6, "atol": 1e-7} if name == "-1e9" else EXACT,
    )


@pytest.mark.parametrize("name", [pytest.param(n, marks=[long] if n != "packed" else []) for n in MASKS])
def test_every_mask_with_heads_exchanged(name):
    check("heads", masked(name), [batch(17)], ap.Mesh(cp=3))


@pytest.mark.parametrize("way", SENDS)
def test_each_way_moves_nothing_else(way):
    program = check(way, masked("causal"), [batch(9)], ap.Mesh(cp=2))
    assert set(collective_counts(program, "cp")) == {*SENDS[way], "all_reduce"}


@long
@pytest.mark.parametrize("name", ["least", "padding", "window"])
def test_blocks_as_a_gpu_cuts_them(name, monkeypatch):
    monkeypatch.setattr(blocks, "ON_CPU", blocks.Tiling(False, 32, 2, 4))
    check("ring", masked(name), [batch(17)], ap.Mesh(cp=3))


@pytest.mark.parametrize(("name", "length"), [("causal", 2), ("least", 3), pytest.param("none", 2, marks=long)])
def test_ranks_without_tokens_take_part(name, length):
    check("ring", masked(name), [batch(length)], ap.Mesh(cp=4))


def test_a_dense_mask_is_never_whole():
    def loss(model, x, mask):
        return attend(model, x, mask).sin().mean()

    program = check("ring", loss, [(randn(2, 11, 3), torch.rand(2, 1, 11, 11) < 0.3)], ap.Mesh(cp=2))
    assert program.local_shape("batch.1", 0) == (2, 1, 6, 11) and "heads exchanged" not in program.explain()


@long
def test_other_keys_than_queries():
    def loss(model, x, memory):
        return attend(model, x, memory=attend(model, memory)).sin().mean()

    for way in ("ring", "heads"):
        check(way, loss, [(randn(2, 2, 3), randn(2, 13, 3)), (randn(2, 9, 3), randn(2, 2, 3))], ap.Mesh(cp=3))


def test_a_memory_that_is_only_ever_keys_is_cut():
    def loss(model, x, memory):
        return attend(model, x, memory=memory).sin().mean()

    program = check("ring", loss, [(randn(2, 5, 3), randn(2, 13, 3))], ap.Mesh(cp=3))
    assert program.spec("batch.1") == (None, "cp", None)


SHAPES = {
    "narrow values": lambda q, k, v: (q, k, v[..., :1]),
    "no heads": lambda q, k, v: (q[:, 0], k[:, 0], v[:, 0]),
    "one key head": lambda q, k, v: (q, k[:, :1], v[:, :1]),
    "wide values": lambda q, k, v: (q[..., :1], k[..., :1], v),
    "no rows": lambda q, k, v: (q[0, 0], k[0, 0], v[0, 0]),
    "shared keys": lambda q, k, v: (q, k[0], v[0]),
    "shared queries": lambda q, k, v: (q[:1, :1], k, v),
}


@pytest.mark.parametrize("name", [pytest.param("causal", marks=long), "least"])
@pytest.mark.parametrize("shape", [pytest.param(n, marks=[long] if at > 2 else []) for at, n in enumerate(SHAPES)])
def test_shapes_that_torchs_kernels_do_not_take_go_round_too(shape, name):
    def loss(model, x, ids):
        heads = ((x @ w).unflatten(2, (-1, 2)).transpose(1, 2) for w in (model.q[:, :8], model.k, model.v))
        mask = MASKS[name](ids[:1]).flatten(0, -2)
        return F.scaled_dot_product_attention(*SHAPES[shape](*heads), mask).sin().mean() + model.out.sum()

    check("ring", loss, [batch(9)], ap.Mesh(cp=2))


@pytest.mark.parametrize(
    ("way", "name"), [("ring", "least"), *(pytest.param(way, "packed", marks=long) for way in ("ring", "heads"))]
)
def test_dropout_draws_as_on_one_rank(way, name):
    model, given, found = layer(), batch(17), []
    for mesh in (ap.Mesh(cp=1), ap.Mesh(cp=3)):
        torch.manual_seed(0)
        with attending_by(way):
            program = parallelized(copy.deepcopy(model), masked(name, dropout_p=0.3), mesh)
            found.append(program.value_and_grad(*given))
    assert SENDS[way] <= set(collective_counts(program, "cp"))
    torch.testing.assert_close(*found, **EXACT)


@pytest.mark.parametrize("hiding", [LEAST, pytest.param(-torch.inf, marks=long)])
def test_a_function_of_the_scores_with_trained_tensors(hiding):
    def loss(model, x, ids):
        def changed(score, b, h, i, j):
            score = (score * model.gain[h]).tanh() + model.keys[j] * model.queries[i] + model.table[i - j]
            return torch.where((ids[b, j] > 0) & (i >= j), score, hiding)

        return test_flex.attend(model, x, changed).sin().mean()

    model = test_flex.layer(gain=randn(4), keys=randn(13), queries=randn(13), table=randn(26))
    check("ring", loss, [batch(13)], ap.Mesh(cp=3), model=model)


@pytest.mark.parametrize("way", ["ring", pytest.param("heads", marks=long)])
def test_one_compile_serves_all_lengths(way):
    with never_giving_up_symbols():
        batches = [batch(length) for length in (17, 24, 14)]
        program = check(way, masked("padding"), batches, ap.Mesh(cp=3), varying={"batch.*": (1,)})
    assert program.compiles == 1


def two_layers(model, x, ids):
    return attend(model[1], x + attend(model[0], x, padding(ids)), is_causal=True).sin().mean()


def stack():
    return torch.nn.ModuleList([layer(), layer()])


@pytest.mark.parametrize("way", ["ring", pytest.param("heads", marks=long)])
@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        (ap.Mesh(pp=2, cp=2, tp=2), S(microbatches=2, zero=3)),
        pytest.param(ap.Mesh(dp=2, cp=2), S(microbatches=3, independent_microbatches=False, zero=1), marks=long),
        pytest.param(ap.Mesh(pp=2, cp=2), S(microbatches=3, schedule="zero_bubble", recompute="cheap"), marks=long),
        pytest.param(ap.Mesh(cp=2), S(inductor=True), marks=long),
    ],
    ids=["pp-tp-zero3", "empty-rows", "zero_bubble", "inductor"],
)
def test_with_other_strategies(way, mesh, strategy):
    specs = {"*.q": (None, "tp")} if "tp" in mesh.names else None
    check(way, two_layers, [batch(9, rows=3)], mesh, specs, stack(), strategy=strategy)


@long
@pytest.mark.parametrize("specs", [{"q": (None, "tp")}, {"batch.0": (None, ("cp", "tp"), None)}], ids=["heads", "rows"])
def test_tp_cuts_a_group_of_heads_or_the_queries_again(specs):
    check("ring", masked("window"), [batch(11)], ap.Mesh(cp=2, tp=4), specs, layer(kv=2))


def llama(layers, width, heads, kv, **sizes):
    shape = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv, "use_cache": False}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, **shape, **sizes))


def llama_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


@long
@pytest.mark.parametrize("way", ["ring", "heads"])
@pytest.mark.parametrize("mesh", [ap.Mesh(cp=2), ap.Mesh(pp=2, cp=2)], ids=str)
def test_llama_with_recomputed_layers(way, mesh):
    model, ids = llama(2, 16, 4, 2, intermediate_size=8, vocab_size=11).double(), torch.randint(11, (4, 9))
    strategy = S(recompute="*.layers.*", microbatches=len(mesh.names) ** 2)
    check(way, llama_loss, [(ids,)], mesh, model=model, strategy=strategy, tolerance={"rtol": 1e-4, "atol": 1e-6})


def test_hidden_blocks_are_neither_sent_nor_computed_and_the_estimate_knows(monkeypatch):
    def traffic(name):
        sent, scores, plain = [0] * 8, [], attending.attend
        with attending_by("ring"), monkeypatch.context() as patch:
            program = parallelized(layer(), masked(name), ap.Mesh(cp=8))
            program.value_and_grad(*(given := batch(64, rows=1)))
            patch.setattr(
                attending, "attend", lambda q, k, *a: scores.append(q.shape[2] * k.shape[2]) or plain(q, k, *a)
            )

            def around(comm, kind, group, start):
                sent[comm.rank] += start.args[2].nbytes if kind == "all_to_all" else 0
                return start()

            with intercepted(program._engine.connected().comms, around):
                program.value_and_grad(*given)
        assert program.estimate().comm_bytes == pytest.approx(
            max(sent), abs=2500
        )  # The rest is the weights' gradients.
        return max(sent), sum(scores) / 64**2

    block = 2 * 8 * 8 * 8
    assert traffic("none") == (3 * 7 * block, 1)
    assert traffic("causal") == (2.5 * 7 * block, pytest.approx(0.55, abs=0.05))
    assert traffic("window") == (1.5 * block, pytest.approx(0.08, abs=0.04))


def test_causal_work_is_even_in_the_ring(real_blocks):
    (owners,), cluster, work = Owners.deal(8190, [4], 0), ap.Cluster(), []
    for rank in range(4):
        q, mask = Shaped((1, 8, owners.count(rank), 64), 2), MaskFunction(highest=0, queries=positions_of(owners, rank))
        call = LocalAttention(q, q, (), mask, torch.bfloat16)
        (lap,) = laps_of(call, KeyRing(("cp",), owners, owners), 4, rank, ring_attention, cluster)
        work.append(sum(turn.load.attention_flops for turn in lap.turns))
    assert max(work) < 1.1 * sum(work) / 4 and sum(work) < 0.55 * 4 * 8 * 64 * 8190**2


def planned(length, kv, mesh, **options):
    with torch.device("meta"):
        model = Tensors(**{n: torch.empty(256, 128 * h) for n, h in {"q": 8, "k": kv, "v": kv}.items()})

    def loss(model, x):
        q, k, v = ((x @ w).unflatten(2, (-1, 128)).transpose(1, 2) for w in (model.q, model.k, model.v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).sum()

    return parallelized(model, loss, mesh, inputs=(torch.empty(1, length, 256, device="meta"),), **options)


def test_the_cost_model_picks_and_says_why(real_blocks, tmp_path):
    busy = S(cluster=ap.Cluster(overlap=0, host_bandwidth=1e9))
    programs = {
        "keys gathered": planned(64, 1, ap.Mesh(cp=4)),
        "keys in a ring": planned(65536, 1, ap.Mesh(cp=4)),
        "heads exchanged": planned(8192, 8, ap.Mesh(cp=8), strategy=busy),
    }
    for way, program in programs.items():
        assert re.search(rf"\n +{way}: predicted \S+ \S+(, against|; too few heads)", program.explain())
    programs["keys in a ring"].report(tmp_path / "plan.html")
    assert "ring_attention@cp" in (tmp_path / "plan.html").read_text()
    assert "1 x ring@cp" in programs["keys in a ring"].explain()


def test_a_ranks_code_and_the_formula_of_its_traffic_serve_any_number_of_ranks(real_blocks):
    few, many = (planned(65536, 1, ap.Mesh(cp=count)) for count in (4, 16))
    assert len(few.graph(1).graph.nodes) == len(many.graph(1).graph.nodes)
    assert "finish(ring_attention(comm" in few.graph(1).code
    assert float(few.estimate().comm_formula.subs("cp", 16)) == pytest.approx(many.estimate().comm_bytes, rel=0.01)


def test_attentions_own_peak_stays_as_ranks_and_tokens_grow(real_blocks):
    few, many = (planned(8192 * count, 2, ap.Mesh(cp=count)).estimate().peak_bytes for count in (4, 32))
    assert many < 1.05 * few


@long
def test_flex_attention_with_block_masks_and_its_log_sum_exp_in_a_ring():
    with attending_by("ring"):
        test_flex.test_documents_tables_and_sinks_on_any_plan(ap.Mesh(cp=3), None, {})
        test_flex.test_a_new_mask_in_each_batch(ap.Mesh(cp=2))


@long
@pytest.mark.parametrize(("classes", "recompute"), [(128256, None), (256, "*.layers.*")])
def test_llamas_predicted_peak_stays_as_ranks_and_tokens_grow(real_blocks, classes, recompute):
    with torch.device("meta"):
        model = llama(4, 4096, 32, 8, intermediate_size=14336, vocab_size=classes, max_position_embeddings=2**17)
    found = []
    for ranks in (2, 16):
        ids = torch.zeros(1, 8192 * ranks, dtype=torch.int64, device="meta")
        options = {"inputs": (ids,), "precision": "bf16", "strategy": S(recompute=recompute)}
        found.append(parallelized(model, llama_loss, ap.Mesh(cp=ranks), **options).estimate())
    assert found[1].peak_bytes < 1.15 * found[0].peak_bytes
    assert found[1].memory["activations"] < 1.15 * found[0].memory["activations"]


def test_verify_checks_the_ring():
    with attending_by("ring"):
        assert parallelized(layer(), masked("padding"), ap.Mesh(cp=2)).verify(*batch(9))


def train_on_real_ranks(backend):
    if backend == "nccl":
        mock_nccl.install()
    torch.manual_seed(0)
    for name in ("least", "window"):
        check("ring", masked(name), [batch(17), batch(2)], ap.Mesh(cp=ap.world_size()), backend=backend)
    if ap.world_size() == 4:
        options = {"strategy": S(microbatches=3, zero=3), "backend": backend}
        check("ring", two_layers, [batch(9, rows=3)], ap.Mesh(pp=2, cp=2), model=stack(), **options)


@long
@pytest.mark.parametrize(("backend", "ranks"), [("shm", 3), ("gloo", 3), ("nccl", 4)])
def test_on_real_ranks(backend, ranks):
    ap.launch(train_on_real_ranks, ranks, (backend,))
