"""Rows travel to cut experts and back, on any mesh and with any strategy."""

import pytest
import torch

import autopar as ap
from autopar.ir.reasons import RowsTravel
from autopar.passes.sharding import equalize
from autopar.rank.kernels.experts import grouped_mm
from tests.passes.experts.mixture import WIDTH, batch, cut_on, loss, mixture
from tests.support import (
    assert_matches_one_device,
    calls,
    collective_counts,
    never_giving_up_symbols,
    parallelized,
    trace_count,
)

long = pytest.mark.long


def trained(mesh, specs, batches=None, strategy=None, **model):
    strategy = ap.Strategy(**strategy or {})
    return assert_matches_one_device(
        mixture(**model), loss, batches or [batch()], ap.Mesh(**mesh), specs, strategy=strategy
    )


def travels(program, rank=0):
    return [record.cause.way for record in program.collectives(rank) if isinstance(record.cause, RowsTravel)]


def on_its_way_once(layers):
    return ["counts", "there", "back"] * layers + ["there", "back"] * layers


def test_on_plain_dp_tokens_stay_and_are_sorted_once():
    program = trained({"dp": 2}, None, layers=1)
    assert set(collective_counts(program, "dp")) == {"all_reduce"}
    nodes = program.graph(0).graph.nodes
    names = calls(nodes)
    assert [names.count(name) for name in ("Sorting", "sort_rows", "unsort_rows")] == [1, 2, 2]
    assert {len(node.meta["val"]) for node in nodes if node.target is grouped_mm} == {2 * 5 * 2}


@pytest.mark.parametrize(
    ("mesh", "specs"),
    [
        ({"dp": 2}, cut_on("dp")),
        ({"ep": 2}, cut_on("ep")),
        ({"dp": 2, "ep": 2}, cut_on("ep")),
        ({"dp": 2, "ep": 2}, cut_on(("ep", "dp"))),
        ({"dp": 2, "tp": 2}, cut_on("dp", "tp")),
        ({"dp": 2, "cp": 2}, cut_on(("dp", "cp"))),
    ],
    ids=["dp", "ep", "ep beside dp", "two axes", "tp inside", "dp and cp"],
)
@pytest.mark.parametrize("bias", [False, True], ids=["", "bias"])
def test_one_all_to_all_each_way(mesh, specs, bias):
    program = trained(mesh, specs, bias=bias)
    assert travels(program) == on_its_way_once(2)
    assert "all_gather" not in {record.kind for record in program.collectives(0) if "tp" not in record.axes}
    ranks = ap.Mesh(**mesh).size // (2 if "tp" in mesh or (specs == cut_on("ep") and "dp" in mesh) else 1)
    assert program.local_shape("0.experts.down", 0)[0] == 4 // ranks


@pytest.mark.parametrize(
    ("ranks", "rows", "model"),
    [
        (2, 4, {"experts": 5}),
        (4, 4, {"experts": 3}),
        (3, 2, {"bias": True}),
        (2, 4, {"chosen": 1, "favoured": [3], "bias": True}),
        (2, 3, {"favoured": [0, 1]}),
        (2, 2, {"experts": 1, "chosen": 1}),
    ],
    ids=["uneven", "a rank without experts", "a rank without tokens", "one expert gets all", "a rank gets none", "one"],
)
@pytest.mark.filterwarnings("ignore:1 of 3 data ranks have no work")
def test_uneven_and_empty_shares(ranks, rows, model):
    program = trained({"dp": ranks}, cut_on("dp"), [batch(rows)], **model)
    assert all(travels(program, rank) == on_its_way_once(2) for rank in range(ranks))


def test_a_rank_without_a_share_of_the_inner_size():
    model = mixture(layers=1)
    model[0].experts.up = torch.nn.Parameter(model[0].experts.up[:, :2].clone())
    model[0].experts.down = torch.nn.Parameter(model[0].experts.down[:, :, :1].clone())
    assert_matches_one_device(model, loss, [batch()], ap.Mesh(dp=2, tp=2), cut_on("dp", "tp"))


@pytest.mark.parametrize("rows", [8, 2], ids=["by samples", "by positions"])
def test_an_axis_of_the_experts_own_divides_the_other_work_too(rows):
    program = trained({"dp": 2, "ep": 2}, cut_on("ep"), [batch(rows, 6)], layers=1)
    for rank in range(4):
        router = next(node for node in program.graph(rank).graph.nodes if "addmm" in str(node.target))
        assert len(router.meta["val"]) == rows * 6 // 4


@pytest.mark.parametrize(
    ("mesh", "axis", "strategy"),
    [
        ({"dp": 2}, "dp", {"microbatches": 3}),
        ({"dp": 2}, "dp", {"microbatches": 2, "independent_microbatches": True}),
        ({"dp": 2}, "dp", {"recompute": ["0", "1"]}),
        ({"dp": 2}, "dp", {"recompute": "cheap"}),
        ({"dp": 2}, "dp", {"zero": 3}),
        ({"dp": 2, "ep": 2}, "ep", {"zero": 3, "microbatches": 2}),
        ({"dp": 2, "cp": 2}, "dp", {"zero": 2}),
        ({"dp": 2, "pp": 2}, "dp", {"microbatches": 2, "recompute": ["0", "1"]}),
        ({"pp": 2, "ep": 2}, "ep", {"microbatches": 2, "schedule": "zero_bubble", "zero": 0}),
        ({"dp": 2, "pp": 4}, "dp", {"microbatches": 2}),
    ],
    ids=str,
)
def test_with_other_strategies(mesh, axis, strategy):
    program = trained(mesh, cut_on(axis), [batch(8)], strategy, shared=True, bias=True)
    assert "there" in travels(program) + travels(program, ap.Mesh(**mesh).size // 2)
    assert program.estimate().step_seconds > 0


def test_recompute_keeps_the_routing():
    program = trained({"dp": 2}, cut_on("dp"), strategy={"recompute": ["0"]}, layers=1)
    assert travels(program).count("counts") == 1


def test_one_plan_serves_changing_lengths():
    with never_giving_up_symbols():
        program = trained({"dp": 2}, cut_on("dp"), [batch(4, n) for n in (5, 7, 9, 3)], experts=5, bias=True, layers=1)
    assert trace_count(program) == 2


def test_a_shared_expert_runs_while_tokens_travel():
    nodes = list(trained({"dp": 2}, cut_on("dp"), shared=True, layers=1).graph(0).graph.nodes)
    for start in (node for node, name in zip(nodes, calls(nodes)) if name == "dispatch"):
        between = nodes[nodes.index(start) : nodes.index(next(iter(start.users)))]
        products = [node for node, name in zip(between, calls(between)) if name in ("mm", "addmm")]
        assert {node.meta["origin"].module for node in products} >= {"0.shared.0", "0.shared.2"}


def test_a_tokens_copies_are_made_only_as_they_are_sent():
    nodes = trained({"dp": 2}, cut_on("dp"), layers=1).graph(0).graph.nodes
    first = next(node for node, name in zip(nodes, calls(nodes)) if name == "dispatch")
    assert first.args[1].meta["val"].shape == (10, 1, WIDTH)


def test_ranks_that_share_a_token_pick_from_the_same_bits(monkeypatch):
    monkeypatch.setattr(equalize, "kernels_may_differ", lambda graph: True)
    nodes = trained({"dp": 2, "tp": 2}, cut_on("dp", "tp"), layers=1).graph(0).graph.nodes
    (pick,) = (node for node, name in zip(nodes, calls(nodes)) if name == "topk")
    assert calls(pick.args[0].all_input_nodes) == ["all_gather"]


@pytest.mark.parametrize("specs", [cut_on(None, "tp"), cut_on("dp", "tp")], ids=["whole", "cut"])
def test_verify_and_the_reports(specs):
    program = parallelized(mixture(bias=True, layers=1), loss, ap.Mesh(dp=2, tp=2), specs)
    assert program.verify(*batch())
    program.compile(*batch())
    assert ("tokens go to the ranks that have their experts" in program.explain()) == ("dp" in specs["*.experts.up"])
    assert program.estimate().comm_formula.free_symbols
