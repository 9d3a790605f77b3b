import copy
import itertools
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import autopar as ap
from autopar.ir.strategy import SCHEDULES
from autopar.ir.timetable import BETWEEN, Timetable
from autopar.passes.check import check_timetable
from autopar.planner import space
from autopar.planner.sweep import swept_share
from tests.support import EXACT, assert_matches_one_device, never_giving_up_symbols, parallelized, randn, sgd

ONE, DP, PP = ap.Mesh(dp=1), ap.Mesh(dp=2), ap.Mesh(pp=2)


class Net(nn.Module):
    def __init__(self, width=6, layers=2):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.routers = nn.ModuleList(nn.Linear(width, 3, bias=False) for _ in range(layers))
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("seen", torch.zeros(3))
        self.double()

    def forward(self, x, scores=None):
        for layer, router in zip(self.layers, self.routers):
            gates = router(x).softmax(-1)
            x = x + layer(x).tanh() * gates.amax(-1, keepdim=True)
            if scores is not None:
                scores.append(gates.flatten(0, -2))
        return x


def balance(model, gates):
    counts = gates.argmax(-1).bincount(minlength=3).double()
    model.seen += counts
    return (counts / gates.shape[0] * gates.mean(0)).sum()


def switch(model, x):
    out = model(x, scores := [])
    return out.square().mean() + sum(balance(model, gates) for gates in scores)


def joined(model, x):
    return model(x, scores := []).square().mean() + balance(model, torch.cat(scores))


def info_nce(model, x):
    a, b = (F.normalize(model(view)[:, 0], dim=-1) for view in (x, x.cos()))
    logits, labels = model.temperature.exp() * a @ b.T, torch.arange(x.shape[0])
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels), logits.argmax(1)


def dice(model, x):
    p, t = model(x).sigmoid(), (x > 0).double()
    return 1 - (2 * (p * t).sum((0, 1)) / (p.sum((0, 1)) + t.sum((0, 1)))).mean()


def scaled_midway(model, x):
    h = model.layers[0](x)
    return model(h / h.detach().abs().amax()).square().mean()


STEPS = {
    "switch": switch,
    "joined": joined,
    "info_nce": info_nce,
    "dice": dice,
    "scaled midway": scaled_midway,
    "root of a mean": lambda m, x: m(x).square().mean().sqrt(),
    "last batch norm": lambda m, x: F.batch_norm(m(x)[:, 1], None, None, training=True).exp().sum(),
    "neighbours": lambda m, x: ((y := m(x))[1:] * y[:-1]).sum(),
    "softmax over samples": lambda m, x: ((y := m(x).mean(1)).softmax(0) * y.sin()).sum(),
}


def check(loss, mesh, specs=None, layers=2, **strategy):
    strategy = ap.Strategy(**{"microbatches": 3} | strategy)
    return assert_matches_one_device(Net(layers=layers), loss, [(randn(7, 4, 6),)], mesh, specs, strategy=strategy)


def planned(loss, mesh, x, model=None, **strategy):
    return parallelized(model or Net(x.shape[-1]), loss, mesh, strategy=ap.Strategy(**strategy), inputs=(x,))


def pieces(program, rank=0):
    """Each action's first letter."""
    return "".join(node.target[0] for node in program.graph(rank).graph.nodes if node.op == "call_module")


@pytest.mark.parametrize(
    "name, mesh, strategy, order",
    [
        ("switch", PP, {"schedule": "gpipe", "recompute": "cheap"}, "sssbbb"),
        ("switch", PP, {"schedule": "interleaved"}, "ssssssfffffbbfbbbb"),
        ("joined", PP, {"schedule": "zero_bubble"}, "sssffbfbb"),
        ("info_nce", ap.Mesh(pp=2, dp=2), {"zero": 3}, "sssffbfbb"),
        ("dice", DP, {"zero": 2}, "sssfbfbfb"),
        ("scaled midway", PP, {"schedule": "gpipe"}, "sssfffbbb"),
    ],
)
def test_all_forwards_run_first_and_state_changes_once(name, mesh, strategy, order):
    assert pieces(check(STEPS[name], mesh, **strategy)) == order


@pytest.mark.long
@pytest.mark.parametrize("mesh", [ONE, DP, PP, ap.Mesh(pp=2, dp=2, tp=2)], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_every_strategy(name, mesh):
    specs = {"layers.*.weight": ("tp", None)} if "tp" in mesh.names else None
    zeros = itertools.cycle([3, 0, 2, 1, 3] if "dp" in mesh.names and mesh.size > 1 else [0])
    for schedule, again in itertools.product(SCHEDULES if "pp" in mesh.names else ["1f1b"], [0, 1]):
        loss = ap.recompute(STEPS[name]) if again and schedule != "interleaved" else STEPS[name]
        options = {"recompute": "cheap"} if again and schedule != "gpipe" else {}
        assert pieces(check(loss, mesh, specs, 4, schedule=schedule, zero=next(zeros), **options))[0] == "s"


def test_a_z_loss_and_a_count_that_only_moves_a_buffer_need_no_sweep():
    def loss(model, x):
        out = model(x, scores := [])
        return out.logsumexp(-1).square().mean(), balance(model, scores[0])

    program = check(loss, ONE)
    assert pieces(program) == "fbfbfb" and "sweep" not in program.explain()


def test_the_sweep_stops_at_the_total_and_a_recomputed_loss_makes_it_once():
    code = planned(ap.recompute(scaled_midway), ONE, randn(6, 4, 6), microbatches=2).graph(0).sweep_0.code
    assert code.count("addmm") == 1 and "routers" not in code


def test_dropout_draws_the_same_in_both_forwards():
    def gradients(mesh, microbatches):
        torch.manual_seed(0)
        x, loss = randn(6, 4, 6), lambda m, x: F.dropout(m(F.dropout(x))).square().mean().sqrt()
        return planned(loss, mesh, x, microbatches=microbatches).value_and_grad(x)

    torch.testing.assert_close(gradients(PP, 2), gradients(ONE, 1), **EXACT)


def test_the_loop_holds_the_embeddings_gradients_and_not_the_scores():
    graph = planned(info_nce, ONE, randn(40, 4, 6), microbatches=2).graph(0).graph
    held = [value for node in graph.nodes if node.name.startswith("for_") for value in node.args[0]]
    assert max(value.meta["val"].numel() for value in held if value.op != "placeholder") == 40 * 6


@pytest.mark.parametrize("mesh", [DP, pytest.param(PP, marks=pytest.mark.long)], ids=str)
@pytest.mark.parametrize("schedule", ["gpipe", pytest.param("zero_bubble", marks=pytest.mark.long)])
def test_a_head_in_blocks_before_and_after_the_total(mesh, schedule):
    def loss(model, x, labels):
        logits = model(x)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + logits.softmax(-1).sum((0, 1)).square().mean()

    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 40)).double()
    batch, strategy = (
        (randn(8, 6, 3), torch.randint(40, (8, 6))),
        ap.Strategy(microbatches=2, logit_block=4, schedule=schedule),
    )
    text = assert_matches_one_device(model, loss, [batch], mesh, strategy=strategy).explain()
    assert "blocks of about" in text and "a sweep" in text and "also exist whole" not in text


@pytest.mark.parametrize("name", ["dice", pytest.param("info_nce", marks=pytest.mark.long)])
def test_one_plan_serves_all_lengths(name):
    plain = Net(layers=1)
    program = parallelized(copy.deepcopy(plain), STEPS[name], DP, strategy=ap.Strategy(microbatches=2))
    with never_giving_up_symbols():
        for length in (4, 5, 9, 3):
            x = randn(8, length, 6)
            loss = STEPS[name](plain, x)
            (expected,) = torch.autograd.grad(loss if name == "dice" else loss[0], plain.layers[0].weight)
            torch.testing.assert_close(program.value_and_grad(x)[1]["layers.0.weight"], expected, **EXACT)
    assert program.compiles == 2


def test_the_ordinary_loop_gives_the_gradient_of_the_batch_too():
    plain, x = Net(), randn(6, 4, 6)
    program = parallelized(model := copy.deepcopy(plain), dice, PP, strategy=ap.Strategy(microbatches=2))
    given = [x.clone().requires_grad_() for _ in range(2)]
    (3 * dice(plain, given[0])).backward()
    (3 * program(given[1])).backward()
    torch.testing.assert_close(given[1].grad, given[0].grad, **EXACT)
    torch.testing.assert_close(model.layers[1].weight.grad.clone(), plain.layers[1].weight.grad, **EXACT)


def test_explain_says_why_and_what_it_costs():
    def text(**strategy):
        return " ".join(planned(switch, PP, randn(8, 4, 64), Net(64, 4), microbatches=4, **strategy).explain().split())

    assert re.search(r"S0-.*S sweep.*a total over the batch \(test_sweep.py:\d+\).*96 B.*adds 2\d% to", text())
    assert "Nothing is computed twice" in text(schedule="gpipe")


def test_memory_shrinks_with_the_microbatches_and_time_grows_by_a_forward():
    model, x = Net(256, 2), randn(64, 64, 256)
    whole, few, many = (planned(dice, ONE, x, model, microbatches=count).estimate() for count in (1, 2, 8))
    plain = planned(lambda m, x: m(x).sigmoid().sum(), ONE, x, model, microbatches=2).estimate()
    assert many.peak_bytes < 0.6 * few.peak_bytes and few.peak_bytes < 0.8 * whole.peak_bytes
    assert 1.25 < few.compute_seconds / plain.compute_seconds < 1.7


def test_a_rank_that_skips_the_totals_or_runs_backward_before_them_is_caught():
    table = planned(dice, PP, randn(4, 4, 6), microbatches=2)._plan("the test").graph.timetable
    first, second = table.events
    without = [event for event in second if event != BETWEEN]
    for wrong, words in [(without, "not all ranks"), ([*without, BETWEEN], "wait for each other")]:
        with pytest.raises(AssertionError, match=words):
            check_timetable(Timetable([first, wrong], table.spans))


@pytest.mark.parametrize(
    "loss, share", [(dice, 1), (info_nce, 1), (scaled_midway, 0.33), (lambda m, x: m(x).square().mean(), 0)]
)
def test_the_planner_foresees_the_sweep(loss, share, monkeypatch):
    seen = []
    monkeypatch.setattr(space, "swept_share", lambda *args: seen.append(swept_share(*args)) or seen[-1])
    planned(loss, ONE, randn(8, 16, 64), auto=True)
    assert seen[0] == pytest.approx(share, abs=0.05)


class Balanced(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.net, self.loss = Net(), loss

    def forward(self, x):
        return self.loss(self.net, x)[0] if self.loss is info_nce else self.loss(self.net, x)


class Retriever(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries, self.passages = Net(), Net()

    def forward(self, queries, passages):
        return (self.queries(queries)[:, 0] @ self.passages(passages)[:, 0].T).logsumexp(1).mean()


def on_real_ranks():
    for loss, zero in [(switch, 0), (info_nce, 3), (info_nce, 1)]:
        torch.manual_seed(0)
        plain = Balanced(loss)
        model = ap.wrap(copy.deepcopy(plain), mesh=DP, strategy=ap.Strategy(microbatches=2, zero=zero))
        ddp = DistributedDataParallel(plain, find_unused_parameters=True)
        optimizers = [sgd(each.parameters()) for each in (plain, model)]
        for rows in [(4, 12), (9, 4)][ap.rank()]:
            x = randn(rows, 4, 6) + ap.rank()
            for call, optimizer in zip((ddp, model), optimizers):
                call(x).backward()
                optimizer.step()
                optimizer.zero_grad()
        dist.broadcast(plain.net.seen, 0)
        torch.testing.assert_close(ap.program_of(model).state_dict(), plain.state_dict())
    model = ap.wrap(Retriever(), mesh=DP, strategy=ap.Strategy(microbatches=2, bucket_bytes=64))
    model(randn(8, 4, 6), randn((24, 3)[ap.rank()], 4, 6)).backward()  # Both must cut their passages alike.
    for schedule in SCHEDULES:
        torch.manual_seed(0)
        check(switch, PP, layers=4, schedule=schedule)
    torch.backends.mkldnn.enabled = False  # Its scratch space is no part of the prediction.
    return [peaks(loss, count) for loss in (switch, info_nce) for count in (2, 8)]


def peaks(loss, microbatches):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model, x = Net(32, 4), randn(32, 64, 32)
        options = {"strategy": ap.Strategy(microbatches=microbatches), "optimizer": sgd(model.parameters())}
        program = parallelized(model, loss, PP, **options)
        for _ in range(2):
            program.step(x)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = (event.nbytes() for event in events if event.name() == "[memory]")
    return program.estimate().peak_bytes, max(itertools.accumulate(sizes))


@pytest.mark.long
def test_real_ranks_match_one_device_or_ddp_within_the_predicted_memory():
    for by_rank in zip(*ap.launch(on_real_ranks, 2)):
        predicted, measured = map(max, zip(*by_rank))
        assert predicted == pytest.approx(measured, rel=0.05)
