import textwrap

import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from tests.models.families import text_batch, text_loss
from tests.models.zoo import ZOO
from tests.passes.experts.styles import EXPERTS, INNER, WIDTH, assert_stays_on_its_ranks, routed
from tests.support import EXACT, Tensors, parallelized, randn


def split_by_counts(chosen, expert):
    counts = chosen.flatten().bincount(minlength=EXPERTS).tolist()
    places = chosen.flatten().argsort().split(counts)[expert]
    return places // 2, places % 2


def if_it_has_rows(chosen, expert):
    assert (chosen == expert).any()


PLACES = {
    "where": lambda chosen, expert: torch.where(chosen == expert),
    "one_hot": lambda chosen, expert: F.one_hot(chosen, EXPERTS).permute(2, 0, 1)[expert].nonzero(as_tuple=True),
    "mask": lambda chosen, expert: torch.cartesian_prod(*map(torch.arange, chosen.shape))[chosen.flatten() == expert].T,
    "map": lambda chosen, expert: torch.zeros(15, EXPERTS).scatter(1, chosen, 1.0)[:, expert].nonzero(),
    "gates": lambda chosen, expert: torch.full((15, EXPERTS), -1e9).scatter(1, chosen, 0).softmax(1)[:, 0].nonzero(),
    "split": split_by_counts,
    "branch": if_it_has_rows,
}


def looping(places):
    def loss(model, x):
        x, gates, chosen = routed(model, x, 2)
        out = torch.zeros_like(x)
        for expert in range(EXPERTS):
            token, choice = places(chosen, expert)
            y = F.linear(F.linear(x[token], model.up[expert]).relu(), model.down[expert])
            out.index_add_(0, token, y * gates[token, choice, None])
        return out.sin().mean()

    return loss


def experts():
    up, down = randn(EXPERTS, INNER, WIDTH), randn(EXPERTS, WIDTH, INNER)
    return Tensors(first=randn(WIDTH, WIDTH), router=randn(WIDTH, EXPERTS), up=up, down=down)


def refusal(model, loss, *batch):
    with pytest.raises(ap.TraceError) as raised:
        parallelized(model, loss, ap.Mesh(dp=2)).compile(*batch)
    return str(raised.value)


@pytest.mark.parametrize("way", PLACES)
def test_a_loop_is_shown_its_rewrite(way):
    assert "up[chosen]" in refusal(experts(), looping(PLACES[way]), randn(5, 3, WIDTH))


def test_the_rewrite_gives_what_the_loop_gives():
    model, x, loop = experts(), randn(5, 3, WIDTH), looping(PLACES["where"])
    code = textwrap.dedent(refusal(model, loop, x).split("for a token:\n")[1])

    def rewritten(model, x):
        names = dict(zip(("x", "gates", "chosen"), routed(model, x, 2)), up=model.up, down=model.down)
        exec(code, {"torch": torch}, names)
        return names["out"].sin().mean()

    torch.testing.assert_close(rewritten(model, x), loop(model, x))
    assert_stays_on_its_ranks(rewritten, model, (x,), EXACT)


def test_transformers_loop_is_shown_the_switch():
    model = ZOO["Mixtral"].make(1)
    model.set_experts_implementation("eager")
    assert 'model.set_experts_implementation("grouped_mm")' in refusal(model, text_loss, *text_batch())


@pytest.mark.parametrize("mask", [lambda y, labels: y.argmax(-1) == labels, lambda y, labels: y.max(-1).values > 0])
def test_other_masks_hear_nothing_of_experts(mask):
    def loss(model, x, labels):
        return x[mask(x @ model.router, labels)].sum()

    assert "loop over" not in refusal(experts(), loss, randn(5, WIDTH), torch.arange(5))
