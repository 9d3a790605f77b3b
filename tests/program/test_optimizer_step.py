"""The user's own `optimizer.step()`, against the same loop in plain PyTorch."""

import copy
import gc
import warnings
import weakref

import pytest
import schedulefree
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import autopar as ap
from autopar.runtime.optimizer import sharded_optimizer
from tests.program.test_ordinary_loop import PLANS, Net, batch

SOME = ["zero3", *(pytest.param(plan, marks=pytest.mark.long) for plan in ("dp", "zero2 with tp", "pipeline"))]


def adamw(params):
    return torch.optim.AdamW(params, lr=0.05)


class Side:
    """A model and its optimizer: plain, or on a plan."""

    def __init__(self, plan, make, given=False, **options):
        torch.manual_seed(0)
        self.model = self.call = Net()
        self.optimizer, self.program = make(self.model.parameters()), None
        if plan is not None:
            mesh, specs, strategy = PLANS[plan]
            options |= {"mesh": mesh, "specs": specs, "strategy": strategy}
            optimizer = self.optimizer if given else None
            self.program = self.call = ap.parallelize(self.model, None, self.model, optimizer=optimizer, **options)

    def backward(self, x):
        loss = self.call(x)["loss"]
        loss.backward()
        return loss

    def closure(self, x):
        def closure():
            self.optimizer.zero_grad()
            return self.backward(x)

        return closure

    def train(self, count=2):
        for _ in range(count):
            self.backward(batch())
            self.optimizer.step()
            self.optimizer.zero_grad()

    def weights(self):
        return copy.deepcopy(dict((self.program or self.model).state_dict()))


def assert_same(script, plan, make=adamw, **options):
    results = []
    for each in (plan, None):
        side = Side(each, make, **options)
        results.append((script(side), side.weights()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("early", [True, False])
def test_schedulers_follow_an_optimizer_that_was_never_passed(early):
    def script(side):
        side.train(not early)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(side.optimizer, 0.5)
        with warnings.catch_warnings(action="error"):
            for _ in range(2):
                side.train(1)
                scheduler.step()
        side.optimizer.step()  # There are no gradients.
        return side.optimizer.state_dict()["state"]

    assert_same(script, "zero3")


@pytest.mark.parametrize("plan", ["zero1", "pipeline"])
def test_adamw_with_a_closure_and_hooks_stays_on_shards(plan):
    def script(side):
        calls = []
        side.optimizer.register_step_pre_hook(lambda *_: calls.append(1))
        with register_optimizer_step_pre_hook(lambda *_: calls.append(0)):
            losses = [side.optimizer.step(side.closure(batch()))]
            side.optimizer.register_step_post_hook(lambda *_: calls.append(2))
            losses.append(side.optimizer.step(closure=side.closure(batch())))
        if side.program:
            assert len(set(sharded_optimizer(side.optimizer).ranks)) == side.program.mesh.size
        return calls, losses

    assert_same(script, plan)


@pytest.mark.parametrize("make", [adamw, torch.optim.Adafactor])
def test_step_and_the_loop_alternate_and_clip_alike(make):
    def script(side):
        norms = []
        for in_loop in (False, True, True, False, True):
            x = batch()
            if side.program and not in_loop:
                side.program.step(x)
            else:
                side.backward(x)
                norm = side.program or nn.utils.clip_grad_norm_(side.model.parameters(), 0.3)
                side.optimizer.step()
                side.optimizer.zero_grad()
            norms.append(side.program.grad_norm if side.program else norm)
        return norms

    assert_same(script, "zero2 with tp", make, given=True, clip_norm=0.3)


def test_a_step_after_the_programs_own_is_refused():
    side = Side("dp", adamw, given=True)
    side.program.step(batch())
    with pytest.raises(ap.AutoparError, match=r"program\.step"):
        side.optimizer.step()


@pytest.mark.parametrize("make", [adamw, torch.optim.Adafactor])
def test_an_optimizer_may_hold_two_wrapped_modules_and_a_plain_one(make):
    results = []
    for wraps in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)).double()
        optimizer = make(model.parameters())
        if wraps:
            ap.wrap(model[0], mesh=ap.Mesh(tp=2), specs={"weight": ("tp", None)}, optimizer=optimizer)
            ap.wrap(model[2], mesh=ap.Mesh(tp=3), specs={"weight": (None, "tp")})
        for _ in range(3):
            model(batch()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((model(batch()).detach() + 0, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("plan", SOME)
def test_lbfgs(plan):
    def script(side):
        return [side.optimizer.step(side.closure(batch())) for _ in range(2)]

    assert_same(script, plan, lambda params: torch.optim.LBFGS(params, max_iter=3, line_search_fn="strong_wolfe"))


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimization, in the form that most scripts have."""

    def __init__(self, params):
        super().__init__(params, {"rho": 0.05})
        self.base_optimizer = adamw(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups
        self.defaults.update(self.base_optimizer.defaults)

    def _with_gradients(self):
        return [(p, group["rho"]) for group in self.param_groups for p in group["params"] if p.grad is not None]

    @torch.no_grad()
    def first_step(self):
        norm = torch.norm(torch.stack([(1.0 * p.grad).norm(p=2).to(p.device) for p, _ in self._with_gradients()]), p=2)
        for p, rho in self._with_gradients():
            self.state[p]["old_p"] = p.data.clone()
            p.add_(p.grad * (rho / (norm + 1e-12)).to(p))
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p, _ in self._with_gradients():
            p.data = self.state[p]["old_p"]
        self.base_optimizer.step()

    @torch.no_grad()
    def step(self, closure=None):
        self.first_step()
        torch.enable_grad()(closure)()
        self.second_step()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.param_groups = self.param_groups


def resumed(side, make, path, **options):
    """On another mesh, if it is on one."""
    if side.program is None:
        return side
    side.program.save(path)
    with torch.random.fork_rng():
        other = Side("tp", make, **options)
    other.program.load(path)
    return other


@pytest.mark.parametrize("plan", SOME)
def test_sam(plan, tmp_path):
    def script(side):
        side.backward(x := batch())
        side.optimizer.step(side.closure(x))
        side = resumed(side, SAM, tmp_path, given=plan == "dp")
        side.optimizer.param_groups[0]["lr"] = 0.2
        side.closure(x := batch())()
        side.optimizer.first_step()
        side.backward(x)
        side.optimizer.second_step()
        return side.weights()

    results = [script(Side(each, SAM, given=plan == "dp")) for each in (plan, None)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("plan", SOME)
def test_schedule_free(plan, tmp_path):
    def make(params):
        return schedulefree.AdamWScheduleFree(params, lr=0.05)

    def script(side):
        seen = []
        for in_loop in (False, True, False):
            side.optimizer.train()
            for _ in range(2):
                side.program.step(batch()) if side.program and not in_loop else side.train(1)
            side.optimizer.eval()
            seen.append(side.weights())
            side = resumed(side, make, tmp_path, given=True) if in_loop else side
        return seen

    torch.testing.assert_close(*[script(Side(each, make, given=True)) for each in (plan, None)])


@pytest.mark.parametrize("make", [adamw, torch.optim.Adafactor])
def test_hooks_see_and_change_the_gradients(make):
    def script(side):
        norms = []
        side.optimizer.register_step_pre_hook(
            lambda *_: norms.append(nn.utils.clip_grad_norm_(side.model.parameters(), 0.1))
        )
        side.optimizer.register_step_post_hook(lambda *_: norms.append(side.model.up.weight.grad.norm()))
        side.train()
        return norms

    assert_same(script, "zero3", make)


@pytest.mark.parametrize("make", [adamw, torch.optim.Adafactor])
def test_an_overflow_in_fp16_skips_the_update(make):
    model = nn.Linear(6, 2)
    optimizer, before = make(model.parameters()), copy.deepcopy(model.state_dict())
    program = ap.parallelize(lambda x: model(x).float().mean(), None, model, optimizer=optimizer, precision="fp16")
    program(torch.full((4, 6), 1e3)).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert program.loss_scale == 2**15 and not optimizer.state
    torch.testing.assert_close(program.state_dict(), before)
    program(torch.full((4, 6), 0.1)).backward()
    optimizer.step()
    assert program.loss_scale == 2**15 and len(optimizer.state) == 2


def test_torchs_scaler_may_step_a_fused_optimizer():
    def script(side):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(side.call(batch())["loss"]).backward()
        scaler.step(side.optimizer)
        side.train(1)

    assert_same(script, "zero3", lambda params: torch.optim.SGD(params, 0.1, fused=True))


def test_training_goes_on_after_the_optimizer_has_raised():
    class Failing(torch.optim.SGD):
        count = 0

        def step(self):
            super().step()
            self.count += 1
            assert self.count != 2

    def script(side):
        with pytest.raises(AssertionError):
            side.train(2)
        side.train(2)

    assert_same(script, "zero3", Failing)


def test_state_that_is_whole_in_one_place_can_be_read_and_changed():
    def script(side):
        side.train()
        side.optimizer.state[side.model.up.weight]["exp_avg"].zero_()
        side.optimizer.state.pop(side.model.up.bias)
        side.train(1)
        side.optimizer.load_state_dict(copy.deepcopy(side.optimizer.state_dict()))
        side.train(1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PLANS, "one rank", (ap.Mesh(dp=1), None, ap.Strategy()))
        assert_same(script, "one rank")


def test_a_program_does_not_keep_an_optimizer_alive():
    side = Side("dp", adamw)
    side.train(1)
    reference, side.optimizer = weakref.ref(side.optimizer), None
    gc.collect()
    assert reference() is None
