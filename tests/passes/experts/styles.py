"""The ways in which people write a mixture of experts, step by step. Any choice of one for each step is a layer."""

import torch
import torch.nn.functional as F

import autopar as ap
from autopar.ir.kernels import ROUTED
from autopar.ir.nodes import op_name, operands
from autopar.passes.driver import simplified
from tests.support import Tensors, assert_matches_one_device

EXPERTS, WIDTH, INNER = 4, 8, 12
FLOAT32 = {"rtol": 1e-4, "atol": 1e-5}
"""Torch's `grouped_mm` has no float64."""


def count(like):
    return torch.arange(like.numel())


def spread(index):
    return index[:, None].expand(-1, WIDTH)


def inverse(order):
    places = torch.empty_like(order)
    places[order] = count(order)
    return places


def assigned(rows, index):
    out = torch.empty_like(rows)
    out[index] = rows
    return out


def after_a_zero(ends):
    bounds = torch.zeros(EXPERTS + 1, dtype=torch.int32)
    bounds[1:] = ends
    return bounds


ORDERS = {
    "argsort": lambda ids: ids.argsort(),
    "stable": lambda ids: torch.argsort(ids, stable=True),
    "sort": lambda ids: ids.sort().indices,
    "int32": lambda ids: ids.int().argsort().int().long(),
    "narrow": lambda ids: ids.to(torch.uint8).argsort(),
    "floats": lambda ids: ids.float().argsort(),
}
SORTS = {
    "index": lambda x, order, k: x[order // k],
    "repeat_interleave": lambda x, order, k: x.repeat_interleave(k, 0)[order],
    "repeat": lambda x, order, k: x[:, None].repeat(1, k, 1).flatten(0, 1)[order],
    "index_select": lambda x, order, k: x.index_select(0, torch.div(order, k, rounding_mode="floor")),
    "gather": lambda x, order, k: x.gather(0, (order // k).reshape(-1, 1).expand(-1, WIDTH)),
    "tokens": lambda x, order, k: x[torch.arange(x.shape[0]).repeat_interleave(k)[order]],
    "embedding": lambda x, order, k: F.embedding(order // k, x),
    "by the inverse": lambda x, order, k: assigned(x.repeat_interleave(k, 0), inverse(order)),
}
OFFSETS = {
    "histc": lambda ids, order: ids.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0),
    "histc to the count": lambda ids, order: ids.flatten()[order].float().histc(EXPERTS, 0, EXPERTS).long().cumsum(0),
    "bincount": lambda ids, order: ids.flatten().bincount(minlength=EXPERTS).cumsum(0),
    "one more bin": lambda ids, order: ids.flatten().bincount(minlength=EXPERTS + 1)[:-1].cumsum(0),
    "one_hot": lambda ids, order: F.one_hot(ids.flatten(), EXPERTS).sum(0).cumsum(0),
    "one_hot twice": lambda ids, order: F.one_hot(ids, EXPERTS).sum(1).sum(0).cumsum(0),
    "equal": lambda ids, order: (ids[..., None] == torch.arange(EXPERTS)).sum((0, 1)).cumsum(0),
    "experts first": lambda ids, order: (torch.arange(EXPERTS)[:, None] == ids.flatten()).sum(1).cumsum(0),
    "at most": lambda ids, order: (ids.view(-1, 1) <= torch.arange(EXPERTS)).sum(0),
    "stacked": lambda ids, order: torch.stack([(ids == each).sum() for each in range(EXPERTS)]).cumsum(0),
    "map": lambda ids, order: ids.new_zeros(ids.shape[0], EXPERTS).scatter_(1, ids, 1).sum(0).cumsum(0),
    "scatter_add": lambda ids, order: (
        ids.new_zeros(EXPERTS).scatter_add_(0, ids.flatten(), torch.ones_like(order)).cumsum(0)
    ),
    "padded": lambda ids, order: F.pad(ids.flatten().bincount(minlength=EXPERTS).cumsum(0), (1, 0))[1:],
    "padded counts": lambda ids, order: F.pad(ids.flatten().bincount(minlength=EXPERTS), (1, 0)).cumsum(0)[1:],
    "assigned": lambda ids, order: after_a_zero(ids.flatten().bincount(minlength=EXPERTS).cumsum(0))[1:],
    "map of bools": lambda ids, order: ids.new_zeros(ids.shape[0], EXPERTS).scatter(1, ids, 1).bool().sum(0).cumsum(0),
    "bucketize": lambda ids, order: torch.bucketize(torch.arange(EXPERTS), ids.flatten()[order], right=True),
    "searchsorted": lambda ids, order: torch.searchsorted(ids.flatten()[order], torch.arange(EXPERTS), right=True),
    "from the left": lambda ids, order: torch.searchsorted(ids.flatten().sort()[0], torch.arange(1, EXPERTS + 1)),
    "bounds": lambda ids, order: torch.searchsorted(ids.flatten().sort()[0], torch.arange(EXPERTS + 1))[1:],
}
GATES = {
    "index": lambda gates, order, k: gates.flatten()[order],
    "gather": lambda gates, order, k: gates.flatten().gather(0, order),
    "row and column": lambda gates, order, k: gates[order // k, order % k],
}


def by_token(unsort):
    return lambda y, order, k, base: base + unsort(y, order).view(-1, k, WIDTH).sum(1)


UNSORTS = {
    "assign": by_token(assigned),
    "index_copy": by_token(lambda y, order: torch.zeros_like(y).index_copy(0, order, y)),
    "scatter": by_token(lambda y, order: torch.zeros_like(y).scatter(0, spread(order), y)),
    "argsort": by_token(lambda y, order: y[order.argsort()]),
    "inverse": by_token(lambda y, order: y.index_select(0, inverse(order))),
    "scattered inverse": by_token(lambda y, o: y.gather(0, spread(torch.empty_like(o).scatter_(0, o, count(o))))),
    "inverse by token": lambda y, order, k, base: base + y[order.argsort().view(-1, k)].sum(1),
    "row and column": lambda y, order, k, base: (
        base + y.new_empty(base.shape[0], k, WIDTH).index_put_((order // k, order % k), y).sum(1)
    ),
    "index_add": lambda y, order, k, base: base + torch.zeros_like(base).index_add_(0, order // k, y),
    "scatter_add": lambda y, order, k, base: base.scatter_add(0, spread(order // k), y),
    "index_put": lambda y, order, k, base: base.index_put((order // k,), y, accumulate=True),
}
STEPS = {"order": ORDERS, "sort": SORTS, "offsets": OFFSETS, "gates": GATES, "unsort": UNSORTS}


def weights():
    shapes = {"first": (WIDTH, WIDTH), "router": (WIDTH, EXPERTS), "shared": (WIDTH, WIDTH), "bias": (EXPERTS, INNER)}
    shapes |= {"up": (EXPERTS, INNER, WIDTH), "down": (EXPERTS, INNER, WIDTH), "a": (EXPERTS, WIDTH, 4)}
    return Tensors(**{name: torch.randn(shape) / 2 for name, shape in (shapes | {"b": (EXPERTS, 4, INNER)}).items()})


def routed(model, x, k):
    """The tokens, and the gates and ids of their experts."""
    x = x.flatten(0, -2) @ model.first
    return x, *(x @ model.router).softmax(-1).topk(k)


def sorted_layer(k=2, gates_first=False, inside=lambda hidden: hidden, **chosen):
    """A loss. By default each step is done in the first of its ways."""
    step = {name: ways[chosen.get(name, next(iter(ways)))] for name, ways in STEPS.items()}

    def loss(model, x):
        x, gates, ids = routed(model, x, k)
        order = step["order"](ids.flatten())
        ends, gates = step["offsets"](ids, order).int(), step["gates"](gates, order, k)[:, None]
        rows = step["sort"](x, order, k) * gates if gates_first else step["sort"](x, order, k)
        adapted = torch._grouped_mm(torch._grouped_mm(rows, model.a, ends), model.b, ends)
        hidden = F.grouped_mm(rows, model.up.mT, offs=ends) + adapted + model.bias[ids.flatten()[order]]
        y = F.grouped_mm(inside(F.silu(hidden)), model.down, offs=ends)
        return step["unsort"](y if gates_first else y * gates, order, k, x @ model.shared).sin().mean()

    return loss


_NEVER = {"sort", "histc", "cumsum", "searchsorted", "index", "index_put", "index_select", "index_add", "index_copy"}
_NEVER |= {"gather", "scatter_add", "bmm", "baddbmm", "embedding"}


def recognized(program):
    """The graph that completion gets."""
    return simplified(program._engine.compiler.cache.entries[-1].graph)


def assert_is_routed(program, layers=1, but=()):
    graph = recognized(program)
    calls = [node for node in graph.fx.nodes if node.op == "call_function"]
    left = {op_name(node.target) for node in calls} & _NEVER - {*but}
    assert not left, left
    assert len({operands(node)[-1] for node in calls if node.target in ROUTED}) == layers


def assert_only_reduces_gradients(program):
    others = [each for each in program.collectives(0) if each.bytes > 8 and "gradient" not in each.reason]
    assert not others, others


def assert_stays_on_its_ranks(loss, model=None, batch=None, tolerance=FLOAT32, but=()):
    batch = batch or (torch.randn(5, 3, WIDTH),)
    program = assert_matches_one_device(model or weights(), loss, [batch], ap.Mesh(dp=2), tolerance=tolerance)
    assert_is_routed(program, but=but)
    assert_only_reduces_gradients(program)
    return program
