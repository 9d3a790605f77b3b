"""Fine-tunes a pretrained model with LoRA on rows of many lengths, on 2 ranks, beside DDP. Compiles are included.

Each rank takes one row of random tokens in each step. Lengths are log-uniform from 20 to 300, as most chats are short.
DDP's rows are never padded, and autopar pads the shorter row to the longer. Both minimise the mean over the step's
tokens, and their first losses must agree. Then steps at one length take turns, with a symbol for it and without.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, logging

import autopar as ap
from benchmarks.tables import markdown

RANKS, SHORTEST, LONGEST, STEADY_LENGTH = 2, 20, 300, 64
PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}
TOLERANCE, COMPARED_STEPS = 1e-3, 40
"""Training then amplifies rounding: after 200 steps, DDP from weights that differ in the last bit is off by 0.02."""

Batch = dict[str, Tensor]


class Trained(NamedTuple):
    seconds: list[float]
    losses: list[float]
    compiles: int = 0


def adapted(name: str) -> tuple[Any, torch.optim.Optimizer]:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    return model, torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], 1e-4, fused=True)


def own_row(lengths: Sequence[int], vocabulary: int) -> Batch:
    generator = torch.Generator().manual_seed(math.prod(lengths) + ap.rank())
    tokens = torch.randint(vocabulary, (1, lengths[ap.rank()]), generator=generator)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens.clone()}


def timed(step: Callable[[Sequence[int]], float], lengths: Sequence[Sequence[int]]) -> Trained:
    trained = Trained([], [])
    dist.barrier()
    for each in lengths:
        start = time.perf_counter()
        trained.losses.append(step(each))
        trained.seconds.append(time.perf_counter() - start)
    return trained


def with_ddp(name: str, lengths: Sequence[Sequence[int]]) -> Trained:
    model, optimizer = adapted(name)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def step(lengths: Sequence[int]) -> float:
        share = (lengths[ap.rank()] - 1) / sum(length - 1 for length in lengths)
        loss = wrapped(**own_row(lengths, model.config.vocab_size), use_cache=False).loss * share
        (loss * RANKS).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    trained = timed(step, lengths)
    dist.all_reduce(losses := torch.tensor(trained.losses))
    return trained._replace(losses=losses.tolist())


def parallelized(name: str, **options: Any) -> tuple[ap.Program, Callable[[Sequence[int]], float]]:
    model, optimizer = adapted(name)

    def loss(batch: Batch) -> Tensor:
        return model(**batch, use_cache=False).loss

    def step(lengths: Sequence[int]) -> float:
        return program.step(ap.local(own_row(lengths, model.config.vocab_size), pad=PADDING)).item()

    program = ap.parallelize(loss, None, model, mesh=ap.Mesh(dp=RANKS), optimizer=optimizer, device="cpu", **options)
    return program, step


def measure(args: argparse.Namespace) -> tuple[Trained, Trained, list[float]]:
    """DDP's run, autopar's, and the median seconds of a steady step with a symbol and without."""
    logging.disable_progress_bar()
    dist.init_process_group("gloo")
    draws = random.Random(0)
    lengths = [
        [round(SHORTEST * (LONGEST / SHORTEST) ** draws.random()) for _ in range(RANKS)] for _ in range(args.steps)
    ]
    theirs = with_ddp(args.model, lengths)
    program, step = parallelized(args.model)
    ours = timed(step, lengths)._replace(compiles=program.compiles)
    steady = []
    if args.rounds:
        # The first step's length has a plain trace of its own.
        same = [[STEADY_LENGTH + (max(lengths[0]) == STEADY_LENGTH)] * RANKS]
        steps = step, parallelized(args.model, varying={})[1]
        rounds = [[timed(each, same).seconds[0] for each in steps] for _ in range(args.rounds + 1)]
        steady = list(map(statistics.median, zip(*rounds[1:])))
    dist.destroy_process_group()
    return theirs, ours, steady


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=20, help="steady steps of each kind; 0 leaves them out")
    args = parser.parse_args()
    if args.steps < 3 or args.rounds < 0:
        parser.error("--steps must be at least 3, and --rounds at least 0")
    theirs, ours, steady = ap.launch(measure, RANKS, args=(args,))[0]
    lines = [["", f"{args.steps} steps, s", "the first two, s", "the others, s", "compiles", "last loss"]]
    for label, (seconds, losses, compiles) in {"DDP": theirs, "autopar": ours}.items():
        times = (f"{sum(part):.1f}" for part in (seconds, seconds[:2], seconds[2:]))
        lines.append([label, *times, str(compiles), f"{losses[-1]:.4f}"])
    print(f"{markdown(lines)}\n\nautopar's speed-up: {sum(theirs.seconds) / sum(ours.seconds):.2f}")
    if steady:
        symbolic, plain = steady
        times_text = f"{symbolic * 1e3:.1f} ms with a symbol and {plain * 1e3:.1f} ms without"
        print(f"A steady step: {times_text}, {symbolic / plain - 1:+.1%} (target: within 3%)")
    if not all(abs(first - second) <= TOLERANCE for first, second in zip(theirs.losses[:COMPARED_STEPS], ours.losses)):
        raise SystemExit(f"the losses differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
