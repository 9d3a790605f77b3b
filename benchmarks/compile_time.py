"""Times the compiler for 64 ranks beside a bare trace: on Llama-3 8B, and on a small Llama at many sequence lengths.

The model is on the meta device, with AdamW, two patterns and 8 x 2048 tokens. Each figure is the CPU time of a
single run, after torch's lazy imports. The bare trace is 8 tokens longer, so that neither side finds its shapes in the
cache of torch's fake tensors. `plan_time.py` times the planner.
"""

import argparse
import gc
import statistics
import time
from collections import Counter

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import LlamaConfig, LlamaForCausalLM

import autopar as ap

SPECS = {"*.q_proj.weight": ("tp", None), "*.up_proj.weight": ("tp", None)}
BATCH, SEQUENCE = 8, 2048
SMALL_LAYERS, SMALL_WIDTH = 12, 1024


def llama3_8b(layers: int) -> nn.Module:
    return llama3(layers, width=4096, ffn=14336)


def llama3(layers: int, width: int, ffn: int) -> nn.Module:
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=ffn,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config)


def bare_trace(model: nn.Module, tokens: Tensor) -> fx.GraphModule:
    def step(params: dict[str, Tensor], buffers: dict[str, Tensor], tokens: Tensor) -> tuple[Tensor, ...]:
        loss = torch.func.functional_call(model, (params, buffers), (tokens,), {"labels": tokens}).loss
        return loss, *torch.autograd.grad(loss, list(params.values()))

    def on_cpu(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)

    # autopar traces on fake CPU tensors too. On the meta device attention would become other operations.
    with FakeTensorMode():
        params = {name: on_cpu(tensor) for name, tensor in model.named_parameters()}
        buffers = {name: on_cpu(tensor) for name, tensor in model.named_buffers()}
        tokens = on_cpu(tokens)
    return make_fx(step, tracing_mode="fake")(params, buffers, tokens)


def parallelized(model: nn.Module, mesh: ap.Mesh, strategy: ap.Strategy) -> ap.Program:
    def loss(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens).loss

    optimizer = torch.optim.AdamW(model.parameters())
    return ap.parallelize(loss, None, model, mesh=mesh, specs=SPECS, strategy=strategy, optimizer=optimizer)


def compile_step(model: nn.Module, tokens: Tensor) -> ap.Program:
    return parallelized(model, ap.Mesh(dp=8, tp=8), ap.Strategy()).compile(tokens)


def meta_tokens(sequence: int) -> Tensor:
    return torch.empty(BATCH, sequence, dtype=torch.long, device="meta")


def time_8b(layers: int) -> None:
    model, tokens = llama3_8b(layers), meta_tokens(SEQUENCE)

    gc.collect()  # Or a run would pay for an earlier one's garbage.
    start = time.process_time()
    bare_nodes = len(bare_trace(model, meta_tokens(SEQUENCE + 8)).graph.nodes)
    bare_seconds = time.process_time() - start

    gc.collect()
    start = time.process_time()
    program = compile_step(model, tokens)
    nodes = len(program.graph(0).graph.nodes)
    seconds = time.process_time() - start

    billions = sum(param.numel() for param in model.parameters()) / 1e9
    counts = Counter(f"{record.kind} on {'+'.join(record.axes)}" for record in program.collectives(0))
    print(f"Llama-3, {layers} layers, {billions:.2f} billion parameters, on dp=8 × tp=8\n")
    print("| | seconds | bare traces | nodes |\n| --- | --- | --- | --- |")
    print(f"| `make_fx` alone, forward and backward | {bare_seconds:.1f} | 1 | {bare_nodes} |")
    print(f"| autopar, from `parallelize` to `graph(0)` | {seconds:.1f} | {seconds / bare_seconds:.2f} | {nodes} |")
    print("\nCollectives in a step:", ", ".join(f"{count} {kind}" for kind, count in counts.items()))


def time_lengths(count: int, layers: int) -> None:
    model = llama3(layers, SMALL_WIDTH, ffn=4 * SMALL_WIDTH)
    program = parallelized(model, ap.Mesh(dp=2, tp=2), ap.Strategy(zero=1))
    lengths, seconds = range(64, 64 + 16 * count, 16), []
    gc.collect()
    for length in lengths:
        start = time.process_time()
        program.compile(meta_tokens(length))
        seconds.append(time.process_time() - start)

    first, second, *later = seconds
    print(f"Llama-3, {layers} layers of width {SMALL_WIDTH}, on dp=2 × tp=2 with zero=1,")
    print(f"at {count} lengths from {lengths[0]} to {lengths[-1]}\n")
    print("| `compile` | seconds | times the first |\n| --- | --- | --- |")
    rows = {
        "the first length": first,
        "the second, with a symbol": second,
        "a further length, median": statistics.median(later),
        f"all, in {program.compiles} compiles": sum(seconds),
    }
    for label, took in rows.items():
        print(f"| {label} | {took:.3f} | {took / first:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32, help=f"the small Llama has at most {SMALL_LAYERS}")
    parser.add_argument("--lengths", type=int, default=20, help="how many sequence lengths to compile for")
    args = parser.parse_args()
    if args.layers < 1 or args.lengths < 3:
        parser.error("--layers must be at least 1, and --lengths at least 3")
    bare_trace(llama3_8b(1), meta_tokens(16))  # So that neither side pays for lazy imports.
    compile_step(llama3_8b(1), meta_tokens(24)).compile(meta_tokens(32))
    time_8b(args.layers)
    print()
    time_lengths(args.lengths, min(args.layers, SMALL_LAYERS))


if __name__ == "__main__":
    main()
