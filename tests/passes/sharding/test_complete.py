import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.ir.records import resharded, val_of
from autopar.ir.traits import is_collective
from tests.passes.graphs import after, assert_prints
from tests.support import Tensors, assert_matches_one_device, collective_counts, randn

TP = ap.Mesh(tp=2)


def collectives(graph):
    return [resharded(node).step.kind for node in graph.fx.nodes if is_collective(node)]


def test_a_cut_passes_through_views_that_merge_and_split_its_dim():
    graph = after("insert_reshards", lambda x: x.view(8, 6).sin().view(2, 4, 6).sum(), TP, x="2, 4@tp, 6")
    assert_prints(
        graph,
        """
        reshape = reshape(x, [8, 6]) : [8@tp, 6]
        sin = sin(reshape) : [8@tp, 6]
        reshape_1 = reshape(sin, [2, 4, 6]) : [2, 4@tp, 6]
        sum_1 = sum(reshape_1) : [] sum@tp
        reshard = all_reduce@tp(sum_1) : []
        mark = mark(reshard) : []
        """,
    )


def test_views_that_disagree_gather():
    assert collectives(after("insert_reshards", lambda x: x.view(4, 6).cumsum(0), TP, x="6, 4@tp")) == ["all_gather"]


def test_partial_sums_are_added_before_they_are_reduced():
    graph = after("insert_reshards", lambda x, a, b: (x @ a + 2 * (x @ b)).relu(), TP, x="4, 8@tp", a="8, 4", b="8, 4")
    assert collectives(graph) == ["all_reduce"]


def test_a_bias_is_added_after_the_reduction():
    graph = after("insert_reshards", lambda x, w, b: torch.addmm(b, x, w), TP, x="3, 8@tp", w="8, 4", b="4")
    assert_prints(
        graph,
        """
        mm = mm(x, w) : [3, 4] sum@tp
        reshard = all_reduce@tp(mm) : [3, 4]
        add = add(reshard, b) : [3, 4]
        mark = mark(add) : [3, 4]
        """,
    )


def test_the_fused_kernel_stays_unless_its_dim_is_cut():
    def targets(x):
        return {node.target for node in after("complete_cuts", lambda x: x.softmax(1), TP, x=x).fx.nodes}

    assert torch.ops.aten._softmax.default in targets("4@tp, 6")
    assert torch.ops.aten._softmax.default not in targets("4, 6@tp")


@pytest.mark.parametrize(
    "split",
    [lambda h: h.chunk(2, -1), lambda h: h.unflatten(-1, (2, -1)).unbind(-2), lambda h: (h[:, ::2], h[:, 1::2])],
)
def test_a_fused_weight_is_cut_inside_each_piece(split):
    def loss(model, x):
        gate, up = split(F.linear(x, model.fused))
        return F.linear(F.silu(gate) * up, model.down).square().mean()

    model = Tensors(fused=randn(10, 4), down=randn(4, 5))
    program = assert_matches_one_device(model, loss, [(randn(3, 4),)], TP, {"fused": ("tp", None)})
    assert collective_counts(program, "tp") == {"all_reduce": 1}
    assert [program.local_shape("fused", rank) for rank in range(2)] == [(6, 4), (4, 4)]
    assert program.spec("down") == (None, "tp")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        block = lambda: nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))  # noqa: E731
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, ids):
        h = self.embed(ids)
        for block in self.blocks:
            h = h + block(h)
        return h.square().mean()


def test_a_cut_of_the_hidden_size_is_kept_out_of_the_residual_stream():
    batch, specs = (torch.randint(10, (4, 5)),), {"embed.weight": (None, "tp")}
    program = assert_matches_one_device(Residual().double(), lambda m, ids: m(ids), [batch], TP, specs)
    assert collective_counts(program, "tp") == {"all_gather": 1}
    assert program.spec("blocks.0.1.weight") == (None, None)


def test_an_open_dim_follows_its_neighbours_and_a_closed_one_does_not():
    def loss(model, x):
        return ((x @ model.a).relu() @ model.b).sum()

    model, batches = Tensors(a=randn(4, 6), b=randn(6, 3)), [(randn(5, 4),)]
    for given, completed in [((ap.ANY, None), ("tp", None)), ((None, ap.ANY), (None, None))]:
        program = assert_matches_one_device(model, loss, batches, TP, {"a": (None, "tp"), "b": given})
        assert program.spec("b") == completed


def test_two_axes_on_one_dim():
    mesh, specs = ap.Mesh(a=2, b=3), {"w": (("b", "a"), None)}
    program = assert_matches_one_device(
        Tensors(w=randn(7, 4)), lambda m, x: F.linear(x, m.w).tanh().mean(), [(randn(2, 4),)], mesh, specs
    )
    assert program.spec("w") == (("b", "a"), None)
    assert [program.local_shape("w", rank)[0] for rank in range(6)] == [2, 1, 1, 1, 1, 1]


def test_an_op_with_no_rule_runs_whole_and_is_reported():
    opaque = torch.library.custom_op("unruled::op", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    opaque.register_fake(lambda x: x + 1)
    opaque.register_autograd(lambda ctx, grad: grad)

    def loss(model, x):
        return opaque(x @ model.w).sum()

    program = assert_matches_one_device(Tensors(w=randn(4, 4)), loss, [(randn(4, 4),)], ap.Mesh(dp=2))
    fallback = program.fallbacks()[0]
    assert ("unruled" in fallback.op, fallback.bytes) == (True, 4 * 4 * 8)
    assert "test_complete.py" in fallback.source
    assert "unruled" in program.explain()


@pytest.mark.parametrize("keys_first", [False, True])
def test_attention_written_by_hand_keeps_its_queries_cut(keys_first):
    def loss(model, x, mask):
        q, k, v = (x @ model.w).chunk(3, -1)
        q, k = (q.sin().sin(), k) if keys_first else (q, k.sin().sin())
        return (x + (q @ k.mT + mask[:, None]).softmax(-1) @ v).square().mean()

    model, batch = Tensors(w=randn(4, 12)), (randn(2, 6, 4), randn(2, 6))
    program = assert_matches_one_device(model, loss, [batch], TP, {"batch.0": (None, "tp", None)})
    assert collective_counts(program, "tp")["all_to_all"] == 0
    scores = [val_of(node) for node in program.graph(0).graph.nodes if "softmax" in str(node.target)]
    assert [value.shape for value in scores] == [(2, 3, 6)] * 2


@pytest.mark.parametrize(
    "view",
    [
        lambda h: F.adaptive_avg_pool1d(h.mT, 1),
        lambda h: h.as_strided((2, 6, 4), (1, 2, 12)).mul_(torch.arange(4)) + h.sum(),
    ],
)
def test_strides_that_only_reorder_dims_keep_a_cut(view):
    model, batch = Tensors(w=randn(3, 6)), (randn(4, 2, 3),)
    program = assert_matches_one_device(model, lambda m, x: view(x @ m.w).sin().sum(), [batch], ap.Mesh(dp=2))
    assert program.fallbacks() == []
