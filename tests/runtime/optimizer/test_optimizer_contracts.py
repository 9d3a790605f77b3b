"""An optimizer's hooks and overrides do under a program what they do on one device."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.optimizer import register_optimizer_step_pre_hook

import autopar as ap
from tests.runtime.optimizer.test_optimizer import MESH, SPECS, mlp, squared
from tests.support import EXACT, parallelized


class OneDevice:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer
        self.state_dict, self.optimizer_state_dict = model.state_dict, optimizer.state_dict

    def step(self, x):
        squared(self.model, x).backward()
        self.optimizer.step()
        self.model.zero_grad()

    def gather(self):
        pass

    def save(self, path):
        torch.save([self.state_dict(), self.optimizer_state_dict()], path)

    def load(self, path):
        for each, state in zip((self.model, self.optimizer), torch.load(path)):
            each.load_state_dict(state)


def on_a_mesh(model, optimizer):
    return parallelized(model, squared, MESH, SPECS, optimizer=optimizer, strategy=ap.Strategy(zero=3))


def assert_same(script):
    results = []
    for make in (on_a_mesh, OneDevice):
        torch.manual_seed(0)
        results.append(script(make))
    torch.testing.assert_close(*results, **EXACT)


def trained(program, steps=2):
    for x in torch.linspace(-1, 1, 20 * steps, dtype=torch.float64).view(steps, 5, 4):
        program.step(x)
    return copy.deepcopy(dict(program.state_dict()))


def test_a_global_hook_sees_the_users_optimizer_with_whole_gradients():
    def script(make):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1, momentum=0.9)
        program, calls = make(model, optimizer), []

        def clip(stepping, args, kwargs):
            calls.append(stepping is optimizer)
            optimizer.param_groups[0]["lr"] /= 2
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)

        trained(program, 1)
        with register_optimizer_step_pre_hook(clip):
            trained(program)
        return trained(program, 1), calls

    assert_same(script)


class Tracking(torch.optim.SGD):
    """Keeps a running norm and each parameter's latest gradient in attributes, which its state dict holds."""

    def __init__(self, params):
        super().__init__(params, lr=0.1, momentum=0.9)
        self.norm, self.latest = torch.ones((), dtype=torch.float64), {}

    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        self.norm = (self.norm + nn.utils.get_total_norm([param.grad for param in params])) / 2
        for param in params:
            self.latest[param] = param.grad.add_(self.latest.get(param, 0)).div_(self.norm).clone()
        super().step()

    def state_dict(self):
        latest = [self.latest[param] for param in self.param_groups[0]["params"]]
        return super().state_dict() | {"norm": self.norm, "latest": latest}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.norm, self.latest = state["norm"], dict(zip(self.param_groups[0]["params"], state["latest"]))


def halves_when_saved(params):
    def halve(optimizer, saved):
        return saved | {"state": {key: {k: v / 2 for k, v in each.items()} for key, each in saved["state"].items()}}

    optimizer = torch.optim.SGD(params, 0.1, momentum=0.9)
    optimizer.register_state_dict_post_hook(halve)
    return optimizer


def slower_when_loaded(params):
    optimizer = torch.optim.Adam(params, 0.1)
    optimizer.register_load_state_dict_post_hook(lambda loaded: loaded.param_groups[0].update(lr=0.01))
    return optimizer


@pytest.mark.parametrize("new", [Tracking, halves_when_saved, slower_when_loaded])
def test_overrides_and_hooks_of_the_state_dict_apply(new, tmp_path):
    def script(make):
        first, second = (make(model, new(model.parameters())) for model in (mlp(), mlp()))
        trained(first)
        first.save(path := tmp_path / make.__name__)
        second.load(path)
        return trained(second), trained(first), second.optimizer_state_dict() | {"param_groups": 0}

    assert_same(script)


def test_a_load_hook_that_fails_leaves_the_program_as_it_was(tmp_path):
    def script(make):
        optimizer = slower_when_loaded((model := mlp()).parameters())
        optimizer.register_load_state_dict_post_hook(lambda _: 1 / 0)
        program = make(model, optimizer)
        program.save(path := tmp_path / make.__name__)
        trained(program)
        if make is on_a_mesh:
            with pytest.raises(ap.CheckpointError, match="ZeroDivisionError"):
                program.load(path)
        return trained(program)

    assert_same(script)


def test_a_model_may_be_pruned_between_steps():
    def script(make):
        model = mlp()
        program = make(model, torch.optim.Adam(model.parameters(), 0.3))
        for change in (*2 * [lambda *args: prune.l1_unstructured(*args, 0.3)], prune.remove):
            trained(program)
            program.gather()
            change(model[2], "weight")
        return trained(program)

    assert_same(script)
