"""Times the planner on Llama-3 8B and 70B, beside a bare trace of the same step. Allocates no weights.

8B has 8 rows of 2,048 tokens in float32, and 70B has 1,024 rows in bf16. Most of the time goes into compiling a few
candidates, and so grows with the layers. More ranks add meshes to solve. The figures are CPU time.
"""

import argparse
import gc
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import autopar as ap
from benchmarks.compile_time import SEQUENCE, bare_trace, llama3, llama3_8b


def timed(run: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    gc.collect()  # Or a run would pay for an earlier one's garbage.
    start = time.process_time()
    result = run(*args)
    return time.process_time() - start, result


def auto(model: nn.Module, tokens: Tensor, ranks: int) -> str:
    program = ap.parallelize(
        lambda tokens: model(tokens, labels=tokens).loss,
        None,
        model,
        mesh=ap.Mesh(dp=ranks // 8, tp=8),
        inputs=(tokens,),
        strategy=ap.Strategy(auto=True),
        optimizer=torch.optim.AdamW(model.parameters()),
    )
    program.graph(0)
    return program.explain().partition("\nCollectives")[0]


def search(model: nn.Module, tokens: Tensor, ranks: int) -> str:
    loss = lambda tokens: model(tokens, labels=tokens).loss  # noqa: E731
    plans = ap.plan(loss, model, inputs=(tokens,), world_size=ranks, precision="bf16")
    return "\n".join([repr(plans[0]), str(plans[0].estimate), *(repr(plan).splitlines()[0] for plan in plans[1:])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=["8B", "70B"], default=["8B", "70B"])
    parser.add_argument("--layers", type=int, help="by default 32 and 80")
    parser.add_argument("--ranks", type=int, help="a multiple of 8; by default 64 and 512")
    args = parser.parse_args()
    rows = []
    for name in args.models:
        if name == "8B":
            model, ranks, run = llama3_8b(args.layers or 32), args.ranks or 64, auto
        else:
            model, ranks, run = llama3(args.layers or 80, width=8192, ffn=28672), args.ranks or 512, search
        tokens = torch.empty(ranks // 8 if run is auto else ranks * 2, SEQUENCE, dtype=torch.long, device="meta")
        bare_trace(llama3_8b(1), tokens)  # So that neither side pays for torch's lazy imports.
        bare = timed(bare_trace, model, tokens)[0]
        seconds, text = timed(run, model, tokens, ranks)
        print(f"Llama-3 {name}, batch {len(tokens)} × {SEQUENCE}, predicted:\n{text}\n")
        what = "`auto=True`, to `graph(0)`" if run is auto else "`ap.plan`"
        rows.append(f"| {name} on {ranks} ranks, {what} | {bare:.1f} | {seconds:.1f} | {seconds / bare:.1f}× |")
    print("| Llama-3 | `make_fx` alone, s | autopar, s | ratio |\n| --- | --- | --- | --- |", *rows, sep="\n")
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main()
