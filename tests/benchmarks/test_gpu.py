"""`make bench-gpu`, at tiny sizes on a CPU."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu import report
from benchmarks.gpu.pool import Pool
from benchmarks.gpu.rows import CONTENDERS, WORKLOADS, Outcome, Row, Settings


def run_benchmark(path, *flags):
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--json", path, *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "one rank: speed over compiled FSDP2 and DTensor" in done.stdout
    return {name: Outcome(**fields) for name, fields in json.loads(path.read_text()).items()}


@pytest.mark.long
def test_every_workload_runs_beside_its_peer(tmp_path):
    found = run_benchmark(tmp_path / "results.json", "--rows", "eager", "autopar", "--profiles", tmp_path)
    assert len(found) == 2 * len(WORKLOADS) - 2 and not {"cp/eager", "ep/eager"} & set(found)
    for name in WORKLOADS:
        ours = found[f"{name}/autopar"]
        assert ours.step_seconds > 0 and ours.first_seconds > 0
        assert ours.predicted_bytes == pytest.approx(ours.peak_bytes, rel=0.15)
        assert "aten::" in (tmp_path / f"{name}-{'autopar' if name in ('cp', 'ep') else 'eager'}.txt").read_text()
    for name in ("llama", "window", "experts"):
        assert found[f"{name}/autopar"].losses == pytest.approx(found[f"{name}/eager"].losses, rel=1e-3)


@pytest.mark.long
def test_dynamo_traces_the_peers_of_one_rank_with_no_break(tmp_path):
    flags = "--workloads", "zero3", "tp", "--rows", "compile", "--backend", "eager"
    assert set(run_benchmark(tmp_path / "results.json", *flags)) == {"zero3/compile", "tp/compile"}


@pytest.mark.long
def test_the_rows_that_compile(tmp_path):
    found = run_benchmark(tmp_path / "results.json", "--rows", "eager", "compile", "inductor", "--minutes", "25")
    assert len(found) == 3 * len(WORKLOADS) - 4


def serve_faultily(rows, settings, leader):
    """Each workload has a fault in its first row. A `small` row counts how often `gpt2` ticks while it is timed."""
    ticks = Path(settings.profiles)
    for row in rows:
        is_first = row.contender == "eager"
        if is_first and row.workload == "llama":
            raise ValueError("no\nmore")
        if is_first and row.workload == "resnet":
            os._exit(3)
        if is_first and row.workload == "tp" and not (tried := ticks.with_name("tried")).exists():
            tried.touch()
            raise RuntimeError("CUDA out of memory")
        while row.workload == "gpt2" and not ticks.with_name("stop").exists():
            with ticks.open("a") as file:
                file.write(".")
            time.sleep(0.01)
        while row.workload == "small" and not ticks.exists():
            time.sleep(0.01)
        leader.send(("ready", [time.monotonic()] * 2))
        leader.recv()
        counts = []
        for _ in range(2 if row.workload == "small" else 0):
            time.sleep(0.2)
            counts.append(ticks.stat().st_size)
            ticks.with_name("stop").touch()
        leader.send(("done", Outcome(step_seconds=1, losses=counts)))


def test_a_failure_loses_no_other_row_and_a_timed_row_runs_alone(tmp_path):
    rows = [Row(name, each) for name in ("llama", "resnet", "tp") for each in ("eager", "autopar")]
    rows += [Row("gpt2", "eager"), Row("small", "eager")]
    pool = Pool(Settings("cpu", True, 0, profiles=tmp_path / "ticks"), 3, 1000, None, serve_faultily)
    found = pool.run(rows, 200)
    assert {str(row): each.failure for row, each in found.items() if each.failure} == {
        "llama/eager": "ValueError: no",
        "resnet/eager": "the process ended with the status 3",
    }
    before, after = found[Row("small", "eager")].losses
    assert before == after


def test_rows_that_are_late_have_failed(tmp_path):
    pool = Pool(Settings("cpu", True, 0, profiles=tmp_path / "ticks"), 1, 1000, None, serve_faultily)
    assert pool.run([Row("gpt2", "eager")], 0.2) == {Row("gpt2", "eager"): Outcome("not done within 0.2 s")}


def test_targets_take_each_sides_fastest_setting_and_say_what_is_missing():
    seconds = dict(zip(CONTENDERS, (4, 2.4, 3, 5, 4, 3, 2)))
    outcomes = {
        Row(workload, name): Outcome(None, value, 100, losses=[1.0], predicted_seconds=1.1 * value, predicted_bytes=80)
        for workload in WORKLOADS
        for name, value in seconds.items()
    }
    outcomes[Row("small", "inductor-graphs")].losses = [float("nan")]
    outcomes[Row("tp", "compile")] = outcomes[Row("tp", "compile-graphs")] = Outcome("broken")
    report.check_losses(outcomes)
    assert [target.line()[2:4] for target in report.targets(outcomes)] == [
        ["1.000", "met"],
        [f"{(1.2**6 * 0.8) ** (1 / 7):.3f}", "met"],
        ["0.800", "MISSED"],
        ["1.000", "met"],
        ["1.200", "incomplete"],
        ["0.100", "met"],
        ["0.200", "MISSED"],
    ]
    assert re.search(r"small/inductor-graphs: its losses.*tp/compile: broken", report.report(outcomes, False), re.S)
