import copy
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import autopar as ap
from autopar.rank.update import kinds
from tests.support import EXACT, Tensors, parallelized, randn, sgd

MESH, SPECS = ap.Mesh(dp=2, tp=2), {"0.weight": ("tp", None)}


def mlp():
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def squared(model, x):
    return model(x).square().mean()


class Decaying(torch.optim.Optimizer):
    """Keeps numbers in attributes, and assigns `.data`."""

    def __init__(self, params):
        super().__init__(params, {})
        self.rate, self.count = 0.1, 0

    def step(self, closure=None):
        self.count += 1
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.data = param.data - self.rate / self.count * param.grad


def negate(optimizer, args, kwargs):
    optimizer.param_groups[0]["params"][0].grad.neg_()


CHANGES = {
    "attribute": (Decaying, lambda model, optimizer, first: setattr(optimizer, "rate", optimizer.count / 4)),
    "unfrozen": (sgd, lambda model, optimizer, first: model.requires_grad_(True)),
    "step hook": (sgd, lambda model, optimizer, first: optimizer.register_step_pre_hook(negate)),
    "gradient hook": (sgd, lambda model, optimizer, first: model[0].weight.register_hook(torch.neg)),
    "loaded": (torch.optim.Adam, lambda model, optimizer, first: optimizer.load_state_dict(first)),
    "reset": (sgd, lambda model, optimizer, first: setattr(optimizer, "state", defaultdict(dict))),
}


@pytest.mark.parametrize("specs", [SPECS, {"batch.0": ("dp", "tp"), "0.weight": (None, None)}])
@pytest.mark.parametrize("case", CHANGES)
def test_a_change_between_steps_takes_effect(case, specs):
    (make, change), model = CHANGES[case], mlp()
    model[2].requires_grad_(False)
    plain = copy.deepcopy(model)
    optimizer, plain_optimizer = make(model.parameters()), make(plain.parameters())
    program = parallelized(model, squared, MESH, specs, optimizer=optimizer)
    for index, x in enumerate(randn(4, 5, 4)):
        program.step(x)
        plain.zero_grad()
        squared(plain, x).backward()
        plain_optimizer.step()
        if index == 0:
            first = copy.deepcopy(plain_optimizer.state_dict())
        if index == 1:
            change(model, optimizer, first)
            change(plain, plain_optimizer, copy.deepcopy(first))
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)


def test_an_optimizer_that_would_step_the_models_own_parameters_is_refused():
    model = mlp()
    optimizer = sgd(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.1))
    with pytest.raises(ap.PlanError, match="param_groups"):
        parallelized(model, squared, MESH, SPECS, optimizer=optimizer).step(randn(5, 4))
    wrapper = Decaying(model.parameters())
    wrapper.base = optimizer
    with pytest.raises(ap.PlanError, match="wraps another"):
        parallelized(model, squared, MESH, SPECS, optimizer=wrapper).step(randn(5, 4))


def test_the_taken_state_does_not_look_empty():
    model = mlp()
    optimizer = sgd(model.parameters())
    program = parallelized(model, squared, MESH, SPECS, optimizer=optimizer)
    program.step(randn(5, 4))
    program.gather()
    for use in (lambda: optimizer.state[model[0].bias], optimizer.state.clear, lambda: copy.deepcopy(optimizer)):
        with pytest.raises(ap.AutoparError, match="optimizer_state_dict"):
            use()


def test_a_gathered_model_may_change_dtype_but_not_under_optimizer_state():
    model, x = mlp(), randn(5, 4)
    program = parallelized(
        model, lambda m, x: squared(m, x.to(m[0].bias.dtype)), MESH, SPECS, optimizer=sgd(model.parameters())
    )
    program.step(x)
    program.evaluate(x)
    program.gather()
    expected = squared(model.float(), x.float())
    torch.testing.assert_close(program.evaluate(x), expected)
    with pytest.raises(ap.PlanError, match="shape or dtype"):
        program.step(x)


def test_a_replaced_step_is_refused():
    model = mlp()
    optimizer = sgd(model.parameters())
    optimizer.step = lambda: None
    with pytest.raises(ap.PlanError, match="replaced"):
        parallelized(model, squared, MESH, SPECS, optimizer=optimizer).step(randn(5, 4))


def test_adagrad_may_be_made_for_a_model_on_the_meta_device():
    plain, x = mlp(), randn(5, 4)
    model = mlp().to("meta")
    optimizer, plain_optimizer = (
        torch.optim.Adagrad(each.parameters(), initial_accumulator_value=0.5) for each in (model, plain)
    )
    program = ap.parallelize(lambda x: squared(model, x), plain.state_dict(), model, optimizer=optimizer)
    program.step(x)
    squared(plain, x).backward()
    plain_optimizer.step()
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)


def test_loaded_state_of_another_shape_never_reaches_a_fused_kernel():
    small, model = Tensors(w=randn(2)), Tensors(w=randn(64))
    other, optimizer = torch.optim.Adam(small.parameters()), torch.optim.Adam(model.parameters())
    small.w.grad = randn(2)
    other.step()
    optimizer.load_state_dict(other.state_dict())
    program = parallelized(model, lambda m, x: (m.w * x).sum(), ap.Mesh(dp=2), optimizer=optimizer)
    with pytest.raises(ap.PlanError, match='exp_avg for "w"'):
        program.step(randn(2, 64))


class Quirky(torch.optim.Optimizer):
    """Knows parameters by attribute, identity and position, and counts steps in `state` and in a group's tensor."""

    def __init__(self, params):
        params = list(params)
        super().__init__(params, {"seen": torch.zeros(())})
        self.state["count"] = 1
        params[-1].lr_scale = 3
        self.doubled, self.offsets = {params[2]}, {id(params[1]): 0.5}

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["seen"].add_(1)
        self.state["count"] += 1
        for index, param in enumerate(group["params"]):
            if param.grad is not None:
                rate = getattr(param, "lr_scale", 1) * (1 + (param in self.doubled)) + self.offsets.get(id(param), 0)
                param.sub_(param.grad * rate * index / (10 * self.state["count"] + group["seen"]))


def test_an_unknown_optimizer_gives_one_devices_update_and_resumes(tmp_path):
    plain = mlp()
    plain[0].weight.requires_grad_(False)
    models, plain_optimizer = [copy.deepcopy(plain) for _ in range(2)], Quirky(plain.parameters())
    first, second = (
        parallelized(model, squared, MESH, SPECS, optimizer=Quirky(model.parameters()), strategy=ap.Strategy(zero=zero))
        for model, zero in zip(models, (1, 3))
    )
    for program, x in zip((first, first, second), randn(3, 5, 4)):
        if program is second:
            first.save(tmp_path / "checkpoint")
            second.load(tmp_path / "checkpoint")
        program.step(x)
        plain.zero_grad()
        squared(plain, x).backward()
        plain_optimizer.step()
    torch.testing.assert_close(second.state_dict(), dict(plain.state_dict()), **EXACT)
    assert second.optimizer_state_dict()["state"] == {"count": 4}


def test_an_optimizers_random_draws_do_not_depend_on_the_mesh_or_the_process():
    def shake(optimizer, args, kwargs):
        for param in optimizer.param_groups[0]["params"]:
            param.data.add_(torch.randn_like(param))

    def trained(mesh, seed):
        torch.manual_seed(0)
        model, batches = mlp(), randn(3, 5, 4)
        optimizer = sgd(model.parameters())
        hook = optimizer.register_step_post_hook(shake)
        program = parallelized(model, squared, mesh, optimizer=optimizer)
        torch.manual_seed(seed)
        program.step(batches[0])
        program.step(batches[1])
        hook.remove()
        program.step(batches[2])
        return program.state_dict()

    torch.testing.assert_close(trained(ap.Mesh(dp=2), 1), trained(ap.Mesh(dp=1), 2), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("kind", "settings", "asked"),
    [
        (torch.optim.SGD, {}, {}),
        (torch.optim.SGD, {"momentum": 0.5}, {"fused": True}),
        (torch.optim.AdamW, {"eps": 1e-3}, {}),
        (torch.optim.Adagrad, {"eps": 1e-3}, {}),
    ],
)
def test_every_element_is_stepped_in_every_dtype(dtype, kind, settings, asked):
    """The shards are longer than a vector register, as the fused kernels treat a tail differently."""
    model, x = Tensors(w=torch.ones(150, dtype=dtype)), torch.ones(2, 150, dtype=dtype)
    plain = copy.deepcopy(model)
    optimizer, plain_optimizer = (
        kind(model.parameters(), 0.125, **settings, **asked),
        kind([plain.w], 0.125, **settings),
    )
    options = {"optimizer": optimizer, "strategy": ap.Strategy(zero=1)}
    program = parallelized(model, lambda model, x: (model.w * x).sum(), ap.Mesh(dp=2), **options)
    for _ in range(2):
        program.step(x)
        plain.w.grad = x.sum(0)
        plain_optimizer.step()
    torch.testing.assert_close(program.state_dict()["w"], plain.w.detach())
    assert optimizer.param_groups[0]["fused"] == asked.get("fused")


def converted_later(model):
    optimizer = torch.optim.Adagrad(model.float().parameters(), 0.1)
    model.double()
    return optimizer


def half_started(model):
    optimizer = sgd(model.parameters())
    for index, param in enumerate(model.parameters()):
        optimizer.state[param]["momentum_buffer"] = torch.ones_like(param) if index else None
    return optimizer


@pytest.mark.parametrize(
    "make", [converted_later, half_started, lambda model: torch.optim.Adam(model.half().parameters(), eps=1e-4)]
)
def test_where_the_fused_kernel_would_differ_it_is_not_chosen(make):
    def loss(model, x):
        return sum((param * x.to(param.dtype)).sum() for param in model.parameters())

    model, x = mlp(), torch.tensor(1e-3)
    plain = copy.deepcopy(model)
    plain_optimizer, program = make(plain), parallelized(model, loss, MESH, SPECS, optimizer=make(model))
    program.step(x)
    loss(plain, x).backward()
    plain_optimizer.step()
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()))


class AsOnCuda(TorchDispatchMode):
    """There a fused kernel refuses tensors whose strides differ, even if they have no elements."""

    def __init__(self):
        super().__init__()
        self.empty = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.startswith(("_fused_adamw_", "_fused_sgd_")):
            for alike in zip(*filter(None, args[: 4 if "adam" in op.__name__ else 3])):
                assert len({tuple(step for step, size in zip(x.stride(), x.shape) if size != 1) for x in alike}) == 1
                self.empty += not alike[0].numel()
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("make", [torch.optim.AdamW, sgd])
@pytest.mark.parametrize(("sizes", "zero"), [({"dp": 2, "tp": 3}, 1), ({"pp": 2, "tp": 2}, 0)], ids=str)
def test_empty_shards_suit_the_fused_kernels_of_cuda(make, sizes, zero):
    model = nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 4)).double()
    optimizer, strategy = make(model.parameters()), ap.Strategy(zero=zero)
    program = parallelized(model, squared, ap.Mesh(**sizes), SPECS, optimizer=optimizer, strategy=strategy)
    program.step(randn(6, 4))
    with AsOnCuda() as watch:
        program.step(randn(6, 4))
        optimizer.load_state_dict(program.optimizer_state_dict())
        program.step(randn(6, 4))
    assert watch.empty


def test_adagrad_is_not_fused_on_a_gpu():
    with FakeTensorMode():
        param = torch.empty(3, device="cuda")
        optimizer, param.grad = torch.optim.Adagrad([param]), torch.empty(3, device="cuda")
        assert not kinds._fuses(optimizer, optimizer.param_groups[0])
