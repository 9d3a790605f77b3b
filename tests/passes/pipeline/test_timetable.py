import itertools
import re

import pytest
import torch
from torch import nn

import autopar as ap
from autopar.ir.timetable import Action, LoopEvent, Piece, Timetable
from autopar.passes.check import check_timetable
from autopar.passes.pipeline.timetable import TABLES, timetable
from autopar.report.pipeline import bubble
from tests.support import calls, parallelized, sgd


def played(schedule, ranks, rounds, count, skips=False):
    """Stages of equal work: 1 for forward, 1 for the input's gradient and 1 for the weights'."""
    stages, apart = range(ranks * rounds), schedule == "zero_bubble"
    parts = {"forward": 1, "backward": 2 - apart} | ({"weights": 1} if apart else {})
    loads = {Piece(part, stage): load for part, load in parts.items() for stage in stages}
    messages = {}
    for part, (low, high) in itertools.product(["forward", "backward"], itertools.combinations(stages, 2)):
        if (high - low) % ranks and (skips or high == low + 1):
            source, target = (low, high) if part == "forward" else (high, low)
            messages.setdefault(Piece(part, source), []).append(Piece(part, target))
    return timetable([TABLES[schedule](rank, ranks, rounds, count) for rank in range(ranks)], loads, messages)


@pytest.mark.parametrize("schedule", TABLES)
def test_no_table_deadlocks(schedule):
    for ranks, rounds, count in itertools.product([2, 3, 4], [1, 2, 3], [1, 2, 5, 8]):
        table = played(schedule, ranks, rounds, count, skips=True)
        check_timetable(table)
        assert len(table.spans) == ranks * rounds * count * (2 + (schedule == "zero_bubble"))


def test_two_ranks_that_send_first_are_caught():
    ahead, back = Action(Piece("forward", 0), 1), Action(Piece("backward", 1), 0)
    one, other = (ahead, Piece("forward", 1)), (back, Piece("backward", 0))
    events = [
        [LoopEvent("send", *one), LoopEvent("recv", *other)],
        [LoopEvent("send", *other), LoopEvent("recv", *one)],
    ]
    with pytest.raises(AssertionError, match="wait for each other"):
        check_timetable(Timetable(events, {}))


@pytest.mark.parametrize(
    "schedule, rounds, idle", [("gpipe", 1, 9), ("1f1b", 1, 9), ("interleaved", 2, 4.5), ("zero_bubble", 1, 3)]
)
def test_bubbles_are_the_known_ones(schedule, rounds, idle):
    assert bubble(played(schedule, 4, rounds, 8)) == pytest.approx(idle / (24 + idle))


def program_of(ranks, dp=1, **strategy):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(4)))
        options = {"inputs": (torch.zeros(64, 8),), "optimizer": sgd(model.parameters())}
    mesh = ap.Mesh(pp=ranks, dp=dp)
    return parallelized(model, lambda m, x: m(x).square().mean(), mesh, strategy=ap.Strategy(**strategy), **options)


def called(program, rank):
    return [node.target for node in program.graph(rank).graph.nodes if node.op == "call_module"]


def test_1f1b_holds_few_microbatches_and_shares_their_code():
    few, many = program_of(4, microbatches=2), program_of(4, microbatches=32)
    for rank in range(4):
        held = itertools.accumulate(1 if name.startswith("forward") else -1 for name in called(many, rank))
        assert max(held) == 4 - rank
        assert set(called(many, rank)) == set(called(few, rank))


def test_a_microbatch_whose_backward_follows_at_once_is_not_recomputed():
    def recomputes(program, rank):
        module = program.graph(rank)
        return ["recompute" in getattr(module, name).code for name in called(program, rank) if "backward" in name]

    alternating = program_of(2, microbatches=3, recompute="?")
    assert (recomputes(alternating, 0), recomputes(alternating, 1)) == ([True] * 3, [False] * 3)
    assert recomputes(program_of(2, microbatches=3, recompute="?", schedule="gpipe"), 0) == [False, True, True]
    assert recomputes(program_of(1, microbatches=3, recompute="?"), 0) == [True] * 3


def test_zero_bubble_takes_the_weights_gradients_apart():
    module = program_of(2, microbatches=4, schedule="zero_bubble").graph(1)
    later = calls(module.weights_1.graph.nodes)
    assert "accumulate" not in module.backward_1.code
    assert later.count("accumulate") == later.count("accumulate_product") == 4


def test_scatters_start_within_the_last_backward_and_are_awaited_after_it():
    module = program_of(2, dp=2, microbatches=4, zero=1, bucket_bytes=300).graph(0)
    assert "reduce_scatter" not in module.backward_0.code
    last = calls(module.backward_0_last.graph.nodes)
    assert last.count("reduce_scatter_many") == 4 and "wait" not in last
    assert "mm" in last[last.index("reduce_scatter_many") :]


def test_explain_draws_the_schedule():
    text = program_of(2, microbatches=3).explain()
    assert re.search(r"bubble is 2\d%", text) and re.search(r"1 on pp=1 +5\d\.\d% +1.12 KiB +1 +2.0 to 3.2", text)
    assert re.search(r"pp=0 +F0-+F1-+\.+B0-+F2-+\.*B1-+\.+B2-+", text), text
