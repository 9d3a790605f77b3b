"""Times the planner on Llama-3 8B and 70B and on Qwen3-30B-A3B, beside a bare trace of the step. Allocates no weights.

8B has 8 rows of 2,048 tokens in float32. The other two have 4,096 tokens a rank, under autocast to bf16. Most of the
time goes into compiling a few candidates, and so grows with the layers. More ranks add meshes to solve. The figures
are CPU time. For the mixture it also predicts how one layer's cost on a rank grows with the job.
"""

import argparse
import gc
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import autopar as ap
from benchmarks.compile_time import SEQUENCE, bare_trace, llama3, llama3_8b

MIXTURE, TOKENS_ON_A_RANK = "30B-A3B", 4096
CUTS: dict[str, Any] = {"whole": None, "cut on dp": {"*.experts.gate_up_proj": ("dp", None, None)}}


def qwen3_moe(layers: int = 48, vocabulary: int = 151936, implementation: str = "batched_mm", **more: Any) -> nn.Module:
    """Qwen3-30B-A3B. Both of transformers' implementations compile to routed products, but autocast casts only this."""
    config = Qwen3MoeConfig(
        vocab_size=vocabulary,
        hidden_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=32,
        head_dim=128,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        use_cache=False,
        experts_implementation=implementation,
        **more,
    )
    with torch.device("meta"):
        return Qwen3MoeForCausalLM(config)


def layer_growth(specs: Any, implementation: str = "batched_mm") -> tuple[float, float]:
    """How many times the predicted compute and peak of one layer on 64 ranks are those on 8."""
    model = qwen3_moe(1, vocabulary=128, implementation=implementation)
    few, many = (
        ap.parallelize(
            lambda tokens: model(tokens, labels=tokens).loss,
            None,
            model,
            mesh=ap.Mesh(dp=ranks),
            specs=specs,
            inputs=(torch.empty(ranks, TOKENS_ON_A_RANK, dtype=torch.long, device="meta"),),
            optimizer=torch.optim.AdamW(model.parameters()),
            precision="bf16",
        ).estimate()
        for ranks in (8, 64)
    )
    return many.compute_seconds / few.compute_seconds, many.peak_bytes / few.peak_bytes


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
    parser.add_argument("--models", nargs="+", choices=["8B", "70B", MIXTURE], default=["8B", "70B", MIXTURE])
    parser.add_argument("--layers", type=int, help="by default 32, 80 and 48")
    parser.add_argument("--ranks", type=int, help="a multiple of 8; by default 64, 512 and 64")
    args = parser.parse_args()
    rows = []
    for name in args.models:
        title, length = (f"Qwen3-{name}", TOKENS_ON_A_RANK) if name == MIXTURE else (f"Llama-3 {name}", SEQUENCE)
        if name == "8B":
            model, ranks, run = llama3_8b(args.layers or 32), args.ranks or 64, auto
        elif name == "70B":
            model, ranks, run = llama3(args.layers or 80, width=8192, ffn=28672), args.ranks or 512, search
        else:
            model, ranks, run = qwen3_moe(args.layers or 48), args.ranks or 64, search
        samples = ranks // 8 if run is auto else ranks * TOKENS_ON_A_RANK // length
        tokens = torch.empty(samples, length, dtype=torch.long, device="meta")
        bare_trace(llama3_8b(1), tokens)  # So that neither side pays for torch's lazy imports.
        bare = timed(bare_trace, model, tokens)[0]
        seconds, text = timed(run, model, tokens, ranks)
        print(f"{title}, batch {samples} × {length}, predicted:\n{text}\n")
        what = "`auto=True`, to `graph(0)`" if run is auto else "`ap.plan`"
        rows.append(f"| {title} on {ranks} ranks, {what} | {bare:.1f} | {seconds:.1f} | {seconds / bare:.1f}× |")
    print("| model | `make_fx` alone, s | autopar, s | ratio |\n| --- | --- | --- | --- |", *rows, sep="\n")
    if MIXTURE in args.models:
        print(f"\n| one layer of Qwen3-{MIXTURE}, from 8 to 64 ranks | compute | memory |\n| --- | --- | --- |")
        for cut, specs in CUTS.items():
            print("| experts {} | {:.2f}× | {:.2f}× |".format(cut, *layer_growth(specs)))
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main()
