"""Sets predicted step time and peak memory beside measured ones, on 2 real ranks, after calibrating.

No pair of a model and a strategy is among the calibration's probes. For two models it also runs the first three plans
of `ap.plan`; those that are predicted within a few percent may come out in either order. Time is the median of 40 steps
on the slower rank, and a machine whose speed drifts after calibration shows larger errors. Memory is the peak of what a
rank has from torch's allocator during a step, its own buckets in shared memory included.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import autopar as ap
from autopar.calibrate import calibrate
from examples.gpt import GPT, MLP, next_token_loss

RANKS, MIB = 2, 2**20


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[Tensor, Tensor], Tensor]
    batch: tuple[Tensor, Tensor]


class Residual(nn.Module):
    """A stack of wide MLPs: many weights for few activations."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(MLP(width) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x


def language(width: int, layers: int, rows: int, length: int) -> Workload:
    model, tokens = GPT(2048, width, layers, length), torch.randint(2048, (rows, length))
    return Workload(model, partial(next_token_loss, model), (tokens, tokens))


def regression() -> Workload:
    model = Residual(512, 4)
    return Workload(model, lambda x, y: F.mse_loss(model(x), y), (torch.randn(256, 512), torch.randn(256, 512)))


def images() -> Workload:
    stages = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU()) for a, b in ((3, 32), (32, 64), (64, 64), (64, 64))]
    model = nn.Sequential(*(each for stage in stages for each in stage), nn.Flatten(), nn.Linear(64 * 16 * 16, 10))
    batch = torch.randn(32, 3, 16, 16), torch.randint(10, (32,))
    return Workload(model, lambda x, y: F.cross_entropy(model(x), y), batch)


MODELS: dict[str, Callable[[], Workload]] = {
    "GPT": partial(language, width=256, layers=4, rows=8, length=128),
    "long GPT": partial(language, width=128, layers=2, rows=4, length=512),
    "MLP": regression,
    "CNN": images,
}


class Pair(NamedTuple):
    model: str
    label: str
    mesh: ap.Mesh
    specs: Any = None
    strategy: ap.Strategy = ap.Strategy()


DP, TP, PP = ap.Mesh(dp=RANKS), ap.Mesh(tp=RANKS), ap.Mesh(pp=RANKS)
UP = {"*.up.weight": ("tp", None)}
MEGATRON = UP | {"*.q.weight": ("tp", None)}
PAIRS = [
    Pair("GPT", "dp", DP),
    Pair("GPT", "tp", TP, MEGATRON),
    Pair("GPT", "ZeRO-1", DP, None, ap.Strategy(zero=1)),
    Pair("GPT", "ZeRO-3", DP, None, ap.Strategy(zero=3)),
    Pair("GPT", "dp, 4 microbatches", DP, None, ap.Strategy(microbatches=4)),
    Pair("GPT", "dp, recompute", DP, None, ap.Strategy(recompute="blocks.*")),
    Pair("GPT", "pp, 1F1B, 4 microbatches", PP, None, ap.Strategy(microbatches=4)),
    Pair("long GPT", "dp", DP),
    Pair("long GPT", "tp, recompute", TP, MEGATRON, ap.Strategy(recompute="blocks.*")),
    Pair("long GPT", "pp, GPipe, 4 microbatches", PP, None, ap.Strategy(microbatches=4, schedule="gpipe")),
    Pair("MLP", "dp", DP),
    Pair("MLP", "tp", TP, UP),
    Pair("MLP", "ZeRO-2", DP, None, ap.Strategy(zero=2)),
    Pair("MLP", "pp, zero bubble, 4 microbatches", PP, None, ap.Strategy(microbatches=4, schedule="zero_bubble")),
    Pair("CNN", "dp", DP),
    Pair("CNN", "ZeRO-3, 2 microbatches", DP, None, ap.Strategy(zero=3, microbatches=2)),
]
PLANNED = ("GPT", "MLP")


class Row(NamedTuple):
    predicted_seconds: float
    seconds: float
    predicted_bytes: int
    peak_bytes: int


def compiled(pair: Pair, cluster: ap.Cluster) -> tuple[ap.Program, Workload]:
    torch.manual_seed(0)
    model, loss, batch = workload = MODELS[pair.model]()
    program = ap.parallelize(
        loss,
        None,
        model,
        mesh=pair.mesh,
        specs=pair.specs,
        inputs=batch,
        strategy=replace(pair.strategy, cluster=cluster),
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-5),
        device="cpu",
    )
    return program, workload


def peak_bytes(pair: Pair, cluster: ap.Cluster) -> tuple[int, int]:
    """The prediction, and the most that this rank has from torch's allocator in its second step, scratch included.

    The profiler sees every allocation since before the model was made. Of a bucket in shared memory it sees all ranks'
    copies, as each rank maps them all, so the others' are taken off.
    """
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        program, workload = compiled(pair, cluster)
        for name in ("first", "measured"):
            with torch.profiler.record_function(name):
                program.step(*workload.batch)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    live, peak, is_measured = 0, 0, False
    for event in events:
        is_measured |= event.name() == "measured"
        live += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, live * is_measured)
    return program.estimate().peak_bytes, peak - (RANKS - 1) * shared_bytes(program)


def shared_bytes(program: ap.Program) -> int:
    """Memory that is only wrapped by a tensor cannot be resized, which tells it from the allocator's."""
    plan, (comm,) = program._plan("the benchmark"), program._engine.connected().comms
    storages = (comm.bucket(bucket).untyped_storage() for bucket in plan.rank(comm.rank).buckets)
    return sum(storage.nbytes() for storage in storages if not storage.resizable())


def run_rank(pairs: list[Pair], cluster: ap.Cluster, rounds: int, steps: int) -> list[Row]:
    """The pairs take turns, so that a slow spell of the machine falls on all alike."""
    programs = [compiled(pair, cluster) for pair in pairs]
    times: list[list[float]] = [[] for _ in pairs]
    for _ in range(rounds):
        for (program, workload), own in zip(programs, times):
            for step in range(steps + 1):
                started = time.perf_counter()
                program.step(*workload.batch)
                own += [time.perf_counter() - started] * (step >= 1)
    return [
        Row(program.estimate().step_seconds, statistics.median(own), *peak_bytes(pair, cluster))
        for pair, (program, _), own in zip(pairs, programs, times)
    ]


def planned(name: str, cluster: ap.Cluster, count: int) -> list[Pair]:
    model, loss, batch = MODELS[name]()
    plans = ap.plan(loss, model, inputs=batch, world_size=RANKS, cluster=cluster)[:count]
    return [
        Pair(name, f"plan {number}: {plan.mesh}", plan.mesh, plan.specs, plan.strategy)
        for number, plan in enumerate(plans, 1)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cluster", help="a cluster file to use instead of calibrating")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--plans", type=int, default=3, help="how many of the planner's candidates to run")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--steps", type=int, default=2, help="in each round")
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1 or args.plans < 0:
        parser.error("--rounds and --steps must be at least 1, and --plans at least 0")
    cluster = ap.Cluster.load(args.cluster) if args.cluster else calibrate(RANKS, device="cpu")
    print(f"{cluster}\n")
    print("| model | strategy | predicted ms | measured ms | error | predicted MiB | measured MiB | error |")
    print("| --- " * 8 + "|")
    errors, verdicts = [], []
    for name in args.models:
        by_hand = [pair for pair in PAIRS if pair.model == name]
        pairs = by_hand + (planned(name, cluster, args.plans) if name in PLANNED and args.plans else [])
        by_rank = ap.launch(run_rank, RANKS, args=(pairs, cluster, args.rounds, args.steps))
        rows = [Row(*map(max, zip(*each))) for each in zip(*by_rank)]
        for pair, row in zip(pairs, rows):
            slower, larger = row.predicted_seconds / row.seconds - 1, row.predicted_bytes / row.peak_bytes - 1
            errors += [(abs(slower), abs(larger))] * (pair in by_hand)
            times = f"{row.predicted_seconds * 1e3:.1f} | {row.seconds * 1e3:.1f} | {slower:+.1%}"
            sizes = f"{row.predicted_bytes / MIB:.1f} | {row.peak_bytes / MIB:.1f} | {larger:+.1%}"
            print(f"| {name} | {pair.label} | {times} | {sizes} |", flush=True)
        if len(pairs) > len(by_hand):
            seconds, label = min((row.seconds, pair.label) for pair, row in zip(pairs, rows))
            behind = rows[len(by_hand)].seconds / seconds - 1
            verdicts.append(
                f"{name}: the first plan is {behind:.1%} behind the fastest row ({label}); the target is 5%"
            )
    slower, larger = map(statistics.median, zip(*errors))
    print(f"\nMedian error over the {len(errors)} pairs that are not the planner's:")
    print(f"{slower:.1%} in time (the target is 15%), and {larger:.1%} in memory (10%)", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
