"""The rows of the step benchmark. A new row is one function from a model to its step, and one entry in `ROWS`.

--rows takes rows and these groups, and a group brings its rows' peers along.

- headline: PyTorch's tools on gloo, and autopar with their matmul kernel. DDP has `gradient_as_bucket_view` and
  `static_graph`. DTensor's q, k and v share one all-reduce in backward. ZeroRedundancyOptimizer's `overlap_with_ddp` is
  off, since that skips the first updates and so trains another model. FSDP2 shards each block and the root. Pipelining
  has 1F1B and 4 microbatches, split by hand at the fastest cut measured for its width.
- default, gloo, inductor: autopar as it comes, on the peers' transport, and with Inductor.
- compiled: the peers under torch.compile, with static shapes. A graph break or Dynamo's recompile limit fails the row,
  so none runs eagerly by accident.
- jax: the same GPT, weights, batches and AdamW as one jitted step. It needs `make .venv/installed-jax`.
- schedules: pipelining's other schedules, and autopar's "zero_bubble" against the fastest of them.
- limits: eager PyTorch on one rank's share, with no communication. They pay for eager autograd and use MKL, so a
  compiled step can beat them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import autopar as ap
from benchmarks.jax_step import JaxStep
from benchmarks.pipelines import MICROBATCHES, Pipeline, best_cuts
from examples.gpt import GPT, next_token_loss

RANKS = 2
TP_SPECS = {"*.attn.q.weight": ("tp", None), "*.mlp.up.weight": ("tp", None)}

Step = Callable[[Tensor, Tensor], Tensor]
"""Trains on the global batch. The mean over the ranks of what it returns is the batch's loss."""

STRATEGIES = {"dp": "dp", "tp": "tp", "zero1": "zero=1", "zero3": "zero=3", "pp": "pp"}
"""autopar's default row for each strategy, and the strategy's name in the tables."""

# Without `fullgraph`, Dynamo would run what it cannot compile eagerly and say nothing.
torch_compile = partial(torch.compile, fullgraph=True, dynamic=False)


@dataclass(frozen=True)
class Row:
    strategy: str
    tool: str
    build: Callable[[GPT], Step]
    group: str = "headline"
    peer: str | tuple[str, ...] = ()
    """The row that this one's speed-up is measured against. Several stand for the fastest of them at each size."""

    @property
    def label(self) -> str:
        return f"{STRATEGIES[self.strategy]}: {self.tool}"

    @property
    def exact(self) -> bool:
        """Whether it trains the same model as one device."""
        return self.group != "limits"

    @property
    def batch_parts(self) -> int:
        """The batch must be a multiple of this."""
        return MICROBATCHES if self.strategy == "pp" else RANKS

    @property
    def peers(self) -> tuple[str, ...]:
        return (self.peer,) if isinstance(self.peer, str) else self.peer


def adamw(params: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=1e-3, fused=True)


class Loss(nn.Module):
    """The model with its loss, so that a compiler sees both."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return next_token_loss(self.model, x, y)


def loss_of(model: nn.Module, compiles: bool = False) -> Any:
    return torch_compile(Loss(model)) if compiles else Loss(model)


def training(compute_loss: Step, optimizer: torch.optim.Optimizer) -> Step:
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def on_own_rows(step: Step) -> Step:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return lambda x, y: step(x.chunk(ranks)[rank], y.chunk(ranks)[rank])


def one_device(model: GPT) -> Step:
    return training(loss_of(model), adamw(model.parameters()))


def replicated(model: GPT, compiles: bool) -> nn.Module:
    """Inside DDP, Dynamo cuts the graph at the buckets, so all-reduces still overlap with backward."""
    return DistributedDataParallel(loss_of(model, compiles), gradient_as_bucket_view=True, static_graph=True)


def ddp(model: GPT, compiles: bool = False) -> Step:
    return on_own_rows(training(replicated(model, compiles), adamw(model.parameters())))


def zero_redundancy(model: GPT, compiles: bool = False) -> Step:
    wrapped = replicated(model, compiles)
    # With bucket views each rank broadcasts its parameters once, and not one at a time.
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, lr=1e-3, fused=True
    )
    return on_own_rows(training(wrapped, optimizer))


def shard_blocks(model: GPT) -> GPT:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(model: GPT, compiles: bool = False) -> Step:
    if not compiles:
        return on_own_rows(one_device(shard_blocks(model)))
    # As in torchtitan, each block and the loss are graphs of their own, and FSDP's hooks run between them.
    for block in model.blocks:
        block.forward = torch_compile(block.forward)
    of_logits = torch_compile(lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()))
    shard_blocks(model)
    return on_own_rows(training(lambda x, y: of_logits(model(x), y), adamw(model.parameters())))


def dtensor(model: GPT, compiles: bool = False) -> Step:
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in model.blocks:
        plan = {
            # With one DTensor as their input, q, k and v share one all-reduce in backward instead of taking three.
            "attn": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
            **{name: ColwiseParallel() for name in ("attn.q", "attn.k", "attn.v", "mlp.up")},
            **{name: RowwiseParallel() for name in ("attn.out", "mlp.down")},
        }
        parallelize_module(block, mesh, plan)
    # One call of the fused kernel cannot take both DTensors and plain tensors.
    groups = [[p for p in model.parameters() if isinstance(p, DTensor) == kind] for kind in (True, False)]
    return training(loss_of(model, compiles), adamw([{"params": group} for group in groups]))


def pipelining(model: GPT, schedule: str = "1F1B", compiles: bool = False) -> Step:
    pipeline = Pipeline(model, schedule, best_cuts(model, schedule), torch_compile if compiles else lambda part: part)
    optimizer = adamw(pipeline.parameters)

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = pipeline.forward_backward(x, y)
        optimizer.step()
        return loss

    return step


def dp_limit(model: GPT) -> Step:
    return on_own_rows(one_device(model))


def tp_limit(model: GPT) -> Step:
    """A model with one rank's share of each block. Both real plans keep the embeddings and the head whole too."""
    for block in model.get_submodule("blocks").children():
        for name in ("attn.q", "attn.k", "attn.v", "mlp.up", "attn.out", "mlp.down"):
            outputs, inputs = block.get_parameter(f"{name}.weight").shape
            by_row = name in ("attn.out", "mlp.down")
            share = nn.Linear(inputs // RANKS, outputs) if by_row else nn.Linear(inputs, outputs // RANKS)
            block.set_submodule(name, share)
    return one_device(model)


def parallelized(
    model: GPT,
    mesh: ap.Mesh,
    specs: dict[str, Any] | None = None,
    backend: str = "shm",
    in_loop: bool = False,
    **strategy: Any,
) -> Step:
    loss, optimizer = partial(next_token_loss, model), adamw(model.parameters())
    options = {"mesh": mesh, "specs": specs, "strategy": ap.Strategy(**strategy), "backend": backend, "device": "cpu"}
    program = ap.parallelize(loss, None, model, optimizer=optimizer, **options)
    return training(program, optimizer) if in_loop else program.step


def with_torch_matmul(build: Callable[[GPT], Step], model: GPT) -> Step:
    """autopar chooses its kernels in the first step. Later ones run with oneDNN on, as the peers' do: GELU uses it."""
    step, is_first = build(model), True

    def wrapped(x: Tensor, y: Tensor) -> Tensor:
        nonlocal is_first
        if not is_first:
            return step(x, y)
        is_first = False
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return step(x, y)

    return wrapped


def peer_rows(name: str, row: Row) -> dict[str, Row]:
    compiled = replace(row, tool=f"{row.tool}, torch.compile", build=partial(row.build, compiles=True))
    return {name: row, f"{name}-compiled": replace(compiled, group="compiled", peer=name)}


def autopar_rows(strategy: str, peer: str, build: Callable[..., Step]) -> dict[str, Row]:
    row = partial(Row, strategy, peer=peer)
    return {
        f"{strategy}-gloo": row("autopar, gloo alone", partial(build, backend="gloo"), "gloo"),
        f"{strategy}-matmul": row("autopar, with torch's matmul kernel", partial(with_torch_matmul, build)),
        f"{strategy}-inductor": row("autopar, with Inductor", partial(build, inductor=True), "inductor"),
        strategy: row("autopar, default kernel", build, "default"),
    }


def schedule_row(schedule: str) -> Row:
    return Row("pp", f"pipelining, {schedule}", partial(pipelining, schedule=schedule), "schedules")


autopar_dp = partial(parallelized, mesh=ap.Mesh(dp=RANKS))
autopar_tp = partial(parallelized, mesh=ap.Mesh(tp=RANKS), specs=TP_SPECS)
autopar_pp = partial(parallelized, mesh=ap.Mesh(pp=RANKS), microbatches=MICROBATCHES)
zero_bubble = partial(autopar_pp, schedule="zero_bubble")
best_row = partial(Row, "pp", group="schedules", peer=("pipelining", "interleaved", "zbv", "dualpipev"))

ROWS = {
    **peer_rows("ddp", Row("dp", "DDP", ddp)),
    "dp-jax": Row("dp", "JAX", partial(JaxStep, axis="dp"), "jax", peer="ddp"),
    **autopar_rows("dp", "ddp", autopar_dp),
    "dp-limit": Row("dp", "no communication", dp_limit, "limits", peer="ddp"),
    **peer_rows("dtensor", Row("tp", "DTensor", dtensor)),
    "tp-jax": Row("tp", "JAX", partial(JaxStep, axis="tp"), "jax", peer="dtensor"),
    **autopar_rows("tp", "dtensor", autopar_tp),
    "tp-limit": Row("tp", "no communication", tp_limit, "limits", peer="dtensor"),
    **peer_rows("zro", Row("zero1", "ZeroRedundancyOptimizer", zero_redundancy)),
    **autopar_rows("zero1", "zro", partial(autopar_dp, zero=1)),
    **peer_rows("fsdp2", Row("zero3", "FSDP2", fsdp2)),
    **autopar_rows("zero3", "fsdp2", partial(autopar_dp, zero=3)),
    **peer_rows("pipelining", Row("pp", "pipelining, 1F1B", pipelining)),
    **autopar_rows("pp", "pipelining", autopar_pp),
    "interleaved": schedule_row("Interleaved1F1B"),
    "zbv": schedule_row("ZBVZeroBubble"),
    "dualpipev": schedule_row("DualPipeV"),
    "pp-best-gloo": best_row("autopar, zero bubble, gloo alone", partial(zero_bubble, backend="gloo")),
    "pp-best-matmul": best_row(
        "autopar, zero bubble, with torch's matmul kernel", partial(with_torch_matmul, zero_bubble)
    ),
    "pp-best": best_row("autopar, zero bubble", zero_bubble),
}
GROUPS = list(dict.fromkeys(row.group for row in ROWS.values()))
