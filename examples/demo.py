"""Trains a small byte-level GPT on Python's own documentation, tensor-parallel. Needs no download.

autopar run -n 2 examples/demo.py                # one process for each rank
torchrun --nproc-per-node 2 examples/demo.py     # the same
python examples/demo.py --dp 2 --tp 2            # all ranks in this process
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import torch
from gpt import GPT, next_token_loss
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from torch import Tensor

import autopar as ap

BATCH, CONTEXT = 16, 32
PROMPT = b"The function "


def main() -> None:
    args = parse_args()
    console = Console(quiet=ap.rank() != 0, highlight=False)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))

    torch.manual_seed(0)  # Every rank draws the same batches, and reads only its part of each.
    model = GPT(vocabulary=256, width=128, layers=2, context=CONTEXT)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1 - step / args.steps))

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return next_token_loss(model, x, y)

    # Two patterns say how to split a block. The compiler infers the rest, and adds the communication.
    specs = {"*.attn.q.weight": ("tp", None), "*.mlp.up.weight": ("tp", None)}
    mesh = ap.Mesh(dp=args.dp, tp=args.tp)
    program = ap.parallelize(loss, None, model, mesh=mesh, specs=specs, optimizer=optimizer, inputs=random_batch(text))

    console.rule("[bold]The plan")
    console.out(program.explain(), end="\n\n")

    console.rule("[bold]Training")
    size, processes = sum(param.numel() for param in model.parameters()), ap.world_size()
    where = f"{processes} processes" if processes > 1 else "one process"
    console.print(f"{size:,} parameters, {len(text):,} bytes of text, {program.mesh.size} ranks in {where}\n")
    with Report(console, args.steps) as report:
        for _ in range(args.steps):
            report.record(program.step(*random_batch(text)).item())
            schedule.step()

    program.gather(rank=0)
    if ap.rank() == 0:
        console.print()
        console.rule("[bold]A sample from the trained model, in plain PyTorch")
        console.print(sample(model), markup=False, emoji=False)


def random_batch(text: Tensor) -> tuple[Tensor, Tensor]:
    rows = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
    return rows[:, :-1], rows[:, 1:]


@torch.no_grad()
def sample(model: GPT, length: int = 220) -> str:
    tokens = torch.tensor([list(PROMPT)])
    for _ in range(length):
        logits = model(tokens[:, -CONTEXT:])[:, -1, ord(" ") : ord("~") + 1]  # No control codes for the terminal.
        tokens = torch.cat([tokens, ord(" ") + torch.multinomial((logits / 0.6).softmax(-1), 1)], dim=1)
    return bytes(tokens[0].tolist()).decode()


class Report(Progress):
    """About ten lines that chart the loss, above a live bar where there is a terminal."""

    def __init__(self, console: Console, steps: int) -> None:
        columns = "loss {task.fields[loss]:.3f}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self.task = self.add_task("", total=steps, loss=0.0)
        self.steps, self.began = steps, time.perf_counter()
        self.losses: list[float] = []

    def record(self, loss: float) -> None:
        self.losses.append(loss)
        self.update(self.task, advance=1, loss=loss)
        step, every = len(self.losses), max(1, self.steps // 10)
        if step in (1, self.steps) or step % every == 0:
            mean, seconds = statistics.mean(self.losses[-min(every, 10) :]), time.perf_counter() - self.began
            bar = ("#" if self.console.options.ascii_only else "━") * round(40 * mean / max(self.losses))
            self.console.print(f"step {step:4}  {seconds:5.1f} s  loss [bold]{mean:.3f}[/]  [cyan]{bar}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dp", type=int, default=-1, help="data-parallel ranks (default: what --tp leaves)")
    parser.add_argument("--tp", type=int, default=2, help="tensor-parallel ranks (default: 2)")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


if __name__ == "__main__":
    main()
