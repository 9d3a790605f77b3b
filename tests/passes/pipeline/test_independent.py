import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from tests.support import EXACT, Tensors, parallelized, randn, sgd


def loss(model, x):
    y = model(x)
    return F.cross_entropy(y @ y.T, torch.arange(len(x))), y, (y > 0).sum()


@pytest.mark.parametrize("rows", [12, 11])
@pytest.mark.parametrize("mesh", [ap.Mesh(dp=1), ap.Mesh(dp=2, pp=2)], ids=str)
def test_each_part_is_its_own_batch(mesh, rows):
    layers = [layer for _ in range(2) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())]
    plain, x = nn.Sequential(*layers).double(), randn(rows, 4)
    model, optimizer = copy.deepcopy(plain), sgd(plain.parameters())
    strategy = ap.Strategy(microbatches=3, independent_microbatches=True, zero=2)
    program = parallelized(model, loss, mesh, strategy=strategy, optimizer=sgd(model.parameters()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ap.AutoparWarning)
        for _ in range(2):
            optimizer.zero_grad()
            values, outputs, counts = zip(*(loss(plain, part) for part in x.tensor_split(3)))
            mean = sum(value * len(y) / rows for value, y in zip(values, outputs))
            mean.backward()
            optimizer.step()
            expected = mean, torch.cat(outputs), sum(counts)
            torch.testing.assert_close(program.step(x), expected, **EXACT, check_device=False)
    assert any("unequal" in str(each.message) for each in caught) == (rows == 11)
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)
    assert program.verify(x)


def independent(count, **options):
    return ap.Strategy(microbatches=count, independent_microbatches=True, **options)


def accumulated(model, loss, x, count):
    for part in x.tensor_split(count):
        (loss(model, part) * len(part) / len(x)).backward()
    return {name: param.grad for name, param in model.named_parameters()}


@pytest.mark.parametrize("rows", [6, 5])
def test_results_with_dims_are_joined_whatever_their_sizes(rows):
    step = lambda m, x: ((y := x * m.w).sum()[None], y.flatten(), y.amax(0), (y > 0).any()[None])  # noqa: E731
    model, x = Tensors(w=randn(3)), randn(rows, 3)
    losses, *others = zip(*(step(model, part) for part in x.tensor_split(2)))
    mean = sum(value * len(part) / rows for value, part in zip(losses, x.tensor_split(2)))
    program = parallelized(model, step, ap.Mesh(dp=2), strategy=independent(2))
    torch.testing.assert_close(program.evaluate(x), (mean, *map(torch.cat, others)), **EXACT, check_device=False)
    with pytest.raises(ap.PlanError, match="single bool"):
        parallelized(model, lambda m, x: (step(m, x)[0], x.any()), ap.Mesh(dp=1), strategy=independent(2), inputs=(x,))


def test_a_function_sees_the_whole_batch():
    model, x = Tensors(w=randn(3)), randn(6, 3)
    expected = (x * model.w).sum()
    program = parallelized(model, lambda m, x: (x * m.w).sum(), ap.Mesh(dp=1), strategy=independent(3))
    torch.testing.assert_close(program.function(lambda x: (x * model.w).sum())(x), expected, check_device=False)


@pytest.mark.parametrize("rows", [12, 11])
@pytest.mark.parametrize("zero, schedule", [(0, "1f1b"), (2, "zero_bubble"), (3, "gpipe")])
def test_a_penalty_and_a_tied_weight(zero, schedule, rows):
    plain = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4))).double()
    plain[3].weight, x = plain[0].weight, randn(rows, 5)
    step = lambda m, x: m(x).sin().mean() + sum(p.square().sum() for p in m.parameters())  # noqa: E731
    strategy = independent(3, zero=zero, schedule=schedule)
    program = parallelized(copy.deepcopy(plain), step, ap.Mesh(dp=2, pp=3), strategy=strategy)
    gradients = program.value_and_grad(x)[1]
    torch.testing.assert_close(gradients, accumulated(plain, step, x, 3), **EXACT, check_device=False)
    if (zero, rows) == (0, 12):
        assert [(each.kind, each.bytes) for each in program.collectives(2)].count(("send", 200)) == 1


@pytest.mark.parametrize("rows", [6, 5])
def test_a_hook_sees_each_parts_gradient(rows):
    plain, x = Tensors(w=randn(3)), randn(rows, 3)
    model, step = copy.deepcopy(plain), lambda m, x: (x * m.w).sum()
    for each in (plain, model):
        each.w.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    program = parallelized(model, step, ap.Mesh(dp=1), strategy=independent(2), inputs=(x.to("meta"),))
    gradients = program.value_and_grad(x)[1]
    torch.testing.assert_close(gradients, accumulated(plain, step, x, 2), **EXACT, check_device=False)
    assert program.verify(x)


def test_each_part_has_its_own_draws():
    strategy = ap.Strategy(microbatches=4, independent_microbatches=True)
    step = lambda m, x: ((y := F.dropout(x * m.w)).sum(), y)  # noqa: E731
    program = parallelized(Tensors(w=torch.ones(64)), step, ap.Mesh(dp=1), strategy=strategy)
    assert len(program.evaluate(torch.ones(4, 64))[1].unique(dim=0)) == 4
    assert program.verify(torch.ones(4, 64))
