"""Times the compiler for 64 ranks beside a bare trace: on Llama-3 8B, and on a small Llama at many sequence lengths.

The model is on the meta device, with AdamW, two patterns and 8 x 2048 tokens. Each figure is a single run, after
torch's lazy imports. Each new length is traced afresh, since Python may branch on a shape. The bare traces are 8 tokens
longer, so that neither side finds its shapes in the cache of torch's fake tensors.
"""

import argparse
import statistics
import time
import warnings
from collections import Counter

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import LlamaConfig, LlamaForCausalLM

import autopar as ap

SPECS = {"*.q_proj.weight": ("tp", None), "*.up_proj.weight": ("tp", None)}
BATCH, SEQUENCE = 8, 2048
SMALL_LAYERS, SMALL_WIDTH = 4, 1024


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


def compile_step(model: nn.Module, tokens: Tensor) -> ap.Program:
    def loss(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens).loss

    optimizer = torch.optim.AdamW(model.parameters())
    mesh = ap.Mesh(dp=8, tp=8)
    return ap.parallelize(loss, None, model, mesh=mesh, specs=SPECS, inputs=(tokens,), optimizer=optimizer)


def meta_tokens(sequence: int) -> Tensor:
    return torch.empty(BATCH, sequence, dtype=torch.long, device="meta")


def time_8b(layers: int) -> None:
    model, tokens = llama3_8b(layers), meta_tokens(SEQUENCE)

    start = time.perf_counter()
    bare_nodes = len(bare_trace(model, tokens).graph.nodes)
    bare_seconds = time.perf_counter() - start

    start = time.perf_counter()
    program = compile_step(model, tokens)
    nodes = len(program.graph(0).graph.nodes)
    seconds = time.perf_counter() - start

    billions = sum(param.numel() for param in model.parameters()) / 1e9
    counts = Counter(f"{record.kind} on {'+'.join(record.axes)}" for record in program.collectives(0))
    print(f"Llama-3, {layers} layers, {billions:.2f} billion parameters, on dp=8 × tp=8\n")
    print("| | seconds | nodes |\n| --- | --- | --- |")
    print(f"| `make_fx` alone, forward and backward | {bare_seconds:.1f} | {bare_nodes} |")
    print(f"| autopar, from `parallelize` to `graph(0)` | {seconds:.1f} | {nodes} |")
    print("\nCollectives in a step:", ", ".join(f"{count} {kind}" for kind, count in counts.items()))


def time_lengths(count: int, layers: int) -> None:
    model, program = llama3(layers, SMALL_WIDTH, ffn=4 * SMALL_WIDTH), None
    lengths = range(64, 64 + 16 * count, 16)
    bare_seconds, seconds = [], []
    for length in lengths:
        start = time.perf_counter()
        # Fake tensors cache their ops by shape, so at the same length the first trace would do work for the second.
        bare_trace(model, meta_tokens(length + 8))
        bare_seconds.append(time.perf_counter() - start)

        start, tokens = time.perf_counter(), meta_tokens(length)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the program has compiled", ap.AutoparWarning)
            program = program.compile(tokens) if program else compile_step(model, tokens)
        program.graph(0)
        seconds.append(time.perf_counter() - start)

    print(f"Llama-3, {layers} layers of width {SMALL_WIDTH}, at {count} lengths from {lengths[0]} to {lengths[-1]}\n")
    print("| seconds | first length | each later one, median | slowest later one | total |\n" + "| --- " * 5 + "|")
    for label, (first, *later) in {"`make_fx` alone": bare_seconds, "autopar, to `graph(0)`": seconds}.items():
        print(
            f"| {label} | {first:.2f} | {statistics.median(later):.2f} | {max(later):.2f} | {first + sum(later):.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32, help=f"the small Llama has at most {SMALL_LAYERS}")
    parser.add_argument("--lengths", type=int, default=20, help="how many sequence lengths to compile for")
    args = parser.parse_args()
    if args.layers < 1 or args.lengths < 2:
        parser.error("--layers must be at least 1, and --lengths at least 2")
    bare_trace(llama3_8b(1), meta_tokens(SEQUENCE))  # So that neither side pays for torch's lazy imports.
    time_8b(args.layers)
    print()
    time_lengths(args.lengths, min(args.layers, SMALL_LAYERS))


if __name__ == "__main__":
    main()
