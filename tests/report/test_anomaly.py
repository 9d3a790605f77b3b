"""`torch.autograd.detect_anomaly()` raises where one device does, and names the line."""

import pytest
import torch
from torch import nn

import autopar as ap
from tests.support import EXACT, parallelized, randn, sgd

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection")


def in_backward(model, x):
    root = model(x).square().sqrt()
    return (root * 0).sum()


def in_forward(model, x):
    ratio = x / x
    return model(ratio).square().mean()


def program_for(loss, **options):
    model = nn.Linear(3, 2, bias=False).double()
    return parallelized(model, loss, ap.Mesh(dp=2), optimizer=sgd(model.parameters()), **options)


@pytest.mark.parametrize(
    ("loss", "strategy"),
    [
        (in_backward, ap.Strategy(zero=3)),
        (in_forward, ap.Strategy(microbatches=2, independent_microbatches=True)),
        (in_backward, ap.Strategy(sync=ap.Decentralized())),
    ],
)
def test_the_line_of_the_first_nan_is_named_and_nothing_is_updated(loss, strategy):
    program, x, line = program_for(loss, strategy=strategy), randn(4, 3), loss.__code__.co_firstlineno + 1
    with torch.autograd.detect_anomaly():
        program.step(x)
        before, x[3] = program.state_dict(), 0
        with pytest.raises(ap.AutoparError, match=rf"(?s)in the {loss.__name__[3:]} pass.*test_anomaly.py:{line}\b"):
            program.step(x)
    torch.testing.assert_close(program.state_dict(), before, **EXACT)


def test_a_nan_that_is_masked_passes_and_one_in_the_batch_is_named():
    x = randn(4, 3).index_fill(0, torch.tensor(1), torch.nan)
    with torch.autograd.detect_anomaly():
        assert program_for(lambda model, x: model(x.nan_to_num()).mean()).step(x).isfinite()
        with pytest.raises(ap.AutoparError, match=r'"batch.0" holds a NaN'):
            program_for(lambda model, x: model(x).mean()).step(x)


def test_verify_says_when_it_compared_nans():
    program = program_for(in_forward)
    assert "NaNs in result 0" in str(program.verify(torch.zeros(4, 3).double()))
    assert "NaN" not in str(program.verify(randn(4, 3)))
