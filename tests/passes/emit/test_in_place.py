"""A pointwise op writes over a large operand, but only over one that is the step's own and dies there."""

import re

import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from autopar.passes.emit import in_place
from tests import random_programs
from tests.support import Tensors, assert_matches_one_device, parallelized, randn

ONE = ap.Mesh(dp=1)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(in_place, "_LEAST_BYTES", 1)


def test_only_a_large_operand_is_written_over_and_the_predicted_peak_drops(monkeypatch):
    def compiled(rows):
        model, ids = Tensors(table=randn(rows, 16)), torch.arange(4)
        tied = lambda model, ids: (F.embedding(ids, model.table) @ model.table.t()).sin().sum()  # noqa: E731
        return parallelized(model, tied, ONE, inputs=(ids,))

    assert ".add_(" not in compiled(8).graph(0).code
    program = compiled(4096)
    assert ".add_(" in program.graph(0).code
    peak = program.estimate().peak_bytes
    monkeypatch.setattr(in_place, "_LEAST_BYTES", 2**40)
    assert compiled(4096).estimate().peak_bytes - peak == pytest.approx(4096 * 16 * 8, rel=0.01)


@pytest.mark.parametrize(
    ("body", "is_in_place"),
    [
        ("(x @ w) * 3", True),
        ("(x @ w).t().reshape(2, 8) * 3", True),
        ("x * 3", False),
        ("w.t() * 3", False),
        ("(x @ w)[:1].expand(4, 4) * 3", False),
        ("(x @ w)[0] * w", False),
        ("(x @ w).float() * w", False),
        ("(y := x @ w) * y.t()", False),
        ("((y := x @ w) * 3, y)", False),
        ("((y := x @ w)[0], y * 3)", False),
        ("((y := x @ w) * 3) @ y", False),
    ],
)
def test_what_may_be_written_over(any_size, body, is_in_place):
    function, x, w = eval(f"lambda x, w: {body}"), randn(4, 4), randn(4, 4)
    program, given = parallelized(Tensors(w=w.clone()), lambda model, x: function(x, model.w), ONE), x.clone()
    for _ in range(2):
        torch.testing.assert_close(program.evaluate(given), function(x, w), rtol=0, atol=0)
    assert (".mul_(" in program.graph(0).code) == is_in_place


def test_what_a_collective_or_another_microbatch_reads_is_left_alone(any_size):
    def loss(model, x):
        shared, rows = model.w.sin(), x @ model.v
        whole = ap.shard_tensor(rows, mesh, (ap.ANY, None))
        return ((shared * 2).sum() * (rows * 3).sum() + (x @ shared).cos().sum() + whole.cumsum(1).sum()) / 100

    mesh, model = ap.Mesh(tp=2), Tensors(w=randn(4, 4), v=randn(4, 6))
    strategy = ap.Strategy(microbatches=2)
    assert_matches_one_device(model, loss, [(randn(4, 4),)] * 2, mesh, {"v": (None, "tp")}, strategy=strategy)


def test_a_heads_gradient_is_scaled_where_its_blocks_were_summed(any_size):
    def loss(model, x, y):
        return F.cross_entropy(x @ model.w.t(), y)

    batch, plain = (randn(12, 4), torch.arange(12)), Tensors(w=randn(64, 4))
    model = Tensors(w=plain.w.detach().clone())
    program = parallelized(model, loss, ONE, strategy=ap.Strategy(logit_block=4))
    for factor in (3, 5):
        (program(*batch) * factor).backward()
        (loss(plain, *batch) * factor).backward()
    torch.testing.assert_close(model.w.grad.tolist(), plain.w.grad.tolist())
    assert re.search(r"all_trips\w*\.mul_\(", program.graph(0).code)


def test_a_sum_of_16_bit_gradients_widens_its_term_itself_and_changes_no_bit(monkeypatch):
    def loss(model, x):
        h = x * model.scale
        return ((h @ model.a).sin() * (h @ model.b)).sum()

    x, found, casts = torch.randn(4, 4), [], []
    weights = {name: torch.randn(4, 4) for name in ("scale", "a", "b")}
    for least in (2**40, 1):
        monkeypatch.setattr(in_place, "_LEAST_BYTES", least)
        program = parallelized(Tensors(**weights), loss, ONE, precision="bf16")
        found.append(program.value_and_grad(x))
        casts.append(program.graph(0).code.count(".to(torch.float32)"))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert casts[1] == casts[0] - 1


@pytest.mark.filterwarnings("ignore::autopar.AutoparWarning")
@pytest.mark.parametrize("seed", [*range(1, 4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 30))])
def test_a_random_program_matches_one_device(any_size, seed):
    random_programs.check(seed)
