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


def test_backward_through_state_from_an_earlier_call_is_refused():
    class Recurrent(Net):
        def forward(self, x):
            self.state = self.down(self.up(x + self.state).tanh())
            return self.state.sum()

    plain = Recurrent()
    plain.state = batch()
    with pytest.raises(ap.TraceError, match="lose its history"):
        wrapped(plain)(batch())
    plain, model, program = pair("dp", plain)
    for x in (batch(), batch()):
        for each, call in ((plain, plain), (model, program)):
            call(x).backward()
            each.state.detach_()
    assert_same_gradients(model, plain)
    program(x)
    with pytest.raises(ap.PlanError, match="history was not kept"):
        program(x)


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
