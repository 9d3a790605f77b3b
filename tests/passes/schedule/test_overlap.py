import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from tests.support import assert_matches_one_device, calls, randn


def layers():
    return nn.Sequential(*(module for _ in range(4) for module in (nn.Linear(8, 8), nn.Tanh()))).double()


def order_of(program):
    return calls(node for node in program.graph(0).graph.nodes if node.op == "call_function")


def trained(mesh, specs=None, **options):
    def loss(model, x, y):
        return F.cross_entropy(model(x), y)

    batches = [(randn(6, 8), torch.randint(8, (6,))) for _ in range(2)]
    return assert_matches_one_device(layers(), loss, batches, mesh, specs, **options)


def test_gradients_and_the_loss_share_one_bucket():
    program = trained(ap.Mesh(dp=2))
    count, bucket = program.collectives(0)
    assert (count.bytes, bucket.bytes) == (8, (4 * (64 + 8) + 1) * 8)
    assert order_of(program).index("all_reduce") < order_of(program).index("addmm"), "labels are counted first"
    assert "copy_" not in order_of(program)[order_of(program).index("mm") :], "gradients are written into the bucket"


def test_buckets_start_during_backward_and_are_awaited_at_the_end():
    order = order_of(trained(ap.Mesh(dp=2), strategy=ap.Strategy(bucket_bytes=512)))
    backward = order[order.index("mm") :]
    assert backward.count("all_reduce") >= 4
    assert "mm" in backward[backward.index("all_reduce") :]
    assert "mm" not in backward[backward.index("wait") :]
    assert order[-1] == "optimizer_step"


def test_the_weight_gradient_is_computed_while_the_input_gradient_is_reduced():
    order = order_of(trained(ap.Mesh(tp=2), {"2.weight": ("tp", None)}))
    start = len(order) - order[::-1].index("all_reduce")
    assert order[start : order.index("wait", start)].count("mm") == 3, "those of layers 6, 4 and 2"


def test_a_gather_of_state_ends_before_the_update():
    model, x = torch.nn.Linear(4, 4), torch.randn(4, 4)
    before = model.weight.detach().clone()
    program = ap.parallelize(
        lambda x: (model(x).square().mean(), model.weight),
        None,
        model,
        mesh=ap.Mesh(tp=2),
        specs={"weight": ("tp", None)},
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    )
    assert torch.equal(program.step(x)[1], before)
    assert "wait(" not in program.graph(0).code.partition("optimizer_step(")[2]
