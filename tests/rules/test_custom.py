import pytest
import torch
from torch import Tensor

import autopar as ap
from autopar.rules.rule import RULES
from tests.support import Tensors, assert_matches_one_device, collective_counts, parallelized, randn


@pytest.fixture(autouse=True)
def forgetting():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


@torch.library.custom_op("mine::product", mutates_args=())
def product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a @ b * scale


@product.register_fake
def _(a, b, scale):
    return a @ b


def keep(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.scale = inputs[2]


def gradients(ctx, grad):
    a, b = ctx.saved_tensors
    return product(grad, b.t(), ctx.scale), product(a.t(), grad, ctx.scale), None


product.register_autograd(gradients, setup_context=keep)


def loss(model, x):
    return product(product(x, model.up, 0.5).tanh(), model.down, 2.0).square().mean()


def trained():
    model, mesh = Tensors(up=randn(4, 7), down=randn(7, 3)), ap.Mesh(dp=2, tp=2)
    return assert_matches_one_device(model, loss, [(randn(5, 4),)], mesh, {"up": (None, "tp")})


def test_without_a_rule_the_op_is_a_fallback():
    assert {record.op for record in trained().fallbacks()} == {"mine.product.default"}


@pytest.mark.parametrize("op", [product, torch.ops.mine.product, torch.ops.mine.product.default])
def test_with_a_rule_it_is_cut_like_a_matmul(op):
    ap.register_rule(op, "m k, k n -> m n")
    program = trained()
    assert (program.fallbacks(), program.spec("down")) == ([], ("tp", None))
    assert collective_counts(program, "tp") == {"all_reduce": 1}


@pytest.mark.parametrize("rule", ["m k -> m k", "m k, k -> m", "m k, m n -> m n", "(m x y) k, k n -> m n"])
def test_a_rule_that_does_not_fit_the_shapes_is_refused(rule):
    ap.register_rule(product, rule)
    with pytest.raises(ap.SpecError, match=r"does not fit mine\.product"):
        parallelized(Tensors(up=randn(4, 7), down=randn(7, 3)), loss, ap.Mesh(dp=2), inputs=(randn(5, 4),))


@pytest.mark.parametrize(
    ("op", "rule", "message"),
    [
        (torch.mm, "m k, k n -> m n", "no operator"),
        (product, "m k, k n", "the rule of"),
        (product, "m (k, k n -> m n", "the rule of"),
        (product, "(batch_size sequence_length hidden_size, k n -> m n", "the rule of"),
        (torch.ops.aten.add_.Tensor, "a, a -> a", "writes into"),
        (torch.ops.aten.matmul.default, "m k, k n -> m n", "made of"),
    ],
)
def test_bad_registrations(op, rule, message):
    with pytest.raises(ap.SpecError, match=message):
        ap.register_rule(op, rule)


def test_two_calls_of_a_custom_op_stay_two():
    tickets = iter(range(100))

    @torch.library.custom_op("custom_test::ticket", mutates_args=())
    def ticket(x: torch.Tensor) -> torch.Tensor:
        return torch.full_like(x, next(tickets))

    ticket.register_fake(torch.empty_like)
    program = ap.parallelize(lambda x: (ticket(x) - ticket(x)).mean(), None, torch.nn.Linear(1, 1))
    assert program.evaluate(torch.ones(2)) == -1


def test_an_op_that_resizes_a_buffer_is_refused():
    def loss(x):
        return torch.fused_moving_avg_obs_fake_quant(x, on, on, *buffers, 0.01, -128, 127, 0, True).mean()

    on, x = torch.ones(1, dtype=torch.long), torch.randn(3, 4)
    buffers = torch.empty(0), torch.empty(0), torch.ones(1), torch.zeros(1, dtype=torch.int32)
    program = ap.parallelize(loss, None, torch.nn.Linear(1, 1))
    with pytest.raises(ap.TraceError, match="run the model once"):
        program.evaluate(x)
    loss(x)
    assert program.evaluate(x) == loss(x)
