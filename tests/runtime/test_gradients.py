"""Gradients at the edge of a program: for tensors outside `params`, and from outside the step."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar as ap
from tests.support import EXACT, assert_matches_one_device, parallelized, randn, sgd

DP = ap.Mesh(dp=2)
INDEPENDENT = ap.Strategy(microbatches=2, independent_microbatches=True)


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def squared(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (5, {"mesh": ap.Mesh(dp=2, tp=2), "specs": {"0.weight": ("tp", None)}, "strategy": ap.Strategy(zero=3)}),
        (4, {"mesh": ap.Mesh(dp=2, pp=2), "strategy": ap.Strategy(microbatches=2)}),
        (4, {"mesh": ap.Mesh(dp=2, pp=2), "strategy": INDEPENDENT}),
        (5, {"mesh": DP, "strategy": INDEPENDENT}),
        (4, {"mesh": DP, "strategy": ap.Strategy(sync=ap.Decentralized())}),
    ],
    ids=["zero", "pipeline", "independent", "unequal", "replicas"],
)
def test_tensors_outside_params_get_their_gradients(rows, options):
    x, made = randn(rows, 5), (mlp(), nn.Linear(5, 3).double(), nn.Parameter(randn(2)), nn.Parameter(randn()))

    def gradients(is_plain):
        model, encoder, temperature, gain = copy.deepcopy(made)
        gain.register_hook(lambda grad: grad * 3)
        temperature.grad = torch.ones_like(temperature)

        def loss(h):
            return (model(h * gain) * temperature).square().mean()

        if is_plain:
            loss(encoder(x)).backward()
        else:
            ap.parallelize(loss, None, model, optimizer=sgd(model.parameters()), **options).step(encoder(x))
        return temperature.grad, gain.grad, encoder.weight.grad

    torch.testing.assert_close(gradients(False), gradients(True), **EXACT)


def test_an_inputs_gradient_is_free_of_the_loss_scale():
    model, x = mlp().float(), torch.randn(4, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(squared(model, x) / 16, x)
    program = parallelized(
        model, lambda m, x: squared(m, x).float() / 16, DP, precision="fp16", optimizer=sgd(model.parameters())
    )
    assert program.verify(x) and x.grad is None
    program.step(x)
    torch.testing.assert_close(x.grad, expected, rtol=0.02, atol=1e-5)


def test_another_programs_weights_get_no_gradient():
    generator, critic, x = mlp(), nn.Linear(2, 1).double(), randn(4, 3)
    first = parallelized(generator, lambda m, x: critic(m(x)).mean(), DP, optimizer=sgd(generator.parameters()))
    first.compile(x)
    second = parallelized(critic, lambda m, x: m(generator(x)).mean(), DP, optimizer=sgd(critic.parameters()))
    for program in (first, second, first):
        program.step(x)
    assert critic.weight.grad is None and generator[0].weight.grad is None


def test_an_input_made_from_a_trained_weight_is_refused():
    model = mlp()
    with pytest.raises(ap.TraceError, match="made from"):
        parallelized(model, lambda m, h: m[2](h).mean(), DP).value_and_grad(model[0](randn(4, 3)))


def test_backward_cannot_pass_through_a_result():
    model, x = mlp(), randn(4, 3).requires_grad_()
    program = parallelized(model, squared, DP)
    predict = program.function(lambda x: (model(x), model(x).argmax(1)))
    for result in (program.evaluate(x), predict(x)[0]):
        with pytest.raises(ap.PlanError, match="cannot pass a gradient"):
            (result.sum() + x.sum()).backward()
    assert not predict(x.detach())[0].requires_grad


@pytest.mark.parametrize("earlier", ["nothing", "evaluate", "step"])
def test_a_gradient_from_outside_the_step_is_refused(earlier):
    model, x = mlp(), randn(4, 3)
    plain = copy.deepcopy(model)
    squared(model, x).backward()  # From before the program, so it does not count.
    program = parallelized(model, squared, DP, optimizer=sgd(model.parameters()))
    if earlier != "nothing":
        getattr(program, earlier)(x)
    if earlier == "step":
        plain.load_state_dict(program.state_dict())
    model[0].bias.grad = randn(4)
    with pytest.raises(ap.PlanError, match=r'"0.bias" has a gradient'):
        program.step(x)
    model.zero_grad()
    torch.testing.assert_close(program.step(x), squared(plain, x).detach(), **EXACT)


def test_what_would_find_no_gradients_is_refused():
    model = mlp()
    beside = sgd(model[2].parameters())
    parallelized(model, squared, DP, optimizer=sgd(model[0].parameters())).step(randn(4, 3))
    beside.zero_grad()
    with pytest.raises(ap.PlanError, match="would find no gradient"):
        beside.step()
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        with pytest.raises(ap.PlanError, match="clip nothing"):
            clip(model.parameters(), 1.0)


class Lazy(torch.optim.SGD):
    def step(self):
        super().step()


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_gradient_is_dense_only_where_that_changes_nothing():
    made, batches = nn.Embedding(7, 3, sparse=True).double(), [torch.tensor([1, 1, 4]), torch.tensor([0, 2, 2])]
    for build in (sgd, torch.optim.Adagrad):
        plain, model = copy.deepcopy(made), copy.deepcopy(made)
        optimizer, program = (
            build(plain.parameters()),
            parallelized(model, squared, DP, optimizer=build(model.parameters())),
        )
        for ids in batches:
            optimizer.zero_grad()
            squared(plain, ids).backward()
            optimizer.step()
            program.step(ids)
        torch.testing.assert_close(program.state_dict()["weight"], plain.weight.detach(), **EXACT)
    with pytest.raises(ap.PlanError, match="is sparse, but Lazy"):
        parallelized(made, squared, DP, optimizer=Lazy(made.parameters())).step(batches[0])


@pytest.mark.parametrize(
    ("uses", "is_refused"), [((True, True), True), ((True, None), True), ((True,), False), ((False, False), False)]
)
def test_a_hook_on_a_weight_in_checkpoints(uses, is_refused):
    def loss(model, x):
        h = model[0](x)
        for reentrant in uses:
            h = model[1](h) if reentrant is None else checkpoint(model[1], h, use_reentrant=reentrant)
        return h.square().mean()

    plain, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double(), randn(4, 3)
    assert_matches_one_device(plain, loss, [(x,)], DP)
    plain[1].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    program = parallelized(plain, loss, DP)
    if is_refused:
        with pytest.raises(ap.TraceError, match="use_reentrant=False"):
            program.value_and_grad(x)
    else:
        loss(plain, x).backward()
        expected = plain[1].weight.grad
        torch.testing.assert_close(program.value_and_grad(x)[1]["1.weight"], expected, **EXACT)


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ("for p in ps:\n    if p.grad is not None:\n        p.grad.clamp_(-1, 1)", True),
        ("for p in ps:\n    if p.grad is not None:\n        p.grad = p.grad / 2", True),
        ("for p in ps:\n    grad = p.grad\n    if grad is None:\n        continue\n    grad.mul_(2)", True),
        ("sum(p.grad.norm() for p in ps if p.grad is not None)", True),
        ("list(filter(lambda p: p.grad is not None, ps))", True),
        ("for p in ps:\n    if p.grad is not None:\n        p.grad.detach_()\n        p.grad.data.zero_()", False),
        ("for p in ps:\n    if p.grad is not None:\n        p.grad = None", False),
        ("assert ps[0].grad is None and all(p.grad is None for p in ps)", False),
        ("assert ps[0].grad is None", False),
    ],
)
def test_clipping_by_hand_is_refused_and_resetting_is_not(code, is_refused):
    model, names = mlp(), {}
    parallelized(model, squared, DP, optimizer=sgd(model.parameters())).step(randn(4, 3))
    exec("def work(ps):\n    " + code.replace("\n", "\n    "), names)
    with pytest.raises(ap.PlanError, match="would pass over it") if is_refused else contextlib.nullcontext():
        names["work"](list(model.parameters()))
