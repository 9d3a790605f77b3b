"""A head and its loss run on blocks of tokens."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import autopar as ap
from autopar.runtime.measuring.meter import peak_bytes
from tests.export.test_export import exported
from tests.passes.graphs import after, assert_prints
from tests.program.test_ordinary_loop import assert_same_gradients
from tests.support import (
    EXACT,
    assert_matches_one_device,
    collective_counts,
    never_giving_up_symbols,
    parallelized,
    sgd,
    trace_count,
)

CLASSES = 37
long = pytest.mark.long


class Model(nn.Module):
    def __init__(self, classes=CLASSES, tied=False):
        super().__init__()
        self.embed, self.mix = nn.Embedding(classes, 4), nn.Linear(4, 4)
        self.head, self.other = nn.Linear(4, classes, bias=not tied), nn.Linear(4, classes).requires_grad_(False)
        if tied:
            self.head.weight = self.embed.weight
        self.double()

    def hidden(self, ids):
        return self.mix(self.embed(ids)).tanh()

    def forward(self, ids):
        return self.head(self.hidden(ids))


def entropy_of(logits, ids, **options):
    return functional.cross_entropy(logits.flatten(0, -2), ids.flatten(), ignore_index=3, **options)


def picked(logits, ids):
    return logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]


def plain(model, ids):
    return entropy_of(model(ids), ids)


def flat(model, ids):
    return plain(model, ids.flatten())


def everything(model, ids):
    """Soft-capped, shifted and smoothed, with a z-loss and metrics."""
    logits, labels = (3 * torch.tanh(model(ids) / 3))[:, :-1], ids[:, 1:]
    loss = entropy_of(logits, labels, label_smoothing=0.1) + 0.1 * logits.logsumexp(-1).square().mean()
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    return loss, (logits.argmax(-1) == labels).sum(), entropy.detach(), logits.detach().amax()


def distilled(model, ids):
    student, teacher = model(ids), model.other(model.hidden(ids).detach())
    loss = functional.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")
    return loss + functional.mse_loss(student, teacher) + student.square().mean()


def preferred(model, ids):
    """As in DPO, each token's gradient needs its row's total."""
    margin = picked(model(ids), ids).sum(1) - picked(model.other(model.hidden(ids).detach()), ids).sum(1)
    return -functional.logsigmoid(0.1 * margin).mean()


def coupled(model, ids):
    """Each head's gradient needs the other's loss."""
    return plain(model, ids) * entropy_of(model.other(model.hidden(ids)), ids)


def returned(model, ids):
    logits = model(ids)
    return entropy_of(logits, ids), logits


def transposed(model, ids):
    return functional.cross_entropy(model(ids).transpose(1, 2), ids)


def tokens(rows=4, length=11, classes=CLASSES):
    return torch.randint(classes, (rows, length))


def blocks_of(program):
    """Of its latest plan."""
    return [*program._engine.compiler.cache.entries[0].plans.values()][-1].graph.logit_blocks


def widest(module, classes=CLASSES):
    """The most tokens of any tensor with all classes, or a rank's share of them, in a rank's code."""
    graphs = [each.graph for each in module.modules() if hasattr(each, "graph")]
    vals = [node.meta.get("val") for graph in graphs for node in graph.nodes]
    return max(val.numel() // classes for val in vals if isinstance(val, torch.Tensor) and classes in val.shape)


def test_forward_and_backward_share_a_loop():
    def loss(x, w):
        return (x @ w).exp().sum()

    strategy = ap.Strategy(logit_block=2)
    assert_prints(
        after("check_plan", loss, ap.Mesh(dp=1), trained=["w"], strategy=strategy, x="6, 2", w="2, 9"),
        """
        full = full([], 1, dtype=torch.float32, device=cpu) : []
        t = t(x) : [2, 6]
        mark_1 = mark(x) : [6, 2]
        mark_2 = mark(t) : [2, 6]
        loop = loop(3)
            reshard = slice@<loop 1>(mark_1) : [6@<loop 1>, 2]
            mm_2 = mm(reshard, w) : [6@<loop 1>, 9]
            exp_1 = exp(mm_2) : [6@<loop 1>, 9]
            sum_2 = sum(exp_1) : [] sum@<loop 1>
            accumulate = accumulate(sum_2) : [] sum@<loop 1>
            expand_1 = expand(full, [6, 9]) : [6@<loop 1>, 9]
            mul_1 = mul(expand_1, exp_1) : [6@<loop 1>, 9]
            reshard_1 = slice@<loop 1>(mark_2) : [2, 6@<loop 1>]
            mm_3 = mm(reshard_1, mul_1) : [2, 9] sum@<loop 1>
            accumulate_1 = accumulate(mm_3) : [2, 9] sum@<loop 1>
        total = total(accumulate) : []
        total_1 = total(accumulate_1) : [2, 9]
        mark_3 = mark(total) : []
        mark_4 = mark(total_1) : [2, 9]
        mark = mark(mark_3) : []
        like = like(mark_4, w) : [2, 9]
        """,
    )


@pytest.mark.parametrize(
    ("loss", "times"),
    [
        (plain, [1]),
        (flat, [1]),
        (everything, [1]),
        (distilled, [1]),
        (preferred, [2, 1]),
        (coupled, [1, 2]),
        (transposed, [1]),
    ],
)
def test_losses_match_one_device_and_have_no_whole_logits(loss, times):
    strategy = ap.Strategy(logit_block=12)
    program = assert_matches_one_device(Model(), loss, [(tokens(),)], ap.Mesh(dp=1), strategy=strategy)
    assert widest(program.graph(0)) <= 12
    assert [each.times for each in blocks_of(program)] == times


VOCABULARY = {"head.weight": ("tp", None), "other.weight": ("tp", None)}
PLANS = {
    "vocabulary": (ap.Mesh(dp=2, tp=2), VOCABULARY, {"zero": 3}),
    "sequence": (ap.Mesh(tp=2), {"batch.0": (None, "tp")}, {"recompute": "cheap"}),
    "cp": (ap.Mesh(dp=2, cp=2), {}, {"zero": 3}),
    "cp and more": (ap.Mesh(cp=2, tp=2), VOCABULARY, {"microbatches": 2}),
    "microbatches": (ap.Mesh(dp=2), {}, {"microbatches": 2, "zero": 2, "recompute": ["head", "mix"]}),
    "independent": (ap.Mesh(dp=1), {}, {"microbatches": 2, "independent_microbatches": True}),
    "pipeline": (ap.Mesh(pp=2), {}, {"microbatches": 2, "schedule": "zero_bubble", "zero": 0}),
    "one pass": (ap.Mesh(pp=2, dp=2), {}, {"zero": 1}),
    "all": (ap.Mesh(pp=2, dp=2, tp=2), VOCABULARY, {"microbatches": 2, "zero": 3, "recompute": "cheap"}),
}
QUICK = {("vocabulary", everything), ("sequence", everything), ("pipeline", preferred), ("microbatches", plain)}


@pytest.mark.filterwarnings("ignore:the ranks at pp=1 store no weights")
@pytest.mark.parametrize(
    ("plan", "loss"),
    [
        pytest.param(plan, loss, marks=() if (plan, loss) in QUICK else long)
        for plan in PLANS
        for loss in (plain, everything, distilled, preferred, returned)
        if plan != "independent" or loss in (distilled, preferred)
    ],
)
def test_blocks_compose(plan, loss):
    mesh, specs, options = PLANS[plan]
    model, strategy = Model(tied=loss is plain), ap.Strategy(logit_block=4, **options)
    for head in (model.head, model.other) if "pp" in mesh.names else ():
        ap.stage(head, 1)
    program = assert_matches_one_device(model, loss, [(tokens(),)], mesh, specs, strategy=strategy)
    assert "blocks of about" in " ".join(program.explain().split())
    assert program.estimate().peak_formula is not None


def test_the_weight_is_gathered_once_and_its_gradient_reduced_once():
    def counts(block):
        strategy = ap.Strategy(logit_block=block, zero=3, bucket_bytes=1)
        return collective_counts(
            parallelized(Model(), plain, ap.Mesh(dp=2), strategy=strategy, inputs=(tokens(),)), "dp"
        )

    assert counts(4) == counts(0)


def test_a_small_head_and_an_mlp_stay_as_they_are():
    assert not blocks_of(parallelized(Model(), plain, ap.Mesh(dp=1), inputs=(tokens(),)))
    mlp, strategy = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)), ap.Strategy(logit_block=2)
    options = {"strategy": strategy, "inputs": (torch.randn(8, 2),)}
    assert not blocks_of(parallelized(mlp, lambda model, x: model(x).sum(), ap.Mesh(dp=1), **options))


@pytest.mark.parametrize(
    "parts",
    [
        lambda h: h.chunk(3, -1),
        lambda h: (h[..., :4], h[..., 4:8], h[..., 8:]),
        lambda h: h.unflatten(-1, (3, 4)).tanh().unbind(-2),
        lambda h: [functional.glu(h[..., :8])] * 3,
    ],
    ids=["split", "sliced", "unbound", "gated"],
)
def test_one_product_for_queries_keys_and_values_is_no_head(parts):
    def loss(model, x):
        return functional.scaled_dot_product_attention(*(each[:, None] for each in parts(model(x)))).sum()

    options = {"strategy": ap.Strategy(logit_block=2), "inputs": (torch.randn(2, 5, 4),)}
    assert not blocks_of(parallelized(nn.Linear(4, 12), loss, ap.Mesh(dp=1), **options))


@pytest.mark.parametrize("value", [-1, 2.0, True, "auto"])
def test_a_bad_block_is_refused(value):
    with pytest.raises(ap.SpecError, match="logit_block is"):
        ap.Strategy(logit_block=value)


def test_an_op_across_the_tokens_keeps_the_logits_whole():
    def loss(model, ids):
        return entropy_of(model(ids).flatten(0, 1).cumsum(0), ids)

    program = assert_matches_one_device(
        Model(), loss, [(tokens(),)], ap.Mesh(dp=1), strategy=ap.Strategy(logit_block=9)
    )
    assert not blocks_of(program)


@long
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (plain, {}),
        (everything, {"microbatches": 2}),
        (preferred, {"microbatches": 2, "independent_microbatches": True}),
    ],
)
def test_one_plan_serves_all_lengths(loss, options):
    batches, strategy = [(tokens(4, length),) for length in (24, 17, 41)], ap.Strategy(logit_block=8, **options)
    with never_giving_up_symbols():
        program = assert_matches_one_device(
            Model(), loss, batches, ap.Mesh(dp=2, tp=2), VOCABULARY, strategy=strategy, varying={"batch.0": 1}
        )
    assert trace_count(program) == 1 and blocks_of(program)


def test_a_much_longer_batch_gets_more_blocks():
    strategy, found = ap.Strategy(logit_block=16), []
    model = Model()
    program = parallelized(copy.deepcopy(model), plain, ap.Mesh(dp=1), strategy=strategy, varying={"batch.0": 1})
    for length in (5, 20, 80, 131):
        torch.testing.assert_close(program.evaluate(ids := tokens(2, length)), plain(model, ids), **EXACT)
        found.append([each.trips for each in blocks_of(program)])
    assert found == [[], [], [10], [10]]


def gradients(model):
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def overlapping(model, ids):
    """Its loops stand between each other's totals."""
    logits = model(ids)
    return entropy_of(logits, ids) + logits[:, -1].square().mean() + logits[1].mean()


def hooked(model, ids):
    logits = model(ids)
    logits.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return entropy_of(logits, ids)


@pytest.mark.parametrize(
    ("loss", "times", "plan"),
    [
        (plain, [1], "vocabulary"),
        (hooked, [2], "sequence"),
        (overlapping, [1], "alone"),
        pytest.param(everything, [1], "sequence", marks=long),
        pytest.param(everything, [1], "all", marks=long),
        pytest.param(preferred, [2, 1], "vocabulary", marks=long),
        pytest.param(coupled, [1, 2], "vocabulary", marks=long),
        pytest.param(returned, [1], "vocabulary", marks=long),
    ],
)
def test_the_ordinary_loop_runs_backward_ahead_where_it_can_scale_it(loss, times, plan):
    (mesh, specs, options), model, ids = PLANS.get(plan, (ap.Mesh(dp=1), {}, {})), Model(), tokens()
    expected = copy.deepcopy(model)
    program = parallelized(model, loss, mesh, specs, strategy=ap.Strategy(logit_block=4, **options))
    for factor in (1, -0.3):
        for made in (program(ids), loss(expected, ids)):
            (factor * (made[0] if isinstance(made, tuple) else made)).backward()
    torch.testing.assert_close(gradients(model), gradients(expected), **EXACT)
    assert [each.times for each in blocks_of(program)] == times


class WithLoss(Model):
    def forward(self, ids):
        logits = super().forward(ids).tanh()
        return {"loss": entropy_of(logits, ids), "logits": logits}


@pytest.mark.parametrize(
    ("mesh", "specs", "options"),
    [
        (ap.Mesh(dp=1), {}, {}),
        pytest.param(ap.Mesh(tp=2), VOCABULARY, {"recompute": ["head"]}, marks=long),
        pytest.param(ap.Mesh(pp=2, tp=2), VOCABULARY, {"microbatches": 2}, marks=long),
        pytest.param(ap.Mesh(pp=2), {}, {}, marks=long),
    ],
)
def test_logits_that_a_wrapped_module_returns_are_computed_only_if_read(mesh, specs, options):
    model = WithLoss()
    expected = copy.deepcopy(model)
    ap.wrap(model, mesh=mesh, specs=specs, strategy=ap.Strategy(logit_block=12, **options))
    found, batches = [], [tokens(length=length) for length in (11, 13, 16)]
    for each in (model, expected):
        optimizer, read = torch.optim.SGD(each.parameters(), lr=0.5), []
        for ids in batches:
            (made := each(ids))["loss"].backward()
            optimizer.step()
            read.append(made["logits"].detach().clone())  # Those of the weights before the step.
        if each is model:
            assert [each.also_whole for each in blocks_of(ap.program_of(model))] == [False]
            assert ap.program_of(model).estimate().peak_bytes > 0
        if "pp" not in mesh.names:
            made = each(batches[0])
            (made["loss"] + made["logits"].square().mean()).backward()
        found.append((read, gradients(each)))
    torch.testing.assert_close(*found, **EXACT)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=long)])
def test_blocks_in_16_bits_are_as_close_as_whole_logits(precision):
    model, ids, found = Model().float(), tokens(), []
    for block in (0, 12):
        options = {"strategy": ap.Strategy(logit_block=block), "precision": precision}
        found.append(parallelized(copy.deepcopy(model), everything, ap.Mesh(dp=1), **options).value_and_grad(ids))
    torch.testing.assert_close(*((each[0][0], each[1]) for each in found), rtol=0.03, atol=2e-3)


def test_verify_and_the_page_know_the_blocks(tmp_path):
    options = {"strategy": ap.Strategy(logit_block=12), "inputs": (ids := tokens(),)}
    program = parallelized(Model(), plain, ap.Mesh(tp=2), VOCABULARY, **options)
    assert program.verify(ids)
    program.report(tmp_path / "page.html")
    assert "44 tokens by 19 classes on a rank, run in 4 blocks" in " ".join(program.explain().split())


def test_by_default_a_large_head_takes_less_memory_than_its_logits():
    model, ids = Model(classes=8192).float(), tokens(2, 1024, 8192)

    def capped(model, ids):
        return entropy_of(30 * torch.tanh(model(ids) / 30), ids)

    program = parallelized(model, capped, ap.Mesh(dp=1), inputs=(ids,))
    peak = peak_bytes(lambda: lambda: program.value_and_grad(ids), torch.device("cpu"))
    assert peak < 2048 * 8192 * 4 / 3 and program.estimate().peak_bytes == pytest.approx(peak, rel=0.2)


def test_the_planner_finds_what_fits_only_in_blocks():
    def planned(block):
        strategy = ap.Strategy(logit_block=block, auto=True, memory_limit="24MiB")
        options = {"strategy": strategy, "inputs": (tokens(4, 1024, 8192),)}
        return parallelized(Model(classes=8192).float(), plain, ap.Mesh(dp=2), **options)

    assert planned(None).estimate().peak_bytes < 24 * 2**20
    with pytest.raises(ap.PlanError, match="fit"):
        planned(0)


def train_with_lengths_of_their_own():
    for options in ({}, {"zero": 2}, {"zero": 3, "bucket_bytes": 64}, {"zero": 3, "microbatches": 2}):
        torch.manual_seed(0)
        expected = WithLoss()
        model = ap.wrap(copy.deepcopy(expected), strategy=ap.Strategy(logit_block=16, **options))
        for lengths in ((3, 40), (50, 4), (9, 300)):
            batches = [tokens(2, length) for length in lengths]
            (made := model(batches[ap.rank()]))["loss"].backward()
            if ap.rank():  # No other rank takes part in that.
                torch.testing.assert_close(made["logits"].detach(), expected(batches[1])["logits"], **EXACT)
            (sum(expected(ids)["loss"] for ids in batches) / 2).backward()
        assert_same_gradients(model, expected)


@long
def test_data_ranks_agree_on_their_collectives_whatever_their_lengths():
    ap.launch(train_with_lengths_of_their_own, 2)


@long
def test_an_export_runs_the_blocks_at_any_length(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = Model()
    options = {"strategy": ap.Strategy(logit_block=24), "optimizer": sgd(model.parameters()), "varying": {"batch.0": 1}}
    program = parallelized(model, plain, ap.Mesh(dp=1), **options).compile(tokens(4, 18))
    trainer = exported(program, tmp_path)
    for ids in (tokens(4, 18), tokens(4, 31)):
        torch.testing.assert_close(trainer.step(ids), program.step(ids), **EXACT)
    assert blocks_of(program)


@long
@pytest.mark.parametrize("mesh", [ap.Mesh(dp=2, tp=2), ap.Mesh(dp=2, cp=2)], ids=str)
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_transformers_own_losses_run_in_blocks(family, mesh):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=CLASSES, num_hidden_layers=1, head_dim=4, **sizes)
    model, options = getattr(transformers, f"{family}ForCausalLM")(config), {"strategy": ap.Strategy(logit_block=6)}

    def loss(model, ids):
        return model(ids, labels=ids, use_cache=False).loss

    specs, tolerance = {"batch.0": (None, "tp")} if "tp" in mesh.names else {}, {"rtol": 1e-4, "atol": 1e-5}
    program = assert_matches_one_device(model, loss, [(tokens(4, 12),)], mesh, specs, tolerance=tolerance, **options)
    assert widest(program.graph(0)) <= 8
    wrapped = ap.wrap(model, precision="bf16", **options)
    wrapped(ids := tokens(), labels=ids).loss.backward()
    assert [(each.times, each.also_whole) for each in blocks_of(ap.program_of(wrapped))] == [(1, False)]


@long
def test_a_zigzag_serves_all_lengths():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=CLASSES, **sizes))

    def loss(model, ids):
        return entropy_of(model(ids, use_cache=False).logits[:, :-1], ids[:, 1:])

    batches = [(tokens(2, length),) for length in (48, 37, 70)]
    options = {"strategy": ap.Strategy(logit_block=16), "varying": {"batch.0": 1}}
    with never_giving_up_symbols():
        program = assert_matches_one_device(
            model, loss, batches, ap.Mesh(cp=2), tolerance={"rtol": 1e-4, "atol": 1e-5}, **options
        )
    assert trace_count(program) == 1 and [each.also_whole for each in blocks_of(program)] == [False]
