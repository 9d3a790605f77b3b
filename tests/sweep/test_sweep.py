"""A seeded part of `make sweep`, and checks that the sweep notices what it is there to count."""

import os
import random
import signal

import pytest
import torch

from autopar.rules.rule import RULES, Rule
from tests.sweep.judge import GATHERED, REFUSED, SHARDED, WRONG, Outcome, judge
from tests.sweep.main import outcomes
from tests.sweep.samples import Settings, entries

QUICK = Settings(samples=0, more=3)
ONCE_FAULTY = ["as_strided_scatter", "nn.functional.ctc_loss", "sparse.sampled_addmm", "tensor_split"]


@pytest.mark.parametrize("name", dict.fromkeys([*random.Random(0).sample(sorted(entries()), 24), *ONCE_FAULTY]))
def test_an_entry_is_exact_or_refused(name):
    faults = judge(name, QUICK).faults
    assert not faults, faults[0]


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("mm", SHARDED),
        ("t", SHARDED),
        ("nn.functional.dropout", SHARDED),
        ("masked_select", GATHERED),
        ("linalg.lstsq", REFUSED),
    ],
)
def test_verdicts(name, verdict):
    assert judge(name, Settings(samples=2, more=0)).verdict == verdict


@pytest.mark.parametrize(
    ("rule", "verdict"),
    [(Rule("m k, k n -> m n", whole=["m", "k", "n"]), GATHERED), (Rule("m k, k n -> m n", reduce="max"), WRONG)],
)
def test_the_verdict_follows_the_rule(monkeypatch, rule, verdict):
    monkeypatch.setitem(RULES, torch.ops.aten.mm.default, lambda call: rule)
    assert judge("mm", Settings(samples=3, more=0)).verdict == verdict


def dying(name, settings):
    if name == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    return Outcome(name, runs=1)


def test_a_crash_is_counted_and_the_sweep_goes_on():
    assert [each.verdict for each in outcomes(["fatal", "next"], QUICK, 1, dying)] == [WRONG, GATHERED]
