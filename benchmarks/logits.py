"""Compares a head and its loss in blocks with torch's `F.linear_cross_entropy`, on a CPU: forward and backward.

- 8,192 tokens of width 256 and 32,768 classes, in float32. Both the hidden states and the weight get a gradient.
- The peak is the most that tensors take beyond the inputs, by torch's profiler. The two gradients are 40 MiB of it.
- The time is the processor's, on one thread, for that one step. For autopar it includes compiling.
- `--whole` adds the rows that need about 4 GiB.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import autopar as ap
from autopar.runtime.measuring.meter import peak_bytes

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
Step = Callable[[], Any]
MIB = 2**20


def plain(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight), labels)


def capped(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(30 * torch.tanh(functional.linear(hidden, weight) / 30), labels)


def as_step(forward: Callable[[], Tensor], *inputs: Tensor) -> Step:
    def step() -> Tensor:
        (loss := forward()).backward()
        for each in inputs:
            each.grad = None
        return loss.detach()

    return step


def eager(loss: Loss, hidden: Tensor, weight: Tensor, labels: Tensor) -> Step:
    return as_step(partial(loss, hidden, weight, labels), hidden, weight)


def compiled(loss: Loss, block: int | None, hidden: Tensor, weight: Tensor, labels: Tensor) -> Step:
    params, strategy = {"hidden": hidden, "weight": weight}, ap.Strategy(logit_block=block)
    program = ap.parallelize(lambda labels: loss(hidden, weight, labels), None, params, strategy=strategy)
    program.function(lambda: hidden.sum() + weight.sum())()  # It takes over the inputs now, so that they do not count.
    return as_step(partial(program, labels), hidden, weight)


def contenders(whole: bool, blocks: list[int]) -> Iterator[tuple[str, Callable[..., Step]]]:
    yield "autopar, soft-capped", partial(compiled, capped, None)
    yield "autopar", partial(compiled, plain, None)
    for block in blocks:
        yield f"autopar, logit_block={block}", partial(compiled, plain, block)
    if fused := getattr(functional, "linear_cross_entropy", None):
        options = torch.nn.LinearCrossEntropyOptions
        yield "linear_cross_entropy, default chunks", partial(eager, partial(fused, options=options()))
        for block in blocks:
            chunked = partial(fused, options=options(batch_chunk_size=block))
            yield f"linear_cross_entropy, chunks of {block}", partial(eager, chunked)
        if whole:
            yield "linear_cross_entropy, no options", partial(eager, fused)
    if whole:
        yield "autopar, soft-capped, logit_block=0", partial(compiled, capped, 0)


def measure(step: Step) -> tuple[int, float, float]:
    found = []

    def timed() -> None:
        started = time.process_time()
        found.extend([float(step()), time.process_time() - started])

    return peak_bytes(lambda: timed, torch.device("cpu")), found[1], found[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--classes", type=int, default=32768)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--blocks", type=int, nargs="*", default=[], help="also run both with so many tokens at a time")
    parser.add_argument("--whole", action="store_true")
    asked = parser.parse_args()
    torch.set_num_threads(1)
    print("| | peak, MiB | of the logits | seconds | loss |\n| --- | --- | --- | --- | --- |")
    for name, make in contenders(asked.whole, asked.blocks):
        torch.manual_seed(0)
        hidden, weight = torch.randn(asked.tokens, asked.width), torch.randn(asked.classes, asked.width) / 16
        labels = torch.randint(asked.classes, (asked.tokens,))
        peak, seconds, loss = measure(make(hidden.requires_grad_(), weight.requires_grad_(), labels))
        share = peak / (4 * asked.tokens * asked.classes)
        print(f"| {name} | {peak / MIB:.1f} | {share:.3f} | {seconds:.2f} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
