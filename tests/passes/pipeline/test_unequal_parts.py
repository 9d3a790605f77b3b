"""Independent microbatches whose rows do not divide share one trace and one loop, wherever a symbol holds for both."""

import contextlib
import copy
import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from tests.export.test_export import exported, own_import_path  # noqa: F401
from tests.support import EXACT, Tensors, never_giving_up_symbols, parallelized, randn, sgd

TP = {"0.weight": ("tp", None)}


def independent(count, **options):
    return ap.Strategy(microbatches=count, independent_microbatches=True, **options)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()))).double()


def contrastive(model, x):
    y = model(x)
    return F.cross_entropy(y @ y.T, torch.arange(x.shape[0])), y.flatten(), (y > 0).sum()


def in_a_plain_loop(model, loss, x, count):
    """The combined results. The gradients are added to the model's."""
    returned = []
    for part in x.tensor_split(count):
        share, results = len(part) / len(x), loss(model, part)
        returned.append([each * share if each.is_floating_point() and not each.ndim else each for each in results])
        returned[-1][0].backward()
    return tuple(torch.cat(each) if each[0].ndim else sum(each) for each in zip(*returned))


def assert_trains_alike(plain, loss, batches, mesh, strategy, specs=None):
    model, optimizer = copy.deepcopy(plain), sgd(plain.parameters())
    program = parallelized(model, loss, mesh, specs, strategy=strategy, optimizer=sgd(model.parameters()))
    for x in batches:
        optimizer.zero_grad()
        expected = in_a_plain_loop(plain, loss, x, strategy.microbatches)
        optimizer.step()
        torch.testing.assert_close(program.step(x), expected, **EXACT, check_device=False)
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)
    return program


@pytest.mark.parametrize(
    ("mesh", "specs", "options"),
    [
        (ap.Mesh(dp=2, tp=2), TP, {"zero": 3}),
        (ap.Mesh(dp=2), None, {"zero": 1, "recompute": "?"}),
        (ap.Mesh(dp=2, pp=2), None, {"zero": 2, "schedule": "1f1b"}),
        (ap.Mesh(pp=2), None, {"schedule": "gpipe"}),
        (ap.Mesh(pp=2), None, {"schedule": "interleaved"}),
        (ap.Mesh(pp=2), None, {"schedule": "zero_bubble", "recompute": "?"}),
    ],
    ids=str,
)
def test_one_loop_trains_as_the_plain_one(mesh, specs, options):
    with never_giving_up_symbols():
        batches = [randn(11, 4), randn(11, 4) + 1]
        program = assert_trains_alike(normed(), contrastive, batches, mesh, independent(3, **options), specs)
    assert "3 independent microbatches" in program.explain()


def test_eight_parts_run_the_loss_at_most_twice(capsys):
    def loss(model, x):
        print("traced")
        return (x * model.w).sin().mean()

    parallelized(Tensors(w=randn(3)), loss, ap.Mesh(dp=2), strategy=independent(8)).compile(randn(29, 3))
    assert 1 <= capsys.readouterr().out.count("traced") <= 2


def test_a_changing_length_takes_one_more_compile():
    loss = lambda m, x: ((y := (x * m.w).softmax(0)).square().sum() / (x.shape[0] * x.shape[1]), y.flatten())  # noqa: E731
    batches = [randn(7, length, 3) for length in (4, 5, 6, 9)]
    with never_giving_up_symbols():
        program = assert_trains_alike(Tensors(w=randn(3)), loss, batches, ap.Mesh(dp=2), independent(3))
        assert program.compiles == 2
        assert program.verify(batches[-1])


def test_the_ordinary_loop():
    plain, x = normed()[:3], randn(8, 4)
    model = copy.deepcopy(plain)
    program = parallelized(model, contrastive, ap.Mesh(dp=2), strategy=independent(3))
    expected, given = in_a_plain_loop(plain, contrastive, x.requires_grad_(), 3), x.detach().requires_grad_()
    with never_giving_up_symbols():
        (results := program(given))[0].backward()
    torch.testing.assert_close((results, given.grad), (expected, x.grad), **EXACT, check_device=False)
    for own, wanted in zip(model.parameters(), plain.parameters()):
        torch.testing.assert_close(own.grad.clone(), wanted.grad, **EXACT, check_device=False)


@pytest.mark.parametrize(
    ("factor", "rows", "ranks"),
    [
        (len, 7, 1),
        (lambda x: 2 if x.shape[0] > 2 else 3, 7, 1),
        (lambda x: 2 if x.shape[0] % 2 else 3, 7, 1),
        (lambda x: torch.arange(x.shape[0]).sum().item(), 7, 1),
        (lambda x: x.sum().item(), 7, 1),
        (lambda x: 1, 4, 1),
        (lambda x: 1, 7, 3),
    ],
    ids=["len", "larger", "odd", "a read of the size", "a read of the rows", "one row", "an empty rank"],
)
def test_parts_that_differ_are_traced_in_turn(factor, rows, ranks):
    loss = lambda m, x: ((y := (x * m.w).softmax(0)).square().sum() * factor(x), y)  # noqa: E731
    with pytest.warns(ap.AutoparWarning, match="unequal"):
        assert_trains_alike(Tensors(w=randn(3)), loss, [randn(rows, 3)], ap.Mesh(dp=ranks), independent(3))


def test_a_part_draws_the_same_in_the_loop_and_in_its_turn():
    def drawn(varying):
        torch.manual_seed(0)
        loss = lambda m, x: ((y := F.dropout(x * m.w)).sum(), y, torch.randperm(5))  # noqa: E731
        model, x = Tensors(w=torch.ones(64)), torch.ones(7, 64)
        program = parallelized(model, loss, ap.Mesh(dp=2), strategy=independent(3), varying=varying)
        with contextlib.nullcontext() if varying is None else pytest.warns(ap.AutoparWarning, match="unequal"):
            results = program.evaluate(x)
            assert program.verify(x)
        return results

    torch.testing.assert_close(looped := drawn(None), drawn({}))
    assert len(looped[1].unique(dim=0)) == 7


def test_a_counter_in_python_sees_each_parts_rows():
    def loss(model, x):
        model.seen += x.shape[0]
        return (x * model.w).sum()

    model = Tensors(w=randn(3))
    model.seen = 0
    program = parallelized(model, loss, ap.Mesh(dp=1), strategy=independent(3))
    with pytest.warns(ap.AutoparWarning, match="unequal"):
        for _ in range(2):
            program.value_and_grad(randn(7, 3))
    assert model.seen == 14


def test_an_export_trains_alike(tmp_path):
    model = normed()[:3]
    loss = lambda m, x: m(x).sin().mean()  # noqa: E731
    program = parallelized(model, loss, ap.Mesh(dp=1), strategy=independent(3), optimizer=sgd(model.parameters()))
    with never_giving_up_symbols():
        program.step(randn(11, 4))
    trainer, x = exported(program, tmp_path), randn(11, 4) + 1
    torch.testing.assert_close(trainer.step(x), program.step(x), **EXACT)
    torch.testing.assert_close(trainer.state_dict(), dict(program.state_dict()), **EXACT)


def whether_parts_loop():
    """With a loss that fixes the rows on one rank, and with one that does not."""
    is_first, loops = os.environ["RANK"] == "0", []

    def loss(model, x):
        return ((x * model.w).softmax(0).square().sum() * (len(x) // len(x) if is_first and x.shape[1] == 3 else 1),)

    for width in (3, 4):
        plain, x = Tensors(w=torch.arange(width).double()), torch.arange(7.0 * width).double().view(7, -1).sin()
        with warnings.catch_warnings(action="ignore"):
            program = assert_trains_alike(plain, loss, [x, x + 1], ap.Mesh(dp=2), independent(3))
        loops.append("forward_0_shape1" in str(program.graph(0)))
    return loops


@pytest.mark.long
def test_all_ranks_trace_in_turn_if_one_must():
    assert ap.launch(whether_parts_loop, 2) == [[False, True]] * 2


def test_a_nan_in_a_shorter_part_is_found():
    program = parallelized(
        Tensors(w=torch.ones(3)), lambda m, x: (x * m.w).sqrt().sum(), ap.Mesh(dp=1), strategy=independent(3)
    )
    x = torch.ones(7, 3).index_fill(0, torch.tensor(6), -1)
    with torch.autograd.set_detect_anomaly(True), pytest.raises(ap.AutoparError, match="first NaN"):
        program.value_and_grad(x)
