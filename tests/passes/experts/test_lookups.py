import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from autopar.ir.nodes import op_name
from tests.passes.experts.styles import EXPERTS, INNER, WIDTH, assert_stays_on_its_ranks, recognized, routed
from tests.support import EXACT, Tensors, assert_matches_one_device, randn


def flat(product):
    return lambda x, w, ids: product(x.repeat_interleave(ids.shape[1], 0), w, ids.flatten()).unflatten(0, ids.shape)


PRODUCTS = {
    "weights first": flat(lambda x, w, ids: torch.bmm(w[ids].mT, x[..., None]).squeeze(2)),
    "matmul": flat(lambda x, w, ids: (x[:, None] @ w.index_select(0, ids))[:, 0]),
    "baddbmm": flat(lambda x, w, ids: torch.baddbmm(x[:, :1, None], x[:, None], w[ids])[:, 0]),
    "einsum": flat(lambda x, w, ids: torch.einsum("tk,tkn->tn", x, w[ids.int()])),
    "twice": flat(lambda x, w, ids: (lambda own: (x[:, None] @ own) * (x.sin()[:, None] @ own))(w[ids])[:, 0]),
    "for each choice": lambda x, w, ids: torch.einsum("th,tkhn->tkn", x, w[ids]),
    "broadcast": lambda x, w, ids: (x[:, None, None] @ w[ids]).squeeze(2),
    "from the end": lambda x, w, ids: torch.einsum("th,tkhn->tkn", x, w[ids - EXPERTS]),
    "looked up flat": lambda x, w, ids: torch.einsum("th,tkhn->tkn", x, w[ids.flatten()].unflatten(0, ids.shape)),
    "in halves": lambda x, w, ids: torch.cat([torch.einsum("th,tkhn->tkn", x, h) for h in w[ids].chunk(2, -1)], -1),
    "embedding": flat(lambda x, w, ids: (x[:, None] @ F.embedding(ids, w.flatten(1)).view(-1, WIDTH, INNER))[:, 0]),
}


def experts():
    shapes = {"first": (WIDTH, WIDTH), "router": (WIDTH, EXPERTS), "bias": (EXPERTS, INNER)}
    shapes |= {"up": (EXPERTS, WIDTH, INNER), "down": (EXPERTS, WIDTH, INNER)}
    return Tensors(**{name: randn(*shape) / 2 for name, shape in shapes.items()})


@pytest.mark.parametrize("k", [2, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("way", PRODUCTS)
def test_no_token_gets_a_copy_of_its_experts_weights(way, k):
    def loss(model, x):
        x, gates, ids = routed(model, x, k)
        others = ids - EXPERTS if way == "from the end" else ids
        hidden = (PRODUCTS[way](x, model.up, ids) + model.bias[others]).tanh() * gates[..., None]
        return torch.einsum("tkn,tkhn->th", hidden, model.down[others]).sin().mean()

    program = assert_stays_on_its_ranks(loss, experts(), (randn(5, 3, WIDTH),), EXACT)
    assert all(node.meta["val"].numel() < 15 * k * WIDTH * INNER // 2 for node in values(program, (15, 15 * k)))


def test_weights_that_are_rounded_after_the_look_up():
    def loss(model, x, ids):
        return (x[:, None] @ model.up[ids].half().double()).sin().mean()

    batch = randn(6, WIDTH), torch.randint(EXPERTS, (6,))
    assert_matches_one_device(Tensors(up=randn(EXPERTS, WIDTH, INNER)), loss, [batch], ap.Mesh(dp=2))


def values(program, rows):
    tensors = (node for node in recognized(program).fx.nodes if isinstance(node.meta.get("val"), torch.Tensor))
    return [node for node in tensors if node.meta["val"].shape[:1] in [(each,) for each in rows]]


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x, ids: (x[:, :1] @ (x.mT @ x @ model.up[0])[ids]).sin().mean(),
        lambda model, x, ids: (x @ model.up[ids]).sin().mean(),
    ],
    ids=["a table made of the batch", "one expert for a whole sequence"],
)
def test_other_lookups_stay(loss):
    batch = randn(4, 3, WIDTH), torch.tensor([3, 0, -1, 1])
    program = assert_matches_one_device(Tensors(up=randn(EXPERTS, WIDTH, INNER)), loss, [batch], ap.Mesh(dp=2))
    assert not any("routed" in op_name(node.target) for node in recognized(program).fx.nodes)
