"""Absurd sizes are refused before any work, huge values are quoted in part, and any word is a name."""

import json

import pytest
import torch
from torch import nn

import autopar as ap
from autopar import limits
from autopar.layout.mesh import with_time
from tests.support import assert_matches_one_device, parallelized, randn


def plan_for(world_size):
    model = nn.Linear(2, 2)
    return ap.plan(lambda x: model(x).sum(), model, inputs=(torch.ones(2, 2),), world_size=world_size)


def step_on(mesh):
    parallelized(nn.Linear(2, 2), lambda m, x: m(x).sum(), mesh).value_and_grad(torch.ones(mesh.size, 2))


TOO_LARGE = {
    "ranks": (lambda: ap.Mesh(dp=2**10, tp=2**10 + 1), "1,049,600, but autopar takes at most 1,048,576 ranks"),
    "ranks beside -1": (lambda: ap.Mesh(dp=-1, tp=10**5000), "1,048,576 ranks"),
    "placed ranks": (lambda: ap.Mesh([range(10**10)], names=("dp", "tp")), "1,048,576 ranks"),
    "planned ranks": (lambda: plan_for(10**9), "world_size is 1,000,000,000"),
    "ranks in one process": (lambda: step_on(ap.Mesh(dp=4097)), "4,096 ranks in one process"),
    "processes": (lambda: ap.launch(print, 10**6), "1,024 devices a host"),
    "devices": (lambda: ap.Cluster(devices_per_host=1e9), "devices_per_host is 1,000,000,000"),
    "axes": (lambda: ap.Mesh(**{f"axis{number}": 1 for number in range(17)}), "16 axes"),
    "microbatches": (lambda: ap.Strategy(microbatches=10**9), "16,384 microbatches"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_past_a_limit_is_an_error_that_states_it(case):
    make, words = TOO_LARGE[case]
    with pytest.raises(ap.SpecError, match=words):
        make()


@pytest.mark.parametrize("method", ["step", "value_and_grad", "evaluate", "verify"])
def test_too_many_ranks_for_one_process_are_refused_before_tracing(method):
    program = ap.parallelize(lambda x: pytest.fail("it was traced"), None, nn.Linear(2, 2), mesh=ap.Mesh(dp=2**20))
    with pytest.raises(ap.SpecError, match="4,096 ranks in one process"):
        getattr(program, method)(torch.ones(2, 2))


def test_microbatches_do_not_count_as_an_axis_or_as_ranks():
    mesh = ap.Mesh(dp=2**20, **{f"axis{number}": 1 for number in range(15)})
    assert with_time(mesh, 4).shape == (*mesh.shape, 4)


@pytest.mark.parametrize("kind", [ap.Plan, ap.Cluster])
def test_a_huge_file_is_refused_unparsed(kind, tmp_path):
    with open(tmp_path / "weights.bin", "wb") as file:
        file.truncate(limits.JSON_BYTES + 1)
    with pytest.raises(ap.SpecError, match="larger than 64 MiB"):
        kind.load(tmp_path / "weights.bin")


@pytest.mark.parametrize("huge", ["x" * 10**6, "x\n" * 10**5], ids=["long", "many lines"])
def test_a_message_keeps_both_ends_of_a_huge_value(huge, tmp_path):
    for fields, words in [
        ({"strategy": {"schedule": huge}}, "schedule is"),
        ({"strategy": {"cluster": {huge: 1}}}, "unknown field"),
        ({"specs": {"w": [huge]}}, "which this mesh lacks"),
    ]:
        (tmp_path / "plan.json").write_text(json.dumps({"version": 2, "mesh": {"dp": 2}, **fields}))
        with pytest.raises(ap.SpecError, match=words) as caught:
            ap.Plan.load(tmp_path / "plan.json")
        assert len(text := str(caught.value)) < 1500 and text.count("\n") < 20 and "plan.json" in text


def test_a_peers_traceback_keeps_its_lines():
    traceback = "\n".join(f"frame {number}" for number in range(200))
    assert str(ap.RankError(traceback)) == traceback


def test_auto_stands_alone_in_recompute():
    with pytest.raises(ap.SpecError, match=r'"auto" cannot be in a list(.|\n)*recompute="auto"'):
        ap.Strategy(recompute=["auto", "cheap"])


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [(ap.Mesh(dp=2), ap.Strategy(microbatches=2)), (ap.Mesh(dp=1), ap.Strategy(sync=ap.Decentralized()))],
    ids=["microbatches", "replicas"],
)
def test_any_word_is_a_name(mesh, strategy):
    words = ["None", "True", "class", "lambda", "yield", "print", "torch", "self", "comm", "inf", "wait", "ring"]
    words += ["step_number", "bucket_0", "CUT__0", "__debug__", "a b", "a_b", "0", "größe", "重", "量"]
    words += ["K", "\N{KELVIN SIGN}", "a\nb", '"""\\', "x", "key"]

    def loss(model, x):
        return sum((x * weight).square().mean() for weight in model.parameters())

    model = nn.Module()
    for word in words:
        model.register_parameter(word, nn.Parameter(randn(2)))
    program = assert_matches_one_device(model, loss, [(randn(4, 2),)], mesh, strategy=strategy)
    compile(program.graph(0).code, "<rank 0>", "exec")
