import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import autopar as ap
from tests.passes.experts import styles
from tests.passes.experts.styles import (
    EXPERTS,
    FLOAT32,
    INNER,
    STEPS,
    WIDTH,
    assert_is_routed,
    assert_only_reduces_gradients,
    assert_stays_on_its_ranks,
    assigned,
    routed,
    sorted_layer,
    weights,
)
from tests.passes.graphs import after, assert_prints
from tests.support import assert_matches_one_device, collective_counts, never_giving_up_symbols, parallelized

TURNS = range(max(map(len, STEPS.values())))


def in_turn(turn):
    """So that few layers have every way of every step."""
    return {name: [*ways][turn % len(ways)] for name, ways in STEPS.items()}


def ends_of(ids):
    return ids.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0).int()


def test_a_layer_is_left_with_routed_ops_in_the_tokens_order():
    def layer(x, scores, w):
        ids = scores.topk(2).indices.flatten()
        order = ids.argsort()
        y = F.grouped_mm(x[order // 2], w.mT, offs=ends_of(ids)).sin()
        return torch.zeros(6, 16).index_add(0, order // 2, y)

    graph = after("recognize_experts", layer, ap.Mesh(dp=2), x="6, 8", scores="6, 4", w="4, 16, 8")
    assert_prints(
        graph,
        """
        topk = topk(scores, 2)
        getitem_1 = getitem(topk, 1) : [6, 2]
        reshape_3 = reshape(x, [6, 1, 8]) : [6, 1, 8]
        expand = expand(reshape_3, [6, 2, 8]) : [6, 2, 8]
        reshape_4 = reshape(expand, [12, 8]) : [12, 8]
        transpose = transpose(w, -2, -1) : [4, 8, 16]
        reshape_2 = reshape(getitem_1, [12]) : [12]
        routed_mm = routed_mm(reshape_4, transpose, reshape_2) : [12, 16]
        sin = sin(routed_mm) : [12, 16]
        reshape_5 = reshape(sin, [6, 2, 16]) : [6, 2, 16]
        sum_1 = sum(reshape_5, [1]) : [6, 16]
        mark = mark(sum_1) : [6, 16]
        """,
    )


@pytest.mark.parametrize("turn", [pytest.param(turn, marks=[pytest.mark.long] * (turn > 7)) for turn in TURNS])
def test_every_way_to_write_each_step(turn):
    assert_stays_on_its_ranks(sorted_layer(k=1 + turn % 3, gates_first=turn % 2, **in_turn(turn)))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_the_ways_with_sizes_that_change(seed):
    rng = random.Random(seed)
    loss = sorted_layer(rng.randint(1, 3), rng.random() < 0.5, **{n: rng.choice([*ways]) for n, ways in STEPS.items()})
    batches = [(torch.randn(rows, length, WIDTH),) for rows, length in [(4, 3), (5, 7), (6, 5), (7, 2)]]
    with never_giving_up_symbols():
        program = assert_matches_one_device(weights(), loss, batches, ap.Mesh(dp=2), tolerance=FLOAT32)
    assert_is_routed(program)
    assert_only_reduces_gradients(program)
    assert program.compiles <= 4


def test_copies_that_go_through_all_tokens_for_each_choice():
    def loss(model, x):
        x, gates, ids = routed(model, x, 2)
        order = ids.t().flatten().argsort()
        y = F.grouped_mm(x[order % x.shape[0]], model.up.mT, offs=ends_of(ids)) * gates.t().flatten()[order, None]
        return x.new_zeros(x.shape[0], INNER).index_add(0, order % x.shape[0], y).sin().mean()

    assert_stays_on_its_ranks(loss, weights_but("shared", "bias", "down", "a", "b"))


def weights_but(*unused):
    model = weights()
    for name in unused:
        delattr(model, name)
    return model


def one_product(choose, finish=lambda y, order: assigned(y, order).sin().cumsum(1).mean(), ends=ends_of):
    def loss(model, x, *given):
        x, gates, ids = routed(model, x, 1)
        chosen, order = (ids := choose(ids.flatten(), *given)).sort()
        is_used = (chosen < EXPERTS)[:, None]
        rows = torch.where(is_used, (x * gates)[order], 0)
        return finish(torch.where(is_used, F.grouped_mm(rows, model.up.mT, offs=ends(ids)), 0), order)

    return loss, weights_but("shared", "bias", "down", "a", "b")


def test_rows_past_the_last_expert_are_left_out():
    loss, model = one_product(lambda ids, padding: ids.masked_fill(padding.flatten(), EXPERTS + 1))
    assert_stays_on_its_ranks(loss, model, (torch.randn(5, 3, WIDTH), torch.rand(5, 3) < 0.4), but=["cumsum"])


def test_ids_that_come_with_the_batch_and_may_be_any():
    loss, model = one_product(lambda _, ids: ids.flatten(), ends=lambda ids: ends_by_bincount(ids)[:EXPERTS])
    x, ids = torch.randn(5, 3, WIDTH), torch.randint(EXPERTS, (5, 3))
    program = assert_stays_on_its_ranks(loss, model, (x, ids), but=["cumsum"])
    with torch.no_grad():
        ids[0, 0] = EXPERTS + 2
        model.load_state_dict(program.state_dict())
        torch.testing.assert_close(program.evaluate(x, ids), loss(model, x, ids), **FLOAT32)


def ends_by_bincount(ids):
    return ids.bincount(minlength=EXPERTS).cumsum(0).int()


def test_ids_that_may_be_past_the_last_expert_send_no_rows_twice():
    layer, batches = sorted_layer(offsets="one_hot"), [(torch.randn(5, 3, WIDTH),)]
    with mock.patch.object(styles, "routed", lambda *args: (*routed(*args)[:2], routed(*args)[2] // 1)):
        specs = {"up": ("dp", None, None)}
        program = assert_matches_one_device(weights(), layer, batches, ap.Mesh(dp=2), specs, tolerance=FLOAT32)
    assert collective_counts(program, "dp")["all_to_all"] <= 6  # The counts, a mask, and each way twice.


def test_a_bias_that_is_repeated_by_the_counts():
    def loss(model, x):
        x, gates, ids = routed(model, x, 1)
        order, counts = ids.flatten().argsort(), ids.flatten().bincount(minlength=EXPERTS)
        y = F.grouped_mm((x * gates)[order], model.up.mT, offs=counts.cumsum(0).int())
        return assigned(y + model.bias.repeat_interleave(counts, 0, output_size=len(order)), order).sin().mean()

    assert_stays_on_its_ranks(loss, weights_but("shared", "down", "a", "b"))


def test_a_sum_over_sorted_rows_needs_no_sort():
    assert_stays_on_its_ranks(*one_product(lambda ids: ids, lambda y, order: y.sin().mean()))


def test_a_search_gives_negative_ids_to_the_first_expert():
    loss, model = one_product(
        lambda ids: (ids * 1.5 - 2).long(),
        ends=lambda ids: torch.searchsorted(ids.sort()[0], torch.arange(EXPERTS), right=True).int(),
    )
    assert_stays_on_its_ranks(loss, model, but=["cumsum"])


def test_a_negative_id_that_the_counts_miss_is_an_error():
    loss, model = one_product(lambda ids: ids - EXPERTS)
    with pytest.raises(RuntimeError, match="out of bounds"):
        parallelized(model, loss, ap.Mesh(dp=2)).value_and_grad(torch.randn(5, 3, WIDTH))


@pytest.mark.filterwarnings("ignore::autopar.AutoparWarning")
@pytest.mark.parametrize("tokens", [0, 1])
def test_hardly_any_tokens(tokens):
    batches = [(torch.randn(2, tokens, WIDTH)[: 2 - tokens % 2],)]
    for k in (1, 2):
        assert_matches_one_device(
            weights(), sorted_layer(k), batches, ap.Mesh(dp=2), tolerance=FLOAT32 | {"equal_nan": True}
        )


OTHER_OFFSETS = {
    "of other ids": lambda ids: ends_of((ids + 1) % EXPERTS),
    "wider bins": lambda ids: ids.float().histc(EXPERTS, 0, 2 * EXPERTS).cumsum(0).int(),
    "shifted": lambda ids: (ids[:, None] < torch.arange(EXPERTS) + 2).sum(0).int(),
    "after a one": lambda ids: F.pad(ids[1:].bincount(minlength=EXPERTS), (1, 0), value=1).cumsum(0)[1:].int(),
    "from the last": lambda ids: torch.stack([(ids == e).sum() for e in (3, 2, 1, 0)]).cumsum(0).int(),
    "from the left": lambda ids: torch.searchsorted(ids.sort()[0], torch.tensor([0, 1, 2, 4])).int(),
}


@pytest.mark.parametrize("case", OTHER_OFFSETS)
def test_offsets_that_count_something_else(case):
    (loss, model), batches = one_product(lambda ids: ids, ends=OTHER_OFFSETS[case]), [(torch.randn(5, 3, WIDTH),)]
    with pytest.warns(ap.AutoparWarning, match=r"(?s)keeps its sort.*test_sorts\.py.*bincount"):
        program = assert_matches_one_device(model, loss, batches, ap.Mesh(dp=2), tolerance=FLOAT32)
    assert "Every rank gathers the whole batch's tokens" in " ".join(program.explain().split())


ON_SORTED_ROWS = [
    *("y.cumsum(0)", "y.cumsum(1)", "y.flip(0)", "y.roll(1, 0)", "y.softmax(0)", "y.softmax(1)", "y.tril()"),
    *(
        "y * torch.arange(15)[:, None]",
        "y * order[:, None]",
        "y * order.argsort()[:, None]",
        "y + (order // 3)[:, None]",
    ),
    *("y[order]", "y[order.argsort()]", "assigned(y, order)", "assigned(y, order.argsort())", "y[order % 5]"),
    *("y.index_add(0, order // 3, y)", "y.index_add(0, order, y, alpha=2)", "y.index_add(0, order.argsort(), y)"),
    *(
        "y - y.mean(0)",
        "y / (1 + y.var(0))",
        "y + y.amax(0)",
        "y + y.detach().argmax(0)",
        "y + y[3]",
        "y @ y.T @ y / 99",
    ),
    *("torch.cat([y[4:], y[:4]])", "F.pad(y, (0, 0, 1, 0))[:-1]", "F.pad(y, (1, 0))[:, :-1]", "y.T.sin().T"),
    *("y.view(5, 3, -1).softmax(1).flatten(0, 1)", "y.reshape(-1, 15).T", "y.view(15, 3, 4).mT.flatten(1)"),
    *("F.layer_norm(y, (INNER,))", "F.batch_norm(y, None, None, training=True)", "y + y[:5].repeat(3, 1)"),
    *("F.scaled_dot_product_attention(*[y[None, None]] * 3, is_causal=True)[0, 0]", "y + torch.ones_like(y)"),
    *("F.conv1d(y.T[:, None], y.new_ones(1, 1, 3), padding=1)[:, 0].T", "y + y[order // 3]", "y + y.T[:, order].T"),
]


@pytest.mark.filterwarnings("ignore:a mixture of experts keeps its sort")
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed > 1)) for seed in range(80)])
def test_whatever_is_done_to_sorted_rows_stays_exact(seed):
    steps = [ON_SORTED_ROWS[seed % len(ON_SORTED_ROWS)], *random.Random(seed).sample(ON_SORTED_ROWS, 2)]

    def finish(y, order):
        for step in steps:
            y = eval(step, globals(), {"y": y.tanh().flatten().view(15, -1), "order": order})
        return (assigned(y, order).sin() * torch.arange(15)[:, None]).mean(), y, order // 2

    loss, model = one_product(lambda ids: ids, finish)
    tolerance = {"rtol": 1e-3, "atol": 1e-3}
    assert_matches_one_device(model, loss, [(torch.randn(5, 3, WIDTH),)], ap.Mesh(dp=2), tolerance=tolerance)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.long)])
def test_in_a_checkpoint_in_microbatches(reentrant):
    layer = sorted_layer()

    def loss(model, x):
        return checkpoint(lambda x: layer(model, x), x @ model.first, use_reentrant=reentrant)

    batches, strategy = [(torch.randn(5, 3, WIDTH),)], ap.Strategy(microbatches=2)
    program = assert_matches_one_device(weights(), loss, batches, ap.Mesh(dp=2), tolerance=FLOAT32, strategy=strategy)
    assert_is_routed(program)
    assert set(collective_counts(program, "dp")) == {"all_reduce"}


def test_a_spec_for_sorted_rows_goes_with_them():
    batches, mesh = [(torch.randn(5, 3, WIDTH),)], ap.Mesh(dp=2, tp=2)
    loss = sorted_layer(inside=lambda hidden: ap.shard_tensor(hidden, mesh, ("dp", "tp")))
    program = assert_matches_one_device(weights(), loss, batches, mesh, tolerance=FLOAT32)
    assert_is_routed(program)
    assert program.local_shape("down", 0) == (EXPERTS, INNER // 2, WIDTH)


def test_dropout_in_the_experts_draws_alike_on_any_mesh():
    model, x, found = weights(), torch.randn(5, 3, WIDTH), []
    for mesh in (ap.Mesh(dp=1), ap.Mesh(dp=3)):
        torch.manual_seed(1)
        program = parallelized(model, sorted_layer(inside=lambda hidden: F.dropout(hidden + torch.randn(INNER))), mesh)
        found.append(program.value_and_grad(x))
    torch.testing.assert_close(*found, **FLOAT32)
    assert_is_routed(program)
    assert program.verify(x)
