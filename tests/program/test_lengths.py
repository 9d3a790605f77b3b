"""Dims that change become symbols: one more compile serves all later sizes, exactly."""

import functools
import logging
import math
import numbers
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from tests.models.families import FLOAT32_INSIDE, LLAMA_SPECS, llama, text_batch
from tests.support import assert_matches_one_device, never_giving_up_symbols, parallelized, randn, sgd

DP, S = ap.Mesh(dp=2), ap.Strategy
SHAPES = [(5, 4), (6, 7), (8, 4), (7, 12), (9, 5)]


def mlp():
    return nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3)).double()


def shifted(model, x):
    y = model(x)
    return F.mse_loss(y[:, :-1], x[:, 1:]) + y.softmax(1).amax(1).mean(), y.detach()


def batches(shapes=SHAPES):
    return [(randn(*shape, 3),) for shape in shapes]


def of_lengths(lengths):
    return batches([(4, length) for length in lengths])


@pytest.mark.parametrize(
    ("mesh", "specs", "strategy"),
    [
        (ap.Mesh(dp=2, tp=2), {"0.weight": ("tp", None)}, S(zero=1)),
        (ap.Mesh(dp=2, cp=2), {"batch.0": ("dp", "cp", None)}, S(zero=3, recompute="cheap")),
        (ap.Mesh(dp=2, pp=2), {}, S(microbatches=2, schedule="zero_bubble")),
    ],
)
def test_rows_and_lengths_vary_under_each_strategy(mesh, specs, strategy):
    with never_giving_up_symbols():
        program = assert_matches_one_device(mlp(), shifted, batches(), mesh, specs, strategy=strategy, clip_norm=0.5)
    assert program.compiles == 2


def test_llama_keeps_its_plan_and_its_causal_kernel():
    def loss(model, ids, mask, labels):
        return model(input_ids=ids, labels=labels).loss

    given, mesh = [text_batch(*shape) for shape in SHAPES[:4]], ap.Mesh(dp=2, tp=2)
    with never_giving_up_symbols():
        program = assert_matches_one_device(
            llama(use_cache=False), loss, given, mesh, LLAMA_SPECS, tolerance=FLOAT32_INSIDE
        )
    model = llama(use_cache=False)
    plain = parallelized(model, loss, mesh, LLAMA_SPECS, inputs=given[-1], optimizer=sgd(model.parameters()))
    assert program.compiles == 2
    assert program.collectives(0) == plain.collectives(0)
    assert program.estimate().peak_bytes == plain.estimate().peak_bytes


@pytest.mark.parametrize(("varying", "compiles"), [({"batch.0": (0, -2)}, 1), ({"batch.*": 1}, 2), ({}, 5)])
def test_varying_says_so_beforehand_or_turns_it_off(varying, compiles):
    assert assert_matches_one_device(mlp(), shifted, batches(), DP, varying=varying).compiles == compiles


@pytest.mark.parametrize(
    ("varying", "message"),
    [
        ({"ids": 1}, "no tensor of the batch"),
        ({"batch.0": 3}, "has 3 dims"),
        ({"batch.0": "1"}, "a dim or"),
        (1, "is 1"),
    ],
)
def test_a_wrong_varying_is_refused(varying, message):
    with pytest.raises(ap.SpecError, match=message):
        parallelized(mlp(), shifted, DP, varying=varying, inputs=batches()[0])


def test_sizes_that_leave_a_shard_empty_or_are_1():
    shapes = [(5, 4), (6, 7), (2, 2), (1, 5), (3, 2), (7, 9), (2, 6)]
    assert_matches_one_device(mlp(), shifted, batches(shapes), ap.Mesh(dp=3, cp=3), {"batch.0": ("dp", "cp", None)})


@pytest.mark.long
def test_images_of_any_size_are_cut_into_patches():
    def loss(model, x):
        rows, height, width, _ = x.shape
        patches = model(x).view(rows, height // 2, 2, width // 3, 3, 3).transpose(2, 3)
        return patches.reshape(rows, -1, 18).softmax(1).cumsum(2).square().mean()

    given = batches([(4, 8, 6), (4, 10, 3), (4, 10, 9), (4, 12, 15), (4, 14, 6)])
    with never_giving_up_symbols():
        program = assert_matches_one_device(mlp(), loss, given, ap.Mesh(cp=2), {"batch.0": (None, "cp", None, None)})
    assert program.compiles == 3  # One is for images that are a single patch wide.


def test_a_short_batch_leaves_the_rows_a_symbol_under_microbatches():
    given = batches([(rows, 4) for rows in (8, 2, 9, 10, 11, 12)])
    with never_giving_up_symbols():
        assert assert_matches_one_device(mlp(), shifted, given, DP, strategy=S(microbatches=2)).compiles == 3


def looked_up(size):
    try:
        return {5: 2, 7: 3}[size]
    except (KeyError, TypeError):
        return 1


BY_SIZE = {
    "remainder": (lambda y, n: y * 2 if n % 3 == 0 else y, 3),
    "window": (lambda y, n: y[:, -5:] if n > 6 else y, 3),
    "factor": (lambda y, n: y * n**-0.5 / (n - 1), 2),
    "rounding": (lambda y, n: y * math.ceil(n * 0.1 * 3 * 10) + y * math.floor(n - n * 0.7 + n * 0.2), 2),
    "rounding in a branch": (lambda y, n: y * 2 if n * 0.1 + 0.2 > 0.8 else y, 3),
    "times 0.0": (lambda y, n: y * (torch.arange(3) + n * 0.0).softmax(0), 2),
    "NumPy's float32": (lambda y, n: y * (np.float32(0.1) * n) + y * (n / np.full(2, 3, "f4")).sum(), 8),
    "NumPy's float64": (lambda y, n: y * (np.float64(0.1) * n) * np.prod(y.shape[1:]) / (np.int64(2) * n), 2),
    "is an int": (lambda y, n: y * (2 if isinstance(n, int) and isinstance(n, numbers.Integral) else 3), 2),
    "loop": (lambda y, n: sum(y[:, step] * step for step in range(n)), 8),
    "text": (lambda y, n: y * {"7": 2, "9": 3}.get(f"{n}", 1) * {"8": 5}.get(str(n), 1), 8),
    "is true": (lambda y, n: y * (2 if (n > 6) is True else 3) * (1 + (n > 8)) + y * (n > 6), 4),
    "is a scalar": (lambda y, n: y * (2 if np.isscalar(n) else 3), 2),
    "type": (lambda y, n: y * (2 if type(n) is int else 3), 8),
    "type in a shape": (lambda y, n: y * (2 if type(y.shape[1]) is int else 3), 8),
    "method of int": (lambda y, n: y * getattr(n, "numerator", 1), 8),
    "caught error": (lambda y, n: y * looked_up(n), 8),
    "index": (lambda y, n: y[None, 1:, n - 1] * y[..., n - 2, 1:].sum() * y[2, n - 3, None], 2),
    "pooling": (lambda y, n: nn.MaxPool1d(2)(y.mT) + F.max_pool1d(y.mT, 2, return_indices=True)[0], 2),
    "windows": (lambda y, n: F.pad(y, (0, 0, 0, -n % 2)).unflatten(1, (-1, 2)).prod(2), 3),
    "halves": (lambda y, n: y[:, : n // 2 * 2].unflatten(1, (-1, 2)).prod(2), None),
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_python_that_depends_on_a_size_compiles_again_when_it_must(name):
    use, compiles = BY_SIZE[name]

    def loss(model, x):
        return use(model(x), x.shape[1]).square().mean()

    program = assert_matches_one_device(mlp(), loss, of_lengths([4, 5, 6, 7, 8, 9, 10, 12]), DP)
    assert compiles in (None, program.compiles)


def test_no_symbol_reaches_the_users_objects():
    class Meter:
        tokens, last = 0, None

    def loss(model, x):
        meter.tokens += x.shape[1]
        meter.last = x.shape
        return model(x).sum(), x.shape[1] * 2

    model, meter = mlp(), Meter()
    meter.tokens = 0
    program = parallelized(model, loss, DP, optimizer=sgd(model.parameters()))
    assert [program.step(*batch)[1] for batch in of_lengths([4, 5, 6, 7])] == [8, 10, 12, 14]
    assert (meter.tokens, meter.last) == (22, (4, 7, 3)) and type(meter.tokens) is int
    assert program.compiles == 2


@pytest.mark.parametrize(
    ("cut", "lengths", "compiles"),
    [
        (lambda y: y.chunk(2, 1), [7, 8, 11], 1),
        (lambda y: torch.chunk(y, chunks=3, dim=-2), [8, 9, 4], 2),
        (lambda y: y.split(4, dim=1), [10, 12, 14], 2),
        (lambda y: torch.split(y.flatten(1), split_size_or_sections=y.shape[1], dim=1), [5, 6], 1),
    ],
)
def test_pieces_of_a_length_compile_once_for_each_number_of_them(cut, lengths, compiles):
    def loss(model, x):
        return sum(number * piece.square().mean() for number, piece in enumerate(cut(model(x)), 1))

    with never_giving_up_symbols():
        program = assert_matches_one_device(mlp(), loss, of_lengths(lengths), DP, varying={"batch.0": 1})
    assert program.compiles == compiles


def test_printing_a_size_fixes_none(capsys, caplog):
    """If it did, `if rank == 0: print(x.shape)` would give the ranks different plans."""
    log = logging.getLogger("training")

    def loss(model, x):
        print(x.shape, f"{x.shape[1]:02d}")
        log.warning(f"length {x.shape[1]}")
        return model(x).sum()

    program = parallelized(mlp(), loss, DP, varying={"batch.0": 1})
    for batch in of_lengths([4, 5, 6]):
        program.evaluate(*batch)
    assert (program.compiles, capsys.readouterr().out) == (1, "torch.Size([4, 4, 3]) 04\n")
    assert "length 4" in caplog.messages


def test_no_symbol_stays_in_a_librarys_cache():
    library = types.ModuleType("library")
    library.__file__ = "/nowhere/site-packages/library.py"
    source = "longest = 0\ndef note(size):\n    global longest\n    longest = max(longest, size)"
    exec(compile(source, library.__file__, "exec"), vars(library))

    def loss(model, x):
        library.note(x.shape[1])
        return model(x).sum()

    assert_matches_one_device(mlp(), loss, of_lengths([4, 6]), DP)
    assert type(library.longest) is int and library.longest == 6


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda n: lambda: n, lambda kept: kept()),
        (slice, lambda kept: kept.stop),
        (lambda n: functools.partial(max, n), lambda kept: kept.args[0]),
    ],
)
def test_no_symbol_hides_in_what_a_step_stores(wrap, unwrap):
    def loss(model, x):
        model.kept = wrap(x.shape[1])
        return model(x).sum()

    program = parallelized(model := mlp(), loss, DP, optimizer=sgd(model.parameters()))
    for (x,) in of_lengths([4, 5, 6]):
        program.step(x)
        assert type(unwrap(model.kept)) is int and unwrap(model.kept) == x.shape[1]


@pytest.mark.parametrize("generator", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_failed_trace_with_symbols_uses_up_no_draw(generator):
    def loss(model, x):
        return model(x).sum() * 0 + drawing.random() * looked_up(x.shape[1])

    drawing, expected = generator(0), generator(0)
    program = parallelized(mlp(), loss, DP, varying={"batch.0": 1})
    assert program.evaluate(*of_lengths([4])[0]).item() == expected.random()
    assert drawing.random() == expected.random()


@pytest.mark.parametrize("lasting", ["advances the iterator", "changes the array"])
def test_what_a_failed_trace_with_symbols_cannot_undo_is_not_done_twice(lasting):
    def loss(model, x):
        if "iterator" in lasting:
            next(steps)
        else:
            counts[0] += 1
        return model(x).sum() * looked_up(x.shape[1])

    steps, counts = iter(range(9)), np.zeros(1)
    with pytest.raises(ap.TraceError, match=lasting):
        parallelized(mlp(), loss, DP, varying={"batch.0": 1}).evaluate(*of_lengths([4])[0])


def test_draws_are_those_of_plain_sizes():
    def losses(varying):
        torch.manual_seed(0)
        model = nn.Sequential(mlp(), nn.Dropout(0.5))
        program = parallelized(model, shifted, DP, optimizer=sgd(model.parameters()), varying=varying)
        return [program.step(*batch)[0] for batch in batches()]

    torch.testing.assert_close(losses(None), losses({}))


@pytest.mark.parametrize(
    "options", [{"sync": ap.Decentralized()}, {"microbatches": 2, "independent_microbatches": True}]
)
def test_strategies_with_mathematics_of_their_own(options):
    def trained(varying):
        torch.manual_seed(0)
        model = mlp()
        program = parallelized(
            model, shifted, DP, optimizer=sgd(model.parameters()), strategy=S(**options), varying=varying
        )
        return program, [program.step(*batch) for batch in of_lengths([4, 5, 6, 7])], program.state_dict()

    with never_giving_up_symbols():
        program, *symbolic = trained(None)
    torch.testing.assert_close(symbolic, list(trained({})[1:]))
    assert program.compiles == 2


def test_inspecting_describes_the_latest_call():
    program = assert_matches_one_device(mlp(), shifted, batches(), DP)
    assert program.local_shape("batch.0", 0) == (5, 5, 3)
    assert "[9, 5, 3]" in program.explain() and "__" not in program.graph(1).code.replace("CUT__", "")
    assert program.verify(*batches([(11, 6)])[0])
    assert program.compiles == 2
