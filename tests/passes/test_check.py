import pytest
import torch

import autopar as ap
from autopar.ir import ops
from autopar.ir.records import Placed, attach, placed
from autopar.passes.check import check_plan
from tests.passes.graphs import after


@pytest.mark.parametrize(("skipped", "message"), [([ops.wait], "not awaited"), ([ops.wait, ops.reshard], "needs")])
def test_a_broken_plan_is_caught(skipped, message):
    graph = after("check_plan", lambda x, w: (x @ w).relu(), ap.Mesh(tp=2), x="8, 32@tp", w="32@tp, 16")
    for node in [node for node in reversed(graph.fx.nodes) if node.target in skipped]:
        node.replace_all_uses_with(node.args[0])
        graph.fx.erase_node(node)
    with pytest.raises(AssertionError, match=message):
        check_plan(graph)


def relu_of_a_partial_sum():
    graph = after("check_plan", lambda x, w: (x @ w).relu(), ap.Mesh(tp=2), x="8, 32@tp", w="32@tp, 16")
    (product,) = graph.fx.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    with graph.fx.inserting_after(product):
        return graph, graph.add_beside(product, torch.ops.aten.relu.default, (product,)), placed(product).layout


@pytest.mark.parametrize(("needs", "message"), [(None, "no Placed"), (0, "what it needs"), (1, "partial sum")])
def test_a_new_op_cannot_slip_past(needs, message):
    graph, relu, partial = relu_of_a_partial_sum()
    if needs is not None:
        attach(relu, Placed.alike(partial, needs))
    with pytest.raises(AssertionError, match=message):
        check_plan(graph)
