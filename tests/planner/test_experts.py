"""The planner on mixtures of experts: Qwen3-30B-A3B's layers on the meta device, and a tiny one that trains."""

import pytest
import torch

import autopar as ap
from autopar import planner
from autopar.ir.reasons import RowsTravel
from autopar.planner import search
from autopar.planner.space import SearchSpace
from benchmarks.plan_time import CUTS, layer_growth, qwen3_moe
from tests.passes.experts import mixture as tiny
from tests.support import assert_matches_one_device, parallelized, sgd

long = pytest.mark.long
UP = "model.layers.0.mlp.experts.gate_up_proj"
HEADS = {"*.q_proj.weight": ("tp", None)}
SLOW_NETWORK = ap.Cluster(
    devices_per_host=2,
    double_flops=1e7,
    memory_bandwidth=1e8,
    host_bandwidth=1e8,
    network_bandwidth=1e6,
    op_seconds=1e-7,
)
"""Makes a tiny model's experts too costly to keep whole, and its tokens too costly to send to other hosts."""


def loss(model, tokens):
    return model(tokens, labels=tokens).loss


def tokens(rows, length=4096):
    return torch.zeros(rows, length, dtype=torch.int64, device="meta")


def cut_on(axes, inner=None):
    return {"*.gate_up_proj": (axes, inner, None)}


def compiled(model, rows, mesh, specs=None, **strategy):
    options = {"optimizer": torch.optim.AdamW(model.parameters()), "precision": "bf16", "inputs": (tokens(rows),)}
    return parallelized(model, loss, ap.Mesh(**mesh), specs, strategy=ap.Strategy(**strategy), **options)


@pytest.fixture
def tries(monkeypatch):
    """The forecast and the estimate of each candidate that is compiled. The budget is a large model's."""
    seen, learn = [], search.Corrections.learn

    def spy(self, candidate, recomputed, seconds, peak):
        seen.append((candidate.at(recomputed), (seconds, peak)))
        learn(self, candidate, recomputed, seconds, peak)

    monkeypatch.setattr(search.Corrections, "learn", spy)
    monkeypatch.setattr("autopar.planner._NODES_TO_COMPILE", 0)
    return seen


@pytest.mark.parametrize("implementation", ["grouped_mm", pytest.param("batched_mm", marks=long)])
@pytest.mark.parametrize("cut", CUTS)
def test_a_ranks_cost_does_not_grow_with_the_job(cut, implementation):
    assert max(layer_growth(CUTS[cut], implementation)) <= 1.1


@pytest.mark.parametrize(
    ("layers", "ranks", "rows", "limit"),
    [
        (1, 16, 32, 8),
        *(pytest.param(*case, marks=long) for case in [(4, 64, 64, 10), (2, 32, 128, 70), (2, 64, 16, 6)]),
    ],
)
def test_a_few_tries_do_as_well_as_plans_by_hand(layers, ranks, rows, limit, tries):
    model, limit, hosts = qwen3_moe(layers, 4096), limit * 2**30, ranks // 8
    options = {"inputs": (tokens(rows),), "world_size": ranks, "memory_limit": limit, "precision": "bf16"}
    best = ap.plan(lambda x: loss(model, x), model, **options)[0]
    data = {"dp": min(ranks, rows), "cp": max(1, ranks // rows)}
    by_hand = [
        (data, None, {"zero": 3}),
        (data, cut_on(("dp", "cp")), {"zero": 1}),
        ({"dp": hosts, "ep": 8}, cut_on("ep"), {"zero": 3}),
        ({"dp": hosts, "ep": 8}, cut_on("ep"), {}),
    ]
    if layers > 1:
        by_hand += [
            ({"dp": hosts, "ep": 4, "tp": 2}, cut_on("ep", "tp") | HEADS, {"zero": 1}),
            ({"dp": hosts, "tp": 8}, cut_on("tp") | HEADS, {"zero": 1}),
            ({"pp": 2, "dp": hosts // 2, "ep": 8}, cut_on("ep"), {"microbatches": 2, "schedule": "interleaved"}),
        ]
    estimates = [compiled(model, rows, mesh, specs, **strategy).estimate() for mesh, specs, strategy in by_hand]
    assert best.estimate.peak_bytes <= limit
    assert best.estimate.step_seconds <= 1.03 * min(each.step_seconds for each in estimates if each.peak_bytes <= limit)
    assert tries and all(found == pytest.approx(expected, rel=0.3) for expected, found in tries)


@pytest.mark.parametrize(
    ("mesh", "specs", "expected"),
    [
        pytest.param({"dp": 8}, None, "dp", marks=long),
        ({"dp": 4, "near": 8}, None, "near"),
        pytest.param({"dp": 4, "near": 8}, {"batch.0": ("dp", None)}, "near", marks=long),
        pytest.param({"dp": 4, "near": 8}, {"*.down_proj": ("near", ap.ANY, ap.ANY)}, "near", marks=long),
        pytest.param({"dp": 8}, cut_on(None), None, marks=long),
        pytest.param({"dp": 2, "cp": 4}, None, ("dp", "cp"), marks=long),
    ],
    ids=["dp", "an axis of any name", "the user's batch", "the user's cut", "kept whole", "cp"],
)
def test_on_a_users_mesh_tokens_travel_within_hosts(mesh, specs, expected, tries):
    program = compiled(qwen3_moe(1, 4096), 32, mesh, specs, auto=True)
    assert program.spec(UP)[0] == expected
    assert tries[0][1] == pytest.approx(tries[0][0], rel=0.3)


@long
def test_few_tokens_go_to_their_experts_on_other_hosts_and_many_stay(tries):
    model = qwen3_moe(1, 4096)
    assert [compiled(model, rows, {"dp": 32}, auto=True).spec(UP)[0] for rows in (32, 512)] == ["dp", None]


def test_under_wrap_experts_are_not_tried_on_dp(monkeypatch):
    asked, specs = [], SearchSpace.specs
    monkeypatch.setattr(SearchSpace, "specs", lambda self, cuts: asked.append(specs(self, cuts)) or asked[-1])
    strategy = ap.Strategy(auto=True, cluster=SLOW_NETWORK)
    model = ap.wrap(tiny.mixture(16, layers=1), mesh=ap.Mesh(dp=2, near=2), strategy=strategy)
    ap.program_of(model).compile(*tiny.batch())
    assert {each.get("0.experts.up", [None])[0] for each in asked} == {"near", None}


def test_only_a_mixture_gets_meshes_with_an_axis_for_experts(monkeypatch):
    found, x = [], tiny.batch(16)[0]
    monkeypatch.setattr(planner, "search_meshes", lambda step, strategy, meshes, build: found.append(meshes) or [])
    for model in (tiny.mixture(experts=4, layers=1), torch.nn.Linear(tiny.WIDTH, 4).double()):
        ap.plan(lambda x: tiny.loss(model, x), model, inputs=(x,), world_size=8, cluster=SLOW_NETWORK)  # noqa: B023
    with_axis = [{mesh for mesh in meshes if "ep" in mesh.names and "tp" not in mesh.names} for meshes in found]
    assert with_axis[0] >= {ap.Mesh(dp=4, ep=2), ap.Mesh(dp=2, ep=4)} and not with_axis[1]


def test_a_plan_with_cut_experts_is_stored_and_trains_exactly(tmp_path, tries):
    model, batch = tiny.mixture(8, layers=1, bias=True), tiny.batch(8, 16)
    options = {"world_size": 4, "cluster": SLOW_NETWORK, "optimizer": sgd(model.parameters())}
    best = ap.plan(lambda x: tiny.loss(model, x), model, inputs=batch, **options)[0]
    best.save(tmp_path / "plan.json")
    plan = ap.Plan.load(tmp_path / "plan.json")
    assert plan == best
    program = assert_matches_one_device(model, tiny.loss, [batch], plan.mesh, plan.specs, strategy=plan.strategy)
    assert any(isinstance(each.cause, RowsTravel) for rank in range(4) for each in program.collectives(rank))
    assert program.estimate().step_seconds == pytest.approx(best.estimate.step_seconds)


def test_a_stage_with_experts_weighs_as_a_dense_one_of_the_chosen_experts_size():
    model = qwen3_moe(2, 128, mlp_only_layers=[0], intermediate_size=8 * 768)
    program = compiled(model, 2, {"pp": 2}, microbatches=2)
    assert program.local_shape("model.layers.0.mlp.down_proj.weight", 0)
    assert program.local_shape("model.layers.1.self_attn.q_proj.weight", 1)
