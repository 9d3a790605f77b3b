"""What is particular to a device that runs beside its host, and to fused ops."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx

import autopar as ap
from autopar.cost.estimate import estimate
from autopar.cost.step import step_tape
from tests.cost.plans import LAYERS, PRODUCT, only, planned

ELEMENTS = 64 * 1024
BYTES = 4 * ELEMENTS


def seconds(cuda_graphs=False, **costs):
    plan = planned({"dp": 1}, cluster=only(**costs))
    plan.graph.strategy = ap.Strategy(cluster=only(**costs), cuda_graphs=cuda_graphs)
    return estimate(plan.graph, plan.rank).step_seconds


def test_launches_hide_behind_kernels_and_kernels_behind_launches():
    launches, products = seconds(op_seconds=1e-5), (3 * LAYERS - 1) * PRODUCT
    assert seconds(op_seconds=1e-5, single_flops=1e9) == approx(products / 1e9)
    assert seconds(op_seconds=1e-5, single_flops=1e12) == approx(launches)
    assert seconds(op_seconds=1e-5, single_flops=1e9, asynchronous=False) == approx(launches + products / 1e9)


def test_a_graph_launches_nothing_but_still_runs_each_kernel():
    assert seconds(cuda_graphs=True, op_seconds=1e-5) < seconds(op_seconds=1e-5) / 8
    assert seconds(cuda_graphs=True, kernel_seconds=1e-6) == seconds(kernel_seconds=1e-6) > 4 * LAYERS * 1e-6


def predicted(function, *shapes, inductor=False, **costs):
    """Of the forward pass, on the meta device."""
    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    strategy = ap.Strategy(inductor=inductor, cluster=only(**costs))
    weight = torch.empty((), device="meta", requires_grad=True)
    engine = ap.parallelize(lambda *given: function(*given), None, [weight], strategy=strategy)._engine
    plan = engine.compiler.plan(engine.trace("evaluate", engine.loss, engine.batch(tuple(inputs), {})), None)
    return step_tape(plan.graph, plan.rank(0), 0)


def normed_product(x, w):
    normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (F.silu(normed @ w) * x).sum()


def test_fused_ops_move_only_what_products_need():
    shapes = (256, 256), (256, 256)
    moved = [predicted(normed_product, *shapes, inductor=each, memory_bandwidth=1e6) for each in (False, True)]
    # The norm reads x and writes its result. The product moves three tensors, and the last kernel reads two.
    assert [tape.elapsed[-1] * 1e6 / BYTES for tape in moved] == approx([14, 7], abs=0.05)
    assert predicted(normed_product, *shapes, inductor=True, kernel_seconds=1).elapsed[-1] == approx(3)


def test_a_fused_chain_keeps_no_value_but_its_operand():
    def chain(x, w):
        return ((x @ w).tanh().exp() + (x * 2).sin() * x.cos()).sum()

    peaks = [sum(predicted(chain, (256, 256), (256, 256), inductor=each).peak) / BYTES for each in (False, True)]
    assert peaks == approx([5, 3], abs=0.01)


@pytest.mark.parametrize(("asynchronous", "share"), [(True, 33 / 64), (False, 36 / 64)])
def test_causal_attention_skips_the_blocks_above_the_diagonal(asynchronous, share):
    def attention_seconds(is_causal):
        def attend(q):
            return F.scaled_dot_product_attention(q, q, q, is_causal=is_causal).sum()

        return predicted(attend, (1, 2, 4096, 64), single_flops=1e9, asynchronous=asynchronous).elapsed[-1]

    assert attention_seconds(True) == approx(share * attention_seconds(False))
