import torch

import autopar as ap
from autopar.ir.nodes import op_name
from tests.passes.graphs import after, assert_prints
from tests.support import Tensors, assert_matches_one_device, calls, randn


def test_views_are_folded_and_repeats_shared():
    def step(x, w):
        unused = x.exp()  # noqa: F841
        return x.view(2, 2, 6).view(4, 6)[:] @ w.t().t() + x.detach().view(4, 6) @ w

    assert_prints(
        after("simplify_ops", step, ap.Mesh(tp=1), x="24", w="6, 3"),
        """
        reshape_1 = reshape(x, [4, 6]) : [4, 6]
        mm = mm(reshape_1, w) : [4, 3]
        add = add(mm, mm) : [4, 3]
        mark = mark(add) : [4, 3]
        """,
    )


def test_numbers_that_only_compare_equal_are_not_shared():
    graph = after("simplify_ops", lambda x: (x.long() + 1, x.long() + 1.0), ap.Mesh(tp=1), x="4")
    assert len({result.args[0] for result in graph.outputs[0]}) == 2


def test_a_power_or_a_factor_of_one_copies_nothing():
    def loss(model, x, counts):
        return (model.w * x * 1.0).pow(2).sum() + (counts * 1.0).sum(), x * 1

    model, batch = Tensors(w=randn(3)), (randn(4, 3), torch.arange(4))
    program = assert_matches_one_device(model, loss, [batch], ap.Mesh(dp=1))
    names = calls(program.graph(0).graph.nodes)
    assert names.count("pow") == 1 and program.graph(0).code.count("* 1.0") == 1
    assert program.evaluate(*batch)[1].data_ptr() != batch[0].data_ptr()


def test_a_transpose_and_its_inverse_are_dropped():
    graph = after("simplify_ops", lambda x: x.mT.mT.transpose(0, 1).sin(), ap.Mesh(dp=1), x="2, 3, 4")
    assert [op_name(node.target) for node in graph.ops() if node.op == "call_function"] == ["transpose", "sin", "mark"]
