"""A training step for each row of the GPU benchmark: in bf16, with float32 weights and fused AdamW."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.testing._internal.distributed.fake_pg import FakeStore

import autopar as ap
from autopar.cli.one_rank import OneRank
from autopar.cost.estimate import Estimate
from benchmarks.gpu.models import UNMASKED, Task, loss_of, new_batch, new_task
from benchmarks.gpu.rows import CONTENDERS, RANKS, WORKLOADS, Row, Settings

TP_SPECS = {f"*.{name}.weight": ("tp", None) for name in ("q_proj", "up_proj", "embed_tokens", "lm_head")}
SPECS = {"tp": TP_SPECS, "ep": {"*.experts.gate_up_proj": ("dp", None, None)}}


class Trainer(NamedTuple):
    step: Callable[[], Tensor]
    predict: Callable[[], Estimate] | None = None


def adamw(params: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=1e-4, fused=True)


def cluster_of(settings: Settings) -> ap.Cluster:
    if settings.cluster:
        return ap.Cluster.load(settings.cluster)
    return ap.Cluster.preset("A100" if settings.device == "cuda" and "A100" in torch.cuda.get_device_name() else "H100")


@contextlib.contextmanager
def surroundings(row: Row) -> Iterator[None]:
    """A peer that is one rank of a job runs on torch's fake process group."""
    is_fake = WORKLOADS[row.workload].mesh_axis and not CONTENDERS[row.contender].is_autopar
    if is_fake:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    yield
    if is_fake:
        dist.destroy_process_group()


def prepared(row: Row, settings: Settings) -> Callable[[], Trainer]:
    """Makes the model and the batch. What calling the result does counts as part of the first call."""
    axis, is_autopar = WORKLOADS[row.workload].mesh_axis, CONTENDERS[row.contender].is_autopar
    task = new_task(
        row.workload, settings.tiny, "meta" if axis else settings.device, "sdpa" if is_autopar else UNMASKED
    )
    batch = new_batch(row.workload, settings.tiny, settings.device, RANKS if is_autopar and axis in ("dp", "ep") else 1)
    build = with_autopar if is_autopar else {None: with_torch, "dp": with_fsdp2, "tp": with_dtensor}[axis]
    return partial(build, task, batch, row, settings)


def with_autopar(task: Task, batch: tuple[Tensor, Tensor], row: Row, settings: Settings) -> Trainer:
    axis, contender = WORKLOADS[row.workload].mesh_axis, CONTENDERS[row.contender]
    mesh = ap.Mesh(**{axis if axis in ("tp", "cp") else "dp": RANKS if axis else 1})
    if axis == "tp":
        task.model.model.layers[0].register_forward_pre_hook(
            lambda _, args: (ap.shard_tensor(args[0], mesh, (None, "tp", None)), *args[1:])
        )
    strategy = ap.Strategy(
        zero=3 if axis == "dp" else 0,
        inductor=contender.compiles,
        cuda_graphs=contender.graphs,
        recompute=settings.recompute,
        cluster=cluster_of(settings),
    )
    program = ap.parallelize(
        task,
        None,
        task,
        mesh=mesh,
        specs=SPECS.get(axis or ""),
        strategy=strategy,
        optimizer=adamw(task.parameters()),
        precision="bf16",
        device=settings.device,
        backend="local",
    )
    if not axis:
        return Trainer(partial(program.step, *batch), program.estimate)
    one = OneRank(program._engine, program._engine.batch(batch, {}), 0)
    return Trainer(one.take_step, one.predicted)


def compiler(row: Row, settings: Settings) -> Callable[[Any], Any]:
    """Without `fullgraph`, Dynamo would run what it cannot compile eagerly and say nothing."""
    contender = CONTENDERS[row.contender]
    if not contender.compiles:
        return lambda function: function
    mode = "reduce-overhead" if contender.graphs else None
    return partial(torch.compile, fullgraph=True, dynamic=False, backend=settings.backend, mode=mode)


def training(
    loss: Callable[[], Tensor],
    optimizer: torch.optim.Optimizer,
    autocast_on: str | None,
    around: Callable[[], Any] = contextlib.nullcontext,
) -> Trainer:
    def step() -> Tensor:
        with around():
            with torch.autocast(autocast_on, torch.bfloat16) if autocast_on else contextlib.nullcontext():
                value = loss()
            value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.to_local().detach() if isinstance(value, DTensor) else value.detach()

    return Trainer(step)


def with_torch(task: Task, batch: tuple[Tensor, Tensor], row: Row, settings: Settings) -> Trainer:
    compiled = compiler(row, settings)(task)

    def loss() -> Tensor:
        if CONTENDERS[row.contender].graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return compiled(*batch)

    return training(loss, adamw(task.parameters()), settings.device)


def with_fsdp2(task: Task, batch: tuple[Tensor, Tensor], row: Row, settings: Settings) -> Trainer:
    """As in torchtitan, each block and the loss are graphs of their own, and FSDP's hooks run between them."""
    model, compiled = task.model, compiler(row, settings)
    for module in (*model.model.layers, model.model.norm):
        module.forward = compiled(module.forward)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    shard = partial(fully_shard, mesh=init_device_mesh(settings.device, (RANKS,)), mp_policy=policy)
    for layer in model.model.layers:
        shard(layer)
    shard(model)
    materialise(model, settings.device)
    (x, y), of_logits = batch, compiled(loss_of)
    return training(lambda: of_logits(model(x, use_cache=False).logits, y), adamw(model.parameters()), None)


def with_dtensor(task: Task, batch: tuple[Tensor, Tensor], row: Row, settings: Settings) -> Trainer:
    """torchtitan's plan, which is also autopar's here: the sequence is cut between blocks, and the loss is parallel."""
    model, compiled, mesh = task.model, compiler(row, settings), init_device_mesh(settings.device, (RANKS,))
    by_position, whole = Shard(1), Replicate()
    ends = {
        "model.embed_tokens": tp.RowwiseParallel(input_layouts=whole, output_layouts=by_position),
        "model.norm": tp.SequenceParallel(),
        "lm_head": tp.ColwiseParallel(input_layouts=by_position, output_layouts=Shard(-1), use_local_output=False),
    }
    tp.parallelize_module(model, mesh, ends)
    # A compiled block would lose the gradient's layout, if its input were a collective that has not been awaited.
    model.model.embed_tokens.register_forward_hook(lambda module, args, out: out.clone())
    for layer in model.model.layers:
        columns = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"
        plan = {
            **{name: tp.SequenceParallel() for name in ("input_layernorm", "post_attention_layernorm")},
            "self_attn": tp.PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": by_position}, desired_input_kwarg_layouts={"hidden_states": whole}
            ),
            "mlp": tp.PrepareModuleInput(input_layouts=by_position, desired_input_layouts=whole),
            **{name: tp.ColwiseParallel() for name in columns},
            **{name: tp.RowwiseParallel(output_layouts=by_position) for name in ("self_attn.o_proj", "mlp.down_proj")},
        }
        tp.parallelize_module(layer, mesh, plan)
        layer.forward = compiled(layer.forward)
    materialise(model, settings.device)
    (x, y), of_logits = batch, compiled(loss_of)
    positions = torch.arange(x.shape[1], device=x.device)[None]

    def loss() -> Tensor:
        return of_logits(model(x, position_ids=positions, use_cache=False).logits, y)

    return training(loss, adamw(model.parameters()), settings.device, tp.loss_parallel)


@torch.no_grad()
def materialise(model: nn.Module, device: str) -> None:
    model.to_empty(device=device)
    for tensor in (*model.parameters(), *model.buffers()):
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        local.normal_(std=0.01) if local.ndim > 1 else local.uniform_()
