"""ZeRO within groups of data ranks, which are replicas of each other."""

import copy

import pytest
import sympy
import torch

import autopar as ap
from autopar.ir.text import as_text
from autopar.runtime.transports.memory import MemoryTransport
from tests.passes.graphs import after
from tests.passes.memory.test_zero import STAGES, layers, squared
from tests.support import Tensors, assert_matches_one_device, calls, parallelized, randn, sgd

ROWS = {"0.0.weight": ("tp", None)}


def test_a_gradient_is_scattered_within_its_group_and_then_summed_across():
    strategy = ap.Strategy(zero=3, zero_group=2)
    graph = after(
        "insert_reshards", lambda x, w: (x * w).sum(), ap.Mesh(dp=4), trained=["w"], strategy=strategy, x="8, 6", w="6"
    )
    steps = [line.split(" = ")[1] for line in as_text(graph).splitlines() if "@dp[" in line and "reshard" in line[:7]]
    assert steps == [
        "all_gather@dp[within 2](w) : [6]",
        "reduce_scatter@dp[within 2](reshape) : [6@dp[within 2]] sum@dp[across 2]",
        "all_reduce@dp[across 2](reshard_2) : [6@dp[within 2]]",
    ]


@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.parametrize(
    ("mesh", "specs", "strategy"),
    [
        (ap.Mesh(dp=6), None, {"zero_group": 3, "bucket_bytes": 256}),
        (ap.Mesh([[7, 0, 5, 2], [1, 6, 3, 4]], names=("tp", "dp")), ROWS, {"zero_group": 2, "recompute": "*"}),
        (ap.Mesh(dp=4), None, {"zero_group": 2, "microbatches": 2, "bucket_bytes": 256}),
        (ap.Mesh(pp=2, dp=4), None, {"zero_group": 2, "microbatches": 2, "bucket_bytes": 256}),
    ],
    ids=["dp", "tp", "microbatches", "pp"],
)
def test_groups_match_one_device(zero, mesh, specs, strategy):
    options = {"strategy": ap.Strategy(zero=zero, **strategy), "clip_norm": 0.05}
    program = assert_matches_one_device(layers(3), squared, [(randn(9, 7),)] * 2, mesh, specs, **options)
    reasons = {(each.kind, each.reason.split()[0]) for each in program.collectives(0) if each.axes == ("dp",)}
    assert {("reduce_scatter", "within"), ("all_reduce", "across"), ("all_gather", "within")} <= reasons


@pytest.mark.parametrize("zero", [1, 3])
@pytest.mark.parametrize("optimizer", [sgd, torch.optim.Adafactor])
def test_weights_that_are_tied_cut_like_the_rows_or_needed_whole(zero, optimizer):
    def loss(model, x):
        return ((x * model.rows.detach() + model.rows) @ model.tied).tanh().matmul(model.tied.t()).sum() * model.scale

    model = Tensors(rows=randn(5, 3), tied=randn(3, 4), scale=randn())
    options = {"strategy": ap.Strategy(zero=zero, zero_group=2), "clip_norm": 0.5, "optimizer": optimizer}
    assert_matches_one_device(model, loss, [(randn(5, 3),)] * 2, ap.Mesh(dp=4), {"rows": (None, None)}, **options)


def planned(dp, group, zero=3, **strategy):
    model = layers(6, 16)
    strategy = ap.Strategy(zero=zero, zero_group=group, bucket_bytes=17 * 16 * 8, **strategy)
    options = {"strategy": strategy, "optimizer": torch.optim.AdamW(model.parameters()), "inputs": (randn(48, 16),)}
    return parallelized(model, squared, ap.Mesh(dp=dp), **options)


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("zero", STAGES)
def test_gathers_stay_in_the_group_and_only_a_shard_crosses_once(zero, microbatches, monkeypatch):
    seen = []
    for kind in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all"):
        real = getattr(MemoryTransport, kind)

        def spy(self, group, tensor, *rest, kind=kind, real=real):
            seen.extend([(kind, group, tensor.numel())] * (self._rank == 5))
            return real(self, group, tensor, *rest)

        monkeypatch.setattr(MemoryTransport, kind, spy)
    program = planned(8, 4, zero, microbatches=microbatches)
    program.step(randn(48, 16))
    assert {group for kind, group, _ in seen if kind != "all_reduce"} == {(4, 5, 6, 7)}
    assert [size for _, group, size in seen if len(group) == 8] == [1], "the loss"
    shard = 6 * 17 * 16 // 4
    assert shard <= sum(size for _, group, size in seen if group == (1, 5)) <= shard + 6 * 16
    assert program.local_shape("0.0.weight", 5) == ((4, 16) if zero == 3 else (16, 16))


def test_sums_across_groups_run_beside_backward():
    names = calls(planned(4, 2).graph(0).graph.nodes)
    first = names.index("all_reduce", names.index("reduce_scatter_many"))
    assert names[first:].count("mm") >= 4


def test_the_ends_are_plain_data_parallelism_and_plain_zero():
    assert planned(4, 4).graph(1).code == planned(4, None).graph(1).code
    assert {each.kind for each in planned(4, 1).collectives(0)} == {"all_reduce"}
    with pytest.raises(ap.PlanError, match="one of 1, 2, 4"):
        planned(4, 3)


def test_the_estimate_and_its_formulas_know_the_groups():
    cluster = ap.Cluster(devices_per_host=4)
    small, large, plain = (planned(dp, group, cluster=cluster).estimate() for dp, group in [(8, 4), (24, 4), (8, 8)])
    assert small.memory["optimizer state"] == large.memory["optimizer state"] == 2 * plain.memory["optimizer state"]
    at = {sympy.Symbol("dp"): 24}
    assert small.memory_formulas["weights"].subs(at) == large.memory["weights"]
    assert small.comm_formula.subs(at) == pytest.approx(large.comm_bytes, abs=1)
    assert small.between_hosts_seconds < plain.between_hosts_seconds


def test_a_checkpoint_moves_between_group_sizes_and_meshes(tmp_path):
    plain, x = layers(2), randn(9, 7)
    reference = torch.optim.AdamW(plain.parameters(), 0.1)
    start, ways = (
        copy.deepcopy(plain),
        [(3, {"dp": 4}, 2), (1, {"dp": 6}, 3), (2, {"dp": 2, "tp": 2}, None), (3, {"dp": 6}, 2)],
    )
    for index, (zero, sizes, group) in enumerate(ways):
        model = copy.deepcopy(start)
        options = {"optimizer": torch.optim.AdamW(model.parameters(), 0.1), "inputs": (x,)}
        strategy, specs = ap.Strategy(zero=zero, zero_group=group), ROWS if "tp" in sizes else None
        program = parallelized(model, squared, ap.Mesh(**sizes), specs, strategy=strategy, **options)
        if index:
            program.load(tmp_path / "saved")
        program.step(x)
        program.save(tmp_path / "saved")
        reference.zero_grad()
        squared(plain, x).backward()
        reference.step()
        torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()))
    torch.testing.assert_close(program.optimizer_state_dict()["state"], reference.state_dict()["state"])


def test_an_overflow_in_one_group_skips_the_step_in_all():
    model, x = layers(2).float(), torch.randn(8, 7)
    options = {"optimizer": sgd(model.parameters()), "strategy": ap.Strategy(zero=3, zero_group=2), "precision": "fp16"}
    program = parallelized(model, lambda m, x, w: (m(x).float() * w).mean(), ap.Mesh(dp=4), **options)
    program.step(x, weights := torch.ones(8, 1))
    before = program.state_dict()
    weights[-1] = 1e6
    program.step(x, weights)
    assert program.loss_scale == 2**15
    torch.testing.assert_close(program.state_dict(), before, rtol=0, atol=0)


def test_verify_evaluate_and_a_program_that_borrows_the_weights():
    teacher, student, x = layers(2), layers(1), randn(8, 7)
    expected = squared(teacher, x), (student(x) - teacher(x)).square().mean()
    strategy = ap.Strategy(zero=3, zero_group=2, microbatches=2)
    program = parallelized(teacher, squared, ap.Mesh(dp=4), strategy=strategy)
    assert program.verify(x)
    borrower = parallelized(student, lambda m, x: (m(x) - teacher(x)).square().mean(), ap.Mesh(dp=4))
    torch.testing.assert_close((program.evaluate(x), borrower.evaluate(x)), expected)


def train_in_groups(backend=None):
    torch.manual_seed(0)
    model, batches, found = layers(2, 8).append(torch.nn.Linear(8, 3)).float(), torch.randn(2, 9, 8), []
    for zero in (1, 3):
        own, strategy = copy.deepcopy(model), ap.Strategy(zero=zero, zero_group=2, bucket_bytes=512)
        options = {"optimizer": sgd(own.parameters()), "precision": "bf16", "clip_norm": 0.1, "backend": backend}
        program = parallelized(
            own, lambda m, x: m(x).float().square().mean(), ap.Mesh(dp=4), strategy=strategy, **options
        )
        found.append(([program.step(x) for x in batches], program.state_dict()))
    return found


def train_on_both_backends():
    return [train_in_groups(backend) for backend in ("shm", "gloo")]


@pytest.mark.long
def test_launched_ranks_match_one_process():
    torch.testing.assert_close(ap.launch(train_on_both_backends, 4), [[train_in_groups()] * 2] * 4)
