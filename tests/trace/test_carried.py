"""What a step leaves in Python's objects: later steps give what one device gives, or are refused."""

import copy
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import autopar as ap
from tests.support import EXACT, randn, sgd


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
    assert program._engine.compiler.compiles == 1


def toggled_flag(model):
    model.flip = True

    def loss(x):
        model.flip = not model.flip
        return model(x).sum() * (2 if model.flip else 1)

    return loss


def ring_buffer(model):
    model.register_buffer("ring", torch.zeros(2, dtype=torch.float64))
    model.at = 0

    def loss(x):
        value = model(x).sum() * (1 + model.ring.clone().prod())
        model.ring[model.at] = x.sum()
        model.at = (model.at + 1) % 2
        return value

    return loss


def first_step_beside_an_activation(model):
    model.first, model.rate = True, 1.0

    def loss(x):
        model.out = model(x)
        scale = 0.1 if model.first else model.rate
        model.first, model.rate = False, max(0.3, model.rate / 2)
        return model.out.sum() * scale

    return loss


def cached_table(model):
    model.table, model.rows = None, 0

    def loss(x):
        if model.rows != len(x):
            model.table, model.rows = torch.arange(len(x), dtype=x.dtype), len(x)
        model.table = model.table.to(x.dtype)
        return model.table @ model(x).sum(1)

    return loss


def table_from_a_buffer(model):
    model.register_buffer("frequency", torch.tensor(0.3, dtype=torch.float64))
    model.table, model.rows = None, 0

    def loss(x):
        rows = len(x)
        if rows > model.rows:
            model.rows = rows
            model.table = (torch.arange(rows) * model.frequency).cos()
        return model.table[:rows] @ model(x).sum(1)

    return loss


def cache_that_python_reads(model):
    model.scale = None

    def loss(x):
        if model.scale is None:
            model.scale = torch.arange(3).sum()
        return model(x).sum() * model.scale.item()

    return loss


def peak_beside_a_cache(model):
    model.table, model.peak = None, 0

    def loss(x):
        if model.table is None:
            model.table = torch.arange(3.0)
        model.peak = max(model.peak, len(x))
        return (model(x) * model.table).sum() / model.peak

    return loss


def growing_buffer(model):
    model.register_buffer("frequency", torch.tensor(0.3, dtype=torch.float64))
    model.register_buffer("table", torch.ones(2, dtype=torch.float64), persistent=False)

    def loss(x):
        if len(x) > len(model.table):
            model.register_buffer("table", (torch.arange(len(x)) * model.frequency).cos(), persistent=False)
        return model.table[: len(x)] @ model(x).sum(1)

    return loss


def counter_from_constants(model):
    model.count = None

    def loss(x):
        if model.count is None:
            model.count = torch.zeros(())
        model.count += 1
        return model(x).sum() / model.count

    return loss


def set_by_the_first_batch(model, start=None):
    model.mean, model.ready = start, False

    def loss(x):
        if not model.ready:
            model.mean = x.mean(0)
            model.ready = True
        return model(x - model.mean).sum()

    return loss


@pytest.mark.parametrize(
    ("make", "traces"),
    [
        (toggled_flag, 4),
        (ring_buffer, 4),
        (first_step_beside_an_activation, 5),
        (cached_table, 6),
        (table_from_a_buffer, 4),
        (cache_that_python_reads, 4),
        (peak_beside_a_cache, 4),
        (growing_buffer, 4),
        (counter_from_constants, 4),
        (read_in_a_later_phase, 5),
        (set_by_the_first_batch, 4),
        (lambda model: set_by_the_first_batch(model, torch.ones(4, dtype=torch.float64)), 4),
    ],
)
@pytest.mark.parametrize("varying", [{}, None])
def test_python_state_moves_with_the_steps_and_not_with_compiles(make, traces, varying):
    model = new_model()
    plain = copy.deepcopy(model)
    plain_loss, plain_optimizer = make(plain), sgd(plain.parameters())
    options = {"mesh": ap.Mesh(dp=2), "optimizer": sgd(model.parameters()), "inputs": (randn(3, 4),)}
    program = ap.parallelize(make(model), None, model, varying=varying, **options)
    assert program.verify(randn(3, 4))
    for rows in (5, 5, 4, 5, 5):
        x = randn(rows, 4)
        plain_optimizer.zero_grad()
        (expected := plain_loss(x)).backward()
        plain_optimizer.step()
        torch.testing.assert_close(program.step(x), expected.detach(), **EXACT)
    assert program.compiles == traces or (varying is None and program.compiles < traces)


def test_a_list_of_weights_that_each_step_builds_again_is_not_lost():
    model, x = prune.l1_unstructured(nn.GRU(4, 3).double(), "weight_hh_l0", 0.3), randn(2, 4)
    expected = model(x)[0].sum().detach()
    program = ap.parallelize(lambda x: model(x)[0].sum(), None, model)
    torch.testing.assert_close([program.evaluate(x) for _ in range(4)], [expected] * 4, **EXACT)
    assert program._engine.compiler.compiles <= 2


def test_a_step_that_changes_an_array_is_traced_once_for_each_call():
    model, calls = new_model(), np.zeros(1)
    with_cache = cached_table(model)

    def loss(x):
        calls[0] += 1
        return with_cache(x) / float(calls[0])

    program, x = ap.parallelize(loss, None, model), randn(5, 4)
    torch.testing.assert_close(program.evaluate(x), 2 * program.evaluate(x), **EXACT)


def one_start_for_two_states(model):
    model.states = (randn(5, 4),) * 2

    def loss(x):
        first, second = model.states
        model.states = first + x, second * x
        return model(first + second).sum()

    return loss


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (growing_list, "for the next step"),
        (read_before_the_write, "for the next step"),
        (asks_if_it_is_there, "for the next step"),
        (read_once_full, "for the next step"),
        (one_start_for_two_states, "the same tensor as model.states"),
    ],
)
def test_what_a_later_step_would_miss_is_refused(make, message):
    model = new_model()
    program = ap.parallelize(make(model), None, model)
    with pytest.raises(ap.TraceError, match=message):
        for _ in range(3):
            program.value_and_grad(randn(5, 4))


def test_one_program_may_not_read_what_another_has_not_kept():
    model, shared, x = new_model(), SimpleNamespace(fake=randn(2000, 3)), randn(2000, 4)

    def generate(x):
        shared.fake = model(x).detach()
        return model(x).sum()

    writer = ap.parallelize(generate, None, model)
    reader = writer.function(lambda: shared.fake.sum())
    other = ap.parallelize(lambda x: (model(x) * shared.fake).sum(), None, model)
    torch.testing.assert_close(reader(), shared.fake.sum())
    writer.evaluate(x)
    for read in (reader, lambda: other.evaluate(x)):
        with pytest.raises(ap.TraceError, match=r"shared\.fake.* not kept"):
            read()
    shared.fake = randn(5, 3)
    torch.testing.assert_close(reader(), shared.fake.sum())


@pytest.mark.parametrize("resets", [True, False])
def test_an_evaluation_finds_the_auxiliary_loss_of_training_unless_it_resets_it(resets):
    model, x = new_model(), randn(5, 4)
    model.auxiliary, expected = None, model(x).sum().detach()

    def loss(x):
        if resets:
            model.auxiliary = None
        y = model(x)
        if model.training:
            model.auxiliary = y.square().sum()
        return y.sum() + (0 if model.auxiliary is None else model.auxiliary)

    program = ap.parallelize(loss, None, model, mesh=ap.Mesh(dp=2))
    program.value_and_grad(x)
    model.eval()
    stored = 0 if resets else model.auxiliary
    torch.testing.assert_close(program.evaluate(x), expected + stored, **EXACT)
