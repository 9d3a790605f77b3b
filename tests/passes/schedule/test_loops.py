"""Loops within the one over microbatches. A pass asks for one by cutting ops on a further time axis."""

import math

import pytest
from torch import nn

import autopar as ap
from autopar.ir.records import Completed, FactorCut, amend, completed, origin_of
from autopar.ir.traits import is_view
from autopar.layout import Owners
from autopar.passes import driver
from autopar.rules.facts import facts_of
from tests.passes.graphs import after, assert_prints
from tests.support import assert_matches_one_device, parallelized, randn


@pytest.fixture
def in_blocks(monkeypatch):
    """`in_blocks((7, 3))` runs the ops that have a factor of size 7 in 3 trips; more pairs nest further loops."""

    def install(*loops, phases=("forward",), within=""):
        def add_axes(graph):
            graph.inner_trips = tuple(trips for _, trips in loops)
            return graph

        def cut_in_blocks(graph):
            for node in graph.ops():
                is_asked = origin_of(node).phase in phases and origin_of(node).module.startswith(within)
                if node.op != "call_function" or is_view(node) or not is_asked:
                    continue
                facts, choices = facts_of(node), list(completed(node).choices)
                for axis, (size, trips) in enumerate(loops, graph.time_axis + 1):
                    factor = next((name for name, length in facts.sizes.items() if length == size), None)
                    if factor is None or factor in facts.rule.lowered:
                        break
                    choices[axis] = FactorCut(factor, Owners.deal(size, [trips])[0])
                amend(node, Completed, choices=tuple(choices))
            return graph

        passes, at = driver.PASSES, driver.PASSES.index(driver.partition_ops)
        passes = [add_axes, *passes[:at], cut_in_blocks, *passes[at:]]
        monkeypatch.setattr(driver, "PASSES", passes)
        monkeypatch.setattr("tests.passes.graphs.PASSES", passes)

    return install


def test_a_loop_nests_in_the_microbatches(in_blocks):
    in_blocks((7, 3))
    strategy = ap.Strategy(microbatches=2)
    graph = after(
        "check_plan",
        lambda x, w: (x @ w).exp().sum(),
        ap.Mesh(dp=1),
        trained=["w"],
        strategy=strategy,
        x="4, 5",
        w="5, 7",
    )
    assert_prints(
        graph,
        """
        full = full([], 1, dtype=torch.float32, device=cpu) : []
        loop = loop(2)
            reshard_6 = slice@<microbatch>(x) : [4@<microbatch>, 5] in forward
            loop_1 = loop(3) in forward
                reshard_1 = slice@<loop 1>(w) : [5, 7@<loop 1>] in forward
                mm = mm(reshard_6, reshard_1) : [4@<microbatch>, 7@<loop 1>] in forward
                exp = exp(mm) : [4@<microbatch>, 7@<loop 1>] in forward
                accumulate = accumulate(exp) : [4@<microbatch>, 7@<loop 1>] in forward
                sum_1 = sum(exp) : [] sum@<microbatch> sum@<loop 1> in forward
                accumulate_1 = accumulate(sum_1) : [] sum@<microbatch> sum@<loop 1> in forward
            total = total(accumulate) : [4@<microbatch>, 7] in forward
            total_1 = total(accumulate_1) : [] sum@<microbatch> in forward
            accumulate_2 = accumulate(total_1) : [] sum@<microbatch> in forward
            total_2 = total(accumulate_2) : [] in the last forward
            reshard = slice@<microbatch>(x) : [4@<microbatch>, 5] in backward
            expand = expand(full, [4, 7]) : [4@<microbatch>, 7] in backward
            mul = mul(expand, total) : [4@<microbatch>, 7] in backward
            t = t(reshard) : [5, 4@<microbatch>] in backward
            mm_1 = mm(t, mul) : [5, 7] sum@<microbatch> in backward
            accumulate_3 = accumulate(mm_1) : [5, 7] sum@<microbatch> in backward
            total_3 = total(accumulate_3) : [5, 7] in the last backward
        mark = mark(total_2) : [] in after
        like = like(total_3, w) : [5, 7] in after
        """,
    )


def blocks():
    layers = [nn.Sequential(nn.Linear(4, 7, bias=False), nn.Tanh(), nn.Linear(7, 4, bias=False)) for _ in range(2)]
    return nn.Sequential(nn.Linear(5, 4), *layers).double()


def loss(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize(
    ("mesh", "specs", "options"),
    [
        (ap.Mesh(dp=1), {}, {}),
        (ap.Mesh(dp=2), {}, {"microbatches": 3, "zero": 3}),
        (ap.Mesh(dp=2, tp=2), {"*.0.weight": ("tp", None)}, {"microbatches": 2}),
        (ap.Mesh(pp=2), {}, {"microbatches": 3, "schedule": "zero_bubble"}),
        (ap.Mesh(dp=2), {}, {"microbatches": 2, "recompute": ["2"]}),
    ],
)
@pytest.mark.parametrize("loops", [[(7, 3)], [(11, 2), (7, 3)]])
def test_inner_loops_match_one_device(in_blocks, loops, mesh, specs, options):
    in_blocks(*loops, within="1." if "pp" in mesh.names else "")  # A body is on one stage.
    program = assert_matches_one_device(blocks(), loss, [(randn(11, 5),)], mesh, specs, strategy=ap.Strategy(**options))
    bodies = [name for name, _ in program.graph(0).named_modules() if "loop" in name]
    assert max(name.rpartition(".")[2].count("loop") for name in bodies) == len(loops)
    assert math.isfinite(program.estimate().step_seconds)


def test_a_loop_lowers_the_predicted_peak(in_blocks):
    def peak():
        model = nn.Sequential(nn.Linear(4, 4096, bias=False), nn.Tanh(), nn.Linear(4096, 4, bias=False)).double()
        program = parallelized(model.requires_grad_(False), loss, ap.Mesh(dp=1), inputs=(randn(512, 4),))
        return program.estimate().peak_bytes

    whole = peak()
    in_blocks((4096, 8))
    assert peak() < whole / 4


def test_a_body_cannot_need_its_own_total(in_blocks):
    in_blocks((7, 3), phases=("forward", "backward"))
    with pytest.raises(AssertionError, match="one of its own totals"):
        parallelized(blocks(), loss, ap.Mesh(dp=1), inputs=(randn(11, 5),))
