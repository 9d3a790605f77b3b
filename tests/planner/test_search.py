import copy
import functools
import itertools

import highspy
import pytest
import torch
from torch import nn

import autopar as ap
from autopar.cost.estimate import Estimate
from autopar.passes import driver
from autopar.planner import Trial, search
from autopar.planner.problem import _minimised
from examples.gpt import GPT, next_token_loss
from tests.support import Tensors, assert_matches_one_device, parallelized, randn

pytestmark = pytest.mark.filterwarnings("ignore:nothing is cut")
SLOW = ap.Cluster(single_flops=1e7, double_flops=1e7, memory_bandwidth=1e8)
"""So slow that even a tiny model is worth cutting."""


def blocks(count=4, width=8):
    layer = lambda: nn.Sequential(nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width))  # noqa: E731
    return nn.Sequential(*(layer() for _ in range(count))).double()


def squares(model, x):
    return model(x).square().mean()


def compiled(model, loss, inputs, mesh, specs=None, **strategy):
    options = {"strategy": ap.Strategy(**strategy), "optimizer": torch.optim.AdamW(model.parameters())}
    return parallelized(model, loss, mesh, specs, inputs=inputs, **options)


@pytest.mark.parametrize("rows, hidden, share", [(4096, 64, 1), (8, 16384, 1), (4, 4, 1), (2048, 2048, 0.8)])
def test_a_small_graph_gets_what_trying_every_spec_finds(rows, hidden, share):
    with torch.device("meta"):
        model, x = Tensors(a=torch.empty(512, hidden), b=torch.empty(hidden, 256)), torch.empty(rows, 512)
    run = lambda **options: compiled(model, lambda m, x: ((x @ m.a).relu() @ m.b).sum(), (x,), ap.Mesh(tp=4), **options)  # noqa: E731
    every = itertools.product([(None, None), ("tp", None), (None, "tp")], repeat=3)
    estimates = [run(specs=dict(zip(["a", "b", "batch.0"], specs))).estimate() for specs in every]
    limit = min(estimates, key=lambda each: each.step_seconds).peak_bytes * share
    limit = max(limit, min(each.peak_bytes for each in estimates))
    best = min(each.step_seconds for each in estimates if each.peak_bytes <= limit)
    assert run(auto=True, memory_limit=limit).estimate().step_seconds == pytest.approx(best, rel=1e-3)


def test_the_users_specs_stay_and_later_shapes_keep_the_layouts():
    model, specs = blocks(2), {"0.0.weight": (None, None), "1.2.weight": (ap.ANY, "tp")}
    strategy = ap.Strategy(auto=True, cluster=SLOW)
    batches = [(randn(2, 8),), (randn(5, 8),)]
    program = assert_matches_one_device(model, squares, batches, ap.Mesh(dp=2, tp=2), specs, strategy=strategy)
    assert program.spec("0.0.weight") == (None, None) and program.spec("1.2.weight")[1] == "tp"
    assert "the planner" in program.explain()


@pytest.mark.parametrize(
    "mesh, options",
    [(ap.Mesh(pp=2, tp=2), {"microbatches": 2}), (ap.Mesh(dp=2, tp=2), {"sync": ap.Decentralized()})],
    ids=["pipeline", "sync"],
)
def test_evaluating_first_still_plans_for_training(mesh, options):
    model, x = blocks(2), randn(4, 8)
    expected, specs = squares(model, x), []
    for first in ("evaluate", "compile"):
        program = compiled(model, squares, None, mesh, auto=True, cluster=SLOW, **options)
        getattr(program, first)(x)
        specs.append([program.spec(name) for name, _ in model.named_parameters()])
    assert specs[0] == specs[1] and any("tp" in spec for spec in specs[0])
    torch.testing.assert_close(program.step(x), expected, check_device=False)


def test_a_limit_raises_the_zero_stage_or_says_what_fills_the_memory():
    model, x, mesh = blocks(4, 64), randn(4, 64), ap.Mesh(dp=4)
    whole = {"*.weight": (None, None), "*.bias": (None,)}
    least = compiled(model, squares, (x,), mesh, whole, zero=3).estimate().peak_bytes
    assert "ZeRO stage 3" in compiled(model, squares, (x,), mesh, whole, auto=True, memory_limit=least).explain()
    for options in ({"auto": True}, {"recompute": "auto"}, {}):
        with pytest.raises(ap.PlanError, match=r"(?s)memory_limit, 1 KiB: the least memory found is .*optimizer state"):
            compiled(model, squares, (x,), mesh, memory_limit="1 KiB", **options)


@pytest.mark.parametrize("auto", [False, True])
def test_recompute_drops_the_least_that_fits(auto):
    model, x, mesh = blocks(6), randn(256, 8), ap.Mesh(dp=1)
    peaks = [
        compiled(model, squares, (x,), mesh, recompute=list(map(str, range(count)))).estimate() for count in range(4)
    ]
    for count in (0, 1, 3):
        program = compiled(
            model, squares, (x,), mesh, recompute="auto", auto=auto, memory_limit=peaks[count].peak_bytes
        )
        assert program.estimate().step_seconds == pytest.approx(peaks[count].step_seconds)
    flat = nn.Sequential(*itertools.chain(*model))
    strategy = ap.Strategy(recompute="auto", auto=auto, memory_limit=peaks[2].peak_bytes)
    assert "recompute:" in assert_matches_one_device(flat, squares, [(x,)], mesh, strategy=strategy).graph(0).code


@pytest.mark.parametrize("auto", [False, True])
def test_a_plan_with_symbols_serves_the_sizes_at_which_it_fits(auto):
    model, mesh = blocks(3), ap.Mesh(dp=1)
    limit = compiled(model, squares, (randn(256, 8),), mesh, recompute=["cheap", "0"]).estimate().peak_bytes
    program = compiled(copy.deepcopy(model), squares, None, mesh, recompute="auto", auto=auto, memory_limit=limit)
    seen = []
    for rows in (8, 9, 30, 12, 256, 250, 20):
        x = randn(rows, 8)
        loss, gradients = program.value_and_grad(x)
        expected = torch.autograd.grad(squares(model, x), list(model.parameters()))
        torch.testing.assert_close((loss, *gradients.values()), (squares(model, x), *expected), check_device=False)
        assert program.estimate().peak_bytes <= limit
        seen.append((program.compiles, "recompute:" in program.graph(0).code))
    assert seen == [(1, False), *[(2, False)] * 3, (3, True), (3, True), (3, False)]
    for rows in (4096, 4097):
        with pytest.raises(ap.PlanError, match="no plan fits memory_limit"):
            program.compile(randn(rows, 8))
    before = program.compiles
    for rows in (262, 260):
        assert program.compile(randn(rows, 8)).estimate().peak_bytes <= limit
    assert program.compiles == before + 1


def test_a_shorter_batch_that_takes_more_memory_is_checked_too():
    def padded(model, x):
        return squares(model, torch.cat([x, x.new_zeros(4000 - 100 * x.shape[0], 8)]))

    model, mesh = blocks(1), ap.Mesh(dp=1)
    limit = compiled(model, padded, (randn(30, 8),), mesh).estimate().peak_bytes
    program = compiled(model, padded, (randn(35, 8),), mesh, memory_limit=limit)
    assert program.compile(randn(32, 8)).compile(randn(34, 8)).compiles == 2
    with pytest.raises(ap.PlanError, match="no plan fits memory_limit"):
        program.compile(randn(5, 8))


def test_plans_that_differ_only_in_recompute_are_laid_out_once(monkeypatch):
    model, inputs, runs = blocks(), (randn(256, 8),), []
    plain = compiled(model, squares, inputs, ap.Mesh(dp=2)).estimate()
    counted = lambda graph: runs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(driver, "PASSES", [counted, *driver.PASSES])
    program = compiled(model, squares, inputs, ap.Mesh(dp=2), recompute="auto", memory_limit=plain.peak_bytes - 1)
    assert program.estimate().peak_bytes < plain.peak_bytes
    assert len(runs) == 1


def test_plans_are_ranked_fit_and_compile_to_what_they_promise(monkeypatch):
    monkeypatch.setattr("autopar.planner._NODES_TO_COMPILE", 2000)
    with torch.device("meta"):
        model, ids = GPT(512, 1024, 1, 512), torch.zeros(32, 512, dtype=torch.int64)
    loss = lambda x, y: next_token_loss(model, x, y)  # noqa: E731

    def estimate(mesh, specs, strategy):
        options = {"mesh": mesh, "specs": specs, "strategy": strategy, "inputs": (ids, ids)}
        return ap.parallelize(loss, None, model, optimizer=torch.optim.AdamW(model.parameters()), **options).estimate()

    limit = int(estimate(ap.Mesh(dp=4), None, ap.Strategy()).peak_bytes * 0.5)
    plans = ap.plan(loss, model.parameters(), inputs=(ids, ids), world_size=4, memory_limit=limit)
    seconds = [plan.estimate.step_seconds for plan in plans]
    assert len(plans) > 2 and seconds == sorted(seconds) and all(plan.estimate.peak_bytes <= limit for plan in plans)
    for plan in (plans[0], plans[-1]):
        again = estimate(plan.mesh, plan.specs, plan.strategy)
        assert plan.mesh.size == 4 and again.step_seconds == pytest.approx(plan.estimate.step_seconds)


def test_plan_keeps_marks_and_does_without_microbatches_where_samples_are_coupled():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 16)).double()
    loss, options = lambda x: squares(model, x), {"inputs": (randn(8, 8),), "cluster": SLOW}
    assert {plan.strategy.microbatches for plan in ap.plan(loss, model, world_size=2, **options)} == {1}
    ap.shard_tensor(model[0].weight, ap.Mesh(model=2), ("model", None))
    assert {plan.mesh for plan in ap.plan(loss, model, world_size=2, **options)} == {ap.Mesh(model=2)}
    for words, more in [
        ("not 4 ranks", {"world_size": 4}),
        ("world_size", {"world_size": 0}),
        ("inputs", {"inputs": None}),
    ]:
        with pytest.raises(ap.SpecError, match=words):
            ap.plan(loss, model, **options | more)


def test_a_module_from_outside_the_model_is_recomputed_with_the_layer_that_calls_it():
    model, x, outsider = blocks(3), randn(256, 8), nn.Sigmoid()
    for layer in model:
        layer[1].register_forward_hook(lambda module, args, result: outsider(result))
    named = compiled(model, squares, (x,), ap.Mesh(dp=1), recompute=["cheap", "0", "1"]).estimate()
    assert (
        compiled(model, squares, (x,), ap.Mesh(dp=1), recompute="auto", memory_limit=named.peak_bytes).estimate()
        == named
    )


def test_ranked_plans_are_not_the_same_under_other_names():
    model = blocks(1)
    plans = ap.plan(lambda x: squares(model, x), model, inputs=(randn(64, 8),), world_size=2, cluster=SLOW)
    assert len(plans) == len({plan.estimate for plan in plans}) == 5
    assert not any(plan.specs.get("x", [None])[0] == "tp" for plan in plans)


def test_zero_3_is_tried_where_other_plans_take_far_more_memory_than_forecast():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 12, 3, groups=2), nn.BatchNorm2d(12)
    model, x = nn.Sequential(*layers).double(), randn(6, 3, 8, 8)
    usual = compiled(model, squares, (x,), ap.Mesh(dp=4), zero=3, cluster=SLOW).estimate()
    options = {"world_size": 4, "cluster": SLOW, "memory_limit": usual.peak_bytes}
    best = ap.plan(lambda x: squares(model, x), model, inputs=(x,), **options)[0]
    assert best.estimate.step_seconds <= usual.step_seconds


def test_a_refusal_tells_the_search_what_not_to_ask_again():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).double()
    with pytest.raises(ap.PlanError) as caught:
        compiled(model, squares, (randn(4, 2),), ap.Mesh(pp=8))
    assert caught.value.refused == "stages" and "refused" not in str(caught.value)


@pytest.mark.parametrize("exotic_seconds, ranking", [(0.999, [1, 1.2]), (0.98, [0.98, 1, 1.2])])
def test_the_simpler_plan_wins_a_near_tie(exotic_seconds, ranking):
    def found(seconds, extras):
        return Trial(
            None, Estimate.from_dict({"step_seconds": seconds, "peak_bytes": 1, "comm_bytes": 0}), None, 0, extras
        )

    for plans in itertools.permutations([found(exotic_seconds, 2), found(1, 0), found(1, 1), found(1.2, 0)]):
        ranked = functools.reduce(lambda kept, new: search._ranked([*kept, new]), plans, [])
        assert [each.estimate.step_seconds for each in ranked] == ranking


def test_the_solver_works_beside_the_scripts_own_use_of_highs():
    def own_problem():
        solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        solver.setOptionValue("threads", 2)
        solver.addVar(0, 1)
        solver.run()
        return solver.getModelStatus().name

    try:
        for _ in range(2):
            assert _minimised([([1, 1], [0, 1], 1.5, 9)], 2, 1) == pytest.approx([1, 0.5])
            assert own_problem() == "kOptimal"
    finally:
        highspy.Highs.resetGlobalScheduler(True)
