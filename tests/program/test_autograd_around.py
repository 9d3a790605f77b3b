"""What else the user's autograd does inside and around a program's call."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar as ap
from tests.program.test_ordinary_loop import TP, Net, assert_same_gradients, batch, pair


def wrapped(plain, **options):
    return ap.wrap(copy.deepcopy(plain), **(options or {"mesh": ap.Mesh(tp=2), "specs": TP}))


def residual(net, x):
    u = net.down(net.up(x.requires_grad_()).tanh())
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)[0] - u


@pytest.mark.parametrize("plan", ["dp", "tp"])
def test_a_function_may_take_a_gradient_itself(plan):
    plain, model, program = pair(plan)
    compiled = program.function(lambda x: residual(model, x))
    for x in (batch(), batch().requires_grad_()):
        torch.testing.assert_close(compiled(x), residual(plain, x))
    with torch.no_grad(), pytest.raises(ap.TraceError, match="does not require grad"):
        compiled(batch())


def test_a_function_may_enable_gradients_for_a_part_and_then_update_a_weight():
    def nudge(net, x):
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(net(x.requires_grad_())["loss"], x)
        net.down.bias.add_(slope.sum(0))

    plain, model, program = pair("dp")
    program.function(nudge)(model, x := batch())
    with torch.no_grad():
        nudge(plain, x)
    torch.testing.assert_close(program.state_dict(), plain.state_dict())


class Physical(Net):
    def forward(self, x):
        with torch.enable_grad():
            return residual(self, x).square().mean()


def test_a_loss_that_takes_a_gradient_trains_and_evaluates():
    model, x = wrapped(plain := Physical()), batch()
    for each in (plain, model):
        each(x.clone()).backward()
    assert_same_gradients(model, plain)
    with torch.no_grad():
        torch.testing.assert_close(model(x.clone()), plain(x.clone()))


class WithAuxiliary(Net):
    def forward(self, x):
        hidden = self.up(x)
        self.balance = hidden.square().mean()
        return self.down(hidden).square().mean()


def test_backward_goes_on_from_what_forward_has_stored():
    model = wrapped(plain := WithAuxiliary())
    features = {}
    for each in (plain, model):
        each.down.register_forward_hook(lambda module, inputs, output: features.update(down=output))
    for x in (batch(), batch(), batch()):
        for each in (plain, model):
            (each(x) + each.balance * features["down"].sin().sum()).backward()
    assert_same_gradients(model, plain)
    assert ap.program_of(model).compiles <= 2


class Recurrent(Net):
    def __init__(self, keep, is_buffer):
        super().__init__()
        self.keep = keep
        (self.register_buffer if is_buffer else self.__setattr__)("state", batch())

    def forward(self, x):
        state = self.down(self.up(x + self.state).tanh())
        self.state = self.keep(self.state, state)
        return state.sum()


@pytest.mark.parametrize("is_buffer", [False, True])
@pytest.mark.parametrize("keep", [lambda old, new: new, lambda old, new: old.add_(new)], ids=["assigned", "in place"])
def test_state_that_would_lose_its_history_is_refused(keep, is_buffer):
    for call in (wrapped(Recurrent(keep, is_buffer)), pair("dp", Recurrent(keep, is_buffer))[2]):
        with pytest.raises(ap.TraceError, match=r"state for its next call, which would lose its history"):
            call(batch())


def test_detached_state_is_carried():
    plain, model, program = pair("dp", Recurrent(lambda old, new: new.detach(), False))
    for x in (batch(), batch()):
        for call in (plain, program):
            call(x).backward()
    assert_same_gradients(model, plain)


class AddsFirst(nn.Linear):
    def forward(self, x):
        x += self.bias
        return super().forward(x)


@pytest.mark.parametrize("uses_input", [False, True])
@pytest.mark.parametrize("kind", ["relu", "adds", "adds to data"])
def test_a_wrapped_block_may_change_its_input_in_place(kind, uses_input):
    block = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6)) if kind == "relu" else nn.Sequential(AddsFirst(6, 6))
    stems = [stem := nn.Linear(6, 6).double().requires_grad_(kind != "adds to data"), copy.deepcopy(stem)]
    model = wrapped(block.double(), mesh=ap.Mesh(tp=2), specs={"*.weight": ("tp", None)})
    for x in (batch(), batch()):
        losses = []
        for stem, each in zip(stems, (block, model)):
            result = each(hidden := stem(x))
            losses.append((result + hidden if uses_input else result).square().mean())
            losses[-1].backward()
        torch.testing.assert_close(losses[1], losses[0])
    assert_same_gradients(model, block)
    torch.testing.assert_close(stems[1].weight.grad, stems[0].weight.grad)


class Shrinking(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(6, dtype=torch.float64))

    def forward(self, x):
        return self.down(self.up(x.mul_(self.scale.mul_(0.5)).sin()).tanh()).square().mean()


@pytest.mark.parametrize("recompute", ["cheap", ["0"]])
def test_backward_recomputes_from_what_an_input_held_before_it_was_changed(recompute):
    model = wrapped(plain := nn.Sequential(Shrinking()), strategy=ap.Strategy(recompute=recompute))
    for x in (batch(), batch()):
        for each in (plain, model):
            each(x.clone()).backward()
    assert_same_gradients(model, plain)


def test_a_wrapped_modules_hooks_keep_large_features():
    plain = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 2)).double()
    model, kept = wrapped(plain, mesh=ap.Mesh(tp=2), specs={"0.weight": ("tp", None), "2.weight": (None, "tp")}), {}

    def keep(module, inputs, output):
        kept["features"] = output
        if output.requires_grad:
            output.register_hook(lambda gradient: kept.update(gradient=gradient))

    for each in (plain, model):
        each[1].register_forward_hook(keep)
    for rows in (100, 100, 90, 80, 8):
        x, found = torch.randn(rows, 6, dtype=torch.float64), []
        for each in (plain, model):
            with torch.no_grad():
                each(x * 2)
            taught = kept["features"]
            (each(x).sum() + (kept["features"] - taught).square().mean()).backward()
            found.append([taught + 0, kept["features"] + 0, kept["gradient"] + 0])
            kept.clear()
        torch.testing.assert_close(found[1], found[0])
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("plan", ["tp", "microbatches"])
def test_what_forward_stores_is_there_before_backward_and_what_a_hook_stores_after_it(plan):
    class Watched(Net):
        def forward(self, x):
            hidden = self.up(x)
            self.hidden = hidden.detach()
            hidden.register_hook(lambda gradient: setattr(self, "gradient", gradient))
            return self.down(hidden).square().mean()

    plain, model, program = pair(plan, Watched())
    program(batch())
    for scale in (3, 3, 5):
        losses = plain(x := batch()), program(x)
        torch.testing.assert_close(model.hidden, plain.hidden)
        with pytest.raises(ap.PlanError, match="has not reached it"):
            model.gradient.sum()
        for loss in losses:
            (loss * scale).backward()
        torch.testing.assert_close(model.gradient, plain.gradient)
    assert program.compiles <= 2


def test_a_hook_may_change_a_buffer_only_in_a_backward_that_waits():
    class Summing(Net):
        def forward(self, x):
            def add(gradient):
                self.total += gradient.sum(0)

            hidden = self.up(x)
            hidden.register_hook(add)
            return hidden.square().mean()

    (summing := Summing()).register_buffer("total", torch.zeros(12, dtype=torch.float64))
    with pytest.raises(ap.PlanError, match='hook in it changes "total"'):
        pair("microbatches", summing)[2](batch())
    plain, _, program = pair("dp", summing)
    x = batch()
    for call in (plain, program):
        (call(x) * 3).backward()
    torch.testing.assert_close(program.state_dict(), plain.state_dict())


def test_with_a_loop_backward_cannot_start_from_what_is_stored():
    _, model, program = pair("microbatches", WithAuxiliary())
    program(batch()).backward()
    with pytest.raises(ap.PlanError, match="has stored"):
        (program(batch()) + model.balance).backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_wrapped_block_repeats_its_draws(reentrant):
    model = ap.wrap(nn.Sequential(nn.Linear(6, 6), nn.Dropout()).double())
    x = batch().requires_grad_()
    first, second = (checkpoint(lambda x: model(x).exp(), x, use_reentrant=reentrant) for _ in range(2))
    (first + second).sum().backward()
    assert not torch.equal(first, second)
    torch.testing.assert_close(model[0].bias.grad, sum((2 * each * (each != 1)).sum(0) for each in (first, second)))


def test_a_weight_that_is_frozen_before_backward_gets_no_gradient():
    model, x = wrapped(plain := Net()), batch()
    for each in (plain, model):
        loss = each(x)["loss"]
        each.up.requires_grad_(False)
        loss.backward()
    assert_same_gradients(model, plain)


def test_verify_gathers_a_wrapped_modules_results():
    assert ap.program_of(wrapped(Net())).verify(batch())
