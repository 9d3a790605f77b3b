"""Trains transformers' Qwen3-MoE with autopar, DDP, FSDP2 and transformers' expert parallelism, on two CPU ranks.

- The model is Qwen3-30B-A3B with 2 layers and every width divided by 4: 128 experts of which a token takes 8, and
  2,048 classes, so that the head keeps about its share of the work.
- There are tables for 128 and 512 tokens a rank, the fewest and the most of `step_time.py`, and for 4,096. With many, a
  CPU's step is mostly products, which all rows share. With few, it is also the traffic and the update, whose cost
  depends on the weights alone.
- All rows start from the same weights, and train on the same batches in fp32 with fused AdamW, on one thread a rank.
  There is no balancing loss, since the peers would take it over each rank's own rows. Instead the embeddings
  start with a deviation of 1, which spreads the tokens over all experts.
- The peers' experts run as "grouped_mm". "eager" is slower, and "batched_mm" copies an expert for each token. DDP has
  `gradient_as_bucket_view` and `static_graph`, and FSDP2 keeps the gathered weights for backward. transformers has a
  row for each way in which it trains cut experts.
- Each row's first losses must be within 1e-4 of one device's. The peers then take turns, and after them the fastest
  peer and autopar's rows. The slower process counts, and a cell is the median. Use an idle machine with 16 GiB free.
- The peak is the most that one rank's tensors take, by torch's profiler, beside `estimate()`'s.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import autopar as ap
from autopar.runtime.allocator import keep_freed_memory
from autopar.runtime.measuring.meter import peak_bytes
from benchmarks.contenders import RANKS, Step, on_own_rows, training
from benchmarks.estimates import shared_bytes
from benchmarks.sequence import CPUS, MIB, slowest
from benchmarks.step_time import say, train
from benchmarks.tables import markdown
from benchmarks.workloads import VOCABULARY, Batch, Size, new_batches

TARGET, TOLERANCE, CHECKED_STEPS = 1.3, 1e-4, 3
CUT = {"*.experts.gate_up_proj": ("dp", None, None)}


def qwen3_moe(width: int, layers: int) -> Any:
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=2,
        head_dim=width // 8,
        moe_intermediate_size=width * 3 // 8,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(config)
    # With the default of 0.02, attention's mean drowns the tokens, and nearly all pick the same few experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model


def loaded(folder: str, **options: Any) -> Any:
    """The weights are copied out of the mapped file, where they are not aligned to the cache's lines."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="grouped_mm", **options)
    with torch.no_grad():
        for param in model.parameters():
            local = param._local_tensor if isinstance(param, DTensor) else param
            local.set_(local.clone())
    return model.train()


def loss_of(model: Any, x: Tensor, y: Tensor) -> Tensor:
    return model(input_ids=x, labels=y, shift_labels=y).loss


def adamw(model: Any) -> torch.optim.Optimizer:
    """One call of the fused kernel takes tensors of only one mesh."""
    groups: dict[Any, list[Tensor]] = {}
    for param in model.parameters():
        groups.setdefault(param.device_mesh if isinstance(param, DTensor) else None, []).append(param)
    return torch.optim.AdamW([{"params": group} for group in groups.values()], lr=1e-4, fused=True)


def eager(model: Any) -> Step:
    return training(partial(loss_of, model), adamw(model))


def ddp(folder: str) -> Step:
    return on_own_rows(eager(DistributedDataParallel(loaded(folder), gradient_as_bucket_view=True, static_graph=True)))


def fsdp2(folder: str) -> Step:
    model, mesh = loaded(folder), init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return on_own_rows(eager(model))


def expert_parallel(folder: str, **options: Any) -> Step:
    """Under `tp_size`, both ranks take the whole batch."""
    config = transformers.distributed.DistributedConfig(ep_size=RANKS, **options)
    step = eager(loaded(folder, distributed_config=config))
    return on_own_rows(step) if "fsdp_size" in options else step


def parallelized(folder: str, specs: Any = None, backend: str = "shm") -> ap.Program:
    model, cluster = loaded(folder), replace(CPUS, shared_memory=backend == "shm")
    options = {"mesh": ap.Mesh(dp=RANKS), "specs": specs, "strategy": ap.Strategy(cluster=cluster)}
    return ap.parallelize(partial(loss_of, model), None, model, optimizer=adamw(model), backend=backend, **options)


KEPT = {"model.layers.*": "keep_full_weight"}
PEERS: dict[str, tuple[str, Callable[[str], Step]]] = {
    "ddp": ("DDP", ddp),
    "fsdp2": ("FSDP2", fsdp2),
    "ep": ("transformers, all-to-all and FSDP2", partial(expert_parallel, fsdp_size=RANKS, fsdp_plan=KEPT)),
    "ep-tp": ("transformers, all-to-all and tp", partial(expert_parallel, tp_size=RANKS)),
    "ep-sum": (
        "transformers, all-reduce and tp",
        partial(expert_parallel, tp_size=RANKS, ep_implementation="all_reduce"),
    ),
}
OURS: dict[str, tuple[str, Callable[[str], ap.Program]]] = {
    "whole": ("autopar, experts whole", parallelized),
    "cut-gloo": ("autopar, experts cut, gloo alone", partial(parallelized, specs=CUT, backend="gloo")),
    "cut": ("autopar, experts cut", partial(parallelized, specs=CUT)),
}


def started(name: str, folder: str, batches: list[Batch]) -> tuple[Step, Tensor, list[str]]:
    """A row's step, its first losses, and for autopar the cells on memory."""
    if name in PEERS:
        step = PEERS[name][1](folder)
        return step, train(step, batches)[0], ["", ""]
    programs, losses = [], []

    def step_on(part: slice) -> None:
        losses.append(train(programs[0].step, batches[part])[0])

    def start() -> Callable[[], None]:
        programs.append(OURS[name][1](folder))
        step_on(slice(1))
        return partial(step_on, slice(1, None))

    peak = peak_bytes(start, torch.device("cpu"))
    # The profiler sees all ranks' copies of a bucket in shared memory.
    peak, predicted = slowest(peak - (RANKS - 1) * shared_bytes(programs[0])), programs[0].estimate().peak_bytes
    return (
        programs[0].step,
        torch.cat(losses),
        [f"{peak / MIB:.0f}", f"{predicted / MIB:.0f} ({predicted / peak - 1:+.0%})"],
    )


class Timed(NamedTuple):
    seconds: float
    memory: list[str]


def run_rank(
    rows: list[str], size: Size, rounds: int, folder: str, expected: list[float] | None
) -> tuple[dict[str, Timed], list[float]]:
    """Also gives one device's losses, which it computes if they are not yet known."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Its own plan for tp names layers that this model lacks.
    keep_freed_memory()  # So the peers gain from autopar's allocator setting too.
    batches = new_batches(size)
    expected = expected or train(eager(loaded(folder)), batches[:CHECKED_STEPS])[0].tolist()
    steps, memory = {}, {}
    for name in rows:
        steps[name], losses, memory[name] = started(name, folder, batches[:CHECKED_STEPS])
        if not (difference := (losses - losses.new_tensor(expected)).abs().max()) <= TOLERANCE:
            raise RuntimeError(f"{name} gives the losses {losses.tolist()}, but one device gives {expected}")
        say(f"{size}, {name}: losses agree within {difference:.0e}")
    # No row should pay for the collector's walks over the others' objects.
    gc.collect()
    gc.freeze()
    seconds: dict[str, list[float]] = {name: [] for name in rows}
    order = random.Random(0)
    for index in range(CHECKED_STEPS, CHECKED_STEPS + rounds):
        for name in order.sample(rows, len(rows)):
            dist.barrier()
            begun = time.perf_counter()
            steps[name](*batches[index % len(batches)]).item()
            seconds[name].append(slowest(time.perf_counter() - begun))
    dist.destroy_process_group()
    return {name: Timed(statistics.median(seconds[name]), memory[name]) for name in rows}, expected


def compared(rows: list[str], size: Size, rounds: int, folder: str) -> str:
    """All rows at once would not fit in memory. So the peers race first, and then the winner races autopar."""
    peers, ours = [name for name in PEERS if name in rows], [name for name in OURS if name in rows]
    found, expected = dict[str, Timed](), None
    if len(peers) > 1 or not ours:
        found, expected = ap.launch(run_rank, RANKS, args=(peers, size, rounds, folder, None))[0]
        peers = [min(peers, key=lambda name: found[name].seconds)]
    if ours:
        found |= ap.launch(run_rank, RANKS, args=(peers + ours, size, rounds, folder, expected))[0][0]
    best = min((each.seconds for name, each in found.items() if name in PEERS), default=None)
    lines = [["row", "step s", f"speed over the best peer (target {TARGET})", "peak MiB", "estimate() MiB"]]
    for name, (took, memory) in found.items():
        lines.append([(PEERS | OURS)[name][0], f"{took:.3f}", f"{best / took:.2f}" if best else "", *memory])
    return markdown(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8, help="the rows of both ranks together")
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 128, 1024], help="in each row")
    parser.add_argument("--rows", nargs="+", choices=[*PEERS, *OURS], default=[*PEERS, *OURS])
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    if (
        min(asked.rounds, asked.layers, *asked.tokens, asked.batch, asked.width) < 1
        or asked.batch % 2
        or asked.width % 32
    ):
        parser.error("it takes at least 1 round, 1 layer and 1 token, an even batch, and a width of 32, 64 and so on")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:  # transformers cuts a model only as it loads it.
        qwen3_moe(asked.width, asked.layers).save_pretrained(folder)
        for tokens in asked.tokens:
            table = compared(asked.rows, Size(asked.width, asked.batch, tokens), asked.rounds, folder)
            heading = f"Qwen3-MoE of width {asked.width}, {asked.layers} layers, {asked.batch} x {tokens:,} tokens"
            print(f"\n{heading}:\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
