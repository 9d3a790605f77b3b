"""Exported folders train as their programs do, on 4 processes that cannot import autopar. One job runs them all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import autopar as ap
from autopar.runtime.control.job import loopback_interface
from tests.models.families import FLOAT32_INSIDE, GPT2_SPECS, LLAMA_SPECS, gpt2, llama, text_batch, text_loss
from tests.passes.experts import mixture
from tests.passes.sharding.test_sequence import shifted_ids, text, tiny
from tests.runtime.ranks import ROOT
from tests.support import EXACT, attending_by, parallelized, randn, sgd
from tests.trace.test_reads import labelled_only, tagged, tagger

COLUMNS = {"0.weight": ("tp", None)}


def mlp(bias=True):
    middle = [nn.BatchNorm1d(7)] if bias else []
    return nn.Sequential(nn.Linear(5, 7, False), *middle, nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 3, bias)).double()


def deep():
    return nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Dropout(0.1)) for _ in range(4))).double()


def classify(model, x, y):
    scores = model(x)
    return F.cross_entropy(scores, y), {"guesses": scores.argmax(1)}


def small(model, mesh, specs=None, optimizer=optim.AdamW, rows=7, **strategy):
    options = {"optimizer": optimizer(model.parameters()), "strategy": ap.Strategy(**strategy), "clip_norm": 0.5}
    return parallelized(model, classify, mesh, specs, **options), [
        (randn(rows, 5), torch.randint(3, (rows,))) for _ in range(3)
    ]


def language(model, mesh, specs, **strategy):
    options = {"optimizer": sgd(model.parameters()), "strategy": ap.Strategy(**strategy), "clip_norm": 0.5}
    return parallelized(model, text_loss, mesh, specs, **options), [text_batch() for _ in range(3)]


def of_many_sizes():
    def loss(model, x):
        return (model(x)[:, 1:] - x[:, :-1]).softmax(1).square().mean()

    model, mesh = deep(), ap.Mesh(dp=2, cp=2)
    options = {"optimizer": sgd(model.parameters()), "clip_norm": 0.5, "varying": {"batch.0": (0, 1)}}
    program = parallelized(model, loss, mesh, {"batch.0": ("dp", "cp", None)}, **options)
    return program, [(randn(*shape, 5),) for shape in ((6, 8), (5, 11), (9, 7))]


def of_many_counts():
    model, mesh = tagger(), ap.Mesh(dp=2, tp=2)
    options = {"optimizer": sgd(model.parameters()), "clip_norm": 0.5}
    program = parallelized(model, labelled_only, mesh, {"head.weight": ("tp", None)}, **options)
    program.value_and_grad(*tagged(1, 1, 1, 0, 0))
    return program, [tagged(0, 2, 3, 0, 1), tagged(1, 0, 1, 0, 0), tagged(5, 5, 0, 1, 3)]


def zigzag():
    model = tiny()
    options = {"optimizer": sgd(model.parameters()), "clip_norm": 0.5, "strategy": ap.Strategy(zero=3)}
    program = parallelized(model, shifted_ids, ap.Mesh(dp=2, cp=2), varying={"batch.*": 1}, **options)
    with attending_by("ring"):
        program.compile(*text(4, 12))
    return program, [text(4, length) for length in (12, 15, 21)]


def experts():
    model = mixture.mixture(experts=3, bias=True, shared=True)
    options = {"optimizer": sgd(model.parameters()), "clip_norm": 0.5}
    program = parallelized(model, mixture.loss, ap.Mesh(dp=2, tp=2), mixture.cut_on("dp", "tp"), **options)
    return program, [mixture.batch() for _ in range(3)]


CASES = {
    "experts": experts,
    "zero over cp": zigzag,
    "many counts": of_many_counts,
    "many sizes": of_many_sizes,
    "empty shards": lambda: small(mlp(), ap.Mesh(dp=4), optimizer=optim.NAdam, rows=3),
    "zero 1": lambda: small(mlp(), ap.Mesh([[3, 0], [2, 1]], names=("dp", "tp")), COLUMNS, zero=1),
    "zero 2": lambda: small(deep(), ap.Mesh(dp=4), optimizer=optim.Adagrad, zero=2, microbatches=2),
    "zero 3": lambda: small(mlp(), ap.Mesh(dp=2, tp=2), COLUMNS, zero=3),
    "zero in groups": lambda: small(mlp(), ap.Mesh(dp=4), zero=3, zero_group=2),
    "whole tensors": lambda: small(mlp(False), ap.Mesh(pp=2, tp=2), COLUMNS, optim.Adafactor, microbatches=2),
    "zero bubble": lambda: small(deep(), ap.Mesh(pp=2, dp=2), zero=1, microbatches=3, schedule="zero_bubble"),
    "GPT-2": lambda: language(
        gpt2(3, 0.1, n_layer=2), ap.Mesh(pp=2, tp=2), GPT2_SPECS, microbatches=2, recompute="*.h.*"
    ),
    "Llama": lambda: language(llama(num_hidden_layers=1), ap.Mesh(dp=2, tp=2), LLAMA_SPECS, zero=3),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Each rank's outcomes, and the programs' own. A program is exported after one step, and then takes two more."""
    root, expected, later = tmp_path_factory.mktemp("exports"), {}, {}
    for name, make in CASES.items():
        torch.manual_seed(0)
        program, (first, *later[name]) = make()
        program.step(*first)
        program.export(root / name)
        steps = [(program.step(*batch), program.grad_norm) for batch in later[name]]
        expected[name] = steps, program.state_dict(), program.optimizer_state_dict()
    torch.save(later, root / "batches.pt")
    (root / "occupied").mkdir()
    (root / "occupied" / "train.py").write_text("mine")
    # Forked ranks inherit torch and what its optimizers import, which saves most of the job's time.
    torchrun = [sys.executable, "-c", "import torch._dynamo, torch.distributed.run as run; run.main()"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback_interface(), "PYTHONPATH": str(ROOT)}
    command = [*torchrun, "--nproc-per-node=4", Path(__file__).with_name("job.py"), root]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    return [torch.load(root / f"outcomes{rank}.pt") for rank in range(4)], expected


def assert_same(actual, expected, tolerance=EXACT):
    (*values, optimizer), (*wanted, wanted_optimizer) = actual, expected
    torch.testing.assert_close((values, optimizer["state"]), (wanted, wanted_optimizer["state"]), **tolerance)
    assert optimizer["param_groups"] == wanted_optimizer["param_groups"]
    assert list(values[1]) == list(wanted[1])


@pytest.mark.parametrize("name", CASES)
def test_results_weights_and_optimizer_state_are_the_programs(job, name):
    ranks, expected = job
    for outcomes in ranks:
        assert_same(outcomes[name], expected[name], FLOAT32_INSIDE if name in ("GPT-2", "Llama") else EXACT)


def test_the_script_trains_and_saves_and_a_trainer_resumes(job):
    ranks, expected = job
    (first, second), *state = expected["zero 3"]
    assert [outcomes["printed"] for outcomes in ranks] == [f"step 1  loss {first[0][0]:.6f}\n", "", "", ""]
    assert_same(ranks[3]["resumed"], ([second], *state))
    assert [bool(any(outcomes["on rank 1"])) for outcomes in ranks] == [False, True, False, False]


def test_the_script_needs_no_arguments(job):
    notice, step = job[0][0]["made up"].splitlines()
    assert "made-up batch" in notice
    assert 0 < float(step.split()[-1]) < 10


def test_ranks_with_different_batches_all_fail(job):
    assert all(each["differing"].startswith("RankError: rank 0 and rank 2 have different batches") for each in job[0])


def test_every_rank_of_a_job_calls_export(job):
    for outcomes in job[0]:
        assert "not as an earlier export wrote it" in outcomes["occupied"]
        assert_same(*outcomes["launched"])
