"""A batch on a GPU is compared one call late, so that a steady step does not wait. CPU tensors stand in for it."""

import pytest
import torch
from torch import nn

import autopar as ap
from autopar.runtime.control import fingerprint
from tests.support import parallelized, sgd


def call_after_batches_that_differ(method):
    fingerprint._is_on_gpu = lambda tensor: True
    model, x = nn.Linear(2, 2), torch.ones(4, 2)
    options = {"optimizer": sgd(model.parameters()), "device": "cpu"}
    program = parallelized(model, lambda m, x: m(x).sum(), ap.Mesh(dp=2), **options)
    for batch in (x, x + 1, x + program.data_rank):
        program.step(batch)
    with pytest.raises(ap.RankError) as caught:
        program.step(x) if method == "step" else program.state_dict()
    return str(caught.value)


@pytest.mark.parametrize("method", ["state_dict", pytest.param("step", marks=pytest.mark.long)])
def test_any_next_call_reports_it(method):
    for message in ap.launch(call_after_batches_that_differ, 2, args=(method,)):
        assert "after a step on batch.0" in message and "the step before this call was wrong" in message


def test_only_a_step_that_may_be_late_leaves_its_checksum(monkeypatch):
    monkeypatch.setattr(fingerprint, "_is_on_gpu", lambda tensor: True)
    names, x = [fingerprint.Input("x", "batch")], torch.arange(2**15)
    assert "#" in str(fingerprint.record_call("evaluate", names, [x], "p", [], may_be_late=False))
    assert "#" not in str(fingerprint.record_call("step", names, [x], "p", [], may_be_late=True))
    expected = f"x #{fingerprint.checksum(x):08x}"
    x += 1
    assert [str(fingerprint.with_late_checksums("save")).endswith(expected) for _ in range(3)] == [False, True, False]


def test_advice_does_not_depend_on_the_users_words():
    name = 'its part of (x) with "\udcff", after a step on y'
    first, second = (fingerprint.CallRecord("step", ((name, "torch.int64", (2,), 1),), plan) for plan in "ab")
    assert fingerprint.CallRecord.decode(first.encode()) == first
    assert str(first) == f"step({name}: int64[2] #00000001) with plan a"
    assert "the same model" in fingerprint.advice([first, second])
