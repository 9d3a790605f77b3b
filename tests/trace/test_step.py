"""Python that a naive trace gets wrong."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar as ap
from tests.support import EXACT, Tensors, assert_matches_one_device, parallelized, randn, sgd, trace_count

MESH = ap.Mesh(dp=2, tp=2)


def matches(model, loss, specs=None, rows=5):
    batches = [(randn(rows, 4),) for _ in range(2)]
    return assert_matches_one_device(model, loss, batches, MESH, {"w": (None, "tp")} if specs is None else specs)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]  # Not the true slope, so only this code gives the right answer.


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


cube, reverse = Cube.apply, Reverse.apply


def gradient_penalty(model, x):
    x = x.requires_grad_()
    (slope,) = torch.autograd.grad((x @ model.w).tanh().sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def hooked(model, x):
    h = x @ model.w
    h.register_hook(lambda grad: grad * 3)
    return h.sin().mean()


def clamped_in_place(model, x):
    with torch.no_grad():
        model.w.clamp_(-0.5, 0.5)
    return (x @ model.w).sin().mean()


def through_data(model, x):
    model.w.data = model.w.data * 0.9
    return (x @ model.w).sin().mean()


def constants_read_while_tracing(model, x):
    rates = torch.linspace(0, 1, 3).tolist()
    chosen = torch.tensor([1, 0, 1, 1]).nonzero().flatten()
    return (x @ model.w)[:, chosen].sum() * rates[1] if torch.ones(2).all() else None


LOSSES = [
    lambda model, x: (x @ cube(model.w)).sin().mean(),
    lambda model, x: (x @ (cube(model.w) + cube(model.w).cos() * model.w)).sin().mean(),
    lambda model, x: (x @ reverse(model.w)).sin().mean(),
    lambda model, x: checkpoint(lambda h: (h @ model.w).sin(), x.requires_grad_(), use_reentrant=True).mean(),
    lambda model, x: checkpoint(lambda h: (h @ model.w).sin(), x, use_reentrant=False).mean(),
    lambda model, x: torch.vmap(lambda row: (row @ model.w).sin())(x).mean(),
    lambda model, x: (x @ model.w).as_strided((3, 2), (5, 2), 1).sin().mean(),
    lambda model, x: torch.einsum("bi,ij,bj->b", x, model.w[:, :4], x).sin().mean(),
    lambda model, x: torch.add(x, 1, out=torch.empty(0, dtype=x.dtype)).matmul(model.w).sin().mean(),
    lambda model, x: (x @ model.w).t_().unsqueeze_(0).sin().mean(),
    lambda model, x: torch.fft.rfft(x @ model.w).abs().mean(),
    lambda model, x: F.cross_entropy((x @ model.w).repeat(1, 50), (x[:, 0] > 0).to(torch.uint8) * 156),
    gradient_penalty,
    hooked,
    clamped_in_place,
    through_data,
    constants_read_while_tracing,
]


@pytest.mark.parametrize("loss", LOSSES)
def test_the_step_matches_one_device(loss):
    matches(Tensors(w=randn(4, 6)), loss)


def test_a_bound_apply_takes_parameters_that_are_released_or_on_meta():
    def loss(model, x):
        return (x @ cube(model.w)).sin().mean()

    assert_matches_one_device(Tensors(w=randn(4, 6)), loss, [(randn(5, 4),), (randn(3, 4),)], ap.Mesh(dp=2))
    program = parallelized(Tensors(w=randn(4, 6)).to("meta"), loss, ap.Mesh(dp=2), inputs=(randn(5, 4),))
    assert "backward" in {record.phase for record in program.collectives(0)}


@pytest.mark.parametrize("hooked", [True, False])
def test_a_bound_apply_is_never_missed_by_a_hook_or_an_inner_gradient(hooked):
    def loss(model, x):
        value = (x @ (cube(model.w) + model.w)).sin().mean()
        return value if hooked else value + torch.autograd.grad(value, model.w, create_graph=True)[0].square().sum()

    model, x = Tensors(w=randn(4, 6)), randn(5, 4)
    if hooked:
        model.w.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    expected = torch.autograd.grad(loss(model, x), model.w)[0]
    program = parallelized(model, loss, ap.Mesh(dp=2))
    if torch.__version__ >= "2.14":
        with pytest.raises(ap.TraceError, match="bound before the trace"):
            program.value_and_grad(x)
    else:
        torch.testing.assert_close(program.value_and_grad(x)[1]["w"], expected, **EXACT)


def test_a_parameter_hook_is_replayed():
    model, x = Tensors(w=randn(4, 6)), randn(5, 4)
    model.w.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    expected = torch.autograd.grad((x @ model.w).sum(), model.w)[0]
    gradients = parallelized(model, lambda m, x: (x @ m.w).sum(), ap.Mesh(dp=2)).value_and_grad(x)[1]
    torch.testing.assert_close(gradients["w"], expected, **EXACT)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_dropout_draws_once(reentrant):
    def loss(model):
        kept = checkpoint(lambda w: F.dropout(w, 0.5), model.w, use_reentrant=reentrant)
        return kept.sum(), kept

    model = Tensors(w=torch.ones(4, 64, dtype=torch.float64))
    (_, kept), gradients = parallelized(model, loss, ap.Mesh(tp=2), {"w": (None, "tp")}).value_and_grad()
    assert torch.equal(gradients["w"], kept) and 0.3 < (kept == 0).double().mean() < 0.7


def test_buffers_assigned_or_written_are_carried_to_the_next_step():
    def loss(model, x):
        h = x @ model.w
        model.previous = model.mean
        model.mean = 0.5 * model.mean + h.detach().mean(0)
        model.seen += len(x)
        return (h - model.previous).sin().mean() * model.seen

    model = Tensors(w=randn(4, 6))
    for name, value in {"mean": randn(6), "previous": randn(6), "seen": torch.tensor(0)}.items():
        model.register_buffer(name, value)
    matches(model, loss)


def test_weight_norm_and_spectral_norm():
    layers = [nn.utils.parametrizations.weight_norm(nn.Linear(4, 6)), nn.utils.spectral_norm(nn.Linear(6, 3))]
    model = nn.Sequential(*layers).double()
    model[1].weight = model[1].weight.detach()
    matches(model, lambda m, x: m(x).sin().mean(), {"0.bias": ("tp",)})


def test_a_tensor_that_is_no_parameter_is_read_at_every_step():
    model, scale, x = Tensors(w=randn(4)), torch.tensor(2.0), randn(3, 4)
    count = torch.zeros(())

    def loss(x):
        count.add_(len(x))
        return (x @ model.w).sum() * scale

    once = (x @ model.w).sum().detach()
    program = ap.parallelize(loss, None, model, mesh=ap.Mesh(dp=2))
    for value in (2.0, 5.0):
        scale.fill_(value)
        torch.testing.assert_close(program.evaluate(x), once * value, **EXACT)
    assert (trace_count(program), count.item(), program.spec("scale")) == (1, 6, ())


def test_a_batch_written_in_place_is_written_for_the_caller_too():
    x = torch.ones(3, 4, dtype=torch.float64)
    parallelized(Tensors(w=randn(4)), lambda m, x: (x.mul_(2) @ m.w).sum(), ap.Mesh(dp=2)).evaluate(x)
    assert x.eq(2).all()


def test_freezing_a_parameter_compiles_again():
    model, x = Tensors(a=randn(4), b=randn(4)), randn(3, 4)
    program = parallelized(
        model, lambda m, x: (x @ (m.a * m.b)).sum(), ap.Mesh(dp=2), optimizer=sgd(model.parameters())
    )
    program.step(x)
    model.a.requires_grad_(False)
    before = program.state_dict()
    program.step(x)
    after = program.state_dict()
    assert torch.equal(after["a"], before["a"]) and not torch.equal(after["b"], before["b"])


def test_two_programs_see_each_others_updates():
    def losses(generator, critic):
        return lambda z: -critic(generator(z)).mean(), lambda z: critic(generator(z).detach()).square().mean()

    nets = nn.Linear(4, 6).double(), nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh()).double()
    plain, zs = copy.deepcopy(nets), randn(3, 5, 4)
    specs = [{"weight": ("tp", None)}, {"0.weight": ("tp", None)}]
    programs = [
        ap.parallelize(loss, None, net, mesh=MESH, specs=spec, optimizer=sgd(net.parameters()))
        for loss, net, spec in zip(losses(*nets), nets, specs)
    ]
    optimizers = [sgd(net.parameters()) for net in plain]
    for z in zs:
        for program, loss, optimizer in zip(programs, losses(*plain), optimizers):
            optimizer.zero_grad()
            (expected := loss(z)).backward()
            optimizer.step()
            torch.testing.assert_close(program.step(z), expected, **EXACT)
    torch.testing.assert_close(programs[1].state_dict(), dict(plain[1].state_dict()), **EXACT)


def test_autocast_inside_the_loss():
    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            h = (x @ model.w).view(-1, 2, 1, 3)
            return F.scaled_dot_product_attention(h, h, h.float()).float().mean(), h

    tolerance = {"rtol": 0.02, "atol": 0.02}
    batches, specs = [(torch.randn(5, 4),)], {"w": (None, "tp")}
    assert_matches_one_device(Tensors(w=torch.randn(4, 6)), loss, batches, MESH, specs, tolerance=tolerance)


def carried_from_nothing(model, x):
    h = x @ model.w + (0 if model.state is None else model.state)
    model.state = h.detach()
    return h.sum()


def reseeded(model, x):
    torch.manual_seed(0)
    return F.dropout(x @ model.w).sum()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (carried_from_nothing, "state for the next step"),
        (reseeded, "random state"),
        (lambda m, x: (x @ m.w + torch.randn(6, generator=torch.default_generator)).sum(), "Generator"),
        (lambda m, x: (x @ m.w).sum().backward(), "backward"),
        (lambda m, x: (x @ m.w).sum() * (x @ m.w).detach().numpy().sum(), "NumPy"),
        (lambda m, x: (x @ m.doubled).sum(), '"w" outside the traced code'),
    ],
)
def test_what_a_static_graph_cannot_keep_is_refused(loss, message):
    model = Tensors(w=randn(4, 6))
    model.state, model.doubled = None, model.w * 2
    with pytest.raises(ap.TraceError, match=message):
        parallelized(model, loss, ap.Mesh(dp=2), inputs=(randn(5, 4),))
    assert model.state is None


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.contiguous().mul_(2) + x,
        lambda x: x.reshape(-1).mul_(2).sum() + x,
        lambda x: x.as_strided((4, 4), (1, 2)),
        lambda x: (y := x.sin()).contiguous().mul_(2) + y,
        lambda x: (y := torch.ones_like(x)).reshape(-1).mul_(2).sum() + y,
        lambda x: x.sin().as_strided((4, 4), (1, 2)),
    ],
)
def test_code_that_depends_on_a_batchs_strides_follows_them(use):
    model = Tensors(w=randn(4))
    weight, program = model.w.detach().clone(), parallelized(model, lambda m, x: (use(x) @ m.w).sum(), ap.Mesh(dp=2))
    for x in (randn(4, 4), randn(4, 4).t(), randn(4, 4)):
        torch.testing.assert_close(program.evaluate(x.clone()), (use(x) @ weight).sum(), **EXACT)


def test_other_code_is_compiled_once_for_any_strides():
    def loss(model, x):
        return (x.permute(0, 2, 3, 1).reshape(-1, 3) @ model.w).relu_().sum()

    model, x = Tensors(w=randn(3)), randn(2, 3, 4, 5)
    expected, program = loss(model, x), parallelized(model, loss, ap.Mesh(dp=2))
    for given in (x.contiguous(memory_format=torch.channels_last), x):
        torch.testing.assert_close(program.evaluate(given), expected, **EXACT)
    assert trace_count(program) == 1


def test_a_write_to_a_result_is_compiled_once_for_any_slice_of_the_data():
    data = randn(6, 8)

    def loss(model, x):
        return (x * model.w).relu_().sum()

    program = parallelized(Tensors(w=randn(4)), loss, ap.Mesh(dp=2))
    for given in (randn(2, 4), data[:2, :4], data[2:4, ::2]):
        program.evaluate(given)
    assert trace_count(program) == 1


def test_a_distribution_checks_its_arguments_when_the_step_runs():
    def loss(model, x):
        return -torch.distributions.Normal(x @ model.w, x[:, :1]).log_prob(torch.ones(6)).mean()

    program = assert_matches_one_device(Tensors(w=randn(4, 6)), loss, [(randn(5, 4).abs(),)], MESH, {"w": (None, "tp")})
    with pytest.raises(RuntimeError, match=r"invalid argument at .*test_step\.py"):
        program.evaluate(-randn(5, 4).abs())


def test_a_float32_mask_is_not_rounded_to_the_queries_dtype():
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, torch.full((4, 4), torch.finfo(torch.float32).min))

    q = torch.randn(2, 1, 4, 8, dtype=torch.bfloat16)
    program = parallelized(Tensors(w=randn(1)), lambda model, x: x.sum(), ap.Mesh(dp=2))
    torch.testing.assert_close(program.function(attend)(q), attend(q))


def test_tensor_split_takes_its_indices_by_keyword():
    def loss(model, x):
        return (x @ model.w).tensor_split(tensor_indices_or_sections=torch.tensor([1]) + 1, dim=1)[0].sum()

    matches(Tensors(w=randn(4, 4)), loss)
