"""`program(batch).backward()` and `ap.wrap` in one process, against the same loop in plain PyTorch."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap

TP = {"up.weight": ("tp", None)}
PLANS = {
    "dp": (ap.Mesh(dp=2), None, ap.Strategy()),
    "tp": (ap.Mesh(tp=2), TP, ap.Strategy()),
    "zero1": (ap.Mesh(dp=3), None, ap.Strategy(zero=1)),
    "zero2 with tp": (ap.Mesh(dp=2, tp=2), TP, ap.Strategy(zero=2)),
    "zero3": (ap.Mesh(dp=2), None, ap.Strategy(zero=3)),
    "zero1 in groups": (ap.Mesh(dp=4), None, ap.Strategy(zero=1, zero_group=2)),
    "recompute": (ap.Mesh(dp=2, tp=2), TP, ap.Strategy(zero=3, recompute="cheap")),
    "microbatches": (ap.Mesh(dp=2), None, ap.Strategy(microbatches=2, zero=1)),
    "pipeline": (ap.Mesh(dp=2, pp=2), None, ap.Strategy(microbatches=2, zero=1)),
    "stages alone": (ap.Mesh(pp=2), None, ap.Strategy()),
    "independent": (ap.Mesh(dp=2), None, ap.Strategy(microbatches=2, independent_microbatches=True)),
}
PAUSING = list(PLANS)[:7]


class Net(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.up, self.norm, self.down, self.side = nn.Linear(6, 12), norm(6), nn.Linear(12, 6), nn.Linear(6, 2)
        self.double()

    def forward(self, x):
        hidden = self.up(self.norm(x)).tanh()
        out = self.down(hidden)
        return {"loss": F.mse_loss(out, x.flip(1)), "hidden": hidden, "side": self.side(out)}


def batch(rows=8):
    return torch.randn(rows, 6, dtype=torch.float64)


def pair(plan, model=None, **options):
    """A plain model, and a program on a copy of it."""
    plain = model or Net()
    model, (mesh, specs, strategy) = copy.deepcopy(plain), PLANS[plan]
    return plain, model, ap.parallelize(model, None, model, mesh=mesh, specs=specs, strategy=strategy, **options)


def assert_same_gradients(model, plain):
    for (name, weight), expected in zip(model.named_parameters(), plain.parameters()):
        torch.testing.assert_close(weight.grad, expected.grad, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("plan", PLANS)
def test_accumulating_and_stepping_give_one_devices_weights(plan):
    plain, model, program = pair(plan)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.05) for each in (plain, model)]
    for count in (1, 3, 2, 1, 1):
        for _ in range(count):
            x = batch()
            values = [call(x)["loss"] for call in (plain, program)]
            torch.testing.assert_close(values[1], values[0])
            for value in values:
                (value / count).backward()
        optimizers[0].step()
        optimizers[1].step()
        assert_same_gradients(model, plain)
        plain.zero_grad()
        model.zero_grad()
    torch.testing.assert_close(program.state_dict(), plain.state_dict())
    assert program.compiles == 1


@pytest.mark.parametrize("plan", ["dp", "zero1", "pipeline"])
def test_accumulated_gradients_are_not_reduced_by_each_backward(plan):
    _, _, program = pair(plan)
    sent = []
    for _ in range(2):
        program(batch())["loss"].backward()
        sent.append(sum(each.bytes for each in program.collectives(0) if "reduce" in each.kind))
    assert sent[0] > 500
    assert sent[1] <= 8  # The loss.


@pytest.mark.parametrize("plan", PAUSING)
def test_backward_may_start_from_any_results_and_reaches_inputs(plan):
    plain, model, program = pair(plan, Net(nn.BatchNorm1d))
    for names in (["side"], ["hidden"], ["loss", "side"], ["loss"]):
        plain.zero_grad()
        model.zero_grad()
        x = batch()
        inputs = [x.clone().requires_grad_() for _ in range(2)]
        for call, given in zip((plain, program), inputs):
            results = call(given * 2)
            sum(results[name].sin().sum() for name in names).backward()
        assert_same_gradients(model, plain)
        torch.testing.assert_close(inputs[1].grad, inputs[0].grad)
    torch.testing.assert_close(program.state_dict(), plain.state_dict())
    assert program.compiles == 1


@pytest.mark.parametrize("plan", PLANS)
def test_several_calls_of_different_sizes_before_one_backward_and_a_second_backward(plan):
    plain, model, program = pair(plan)
    batches = [batch(rows) for rows in (8, 12, 16)]
    for call in (plain, program):
        first, second, third = (call(x)["loss"] for x in batches)
        total = first * second + third.exp()
        total.backward(retain_graph=True)
        total.backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("plan", ["tp", "microbatches"])
def test_a_hook_sees_the_gradient_that_backward_really_brings(plan):
    class Clamped(Net):
        def forward(self, x):
            hidden = self.up(x)
            hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            return self.down(hidden).square().mean()

    plain, model, program = pair(plan, Clamped())
    for scale in (5, 5, 0.1):
        x = batch()
        for call in (plain, program):
            (call(x) * scale).backward()
    assert_same_gradients(model, plain)


def test_a_backward_that_runs_forward_again_starts_from_the_old_buffers_and_draws():
    class Changing(Net):
        def __init__(self):
            super().__init__()
            self.down = nn.utils.parametrizations.spectral_norm(self.down)

    plain, model, program = pair("zero3", Changing())
    batches = [batch(), batch()]
    for call in (plain, program):
        first, second = (call(x) for x in batches)
        (first["side"].sum() + second["loss"]).backward()
    assert_same_gradients(model, plain)
    torch.testing.assert_close(program.state_dict(), plain.state_dict())

    weight = torch.ones(50, requires_grad=True)
    dropped = ap.parallelize(lambda: (weight.sum(), F.dropout(weight)), None, {"weight": weight})
    kept = dropped()[1]
    kept.sum().backward()
    torch.testing.assert_close(weight.grad, kept.detach())


def test_a_result_may_be_changed_in_place_before_backward():
    plain, model, program = pair("dp")
    x = batch()
    plain(x)["loss"].backward()
    results = program(x)
    results["hidden"].zero_()
    results["loss"].backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("refill", [lambda mask: mask.fill_(True), lambda mask: mask.numpy().fill(True)])
def test_a_mask_may_be_refilled_before_backward(refill):
    def loss(x, mask):
        heads = layer(x)[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None]).square().mean()

    layer, x = nn.Linear(4, 4).double(), torch.randn(2, 6, 4, dtype=torch.float64)
    mask = torch.arange(6) < torch.tensor([[3], [5]])
    expected = torch.autograd.grad(loss(x, mask), layer.weight)[0]
    value = ap.parallelize(loss, None, layer, mesh=ap.Mesh(dp=2))(x, mask)
    refill(mask)
    value.backward()
    torch.testing.assert_close(layer.weight.grad.clone(), expected)


def test_a_step_between_forward_and_backward_is_an_error():
    _, model, program = pair("dp")
    program(batch())["loss"].backward()
    late = program(batch())["loss"]
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(ap.PlanError, match="changed in place"):
        late.backward()


def test_autograd_grad_for_an_input_leaves_the_weights_gradients_alone():
    plain, model, program = pair("dp")
    x = batch().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(call(x)["loss"], x) for call in (program, plain)))
    assert_same_gradients(model, plain)
    with pytest.raises(ap.PlanError, match="create_graph"):
        torch.autograd.grad(program(x)["loss"], x, create_graph=True)


@pytest.mark.parametrize("plan", ["microbatches", "pipeline", "stages alone"])
def test_with_a_loop_backward_starts_only_from_the_loss(plan):
    _, _, program = pair(plan)
    with pytest.raises(ap.PlanError, match=r'only from the loss.*"side"'):
        program(batch())["side"].sum().backward()


@pytest.mark.parametrize("plan", ["zero3", "microbatches"])
def test_a_forward_without_backward_leaves_nothing(plan):
    _, model, program = pair(plan)
    program(batch())
    gc.disable()
    try:
        x = batch()
        alive = weakref.ref(x)
        program(x)
        del x
        assert alive() is None
    finally:
        gc.enable()
    assert all(weight.grad is None for weight in model.parameters())


def test_without_gradients_a_call_evaluates():
    plain, _, program = pair("zero3")
    x = batch()
    with torch.no_grad():
        results = program(x)
    assert not results["loss"].requires_grad
    torch.testing.assert_close(results, plain(x))


def test_the_plan_shows_the_pause():
    _, _, program = pair("zero3")
    program(batch())["loss"].backward()
    before, after = program.graph(0).code.split("pause(")
    assert "backward" not in before
    assert "reduce_scatter" in after
    assert program.estimate().step_seconds > 0
    assert "all_gather" in program.explain()


@pytest.mark.parametrize("mesh", [ap.Mesh(dp=-1, tp=2), ap.Mesh(pp=2)], ids=str)
def test_a_wrapped_module_gathers_only_the_results_that_are_used(mesh):
    plain = Net()
    model = ap.wrap(copy.deepcopy(plain), mesh=mesh, specs=TP if "tp" in mesh.names else None)
    x = batch()
    results, expected = model(x), plain(x)
    assert all(
        each.bytes < results["hidden"].nbytes
        for each in ap.program_of(model).collectives(0)
        if each.kind in ("all_gather", "broadcast")
    )
    for each in (results, expected):
        each["loss"].backward()
    assert_same_gradients(model, plain)
    torch.testing.assert_close(results["hidden"] + 0, expected["hidden"])
    with torch.no_grad():
        assert model(x)["hidden"].tolist() == results["hidden"].tolist()


def test_wrapped_blocks_work_inside_an_eager_model():
    plain = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4), nn.Linear(4, 2)).double()
    model = copy.deepcopy(plain)
    ap.wrap(model[1], mesh=ap.Mesh(tp=2), specs={"weight": ("tp", None)})
    ap.wrap(model[3], mesh=ap.Mesh(tp=2), specs={"weight": ("tp", None)})
    x = batch()
    for each in (plain, model):
        (each(x).square().sum() + each(-x).sum()).backward()
    for index in (1, 3):
        assert_same_gradients(model[index], plain[index])
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


def test_wrap_refuses_what_it_cannot_do():
    with pytest.raises(ap.SpecError, match="takes a module"):
        ap.wrap(lambda x: x)
    with pytest.raises(ap.SpecError, match="not wrapped"):
        ap.program_of(Net())
    with pytest.raises(ap.SpecError, match="wrapped already"):
        ap.wrap(nn.Sequential(ap.wrap(Net())))
    with pytest.raises(ap.LaunchError, match="one process cannot be 2 data ranks"):
        ap.wrap(Net(), mesh=ap.Mesh(dp=2))(batch())
