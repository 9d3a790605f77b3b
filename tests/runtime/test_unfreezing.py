"""A program keeps the gradients' memory only for the weights that it still trains."""

import copy

import pytest
import torch
from torch import nn

import autopar as ap
from tests.support import EXACT, randn, sgd


def bucket_sizes_while_training(counts, width=8):
    """Each step trains so many of the last layers."""
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).double()
    model, plain_optimizer, sizes = copy.deepcopy(plain), sgd(plain.parameters()), []
    options = {"mesh": ap.Mesh(dp=2), "optimizer": sgd(model.parameters())}
    program = ap.parallelize(lambda x: model(x).sin().mean(), None, model, **options)
    for count in counts:
        for each in (plain, model):
            each.requires_grad_(False)[-count:].requires_grad_(True)
        plain_optimizer.zero_grad()
        (expected := plain(x := randn(4, width)).sin().mean()).backward()
        plain_optimizer.step()
        torch.testing.assert_close(program.step(x), expected.detach(), **EXACT)
        sizes.append(sum(map(len, program._engine.connected().comms[0]._buckets.values())))
    return sizes


def test_gradual_unfreezing_keeps_one_set_of_buckets():
    assert bucket_sizes_while_training([1, 2, 3, 4])[-1] == bucket_sizes_while_training([4])[0] > 0


def test_weights_that_come_round_again_keep_theirs():
    sizes = bucket_sizes_while_training([1, 2] * 3)
    assert sizes[-2] == sizes[-1] == sizes[0] + sizes[1]


@pytest.mark.long
def test_in_shared_memory():
    sizes = ap.launch(bucket_sizes_while_training, 2, ([1, 2, 1, 2, 3, 1], 256))[0]
    assert sizes[3] == sizes[0] + sizes[1]
