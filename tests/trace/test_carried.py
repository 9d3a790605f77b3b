"""Tensors that a step leaves in the user's containers: harmless if each step overwrites them first."""

import copy
from collections import deque

import pytest
import torch
from torch import nn

import autopar as ap
from tests.support import EXACT, randn


def hooked(model, store):
    for name, layer in model.named_children():
        layer.register_forward_hook(lambda layer, args, out, name=name: store(name, out))


def by_key(model):
    features = {}
    hooked(model, features.__setitem__)
    return lambda x: model(x).sum() + features["1"].square().sum()


def all_values(model):
    features = {}
    hooked(model, lambda name, out: features.update({name: out}))
    return lambda x: model(x).sum() + sum(each.square().sum() for each in features.values())


def cleared_list(model):
    features = []
    hooked(model, lambda name, out: features.append(out))

    def loss(x):
        features.clear()
        return model(x).sum() + sum(each.square().sum() for each in features)

    return loss


def growing_list(model):
    features = []
    hooked(model, lambda name, out: features.append(out.detach()))
    return lambda x: model(x).sum() * sum(each.sum() for each in features)


def read_before_the_write(model):
    features = {}
    hooked(model, lambda name, out: features.update({name: out.detach()}))
    return lambda x: features.get("1", x).sum() * model(x).sum()


def asks_if_it_is_there(model):
    features = {}
    hooked(model, lambda name, out: features.update({name: out}))
    return lambda x: (2 if "1" in features else 1) * model(x).sum()


def read_once_full(model):
    queue = deque(maxlen=3)

    def loss(x):
        value = model(x).sum()
        queue.append(value.detach())
        if len(queue) == 3:
            return value * queue[0]
        return value

    return loss


def read_in_a_later_phase(model):
    state = {}

    def loss(x):
        value, phase = model(x).sum(), dict(state).get("phase")
        if phase == "late":
            value = value * state["last"]
        state.update(last=value.detach(), phase="late" if phase else "early")
        return value

    return loss


def new_model():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()


@pytest.mark.parametrize("make", [by_key, all_values, cleared_list])
def test_features_that_a_hook_catches(make):
    model = new_model()
    plain = copy.deepcopy(model)
    plain_loss = make(plain)
    program = ap.parallelize(make(model), None, model, mesh=ap.Mesh(dp=2, tp=2), specs={"0.weight": ("tp", None)})
    for x in (randn(5, 4), randn(5, 4)):
        value, gradients = program.value_and_grad(x)
        expected = plain_loss(x)
        torch.testing.assert_close(value, expected.detach(), **EXACT)
        torch.testing.assert_close([*gradients.values()], torch.autograd.grad(expected, [*plain.parameters()]), **EXACT)
    assert len(program._engine.compiler._cache) == 1


@pytest.mark.parametrize(
    "make", [growing_list, read_before_the_write, asks_if_it_is_there, read_once_full, read_in_a_later_phase]
)
def test_what_a_later_step_would_notice_is_refused(make):
    model = new_model()
    with pytest.raises(ap.TraceError, match="for the next step"):
        ap.parallelize(make(model), None, model).value_and_grad(randn(5, 4))
