import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import autopar as ap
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
        transpose = transpose(w, -2, -1) : [4, 8, 16]
        reshape_2 = reshape(getitem_1, [12]) : [12]
        reshape_6 = reshape(expand, [12, 8]) : [12, 8]
        routed_mm = routed_mm(reshape_6, transpose, reshape_2) : [12, 16]
        sin = sin(routed_mm) : [12, 16]
        reshape_5 = reshape(sin, [6, 2, 16]) : [6, 2, 16]
        sum_1 = sum(reshape_5, [1]) : [6, 16]
        mark = mark(sum_1) : [6, 16]
        """,
    )


@pytest.mark.parametrize("turn", TURNS)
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


@pytest.mark.parametrize("tokens", [0, 1, 2])
def test_hardly_any_tokens(tokens):
    batches = [(torch.randn(2, tokens, WIDTH)[: 2 - tokens % 2],)]
    for k in (1, 2):
        assert_matches_one_device(
            weights(), sorted_layer(k), batches, ap.Mesh(dp=2), tolerance=FLOAT32 | {"equal_nan": True}
        )


KEPT_APART = {
    "returned": {"finish": lambda y, order: (y.sin().mean(), y, order, order // 2)},
    "a place in the order": {"finish": lambda y, order: (y * torch.arange(len(y))[:, None]).sin().mean()},
    "earlier rows": {"finish": lambda y, order: assigned(y.cumsum(0), order).sin().mean()},
    "some rows": {"finish": lambda y, order: y[2:9].sin().mean()},
    "sorted twice": {"finish": lambda y, order: y[order].cumsum(0).sin().mean()},
    "other ids' offsets": {"ends": lambda ids: ends_of((ids + 1) % EXPERTS)},
    "wider bins": {"ends": lambda ids: ids.float().histc(EXPERTS, 0, 2 * EXPERTS).cumsum(0).int()},
    "from the left": {"ends": lambda ids: torch.searchsorted(ids.sort()[0], torch.tensor([0, 1, 2, 4])).int()},
}


@pytest.mark.parametrize("case", KEPT_APART)
def test_what_depends_on_the_order_keeps_it(case):
    loss, model = one_product(lambda ids: ids, **KEPT_APART[case])
    assert_matches_one_device(model, loss, [(torch.randn(5, 3, WIDTH),)], ap.Mesh(dp=2), tolerance=FLOAT32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_in_a_checkpoint_in_microbatches(reentrant):
    layer = sorted_layer()

    def loss(model, x):
        return checkpoint(lambda x: layer(model, x), x @ model.first, use_reentrant=reentrant)

    batches, strategy = [(torch.randn(5, 3, WIDTH),)], ap.Strategy(microbatches=2)
    program = assert_matches_one_device(weights(), loss, batches, ap.Mesh(dp=2), tolerance=FLOAT32, strategy=strategy)
    assert_is_routed(program)
    assert set(collective_counts(program, "dp")) == {"all_reduce"}


def test_dropout_in_the_experts_draws_alike_on_any_mesh():
    model, x, found = weights(), torch.randn(5, 3, WIDTH), []
    for mesh in (ap.Mesh(dp=1), ap.Mesh(dp=3)):
        torch.manual_seed(1)
        program = parallelized(model, sorted_layer(inside=lambda hidden: F.dropout(hidden + torch.randn(INNER))), mesh)
        found.append(program.value_and_grad(x))
    torch.testing.assert_close(*found, **FLOAT32)
    assert_is_routed(program)
    assert program.verify(x)
