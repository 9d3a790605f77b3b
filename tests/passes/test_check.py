import pytest

import autopar as ap
from autopar.ir import ops
from autopar.passes.check import check_plan
from tests.passes.graphs import after


@pytest.mark.parametrize(("skipped", "message"), [([ops.wait], "not awaited"), ([ops.wait, ops.reshard], "needs")])
def test_a_broken_plan_is_caught(skipped, message):
    graph = after("check", lambda x, w: (x @ w).relu(), ap.Mesh(tp=2), x="8, 32@tp", w="32@tp, 16")
    for node in [node for node in reversed(graph.fx.nodes) if node.target in skipped]:
        node.replace_all_uses_with(node.args[0])
        graph.fx.erase_node(node)
    with pytest.raises(AssertionError, match=message):
        check_plan(graph)
