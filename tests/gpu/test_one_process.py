"""Four ranks take turns on one device, which checks every kernel on every shape of shard."""

import functools

import pytest
import torch

import autopar as ap
from tests.gpu import cases

RANKS = 4
SLOW = {"experts", "experts-odd-bf16", "experts-cut", "experts-cut-odd-bf16", "experts-cut-tp-bf16"}


@pytest.fixture(scope="module", params=cases.rows(quick=cases.CASES.keys() - SLOW))
def outcome(request, tmp_path_factory):
    return cases.run(request.param, RANKS, "local", tmp_path_factory.mktemp("local"))


def test_matches_plain_pytorch(outcome):
    assert outcome.differences == []


def test_a_steady_step_makes_the_host_wait_for_nothing(outcome):
    outcome.take_steady_steps()


@pytest.mark.parametrize(
    ("specs", "precision", "words"),
    [
        (cases.EXPERTS, "bf16", "to size their all-to-all.*mixtures.py.*dim 0 whole"),
        ({}, None, r"torch.float32 \[7, .*mixtures.py.*weights in bfloat16"),
    ],
    ids=["cut", "float32"],
)
def test_experts_that_need_the_host_cannot_be_captured(specs, precision, words):
    case = cases.Case(cases.MIXTURE, specs=specs, strategy=cases.GRAPHS, precision=precision)
    model, batches = cases.prepare(case)
    with cases.counting_replays(), pytest.raises(ap.PlanError, match=f"(?s){words}.*cuda_graphs=False"):
        cases.Parallel(case, model, 2, "local").step(batches[0])


@pytest.mark.parametrize("precision", cases.TOLERANCES)
def test_the_comparison_notices_a_lost_row(precision):
    case = cases.Case(cases.SMALL, precision=precision)
    model, batches = cases.prepare(case)
    plain = functools.partial(cases.Plain, case, model)
    whole, short = plain().train(batches), plain().train([[each[1:] for each in batch] for batch in batches])
    found = cases.differences(short, whole, model.state_dict(), cases.TOLERANCES[precision])
    assert {each.split()[0] for each in found} >= {"gradients", "state"}


@pytest.mark.skipif(not cases.ON_GPU, reason="needs a GPU")
def test_a_host_wait_would_be_noticed():
    with pytest.raises(RuntimeError, match="synchronizing"), cases.no_host_waits():
        torch.ones(1, device="cuda").item()


def test_host_waits_are_counted():
    x = torch.ones(2, device="cuda" if cases.ON_GPU else "cpu")
    with pytest.raises(AssertionError, match="test_one_process"), cases.host_waits(1):
        x.tolist(), x.tolist()
