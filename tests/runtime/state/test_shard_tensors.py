"""`p.grad` and released weights in the user's own code, against the same code in plain PyTorch."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import autopar as ap
from autopar.runtime.executors import Executor
from autopar.runtime.transports.memory import MemoryTransport
from tests.program.test_ordinary_loop import TP, Net, assert_same_gradients, batch, pair

SOME = ["dp", "recompute", *(pytest.param(each, marks=pytest.mark.long) for each in ("zero1 in groups", "pipeline"))]


class Twins:
    """A plain model and a parallel one, to run the same code on."""

    def __init__(self, plan):
        self.plain, self.model, self.program = pair(plan)

    def backward(self):
        x = batch()
        for call in (self.plain, self.program):
            call(x)["loss"].backward()

    def check(self, code):
        found = []
        for each in (self.model, self.plain):
            torch.manual_seed(1)
            found.append(code(each))
        torch.testing.assert_close(*found)
        for key in ("data", "grad"):
            values = [[copy.deepcopy(getattr(p, key)) for p in each.parameters()] for each in (self.model, self.plain)]
            torch.testing.assert_close(*values)
        torch.testing.assert_close(self.program.state_dict(), self.plain.state_dict())


@pytest.fixture(scope="module", params=SOME)
def compiled(request):
    return Twins(request.param)


@pytest.fixture
def twins(compiled):
    compiled.program.gather()
    start = Net().state_dict()
    for each in (compiled.plain, compiled.model):
        each.zero_grad()
        each.load_state_dict(start)
    compiled.backward()
    return compiled


def gradients(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls


@pytest.mark.parametrize("foreach", [None, False])
def test_clipping_takes_one_collective_and_gathers_nothing(twins, monkeypatch, foreach):
    for order in (2, 1, 3.5, math.inf, -math.inf, 0):
        twins.backward()
        assert twins.model.up.weight.grad.sum().isfinite()  # What has accumulated is reduced by now.
        with monkeypatch.context() as patch:
            wholes, sent = counting(patch, Executor, "whole"), counting(patch, MemoryTransport, "all_gather")
            norm = clip_grad_norm_(twins.model.parameters(), 0.05, order, foreach=foreach)
            clip_grad_value_(twins.model.parameters(), 0.002, foreach=foreach)
        assert not wholes
        assert len(sent) in (0, twins.program.mesh.size)
        torch.testing.assert_close(norm, clip_grad_norm_(twins.plain.parameters(), 0.05, order))
        clip_grad_value_(twins.plain.parameters(), 0.002)
    twins.check(lambda model: get_total_norm(gradients(model)))


def test_clipping_beside_plain_gradients_and_zeroing(twins):
    def clip(model):
        other = nn.Parameter(torch.ones(3, dtype=torch.float64))
        other.grad = torch.ones_like(other)
        return clip_grad_norm_([other, *model.parameters()], 0.1), other.grad

    twins.check(clip)
    twins.check(lambda model: model.zero_grad(set_to_none=False))
    twins.backward()
    twins.check(lambda model: [each.norm() for each in gradients(model)])
    twins.check(lambda model: model.zero_grad())
    twins.check(lambda model: clip_grad_norm_(model.parameters(), 1.0))


ON_SHARDS = [
    "g.norm(), g.mul_(2).norm(), g.data.norm(1), g.float().norm(), p.norm().detach(), p.data.abs().max()",
    "g.sum(), g.mean(), g.min(), g.isfinite().all(), g.isnan().any(), (g * g).sum(), (g > 0).sum()",
    "(g / 2 + g.clone().sqrt_().nan_to_num_()).sum(), (g * p.data).sum(), g.detach().pow(2).mean()",
    "g.add_(whole, alpha=2).sum(), g.mul_(whole[0]).sum(), g.add_(p.data).sum(), g.div_(g.norm()).sum()",
    "torch._foreach_norm(torch._foreach_mul([g, g], 2.0)), torch._foreach_add_([g], [whole]), torch._foreach_max([g])",
    "p.data.clamp_(-0.1, 0.1).sum(), p.data.lerp_(whole, 0.3).sum(), p.detach().mul_(2).add_(whole).sum()",
    "torch._foreach_lerp_([p.data], [torch.ones_like(p.data)], 0.5), p.data.copy_(whole).sum(), g.zero_().sum()",
    "torch._foreach_addcmul_([g], [g], [g], torch.tensor([0.5])), torch._foreach_div_([g], [2.0])",
]
ON_WHOLE_VALUES = [
    "g @ g.T, g.sum(0) + 0, g.flatten().norm(), g.tolist(), p.tolist(), g[0, 0].item(), g.std(), g.max(1)[1]",
    "g[0].zero_().sum(), g.view(-1)[3:].mul_(2).sum(), g.t()[1].add_(g[0, 0]).sum(), g.unbind()[2].fill_(1).sum()",
    "g.__setitem__((slice(None), 1), 4.0), p.data.__setitem__(whole > 0, 0.0), p.data.renorm_(2, 0, 0.1).sum()",
    "p.data.add_(g, alpha=-0.1).sum(), g.add_(torch.randn_like(g)).sum(), nn.init.normal_(p).sum().detach()",
    "whole.clone().lerp_(p.data, 0.1), whole * 0.9 + p.data * 0.1, torch.equal(p, p.clone()), torch.equal(g, g * 2)",
    "torch.add(whole, whole, out=g).sum(), torch.from_numpy(g.numpy().copy()), nn.init.orthogonal_(p).sum().detach()",
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_ops_give_what_they_do_on_one_device(twins, monkeypatch, mode):
    whole = torch.randn(12, 6, dtype=torch.float64)
    for line in ON_SHARDS + ON_WHOLE_VALUES:

        def run(model, line=line):
            p = model.up.weight
            with monkeypatch.context() as patch, mode():
                wholes = counting(patch, Executor, "whole")
                result = eval(line, globals() | {"p": p, "g": p.grad, "whole": whole})
            assert line in ON_WHOLE_VALUES or "p.norm" in line or not wholes, line
            return result

        twins.backward()
        twins.check(run)


def test_what_cannot_reach_the_shards_raises(twins):
    p = twins.model.up.weight
    for use in (p.grad.data_ptr, p.grad.t_, lambda: p.grad.resize_(3), lambda: setattr(p, "grad", torch.ones(3))):
        with pytest.raises(ap.PlanError, match=r"up\.weight"):
            use()
    with pytest.raises(ValueError, match="read-only"):
        p.grad.numpy()[0] = 1
    with pytest.raises(RuntimeError, match="in-place"):
        p.mul_(2)
    with pytest.raises(ap.PlanError, match="cannot share"):
        torch.zeros_like(twins.plain.up.weight).data = p.data
    with pytest.raises(ap.AutoparError, match=r"gather\(\)"):
        twins.model(batch())


def test_old_handles_keep_their_values(twins):
    def swap(model):
        p = model.up.weight
        old, old_grad, live = p.data, p.grad, model.state_dict()["down.weight"]
        p.data, p.grad = torch.ones(12, 6, dtype=torch.float64), None
        model.down.weight.data.mul_(2)
        seen = p.sum().detach(), old.sum(), live.sum()
        p.data, p.grad = old, old_grad
        p.grad /= 3
        p.grad = p.grad * 2
        p.grad.data = p.grad + 1
        p.data += 1
        p.data = p.data * 2
        other = nn.Parameter(torch.zeros(12, 6, dtype=torch.float64))
        p.data, other.data = other.data, p.data
        return seen, other, p.grad.as_strided((2, 2), (1, 2), 3) + 0

    def keep(model):
        kept.append(model.up.weight.grad)
        model.zero_grad()

    kept = []
    twins.check(keep)
    twins.backward()
    twins.check(lambda model: model.up.weight.grad.sum())
    torch.testing.assert_close(*kept)
    twins.check(swap)


def test_copies_and_moving_averages(twins):
    def average(model):
        averages = AveragedModel(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
        target, kept = copy.deepcopy(model), [p.detach().clone() for p in model.parameters()]
        assert type(target.up.weight) is nn.Parameter
        for _ in range(3):
            with torch.no_grad():
                for p, own, other in zip(model.parameters(), kept, target.parameters()):
                    p.mul_(1.5)
                    own.lerp_(p, 0.1)
                    other.data = other.data * 0.9 + p.data * 0.1
            for each in averages:
                each.update_parameters(model)
        target.up.weight.data = model.up.weight.data.clone()
        torch.save(model.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()))
        assert {type(each) for each in saved.values()} == {torch.Tensor}
        before = copy.deepcopy(target.state_dict())
        target.load_state_dict(model.state_dict())
        model.load_state_dict(before)
        return [each.state_dict() for each in (*averages, target)], saved, copy.deepcopy(kept)

    twins.check(average)
    twins.backward()
    twins.check(lambda model: None)


def test_a_grad_scaler_unscales_and_sees_an_overflow_in_any_shard(twins):
    def unscale(model, value):
        scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=4.0), torch.optim.SGD(model.parameters())
        scaler.scale(torch.ones(()))
        model.down.weight.grad[-1, -1] = value
        scaler.unscale_(optimizer)
        scaler.update()
        return scaler.get_scale()

    twins.check(lambda model: unscale(model, 1.0))
    twins.check(lambda model: unscale(model, math.inf))


def test_a_penalty_on_the_weights_joins_their_gradients(twins):
    x = batch()
    for call, model in ((twins.plain, twins.plain), (twins.program, twins.model)):
        (call(x)["loss"] + sum(p.square().sum() + p.norm() for p in model.parameters())).backward()
    twins.check(lambda model: None)


def test_gradients_last_across_a_gather(twins):
    twins.backward()
    twins.program.gather()
    x = batch()
    twins.check(lambda model: clip_grad_norm_(model.parameters(), 0.1))
    twins.check(lambda model: model(x)["side"].sum().backward())
    twins.backward()
    twins.check(lambda model: None)
    twins.program.gather()
    twins.check(lambda model: model.zero_grad())
    twins.backward()
    twins.check(lambda model: None)


def test_a_step_refuses_live_gradients():
    model = Net()
    program = ap.parallelize(model, None, model, mesh=ap.Mesh(dp=2), optimizer=torch.optim.SGD(model.parameters()))
    program(batch())["loss"].backward()
    with pytest.raises(ap.PlanError, match="has a gradient already"):
        program.step(batch())
    model.zero_grad(set_to_none=False)
    program.step(batch())
    assert not gradients(model)


def test_gradients_that_are_equal_do_not_share_memory():
    a, b = (torch.ones(4, requires_grad=True) for _ in range(2))
    ap.parallelize(lambda x: ((a + b) * x).sum(), None, {"a": a, "b": b})(torch.ones(4)).backward()
    a.grad.mul_(2)
    assert b.grad.tolist() == [1] * 4


def test_backward_for_some_weights_reaches_only_those(twins):
    x = batch()
    with twins.program.gathered():
        pass
    for call, model in ((twins.plain, twins.plain), (twins.program, twins.model)):
        call(x)["loss"].backward(inputs=[model.up.weight, model.down.bias])
    twins.check(lambda model: None)
    with pytest.raises(ap.PlanError, match=r"autograd\.grad"):
        torch.autograd.grad(twins.program(x)["loss"], list(twins.model.parameters()), allow_unused=True)


def test_a_gradient_that_the_user_sets_is_stepped(twins):
    def step(model):
        model.side.weight.grad = torch.ones(2, 6, dtype=torch.float64)
        model.up.weight.grad = model.up.weight.grad.sign()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    twins.check(step)
    twins.backward()
    twins.check(lambda model: None)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


def around_the_module(call, model, x):
    """Uses weights before the call, which at first has yet to take them, and after it."""
    results = call(model.norm(x * model.down.bias))
    tied = Scale.apply(results["hidden"], model.up.bias) @ model.up.weight
    return results["loss"] + model.side(tied).square().mean() + model.up.weight.norm()


def test_a_wrapped_modules_weights_may_be_used_around_it():
    plain = Net()
    model = ap.wrap(copy.deepcopy(plain), mesh=ap.Mesh(tp=2), specs=TP)
    for _ in range(2):
        x = batch()
        for each in (plain, model):
            around_the_module(each, each, x).backward()
        assert_same_gradients(model, plain)
        for each in (plain, model):
            torch.optim.SGD(each.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_weights_that_two_programs_lay_out_differently_have_one_gradient():
    plain, model, first = pair("zero1")
    second, x = ap.parallelize(model, None, model, mesh=ap.Mesh(dp=2), strategy=ap.Strategy(zero=3)), batch()
    for call in (first, first, second, first):
        for each in (call, plain):
            each(x)["loss"].backward()
    assert_same_gradients(model, plain)
    for each in (model, plain):
        each.up.weight.data.mul_(2)
    for call in (first, second):
        torch.testing.assert_close(call(x)["loss"], plain(x)["loss"])


def test_a_tensor_in_shards_may_be_read_by_a_program(twins):
    def read(model):
        kept = model.up.weight.detach().clone()

        def loss(given):
            return (given * kept * other).sum()

        other = torch.ones(12, 6, dtype=torch.float64)
        call = (
            loss if model is twins.plain else ap.parallelize(loss, None, {"other": other}, mesh=ap.Mesh(dp=2)).evaluate
        )
        return (
            call(model.up.weight.grad),
            kept.mul_(2).sum(),
            call(model.up.weight.detach()),
            call(model.up.weight).detach(),
        )

    twins.check(read)
