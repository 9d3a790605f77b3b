"""Times whole training steps of autopar and of other tools, interleaved in one run on two CPU ranks.

    make bench ARGS="--rows headline --sizes 128/8/32 256/8/128 512/8/64 --json results.json"
    python -m benchmarks.results results.json
    python -m benchmarks.chart results.json docs/speed.svg

All rows take about half an hour; `contenders.py` describes them. Use an idle machine: ranks wait for each other, so
another busy process distorts the rows unequally.

- The model is the GPT of `examples/gpt.py`: 4 layers, head size 32 and a vocabulary of 2048. A size is width/global
  batch/sequence. The size `distilgpt2` is the pretrained model, downloaded on first use, with dropout off and 8 x 64
  tokens; the summary's means leave it out.
- The rows run in the same 2 processes of one thread each, in fp32 with fused AdamW, so the peers gain from autopar's
  allocator setting too. JAX has a process of its own on 2 cores, and times itself while both ranks sleep.
- Every row first trains for 5 steps from the same weights (distilgpt2 for 3). Except for the limits, its losses must be
  within 1e-4 of one device's.
- Each round then times the rows of a strategy in a shuffled order: one untimed step, a barrier, and equally many steps.
  The slower rank's time counts, and a cell is the median.
- A row that raises, crashes, gives other losses or passes --timeout is shown as failed, and the others go on in new
  processes. The exit status is then 1, unless the row is a peer under torch.compile.
"""

import argparse
import functools
import gc
import importlib.util
import math
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import autopar as ap
from benchmarks.attempts import Attempts
from benchmarks.contenders import GROUPS, RANKS, ROWS, STRATEGIES, Step, one_device
from benchmarks.jax_step import JaxStep
from benchmarks.results import Results, Timings, report
from benchmarks.workloads import DISTILGPT2, PRETRAINED_ROWS, SIZES, Batch, Size, Workload, new_batches, new_model
from examples.gpt import HEAD_SIZE

TOLERANCE = 1e-4
LONG_STEP_SECONDS = 1.0
REFERENCE = "one device"
TIMED_TOGETHER = [("dp", "zero1"), ("tp",), ("zero3",), ("pp",)]
"""Rows that are compared with each other. All at once would not fit in memory."""


class Heat(NamedTuple):
    """Rows that are alive together, and take turns."""

    workload: Workload
    rows: list[str]


@dataclass(frozen=True)
class Settings:
    rounds: int
    block_seconds: float
    results: Path
    attempts: Attempts


def say(text: str) -> None:
    if ap.rank() == 0:
        print(text, file=sys.stderr, flush=True)


def train(step: Step, batches: list[Batch]) -> tuple[Tensor, float]:
    """The losses, and the seconds of the last step. Both are means over the ranks."""
    losses = []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(*batch).item())
    values = torch.tensor([*losses, time.perf_counter() - start], dtype=torch.float64) / RANKS
    dist.all_reduce(values)
    return values[:-1], values[-1].item()


@functools.cache
def expected_losses(workload: Workload) -> Tensor:
    return train(one_device(new_model(workload)), new_batches(workload))[0]


def check(name: str, actual: Tensor, expected: Tensor) -> float:
    """The largest difference from one device's losses."""
    difference = (actual - expected).abs().max().item() if ROWS[name].exact else 0.0
    if not difference <= TOLERANCE:
        raise RuntimeError(f"{name} gives the losses {actual.tolist()}, but one device gives {expected.tolist()}")
    return difference


def time_block(step: Step, batches: list[Batch], count: int) -> float:
    """Seconds per step on the slower rank."""
    if isinstance(step, JaxStep):
        seconds = step.seconds(batches, count)
    else:
        step(*batches[-1])  # The previous row has pushed this one out of the caches, and may have trimmed the heap.
        dist.barrier()
        start = time.perf_counter()
        for index in range(count):
            step(*batches[index % len(batches)])
        seconds = (time.perf_counter() - start) / count
    slowest = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def measure(heat: Heat, settings: Settings) -> Timings:
    (workload, rows), attempts = heat, settings.attempts
    batches, start = new_batches(workload), time.perf_counter()
    with attempts.of(REFERENCE):
        expected = expected_losses(workload)
    steps, differences, estimates = {}, [], []
    # A failure starts the heat again, so the likeliest ones come first.
    for name in sorted(rows, key=lambda name: ROWS[name].group not in ("compiled", "inductor")):
        with attempts.of(name):
            steps[name] = ROWS[name].build(new_model(workload))
            losses, seconds = train(steps[name], batches)
            differences.append(check(name, losses, expected))
            estimates.append(seconds)
    # No row should pay for the collector's walks over the others' objects.
    gc.collect()
    gc.freeze()
    typical = statistics.median(estimates)
    count = max(1 if typical > LONG_STEP_SECONDS else 2, round(settings.block_seconds / typical))
    strategies = " and ".join(dict.fromkeys(ROWS[name].strategy for name in rows))
    say(
        f"{workload}, {strategies}: ready in {time.perf_counter() - start:.0f} s; "
        f"losses agree within {max(differences):.0e}; timing {settings.rounds} × {count} steps"
    )
    timings: Timings = {name: [] for name in rows}
    order = random.Random(0)
    for _ in range(settings.rounds):
        for name in order.sample(rows, len(rows)):
            with attempts.of(name):
                timings[name].append(time_block(steps[name], batches, count))
    gc.unfreeze()
    return timings


def run_rank(heats: list[Heat], settings: Settings) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    # Rows share the model's code, and past this limit Dynamo would run it eagerly.
    torch.compiler.config.recompile_limit = 64
    torch.compiler.config.fail_on_recompile_limit_hit = True
    for heat in heats:
        timings = measure(heat, settings)
        if ap.rank() == 0:
            results = Results.read(settings.results)
            results.timings[str(heat.workload)] |= timings
            results.write(settings.results)
        torch.compiler.reset()
        gc.collect()
        dist.barrier()
    dist.destroy_process_group()


def remaining(heats: list[Heat], results: Results) -> list[Heat]:
    left = []
    for workload, rows in heats:
        settled = results.timings[str(workload)].keys() | results.failures.get(str(workload), {})
        left.append(Heat(workload, [name for name in rows if name not in settled]))
    return [heat for heat in left if heat.rows]


def run(heats: list[Heat], settings: Settings, notes: list[str]) -> Results:
    """When a row fails, note why, and go on without it in new processes."""
    results = Results({str(heat.workload): {} for heat in heats}, notes=notes)
    results.write(settings.results)
    while left := remaining(heats, results):
        try:
            ap.launch(run_rank, RANKS, args=(left, settings))
        except ap.RankError as error:
            if not (failure := settings.attempts.take_failure(error)):
                raise
            (name, reason), results = failure, Results.read(settings.results)
            workload, rows = remaining(heats, results)[0]
            say(f"{error}\n{workload}: {name} failed: {reason}")
            failed = dict.fromkeys(rows, f"on {REFERENCE}, {reason}") if name == REFERENCE else {name: reason}
            results.failures.setdefault(str(workload), {}).update(failed)
            results.write(settings.results)
        results = Results.read(settings.results)
    return results


def select(names: Sequence[str], strategies: Sequence[str]) -> list[str]:
    """A group brings the peers of its rows along."""
    grouped = [name for name, row in ROWS.items() if row.group in names]
    chosen = {*names, *grouped, *(peer for name in grouped for peer in ROWS[name].peers)}
    return [name for name, row in ROWS.items() if name in chosen and row.strategy in strategies]


def heats_of(workloads: Sequence[Workload], rows: list[str]) -> list[Heat]:
    heats = []
    for workload in dict.fromkeys(workloads):
        possible = [name for name in rows if isinstance(workload, Size) or name in PRETRAINED_ROWS]
        heats += [Heat(workload, [name for name in possible if ROWS[name].strategy in each]) for each in TIMED_TOGETHER]
    return [heat for heat in heats if heat.rows]


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def installed(workloads: list[Workload], rows: list[str]) -> tuple[list[Workload], list[str], list[str]]:
    """The workloads and rows that can run, and a note on the others."""
    notes = []
    if any(ROWS[name].group == "jax" for name in rows) and not is_installed("jax"):
        rows = [name for name in rows if ROWS[name].group != "jax"]
        notes.append("The JAX rows, as jax is not installed: pip install -c constraints.txt -e '.[jax]'")
    if DISTILGPT2 in workloads and not is_installed("transformers"):
        workloads = [workload for workload in workloads if workload != DISTILGPT2]
        notes.append(f"{DISTILGPT2}, as transformers is not installed: pip install -c constraints.txt -e '.[examples]'")
    return workloads, rows, notes


def parse_size(text: str, rows: list[str]) -> Workload:
    if text == str(DISTILGPT2):
        return DISTILGPT2
    batch_parts = math.lcm(*(ROWS[name].batch_parts for name in rows))
    parts = [int(part) if part.isdecimal() else 0 for part in text.split("/")]
    if len(parts) != 3 or 0 in parts or parts[0] % (RANKS * HEAD_SIZE) or parts[1] % batch_parts:
        rule = f"the width a multiple of {RANKS * HEAD_SIZE} and the batch a multiple of {batch_parts}"
        raise argparse.ArgumentTypeError(f"{text!r} is neither {DISTILGPT2} nor width/batch/sequence, with {rule}")
    return Size(*parts)


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    sizes = [*map(str, SIZES), str(DISTILGPT2)]
    add("--sizes", nargs="+", default=sizes, metavar="SIZE", help=f"width/batch/sequence, or {DISTILGPT2}")
    rows = f"groups ({', '.join(GROUPS)}) or single rows ({', '.join(ROWS)})"
    add("--rows", nargs="+", choices=[*GROUPS, *ROWS], default=GROUPS, metavar="ROW", help=rows)
    add("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES), help="keep only their rows")
    add("--rounds", type=int, default=9)
    add("--block-seconds", type=float, default=0.4, help="about how long a row is timed in a round")
    add("--timeout", type=float, default=600, help="the seconds after which a row that has not answered has failed")
    add("--json", type=Path, metavar="FILE", help="where to write the results, as they come")
    return parser


def main() -> None:
    parser = new_parser()
    args = parser.parse_args()
    if args.rounds < 1 or not args.timeout > 0:
        parser.error("--rounds must be at least 1, and --timeout above 0")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json {args.json} is not a file in an existing folder")
    rows = select(args.rows, args.strategies)
    try:
        workloads, rows, notes = installed([parse_size(text, rows) for text in args.sizes], rows)
    except argparse.ArgumentTypeError as error:
        parser.error(f"argument --sizes: {error}")
    if not (heats := heats_of(workloads, rows)):
        parser.error("\n".join([f"no row is left to run; {DISTILGPT2} has only {' '.join(PRETRAINED_ROWS)}", *notes]))
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as attempts:
        path = args.json or Path(folder, "results.json")
        settings = Settings(args.rounds, args.block_seconds, path, Attempts(Path(attempts), args.timeout))
        results = run(heats, settings, notes)
    print(f"\n{report(results)}")
    # That torch.compile cannot run a peer is a result. Any other failure is a fault.
    sys.exit(any(ROWS[name].group != "compiled" for failed in results.failures.values() for name in failed))


if __name__ == "__main__":
    main()
