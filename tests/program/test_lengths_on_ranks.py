"""Sizes that vary where each rank is a process of its own, and decides for itself which code it runs."""

import copy
import gc
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autopar as ap
from autopar.passes import driver
from autopar.program import compiled
from autopar.program.engine import Engine
from autopar.runtime.control import world
from tests.program.test_lengths import DP, batches, mlp, of_lengths, shifted
from tests.support import EXACT, assert_matches_one_device, never_giving_up_symbols, parallelized, randn, sgd

S = ap.Strategy
LAYOUTS = {
    "rows": (DP, {}, S(zero=1)),
    "lengths": (ap.Mesh(cp=2), {"batch.0": (None, "cp", None)}, S()),
    "microbatches": (DP, {}, S(microbatches=2)),
    "pipeline": (ap.Mesh(pp=2), {}, S(microbatches=2)),
}


def general_plans(program):
    return [plan for entry in program._engine.compiler.cache.entries if entry.template for plan in entry.plans.values()]


def refuse_odd_sizes(program):
    """As a guard of this process's code does."""
    for plan in general_plans(program):
        plan.graph.sizes.rank_guards.found["even"] = lambda values: values[-1] % 2 == 0


@pytest.mark.parametrize("varying", [None, pytest.param({"batch.0": 1}, marks=pytest.mark.long)])
@pytest.mark.parametrize("inspected", [[4], [9, 5]])
def test_what_one_process_has_inspected_changes_no_plan(varying, inspected, monkeypatch):
    monkeypatch.setattr(Engine, "has_peers", True)

    def run(inspected):
        model = mlp()
        program = parallelized(model, shifted, DP, optimizer=sgd(model.parameters()), varying=varying)
        for batch in of_lengths(inspected):
            program.compile(*batch).explain()
        digests = []
        for batch in of_lengths([4, 5, 9]):
            program.step(*batch)
            plan = program._plan("explain")
            digests.append((plan.digest, (sizes := program._engine.inspected[0].traced.graph.sizes) and sizes.examples))
        return digests, program.compiles

    (digests, compiles), (expected, fewest) = run(inspected), run([])
    assert digests == expected
    assert compiles == fewest or inspected != [4]


def test_code_for_single_sizes_is_exact_and_few_are_kept(monkeypatch):
    monkeypatch.setattr(driver, "_MOST_INSTANCES", 2)
    monkeypatch.setattr(compiled, "_MOST_SIZES", 3)
    model = mlp()
    plain = copy.deepcopy(model)
    program = parallelized(model, shifted, DP, optimizer=torch.optim.SGD(model.parameters(), 0), varying={"batch.0": 1})
    for batch in of_lengths([4, 5, 6, 7, 9, 11, 5, 4]):
        torch.testing.assert_close(program.step(*batch), shifted(plain, *batch), **EXACT)
        refuse_odd_sizes(program)
    gc.collect()
    ((entry,), (plan,)) = program._engine.compiler.cache.entries, general_plans(program)
    assert (len(entry.by_sizes), len(plan._instances), len(entry.runners[plan]._known_tasks)) == (3, 2, 6)


def padded(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def trained(backend, strategy, given, folder=None):
    """`given` makes the batches. Rank 0 inspects more than rank 1, whose code holds only for some sizes."""
    torch.manual_seed(0)
    scale = torch.rand(3, dtype=torch.float64)

    def build():
        model = mlp()
        options = {"optimizer": sgd(model.parameters()), "strategy": strategy, "backend": backend}
        return parallelized(model, lambda model, x: shifted(model, x * scale), DP, **options)

    program, results = build(), []
    if ap.rank() == 0:
        program.compile(randn(3, 17, 3))
    torch.manual_seed(1)
    for number, x in enumerate(given(program)):
        results.append(program.step(x))
        program.explain() if ap.rank() == 0 else refuse_odd_sizes(program)
        if number == 2 and folder:
            program.save(folder)
            program = build()
            program.load(folder)
    return results, program.state_dict()


def rows_of_text():
    return [randn(length, 3) for length in (3, 4, 6, 5, 7, 3, 4, 4, 9, 2, 3, 5, 3, 4, 4, 8, 2, 2, 11, 3, 5)]


def whole(program):
    return DataLoader(rows_of_text(), 4, collate_fn=padded)


def loaded(program):
    """The last batch has one row, so rank 1 gets none."""
    return program.shard_loader(whole(program), pad=0.0)


def split(program):
    rows = rows_of_text()
    for start in range(0, len(rows), 4):
        own = rows[start : start + 4][: 3 if program.data_rank == 0 else 4][3 * program.data_rank :]
        yield ap.local(padded(own) if own else randn(0, 2, 3), pad=0.0)


def on_two_ranks(folder):
    found = {}
    with never_giving_up_symbols():
        for backend in ("shm", "gloo"):
            for mesh, specs, strategy in LAYOUTS.values():
                torch.manual_seed(0)
                given = batches([(5, 4), (6, 7), (8, 4), (3, 3), (7, 5)])
                assert_matches_one_device(mlp(), shifted, given, mesh, specs, strategy=strategy, backend=backend)
            found[backend, "loaded"] = trained(backend, S(zero=3), loaded)
            found[backend, "split"] = trained(backend, S(), split, folder / backend)
        replicas = trained(None, S(sync=ap.Decentralized()), lambda program: list(whole(program))[:-1])
    return found, replicas


@pytest.mark.long
def test_launched_ranks_match_one_process(tmp_path):
    expected = trained(None, S(), whole)
    replicas = trained(None, S(sync=ap.Decentralized()), lambda program: list(whole(program))[:-1])
    for found in ap.launch(on_two_ranks, 2, args=(tmp_path,)):
        torch.testing.assert_close(found, (dict.fromkeys(found[0], expected), replicas), **EXACT)


ON_ONE_RANK = {
    "length": lambda x: print(len(x), float(x.shape[1])),
    "branch": lambda x: x.shape[1] > 6 and print("long"),
    "type": lambda x: type(x.shape[1]),
    "clock": lambda x: time.time(),
    "read": lambda x: (x[:, 0] > 0).sum() > 6 and print((x > 0).sum().item()),
    "selection": lambda x: x[x > 0].shape[0],
}


def with_logs_on_one_rank(names):
    compiles = {}
    for name in names:

        def loss(model, x, log=ON_ONE_RANK[name]):
            if ap.rank() == 0:
                log(x)
            return shifted(model, x)

        torch.manual_seed(0)
        mesh, strategy = (ap.Mesh(pp=2), S(microbatches=2)) if name in ("read", "clock") else (DP, S(zero=3))
        options = {"strategy": strategy, "backend": "gloo" if name == "type" else "shm"}
        program = assert_matches_one_device(mlp(), loss, of_lengths([4, 5, 6, 7, 4]), mesh, **options)
        assert program.verify(randn(4, 8, 3))
        compiles[name] = program.compiles
    return compiles


def with_a_log_over_sockets():
    world._share_call_table = lambda peers: None
    return with_logs_on_one_rank(["type"])


@pytest.mark.long
def test_ranks_agree_without_shared_memory_too():
    assert all(compiles["type"] >= 5 for compiles in ap.launch(with_a_log_over_sockets, 2))


@pytest.mark.long
def test_one_rank_alone_may_use_a_size_or_read_the_batch():
    first, second = ap.launch(with_logs_on_one_rank, 2, args=([*ON_ONE_RANK],))
    assert (first["branch"], second["branch"], second["read"], second["selection"]) == (3, 2, 2, 2)
