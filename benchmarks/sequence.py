"""Compares cp=2 on one long row with one rank, on two CPU ranks of one thread each.

- The model is the GPT of `examples/gpt.py`, in fp32 with fused AdamW. Both rows must give the same losses.
- For one rank's time, both processes take that whole step side by side, so that they share the memory's bandwidth as
  they do under cp=2. The rows take turns, the slower process counts, and a cell is the median.
- The peak is the most that one rank's tensors take, by torch's profiler, beside `estimate()`'s.
- "as planned" takes the way that the cost model picks for CPUs. The rows after it are made to take each way.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import autopar as ap
from autopar.passes.sharding import keys
from autopar.runtime.measuring.meter import peak_bytes
from benchmarks.estimates import shared_bytes
from benchmarks.tables import markdown
from examples.gpt import GPT, next_token_loss

MIB, RANKS, TARGET, VOCABULARY = 2**20, 2, 1.15, 2048
ROWS = {"one rank": None, "cp=2, as planned": None, "cp=2, keys in a ring": "ring", "cp=2, heads exchanged": "heads"}
CPUS = ap.Cluster(
    name="CPU",
    single_flops=6e10,
    memory_bandwidth=1e10,
    host_bandwidth=5e9,
    overlap=0,
    shared_memory=True,
    asynchronous=False,
)


def started(name: str, asked: argparse.Namespace) -> tuple[ap.Program, Callable[[], Any]]:
    """A program that has taken one step, and what takes its next."""
    torch.manual_seed(0)
    model, (x, y) = (
        GPT(VOCABULARY, asked.width, asked.layers, asked.tokens),
        torch.randint(VOCABULARY, (2, 1, asked.tokens)),
    )
    options: dict[str, Any] = (
        {"mesh": ap.Mesh(cp=RANKS)} if "cp" in name else {"mesh": ap.Mesh(dp=1), "backend": "local"}
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    options |= {"optimizer": optimizer, "strategy": ap.Strategy(cluster=CPUS)}
    program = ap.parallelize(lambda x, y: next_token_loss(model, x, y), None, model, **options)
    with mock.patch.object(keys, "fastest", lambda _: ROWS[name]) if ROWS[name] else contextlib.nullcontext():
        program.step(x, y)
    return program, lambda: program.step(x, y)


def slowest(value: float) -> float:
    dist.all_reduce(largest := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return largest.item()


def run_rank(asked: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rows, peaks = {}, {}
    for name in ROWS:

        def start(name: str = name) -> Callable[[], Any]:
            rows[name] = started(name, asked)
            return rows[name][1]

        # The profiler sees all ranks' copies of a bucket in shared memory.
        peak = peak_bytes(start, torch.device("cpu"))
        peaks[name] = slowest(peak - (RANKS - 1) * shared_bytes(rows[name][0]) if "cp" in name else peak)
    seconds: dict[str, list[float]] = {name: [] for name in ROWS}
    for _ in range(asked.rounds):
        losses = []
        for name, (_, step) in rows.items():
            dist.barrier()
            begun = time.perf_counter()
            losses.append(step().item())
            seconds[name].append(slowest(time.perf_counter() - begun))
        if not max(losses) - min(losses) <= 1e-4:
            raise RuntimeError(f"the rows give different losses: {dict(zip(ROWS, losses))}")
    half = statistics.median(seconds["one rank"]) / RANKS
    lines = [["row", "step s", f"over half of one rank's (target {TARGET})", "peak MiB", "estimate() MiB"]]
    for name, (program, _) in rows.items():
        took, predicted = statistics.median(seconds[name]), program.estimate().peak_bytes
        memory = f"{peaks[name] / MIB:.1f}", f"{predicted / MIB:.1f} ({predicted / peaks[name] - 1:+.0%})"
        lines.append([name, f"{took:.3f}", f"{took / half:.3f}" if "cp" in name else "", *memory])
    if ap.rank() == 0:
        print(f"\nOne row of {asked.tokens:,} tokens, width {asked.width}, {asked.layers} layers:\n\n{markdown(lines)}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    asked = parser.parse_args()
    if min(asked.rounds, asked.layers) < 1 or asked.tokens < RANKS or asked.width < 64 or asked.width % 32:
        parser.error("it takes at least 1 round, 1 layer and 2 tokens, and a width of 64, 96, 128 and so on")
    ap.launch(run_rank, RANKS, args=(asked,))


if __name__ == "__main__":
    main()
