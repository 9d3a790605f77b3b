"""Samples of several rows: each rank and microbatch encodes only its own, and no activation moves."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from tests.support import assert_matches_one_device, never_giving_up_symbols, parallelized, randn, sgd, trace_count

WIDTH, HIDDEN = 3, 11
"""No other dim is as long as HIDDEN."""


def encoder():
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH)).double()


def score(model, x):
    return model(x).sin().sum((1, 2))


def prefer(better, worse):
    return -F.logsigmoid(better - worse).mean()


def halves(x):
    return x[: x.shape[0] // 2], x[x.shape[0] // 2 :]


def padded(x, length):
    return F.pad(x, (0, 0, 0, length - x.shape[1]))


def against_frozen(model, chosen, rejected):
    x = torch.cat([chosen, rejected])
    with torch.no_grad():
        reference = score(model, x * 2).chunk(2)
    better, worse = score(model, x).chunk(2)
    return prefer(better - reference[0], worse - reference[1])


def triplet(model, *rows):
    return F.triplet_margin_loss(*model(torch.cat(rows)).mean(1).chunk(3))


def anchor_and_others(model, x):
    z, n = model(x).mean(1), x.shape[0] // 3
    return F.triplet_margin_loss(z[:n], *z[n:].chunk(2))


def first_is_right(scores):
    return F.cross_entropy(scores, scores.new_zeros(scores.shape[0], dtype=torch.long))


def per_query(model, queries, passages, each=(3, WIDTH)):
    q, p = model(queries).mean(1), model(passages.flatten(0, -3)).mean(1)
    return first_is_right(torch.einsum("nd,npd->np", q, p.view(q.shape[0], *each)))


def encoded_together(model, queries, passages):
    z, n = model(torch.cat([queries, passages])).mean(1), queries.shape[0]
    return first_is_right((z[:n, None] * z[n:].view(n, 3, WIDTH)).sum(-1))


def in_batch(model, queries, passages):
    q, p = model(queries).mean(1), model(passages.flatten(0, -3)).mean(1)
    return F.cross_entropy(q @ p.T, torch.arange(q.shape[0]) * 3)


def model_of_stack(model, x):
    return model(x).sin().sum((2, 3))


def rows(*shapes):
    """For n samples: (k, length) is k * n rows, and () one number for each sample."""
    return lambda n, more=0: tuple(
        randn(shape[0] * n, *shape[1:-1], shape[-1] + more, WIDTH) if shape else randn(n) for shape in shapes
    )


APART, JOINED = rows((1, 2), (1, 2)), rows((2, 2))
SPLITS = {
    "chunk": lambda s: prefer(*s.chunk(2)),
    "slices": lambda s: prefer(*halves(s)),
    "split": lambda s: prefer(*s.split(s.shape[0] // 2)),
    "view": lambda s: prefer(*s.view(2, -1)),
    "softmax": lambda s: -s.view(2, -1).log_softmax(0)[0].mean(),
    "signs": lambda s: (s.view(2, -1) * torch.tensor([[1.0], [-1.0]])).sum(0).sigmoid().mean(),
    "diff": lambda s: s.view(2, -1).diff(dim=0).sigmoid().mean(),
    "view_and_slice": lambda s: prefer(*s.view(2, -1)) + halves(s)[0].mean(),
}
JOINS = {
    "cat": (APART, lambda *x: torch.cat(x)),
    "stack": (APART, lambda *x: torch.stack(x).flatten(0, 1)),
    "collated": (JOINED, lambda x: x),
}
FORMS = {
    f"{joined}-{name}": (batch, lambda m, *x, join=join, split=split: split(score(m, join(*x))))
    for joined, (batch, join) in JOINS.items()
    for name, split in SPLITS.items()
} | {
    "strided": (JOINED, lambda m, x: prefer((s := score(m, x))[0::2], s[1::2])),
    "interleaved": (JOINED, lambda m, x: first_is_right(score(m, x).view(-1, 2))),
    "zipped": (APART, lambda m, *x: prefer(*score(m, torch.stack(x, 1).flatten(0, 1)).view(-1, 2).T)),
    "padded": (
        rows((1, 2), (1, 4)),
        lambda m, *x: prefer(*score(m, torch.cat([padded(each, x[1].shape[1]) for each in x])).chunk(2)),
    ),
    "frozen": (APART, against_frozen),
    "precomputed": (rows((2, 2), ()), lambda m, x, ref: prefer((s := score(m, x).chunk(2))[0] - ref, s[1])),
    "precomputed_first": (rows((), (2, 2)), lambda m, ref, x: prefer((s := score(m, x).chunk(2))[0] - ref, s[1])),
    "triplet": (rows((1, 2), (1, 2), (1, 2)), triplet),
    "anchor_and_others": (rows((3, 2)), anchor_and_others),
    "passages": (rows((1, 2), (3, 2)), per_query),
    "passages_first": (rows((3, 2), (1, 2)), lambda m, p, q: per_query(m, q, p)),
    "any_passages": (rows((1, 2), (3, 2)), lambda m, q, p: per_query(m, q, p, (-1, WIDTH))),
    "any_width": (rows((1, 2), (3, 2)), lambda m, q, p: per_query(m, q, p, (3, -1))),
    "repeated_queries": (
        rows((1, 2), (3, 2)),
        lambda m, q, p: first_is_right((score(m, q).repeat_interleave(3) * score(m, p)).view(-1, 3)),
    ),
    "shared_prompt": (
        rows((1, 2), (2, 3)),
        lambda m, prompt, x: prefer(*score(m, torch.cat([prompt.repeat(2, 1, 1), x], 1)).chunk(2)),
    ),
    "groups_of_pairs": (
        rows((3, 2), (3, 2)),
        lambda m, *x: prefer(*score(m, torch.cat(x)).view(-1, 3).logsumexp(1).chunk(2)),
    ),
    "ranked": (rows((4, 2)), lambda m, x: ((s := score(m, x).view(-1, 4, 1)) - 2 * s.mT).sigmoid().mean()),
    "unbound": (APART, lambda m, *x: prefer(*model_of_stack(m, torch.stack(x)))),
    "rolled": (JOINED, lambda m, x: prefer(s := score(m, x), torch.cat(s.chunk(2)[::-1]))),
    "passages_by_query": (rows((1, 2), (1, 3, 2)), per_query),
    "encoded_together": (rows((1, 2), (3, 2)), encoded_together),
    "two_losses": (rows((1, 2), (3, 2)), lambda m, x, y: score(m, x).mean() + score(m, y).square().mean()),
}
IN_BATCH = {
    "flat": (rows((1, 2), (3, 2)), in_batch),
    "passages_first": (rows((3, 2), (1, 2)), lambda m, p, q: in_batch(m, q, p)),
    "by_query": (rows((1, 2), (1, 3, 2)), in_batch),
    "hard_negatives": (rows((1, 2), (1, 2), (2, 2)), lambda m, q, *p: in_batch(m, q, torch.cat(p))),
}


def cases(forms, *quick):
    return [
        pytest.param(*form, id=name, marks=() if name in quick else pytest.mark.long) for name, form in forms.items()
    ]


def most_tokens(program, rank=0):
    """That the encoder holds at a time."""
    graphs = [module.graph for module in program.graph(rank).modules() if isinstance(module, torch.fx.GraphModule)]
    values = [
        node.meta["val"] for graph in graphs for node in graph.nodes if node.target is torch.ops.aten.tanh.default
    ]
    values += [n.meta["val"] for graph in graphs for n in graph.nodes if n.target is torch.ops.aten.tanh_.default]
    return max(value.numel() // HIDDEN for value in values)


def moved(program):
    """The collectives that are not sums of the loss or of gradients."""
    return [each for each in program.collectives(0) if each.bytes > 16 and "gradient" not in each.reason]


def tokens_of_a_sample(loss, batch):
    model, seen = encoder(), []
    model[1].register_forward_hook(lambda module, args, out: seen.append(out.numel() // HIDDEN))
    loss(model, *batch(2))
    return max(seen) // 2


def trained(loss, batches, microbatches=1, **mesh):
    strategy = ap.Strategy(microbatches=microbatches)
    return assert_matches_one_device(encoder(), loss, batches, ap.Mesh(**mesh), strategy=strategy)


QUICK = ("cat-chunk", "cat-view", "stack-slices", "collated-softmax", "precomputed_first", "anchor_and_others")


@pytest.mark.parametrize(("batch", "loss"), cases(FORMS, *QUICK, "passages_first", "encoded_together"))
def test_each_rank_and_microbatch_encodes_its_own_samples(batch, loss):
    program = trained(loss, [batch(7)], microbatches=2, dp=2)
    assert most_tokens(program) == 2 * tokens_of_a_sample(loss, batch)
    assert not moved(program)


@pytest.mark.parametrize(("batch", "loss"), cases(FORMS))
@pytest.mark.parametrize(("samples", "microbatches", "mesh"), [(3, 4, {"dp": 2}), (2, 2, {"dp": 3}), (5, 3, {"pp": 2})])
def test_few_samples_stay_together(batch, loss, samples, microbatches, mesh):
    program = trained(loss, [batch(samples)], microbatches, **mesh)
    assert most_tokens(program) <= (2 if "pp" in mesh else 1) * tokens_of_a_sample(loss, batch)


@pytest.mark.parametrize(("batch", "loss"), cases(FORMS, "collated-chunk"))
def test_changing_rows_and_lengths_share_a_plan(batch, loss):
    with never_giving_up_symbols():
        program = trained(loss, [batch(8), batch(13, 2), batch(11, 3), batch(16, 1)], microbatches=2, dp=2)
    assert trace_count(program) == 2
    assert not moved(program)


@pytest.mark.parametrize(("batch", "loss"), cases(IN_BATCH, "flat"))
def test_in_batch_negatives_gather_only_embeddings(batch, loss):
    program = trained(loss, [batch(4)], dp=2)
    assert most_tokens(program) == 2 * tokens_of_a_sample(loss, batch)
    assert [(record.kind, record.bytes) for record in moved(program)] == [
        ("all_gather", 12 * WIDTH * 8),
        ("reduce_scatter", 12 * WIDTH * 8),
    ]


@pytest.mark.parametrize(("batch", "loss"), cases(IN_BATCH, "flat"))
def test_in_batch_negatives_are_encoded_in_microbatches(batch, loss):
    program = trained(loss, [batch(8)], microbatches=2, dp=2)
    assert most_tokens(program) == 2 * tokens_of_a_sample(loss, batch)


@pytest.mark.parametrize(("batch", "loss"), cases(FORMS | IN_BATCH))
def test_a_last_batch_may_have_one_sample(batch, loss):
    trained(loss, [batch(1)], microbatches=2, dp=2)
    trained(loss, [batch(1)], microbatches=2, pp=2)


@pytest.mark.parametrize("use", [lambda m, z, table: z @ table[:, 0].T, lambda m, z, table: z * m(table).sum((0, 1))])
def test_a_table_with_a_multiple_of_the_rows_stays_whole(use):
    program = trained(lambda m, x, table: first_is_right(use(m, m(x).mean(1), table)), [rows((1, 2), (3, 2))(4)], dp=2)
    inputs = [node.meta.get("val") for node in program.graph(0).graph.find_nodes(op="placeholder")]
    assert [len(value) for value in inputs if getattr(value, "ndim", 0) == 3] == [2, 12]


def actions(program):
    """The first letter of each, such as "s" for a sweep."""
    return "".join(node.target[0] for node in program.graph(0).graph.nodes if node.op == "call_module")


def centered(x):
    return (x.view(-1, 8) - x.view(-1, 8).mean(1, keepdim=True)).flatten()


UNBOUND = {
    "rewards in groups": lambda m, x, _: (score(m, x) * centered(x[:, 0, 0])).mean(),
    "a metric of groups": lambda m, x, _: ((s := score(m, x)).square().mean(), centered(s).abs().mean()),
    "a few labelled rows": lambda m, x, _: (s := score(m, x))[:2].mean() + s[2:].square().mean(),
    "encoded positions": lambda m, x, table: score(m, x + m(table)).square().mean(),
    "a few prompts": lambda m, x, table: first_is_right(m(x).mean(1) @ m(table).T),
}


@pytest.mark.parametrize("loss", UNBOUND.values(), ids=UNBOUND)
def test_rows_that_no_gradient_binds_fill_all_microbatches_with_no_sweep(loss):
    assert actions(trained(loss, [(randn(16, 8, WIDTH), randn(8, WIDTH))], microbatches=4, dp=2)) == "fb" * 4


def test_a_pair_parts_where_half_of_the_ranks_would_be_idle():
    batch, loss = FORMS["collated-signs"]
    assert most_tokens(trained(loss, [batch(2)], dp=4)) == tokens_of_a_sample(loss, batch) // 2


def test_passages_that_independent_microbatches_get_whole_are_named():
    strategy = ap.Strategy(microbatches=2, independent_microbatches=True)
    program = parallelized(encoder(), per_query, ap.Mesh(dp=2), strategy=strategy)
    with pytest.raises(ap.TraceError, match=r'(?s)some of its 4 rows, but all 12 of "batch.1".*\[samples, rows'):
        program.value_and_grad(*rows((1, 2), (3, 2))(4))


@pytest.mark.parametrize("mesh", [ap.Mesh(dp=64), pytest.param(ap.Mesh(dp=16, cp=4), marks=pytest.mark.long)], ids=str)
def test_a_cat_of_equally_cut_tensors_moves_nothing(mesh):
    def loss(model, x):
        tokens = [(x := model(x)).view(-1, WIDTH) for _ in range(6)]
        return torch.cat(tokens).softmax(-1).square().mean()

    model = encoder()
    options = {"strategy": ap.Strategy(microbatches=4), "optimizer": sgd(model.parameters())}
    program = parallelized(model, loss, mesh, **options)
    program.compile(randn(300, 8, WIDTH))
    assert not moved(program)


@pytest.mark.long
@pytest.mark.parametrize("name", ["cat-view", "collated-chunk", "collated-softmax", "passages_first", "in batch"])
def test_the_planner_cuts_the_samples(name):
    batch, loss = FORMS.get(name, IN_BATCH["flat"])
    model = encoder()
    options = {"strategy": ap.Strategy(auto=True), "optimizer": sgd(model.parameters())}
    program = parallelized(model, loss, ap.Mesh(dp=4), **options)
    program.compile(*(torch.empty_like(x, device="meta") for x in batch(8, 2**20 - 2)))
    assert most_tokens(program) == 2**20 * tokens_of_a_sample(loss, batch)
