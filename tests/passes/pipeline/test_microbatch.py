import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from tests.support import Tensors, assert_matches_one_device, calls, collective_counts, parallelized, randn, sgd

ONE, DP = ap.Mesh(dp=1), ap.Mesh(dp=2)


def mlp():
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 5)).double()


def token_loss(model, x, labels):
    return F.cross_entropy(model(x).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("mesh", [ONE, DP], ids=str)
@pytest.mark.parametrize("valid", [[8, 8, 1, 1], [8, 3, 0, 0], [2, 0, 5, 1, 7, 0, 3], [4]], ids=str)
def test_the_denominator_counts_the_whole_batch(valid, mesh):
    labels = torch.randint(5, (len(valid), 8)).masked_fill(torch.arange(8) >= torch.tensor(valid)[:, None], -100)
    batch, strategy = (randn(len(valid), 8, 3), labels), ap.Strategy(microbatches=3)
    program = assert_matches_one_device(mlp(), token_loss, [batch] * 2, mesh, strategy=strategy)
    count = min(3, -(-len(valid) // mesh.size))
    assert calls(program.graph(0).graph.nodes).count("call_module") == (2 * count if count > 1 else 0)


EXACT_STEPS = {
    "reported": lambda m, x: ((y := m(x)).square().mean(), y, (y - y.mean(0)).abs().sum(), y.amax(), (y > 0).sum()),
    "weight decay": lambda m, x: m(x).sum() + sum(p.square().sum() for p in m.parameters()),
    "scaled by a weight": lambda m, x: m(x).mean() * m[0].bias[0].exp(),
    "statistics of the input": lambda m, x: m((x - x.mean(0)) / x.std(0) + x.flip(0)).square().mean(),
    "called twice": lambda m, x: (m(x) - m(-x * x)).square().mean(),
    "gradient penalty": lambda m, x: (
        torch.autograd.grad(m(y := x.requires_grad_()).sum(), y, create_graph=True)[0].square().mean() + m(x).mean()
    ),
}


@pytest.mark.parametrize("mesh", [DP, ap.Mesh(pp=2)], ids=str)
@pytest.mark.parametrize("loss", EXACT_STEPS.values(), ids=EXACT_STEPS)
def test_what_does_not_couple_samples_is_exact(loss, mesh):
    program = assert_matches_one_device(mlp(), loss, [(randn(7, 3),)], mesh, strategy=ap.Strategy(microbatches=2))
    assert "call_module" in calls(program.graph(0).graph.nodes)


def normed(x):
    return F.batch_norm(x, None, None, training=True)


COUPLING_STEPS = {
    "batch norm": lambda m, x: normed(m[2](normed(m[0](x)).tanh())).exp().sum(),
    "mixed rows": lambda m, x: m[2]((h := m[0](x)) * h.flip(0)).square().mean(),
}


@pytest.mark.parametrize("loss", COUPLING_STEPS.values(), ids=COUPLING_STEPS)
def test_a_step_that_couples_samples_throughout_is_exact_with_a_warning(loss):
    model, x, strategy = mlp(), randn(6, 3), ap.Strategy(microbatches=2)
    with pytest.warns(ap.AutoparWarning, match=r"(?s)save little.*test_microbatch.py:\d+.*independent_microbatches"):
        parallelized(model, loss, ONE, strategy=strategy).compile(x)
    program = assert_matches_one_device(model, loss, [(x,)], ap.Mesh(pp=2), strategy=strategy)
    torch.testing.assert_close(program.evaluate(x), program.value_and_grad(x)[0])


def test_a_mask_may_select_few_rows_and_then_most():
    def loss(model, x, labels):
        return F.cross_entropy(model[2](model[:2](x)[labels >= 0]), labels[labels >= 0])

    labels = torch.arange(24).view(6, 4) % 5
    batches = [(randn(6, 4, 3), labels.masked_fill(labels < least, -1)) for least in (4, 0)]
    assert_matches_one_device(mlp(), loss, batches, ONE, strategy=ap.Strategy(microbatches=2))
    with pytest.warns(ap.AutoparWarning, match="(?s)what a mask selects.*ignore_index"):
        parallelized(mlp(), loss, ONE, strategy=ap.Strategy(microbatches=2)).compile(*batches[1])


@pytest.mark.filterwarnings("error")
def test_a_head_as_large_as_its_encoder_gets_no_warning():
    def loss(model, x):
        return F.cross_entropy((z := model(x)) @ z.T, torch.arange(x.shape[0]))

    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).double()
    parallelized(model, loss, ONE, strategy=ap.Strategy(microbatches=2)).compile(randn(6, 3))


def test_a_mask_as_long_as_the_batch_is_not_cut_as_samples():
    def loss(model, x, mask):
        h = model(x)
        return ((h @ h.mT + mask).softmax(-1) @ h).square().mean()

    batch = randn(4, 4, 3), randn(4, 4)
    assert_matches_one_device(mlp(), loss, [batch], ONE, strategy=ap.Strategy(microbatches=2))


@pytest.mark.parametrize("zero", range(4))
def test_gradients_cross_dp_once_unless_they_are_kept_in_shards(zero):
    def counts(microbatches):
        strategy, model = ap.Strategy(microbatches=microbatches, zero=zero), mlp()
        options = {"strategy": strategy, "optimizer": sgd(model.parameters()), "inputs": (randn(16, 3),)}
        return collective_counts(parallelized(model, lambda m, x: m(x).square().sum(), DP, **options), "dp")

    assert counts(8)["reduce_scatter"] == (0, 1, 8, 8)[zero]
    assert (counts(2) == counts(8)) == (zero < 2)


@pytest.mark.parametrize("dtype, precision", [(torch.float32, "bf16"), (torch.bfloat16, None)])
def test_terms_add_up_in_float32(dtype, precision):
    model, strategy = Tensors(w=torch.ones(1, 1, dtype=dtype)), ap.Strategy(microbatches=512)
    program = parallelized(model, lambda m, x: (x @ m.w).sum(), ONE, strategy=strategy, precision=precision)
    value, gradients = program.value_and_grad(torch.ones(512, 1, dtype=dtype))
    assert value == gradients["w"] == 512


def test_dropout_does_not_depend_on_the_microbatches():
    def masks(mesh, **strategy):
        torch.manual_seed(0)
        loss = ap.recompute(lambda m, x: ((y := F.dropout(x * m.w)).sum(), y))
        program = parallelized(Tensors(w=torch.ones(256)), loss, mesh, strategy=ap.Strategy(**strategy))
        (_, dropped), gradients = program.value_and_grad(torch.ones(4, 256))
        assert torch.equal(gradients["w"], dropped.sum(0))
        return dropped

    assert torch.equal(masks(DP, microbatches=2), masks(ONE)) and len(masks(ONE).unique(dim=0)) == 4


def test_verify_names_an_op_that_cannot_take_the_cut():
    @torch.library.custom_op("microbatch_test::centred", mutates_args=())
    def centred(x: torch.Tensor) -> torch.Tensor:
        return x - x.mean(0)

    centred.register_fake(torch.empty_like)
    ap.register_rule(centred, "m n -> m n")
    program = parallelized(mlp(), lambda m, x: m(centred(x)).square().sum(), ONE, strategy=ap.Strategy(microbatches=2))
    assert "centred" in program.verify(randn(6, 3)).op
