"""Trains the demo's GPT on 4 replicas in each decentralized mode, and times its step over a link of 100 Mbit/s.

It takes 600 steps with AdamW and 16 rows of 32 bytes; the loss is on the last tenth of the text, for one seed. Bytes
and times come from 4 real ranks in network namespaces, with each host's link shaped both ways, and the bytes include
headers. Where namespaces are not allowed, it prints a model's figures and says so.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

import autopar as ap
from autopar.runtime.control.job import usable_cores
from examples.gpt import GPT, next_token_loss

REPLICAS, BATCH, CONTEXT, WIDTH = 4, 16, 32, 128
MEGABITS = 100
BLOCKS, BLOCK_STEPS = 3, 4
"""A block holds a whole number of every row's intervals."""
TOLERANCE = 1e-3


class Row(NamedTuple):
    label: str
    sync: ap.Decentralized | None
    hosts: int = REPLICAS
    trains_as: str | None = None
    """The row with the same mathematics."""


ROWS = {
    "dp": Row("ordinary data parallelism", None),
    "all": Row('`peers="all"`', ap.Decentralized()),
    "interval": Row('`peers="all", interval=4`', ap.Decentralized(interval=4)),
    "shift_one": Row('`peers="shift_one"`', ap.Decentralized("shift_one")),
    "uint8": Row('`precision="uint8"`', ap.Decentralized(precision="uint8")),
    "dp-2": Row("ordinary data parallelism", None, hosts=2, trains_as="dp"),
    "hierarchical": Row("`hierarchical=True`", ap.Decentralized(hierarchical=True), hosts=2, trains_as="all"),
}


class Trained(NamedTuple):
    held_out_loss: float
    losses: list[float]


class Cost(NamedTuple):
    """Of a step."""

    bytes_per_rank: float
    seconds: float


class Run:
    """The demo's model, text, optimizer and schedule, without the last tenth of the text."""

    def __init__(self, row: Row, steps: int, seed: int) -> None:
        text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
        self.text, self.held_out = text.tensor_split([len(text) * 9 // 10])
        torch.manual_seed(seed)
        self.model = model = GPT(vocabulary=256, width=WIDTH, layers=2, context=CONTEXT)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95))
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 50, 1 - step / steps)
        )

        def loss(x: Tensor, y: Tensor) -> Tensor:
            return next_token_loss(model, x, y)

        mesh, strategy = ap.Mesh(dp=REPLICAS), ap.Strategy(sync=row.sync)
        self.program = ap.parallelize(
            loss, None, model, mesh=mesh, strategy=strategy, optimizer=optimizer, device="cpu"
        )

    def step(self) -> float:
        rows = self.text[torch.randint(len(self.text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        loss = self.program.step(rows[:, :-1], rows[:, 1:]).item()
        self.schedule.step()
        return loss

    @torch.no_grad()
    def held_out_loss(self) -> float:
        self.program.gather()
        rows = self.held_out.unfold(0, CONTEXT + 1, CONTEXT)
        parts = (next_token_loss(self.model, part[:, :-1], part[:, 1:]).item() * len(part) for part in rows.split(64))
        return sum(parts) / len(rows)


def train(name: str, steps: int, seed: int) -> Trained:
    """With all replicas in this process."""
    torch.set_num_threads(1)
    run = Run(ROWS[name], steps, seed)
    losses = [run.step() for _ in range(steps)]
    return Trained(run.held_out_loss(), losses)


@contextlib.contextmanager
def network(hosts: int) -> Iterator[list[list[str]]]:
    """A command prefix for each host on a switch. All are namespaces without names, which end with their processes."""
    with contextlib.ExitStack() as cleanup:
        hold = ["unshare", "--net", "sh", "-c", "echo; read line"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        holders = [cleanup.enter_context(subprocess.Popen(hold, **pipes)) for _ in range(hosts + 1)]
        if not all(holder.stdout.readline() for holder in holders):
            raise OSError("network namespaces are not allowed")
        *inside, switch = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
        limit = f"root tbf rate {MEGABITS}mbit burst 16kb limit 4mb"
        _configure(switch, "ip link add name switch type bridge", "ip link set switch up")
        for host, prefix in enumerate(inside):
            _configure(
                switch,
                f"ip link add name port{host} type veth peer name wire netns {holders[host].pid}",
                f"ip link set port{host} master switch up",
                f"tc qdisc add dev port{host} {limit}",
            )
            _configure(
                prefix,
                f"ip address add {address(host)}/24 dev wire",
                "ip link set lo up",
                "ip link set wire up",
                f"tc qdisc add dev wire {limit}",
            )
        yield inside


def address(host: int) -> str:
    return f"192.0.2.{host + 1}"


def _configure(prefix: list[str], *commands: str) -> None:
    done = subprocess.run([*prefix, "sh", "-c", " && ".join(commands)], capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr.strip())


def bytes_sent() -> int:
    """By this process's host."""
    line = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if "wire:" in line)
    return int(line.partition(":")[2].split()[8])


def time_rank(names: list[str], steps: int, seed: int) -> None:
    """Prints each row's losses, and this host's bytes and this rank's seconds for a step."""
    torch.set_num_threads(1)
    measured = {}
    for name in names:
        run = Run(ROWS[name], steps, seed)
        losses = [run.step() for _ in range(BLOCK_STEPS)]
        before, seconds = bytes_sent(), []
        for _ in range(BLOCKS):
            start = time.perf_counter()
            losses += [run.step() for _ in range(BLOCK_STEPS)]
            seconds.append((time.perf_counter() - start) / BLOCK_STEPS)
        measured[name] = losses, (bytes_sent() - before) / (BLOCKS * BLOCK_STEPS), statistics.median(seconds)
    print(json.dumps(measured))


def run_ranks(inside: list[list[str]], code: str) -> list[str]:
    """What each rank prints."""
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in range(REPLICAS):
            host = rank * len(inside) // REPLICAS
            job = {"RANK": rank, "WORLD_SIZE": REPLICAS, "GROUP_RANK": host, "GLOO_SOCKET_IFNAME": "wire"}
            job |= {"MASTER_ADDR": address(0), "MASTER_PORT": 29500, "TORCH_CPP_LOG_LEVEL": "ERROR"}
            options = {"env": os.environ | {k: str(v) for k, v in job.items()}, "cwd": Path(__file__).parents[1]}
            started = subprocess.Popen([*inside[host], sys.executable, "-c", code], stdout=subprocess.PIPE, **options)
            ranks.append(cleanup.enter_context(started))
            cleanup.callback(started.kill)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
        if any(codes):
            raise RuntimeError(f"the ranks ended with the codes {codes}")
        return [rank.stdout.read().decode() for rank in ranks]


def measured_costs(trained: dict[str, Trained], steps: int, seed: int) -> dict[str, Cost]:
    costs = {}
    for hosts in dict.fromkeys(ROWS[name].hosts for name in trained):
        names = [name for name in trained if ROWS[name].hosts == hosts]
        print(f"timing {', '.join(names)} on {hosts} hosts", file=sys.stderr, flush=True)
        with network(hosts) as inside:
            code = f"from benchmarks.decentralized import time_rank; time_rank({names}, {steps}, {seed})"
            by_rank = [json.loads(text.splitlines()[-1]) for text in run_ranks(inside, code)]
        for name in names:
            losses, sent, seconds = zip(*(measured[name] for measured in by_rank))
            check(name, losses[0], trained[name].losses)
            costs[name] = Cost(statistics.mean(sent) * hosts / REPLICAS, max(seconds))
    return costs


def check(name: str, actual: list[float], expected: list[float]) -> None:
    if not all(abs(first - second) <= TOLERANCE for first, second in zip(actual, expected)):
        raise RuntimeError(
            f"{name} gives the losses {actual} over the link, but {expected[: len(actual)]} in a process"
        )


def modelled_cost(row: Row) -> Cost:
    """The payload alone, at the link's rate. An all-reduce among n sends 2(n - 1)/n of it from each."""
    with torch.device("meta"):
        weights = sum(param.numel() for param in GPT(256, WIDTH, 2, CONTEXT).parameters())
    sync = row.sync or ap.Decentralized()
    peers = row.hosts if sync.hierarchical else REPLICAS
    if sync.precision == "uint8":
        per_host = weights * min(2, peers - 1)
    else:
        per_host = 4 * weights * (2 * (peers - 1) / peers if sync.peers == "all" else 1)
    per_host /= sync.interval
    return Cost(per_host * row.hosts / REPLICAS, per_host * 8 / (MEGABITS * 1e6))


def table(trained: dict[str, Trained], costs: dict[str, Cost]) -> str:
    lines = ["| hosts | mode | held-out loss | sent per rank and step | step time |", "| --- " * 5 + "|"]
    for name, (sent, seconds) in costs.items():
        row, text = ROWS[name], f"{seconds * 1e3:.0f} ms"
        for other in (other for other in costs if row.sync and ROWS[other][1:3] == (None, row.hosts)):
            text += f" ({costs[other].seconds / seconds:.2f}×)"
        lines.append(
            f"| {row.hosts} | {row.label} | {trained[name].held_out_loss:.3f} | {sent / 1e6:.2f} MB | {text} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--steps", type=int, default=600, help="of training, for the held-out loss")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--modelled", action="store_true", help="work out bytes and times, and do not measure them")
    args = parser.parse_args()
    if args.steps < (least := (BLOCKS + 1) * BLOCK_STEPS):
        parser.error(f"--steps must be at least {least}")
    sources = {name: row.trains_as or name for name, row in ROWS.items() if name in args.rows}
    distinct = list(dict.fromkeys(sources.values()))
    print(f"training {', '.join(distinct)} for {args.steps} steps", file=sys.stderr, flush=True)
    with ProcessPoolExecutor(len(distinct) if len(usable_cores()) > 1 else 1, get_context("spawn")) as pool:
        runs = {name: pool.submit(train, name, args.steps, args.seed) for name in distinct}
    trained = {name: runs[source].result() for name, source in sources.items()}
    try:
        if args.modelled:
            raise OSError("as asked")
        costs = measured_costs(trained, args.steps, args.seed)
        how = f"measured between network namespaces, each limited to {MEGABITS} Mbit/s both ways"
    except OSError as error:
        costs = {name: modelled_cost(ROWS[name]) for name in trained}
        how = f"MODELLED ({error}): the payload at {MEGABITS} Mbit/s, with no compute, headers or latency"
    print(f"\nBytes and times are {how}.\n\n{table(trained, costs)}")


if __name__ == "__main__":
    main()
