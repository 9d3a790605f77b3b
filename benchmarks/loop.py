"""Compares the ordinary loop with `program.step`, on two CPU ranks. Linux only.

- The loop is `zero_grad()`, `program(batch).backward()` and `optimizer.step()`. Both have the same model and plan.
- Times are taken as in `step_time.py`: interleaved in the same processes, and the slower rank's counts. The ratio is
  the median of each round's. Use an idle machine.
- ZeRO-3's peak memory is taken as in `memory.py`, each row in new processes.
- The exit status is 1 if the loop takes more than 1.03 times the time, or 1.05 times the memory.
"""

import argparse
import gc
import random
import statistics
import sys

import torch
import torch.distributed as dist

import autopar as ap
from benchmarks import memory
from benchmarks.contenders import RANKS, ROWS, STRATEGIES
from benchmarks.step_time import check, expected_losses, parse_size, time_block, train
from benchmarks.workloads import SIZES, Workload, new_batches, new_model
from examples.gpt import HEAD_SIZE

MOST_TIME, MOST_MEMORY = 1.03, 1.05


def measure(workload: Workload, strategy: str, rounds: int, block_seconds: float) -> tuple[float, float, float]:
    """The seconds of a step and of the loop, and their ratio."""
    batches, order = new_batches(workload), random.Random(0)
    steps = [ROWS[strategy].build(new_model(workload), in_loop=in_loop) for in_loop in (False, True)]
    for step in steps:
        losses, seconds = train(step, batches)
        check(strategy, losses, expected_losses(workload))
    gc.collect()
    gc.freeze()
    count, timings = max(2, round(block_seconds / seconds)), ([], [])
    for _ in range(rounds):
        for index in order.sample(range(2), 2):
            timings[index].append(time_block(steps[index], batches, count))
    gc.unfreeze()
    return *map(statistics.median, timings), statistics.median(loop / step for step, loop in zip(*timings))


def run_rank(workloads: list[Workload], strategies: list[str], rounds: int, block_seconds: float) -> float:
    """Prints the rows as they come, and returns the worst ratio."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    ratios = []
    for workload in workloads:
        for strategy in strategies:
            step, loop, ratio = measure(workload, strategy, rounds, block_seconds)
            ratios.append(ratio)
            if ap.rank() == 0:
                cells = f"{step * 1e3:.1f} ms | {loop * 1e3:.1f} ms | {ratio:.3f}"
                print(f"| {workload} | {STRATEGIES[strategy]} | {cells} |", flush=True)
    dist.destroy_process_group()
    return max(ratios)


def compare_memory(size: memory.Size) -> float:
    step, loop = (
        max(peaks.overall for peaks in ap.launch(memory.run_rank, RANKS, args=("zero3", size, in_loop)))
        for in_loop in (False, True)
    )
    cells = f"{step / memory.MIB:.0f} MiB | {loop / memory.MIB:.0f} MiB | {loop / step:.3f}"
    print(f"| width {size.width}, {size.layers} layers | {STRATEGIES['zero3']}, peak memory | {cells} |")
    return loop / step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--sizes", nargs="+", default=list(map(str, SIZES)), metavar="SIZE", help="width/batch/sequence, for the times")
    add("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    add("--rounds", type=int, default=15)
    add("--block-seconds", type=float, default=0.4, help="about how long a row is timed in a round")
    add("--width", type=int, default=1280, help="for the memory")
    add("--layers", type=int, default=20, help="for the memory; 0 leaves it out")
    args = parser.parse_args()
    if args.rounds < 1 or args.layers < 0 or args.width < 1 or args.width % HEAD_SIZE:
        parser.error(f"--rounds must be at least 1, --layers at least 0, and --width a multiple of {HEAD_SIZE}")
    try:
        workloads = [parse_size(text, args.strategies) for text in args.sizes]
    except argparse.ArgumentTypeError as error:
        parser.error(f"argument --sizes: {error}")
    print("| size | strategy | `program.step` | ordinary loop | ratio |\n| --- | --- | --- | --- | --- |", flush=True)
    slowest = max(ap.launch(run_rank, RANKS, args=(workloads, args.strategies, args.rounds, args.block_seconds)))
    is_larger = args.layers > 0 and compare_memory(memory.Size(args.width, args.layers)) > MOST_MEMORY
    sys.exit(slowest > MOST_TIME or is_larger)


if __name__ == "__main__":
    main()
