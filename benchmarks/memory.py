"""Measures a rank's peak memory under ZeRO 1, 2 and 3 and FSDP2, from a model on the meta device. Linux only.

- Each row gets new processes. They build the model (width 1280, 20 layers), initialise it, and take 2 steps with fused
  AdamW on 4 x 32 tokens. autopar's figures include compiling. Stages 1 and 2 end their startup with whole weights.
- The peak is the kernel's high-water mark of resident memory, above a process that has imported torch and autopar and
  joined a gloo group. Mapped files count, and every shared segment counts in full for every rank.
- The arithmetic on n ranks is 2P + 2P/n, P + 3P/n or 4P/n, plus what eager autograd saves for a rank's rows, plus two
  blocks' weights. Stage 1 stays below it because only a third of its gradient buckets are whole at a time.
- FSDP2 shards each block and the root, and runs with glibc's defaults, so its peak includes freed memory.
- The table takes about 10 minutes. A row that would not fit is left out; the largest asks for 17 GiB.
"""

import argparse
import re
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import autopar as ap
from benchmarks.contenders import Step, adamw, on_own_rows, one_device, shard_blocks, training
from examples.gpt import GPT, HEAD_SIZE, next_token_loss

VOCABULARY, BATCH, SEQUENCE, STEPS = 2048, 4, 32, 2
STAGES = {"zero1": 1, "zero2": 2, "zero3": 3, "fsdp2": 3}
MIB = 2**20


class Size(NamedTuple):
    width: int
    layers: int

    def on_meta(self) -> GPT:
        with torch.device("meta"):
            return GPT(VOCABULARY, self.width, self.layers, SEQUENCE)


class Peaks(NamedTuple):
    """Bytes above the idle process."""

    startup: int
    overall: int


def initialise(model: nn.Module) -> None:
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm):
            module.reset_parameters()


def weight_bytes(module: nn.Module) -> int:
    return sum(param.nbytes for param in module.parameters())


def activation_bytes(model: GPT, rows: int) -> int:
    """What eager autograd keeps for backward, apart from weights."""
    kept: set[torch.UntypedStorage] = set()
    tokens = torch.zeros(rows, SEQUENCE, dtype=torch.long, device="meta")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(x.untyped_storage()), lambda x: x):
        next_token_loss(model, tokens, tokens)
    return sum(storage.nbytes() for storage in kept - {param.untyped_storage() for param in model.parameters()})


def arithmetic(model: GPT, stage: int, ranks: int) -> float:
    """Weights, gradients and AdamW's two moments are equally large. Each stage shards one more kind."""
    sharded = stage + 1
    state = weight_bytes(model) * (4 - sharded + sharded / ranks)
    return state + activation_bytes(model, BATCH // ranks) + 2 * weight_bytes(model.blocks[0])


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes() -> int:
    """The kernel's mark has only the shared pages that this rank touched, so the rest of each segment is added."""
    segments = re.findall(r"memfd:.*\nSize: +(\d+)[\s\S]*?\nRss: +(\d+)", Path("/proc/self/smaps").read_text())
    return status_bytes("VmHWM") + 1024 * sum(int(size) - int(resident) for size, resident in segments)


def started(row: str, model: GPT, tokens: Tensor, in_loop: bool) -> Step:
    if row == "fsdp2":
        warnings.filterwarnings("ignore", "DTensor random operators")
        initialise(shard_blocks(model).to_empty(device="cpu"))
        return on_own_rows(one_device(model))
    optimizer = adamw(model.parameters())
    program = ap.parallelize(
        partial(next_token_loss, model),
        partial(initialise, model),
        model,
        inputs=(tokens, tokens),
        strategy=ap.Strategy(zero=STAGES[row]),
        optimizer=optimizer,
        device="cpu",
    )
    program.function(lambda: torch.zeros(()))()  # Any first call runs startup.
    return training(program, optimizer) if in_loop else program.step


def run_rank(row: str, size: Size, in_loop: bool = False) -> Peaks:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    idle = status_bytes("VmRSS")
    tokens = torch.randint(VOCABULARY, (BATCH, SEQUENCE), generator=torch.Generator().manual_seed(1))
    step = started(row, size.on_meta(), tokens, in_loop)
    startup = peak_bytes() - idle
    for _ in range(STEPS):
        if not (loss := step(tokens, tokens)).isfinite():
            raise RuntimeError(f"{row} gives the loss {loss}")
    peaks = Peaks(startup, peak_bytes() - idle)
    dist.destroy_process_group()
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--ranks", nargs="+", type=int, choices=(2, 4), default=[2, 4])
    parser.add_argument("--rows", nargs="+", choices=STAGES, default=list(STAGES))
    args = parser.parse_args()
    if args.layers < 1 or args.width < 1 or args.width % HEAD_SIZE:
        parser.error(f"--layers must be at least 1, and --width a multiple of {HEAD_SIZE}")
    size = Size(args.width, args.layers)
    model = size.on_meta()
    print(
        f"{weight_bytes(model) / 4e6:.0f}M parameters, {weight_bytes(model) / MIB:.0f} MiB. The worst rank, in MiB:\n"
    )
    print("| ranks | row | peak in startup | peak | arithmetic | over |\n| --- | --- | --- | --- | --- | --- |")
    for ranks in args.ranks:
        for row in args.rows:
            expected = arithmetic(model, STAGES[row], ranks)
            available = 1024 * int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0])
            if (needed := ranks * (expected + status_bytes("VmRSS"))) > available:
                print(f"{row} on {ranks} ranks is left out: it needs {needed / MIB:.0f} MiB free", file=sys.stderr)
                continue
            startup, peak = map(max, zip(*ap.launch(run_rank, ranks, args=(row, size))))
            cells = " | ".join(f"{each / MIB:.0f}" for each in (startup, peak, expected))
            print(f"| {ranks} | {row} | {cells} | {peak / expected - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
