"""The trainers, options and library versions that the plug-in cannot honour."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import accelerate
import transformers

from autopar.errors import LaunchError, SpecError
from autopar.hf import trl_losses
from autopar.hf.between_runs import is_between_runs
from autopar.ir.strategy import Strategy
from autopar.layout import DATA_AXIS, Mesh
from autopar.layout.mesh import as_mesh, fill_world
from autopar.program.wrap import is_wrapped
from autopar.runtime.control import job
from autopar.runtime.control.world import choose_backend
from autopar.runtime.executors import check_fit

TESTED = "transformers 5.27, accelerate 1.16, TRL 1.21 and peft 0.22"
_OVERRIDDEN = {
    transformers.Trainer: "_get_dataloader get_resumed_dataloader get_total_train_batch_size store_flos evaluation_loop"
    " _save _save_optimizer_and_scheduler _save_rng_state _load_rng_state _load_from_checkpoint _load_best_model",
    accelerate.Accelerator: "prepare_model prepare_optimizer prepare_data_loader gather gather_for_metrics reduce",
}
_OWN_KERNELS = "a trace cannot see what its kernels do"
_NO_ORDINARY_STEP = ("lomo", "layerwise", "8bit", "4bit", "paged", "bnb", "lion")
"""Words in the names of optimizers that step during backward, or keep a packed state."""


def check_trainer(trainer: Any) -> None:
    if not issubclass(type(trainer), transformers.Trainer):
        raise SpecError(f"parallelize takes a Trainer, not {type(trainer).__name__}", fix="ap.wrap for a module")
    if hasattr(trainer, "_program") or (is_wrapped(trainer.model) and not is_between_runs(trainer.model)):
        raise SpecError("this trainer's model is on a mesh already", fix="parallelize once, with a model of its own")
    for kind, names in _OVERRIDDEN.items():
        if missing := [name for name in names.split() if not hasattr(kind, name)]:
            raise SpecError(f"this version of {kind.__name__} has no {missing[0]}", fix=TESTED)
    if trl_losses.is_trl(trainer, "_BaseTrainer") or trl_losses.is_trl(trainer, "BaseTrainer"):
        _check_trl(trainer)
    check_options(trainer)


def check_options(trainer: Any) -> None:
    """Again before each run, since a script may set them late."""
    for option, why, fix in _unsupported(trainer):
        raise SpecError(f"{option} cannot be used with autopar", why=why, fix=fix)


def check_mesh(trainer: Any, mesh: Mesh | None, strategy: Strategy, backend: str | None) -> None:
    args, processes = trainer.args, job.world_size()
    if args.world_size != processes:
        problem = f"the job has {processes} processes, but the trainer knows of {args.world_size}"
        raise LaunchError(problem, fix="use_cpu=True on CPUs; torchrun or autopar run to start the job")
    mesh = fill_world(Mesh(dp=-1) if mesh is None else as_mesh(mesh), processes)
    if (chosen := choose_backend(backend, args.device)) == "local" and processes > 1:
        raise LaunchError('with the backend "local", each process of the job would train alone', fix="another backend")
    check_fit(mesh, chosen)
    if DATA_AXIS in mesh.names and any(list(group) != sorted(group) for group in mesh.groups((DATA_AXIS,))):
        raise SpecError(
            "a trainer needs ranks that rise along dp", mesh=mesh, fix="a mesh of sizes, as Mesh(dp=2, tp=2)"
        )
    if isinstance(strategy, Strategy) and strategy.independent_microbatches and has_loss_outside(trainer):
        raise SpecError(
            "independent_microbatches need the model's own loss, and this trainer computes another",
            fix="gradient_accumulation_steps",
        )


def has_loss_outside(trainer: Any) -> bool:
    """Whether backward may start from other results of the model than its loss."""
    is_transformers = trl_losses.loss_module(trainer) == transformers.Trainer.__module__
    is_known = is_transformers or trl_losses.is_plain_sft(trainer)
    return not is_known or bool(trainer.compute_loss_func or trainer.label_smoother)


def _check_trl(trainer: Any) -> None:
    if not (trl_losses.is_trl(trainer, "SFTTrainer") or trl_losses.is_trl(trainer, "DPOTrainer")):
        raise SpecError(
            f"{type(trainer).__name__} is not supported",
            why="of TRL's trainers, only SFTTrainer and DPOTrainer are known to use the model through its call alone",
            fix="ap.wrap, in a loop of your own",
        )
    function, uses_triton = (
        getattr(sys.modules.get(trl_losses.HEAD_MODULE), name, None) for name in trl_losses.HEAD_NAMES
    )
    arguments = (
        tuple(inspect.signature(function.forward).parameters) if function and hasattr(function, "forward") else None
    )
    if uses_triton is None or arguments != trl_losses.HEAD_ARGUMENTS:
        raise SpecError("this version of TRL has another fused head than autopar can trace", fix=TESTED)


def _unsupported(trainer: Any) -> Iterator[tuple[str, str, str]]:
    args, model, accelerator = trainer.args, trainer.model, trainer.accelerator
    sharding = {
        "fsdp": args.fsdp or trainer.is_fsdp_enabled,
        "deepspeed": args.deepspeed or trainer.is_deepspeed_enabled,
        "parallelism_config": accelerator.parallelism_config,
        "a device_map of several devices": trainer.is_model_parallel,
        "a model that was sharded while loading": getattr(trainer, "is_distributed_loading_by_transformers", False),
    }
    for name in (name for name, is_on in sharding.items() if is_on):
        yield name, "both would shard the model", "leave it out, and say the same with mesh= and Strategy(zero=3)"
    if args.n_gpu > 1:
        yield "DataParallel", f"this process sees {args.n_gpu} GPUs", f"autopar run -n {args.n_gpu}, or torchrun"
    if args.torch_compile or accelerator.state.dynamo_plugin.backend.value != "NO":
        yield "torch_compile", "both would trace the model", "Strategy(inductor=True)"
    if args.use_liger_kernel:
        yield "use_liger_kernel", _OWN_KERNELS, "leave it out; Strategy(inductor=True) fuses ops"
    if getattr(model, "is_quantized", False) or getattr(model, "quantization_method", None):
        yield "a quantized model", _OWN_KERNELS, "a model in bf16, with Strategy(zero=3) to save memory"
    if args.auto_find_batch_size:
        yield "auto_find_batch_size", "ranks would retry apart", "a fixed batch size; Strategy(memory_limit=...)"
    if trainer.model_init is not None:
        yield "model_init", "each run would train a new model, which is on no mesh", "model=..., in a trainer for each"
    if accelerator.mixed_precision == "fp8":
        yield "fp8", _OWN_KERNELS, "bf16=True"
    if args.bf16_full_eval or args.fp16_full_eval:
        yield "bf16_full_eval or fp16_full_eval", "they convert the weights", "bf16=True, or a model in bf16"
    if getattr(args, "activation_offloading", False):
        yield "activation_offloading", "a plan keeps its activations itself", "Strategy(recompute=...)"
    if args.ddp_broadcast_buffers is False and any(getattr(m, "track_running_stats", 0) for m in model.modules()):
        yield "ddp_broadcast_buffers=False", "running statistics follow the first data rank's", "leave it out"
    if args.debug:
        yield "debug", "its hooks read values inside the model", "torch.autograd.detect_anomaly()"
    if getattr(args, "enable_jit_checkpoint", False):
        yield "enable_jit_checkpoint", "each process would save at a step of its own", "save_steps"
    optimizer = str(getattr(args.optim, "value", args.optim))
    if trainer.optimizer is None and any(word in optimizer for word in _NO_ORDINARY_STEP):
        yield f'optim="{optimizer}"', "its state or its step cannot be sharded", "the default, with Strategy(zero=1)"
