"""`parallelize` and `plan`: they check the user's arguments, and make a program or plans of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from autopar import limits, progress
from autopar.errors import SpecError
from autopar.ir.cluster import Cluster
from autopar.ir.strategy import Strategy
from autopar.layout import Mesh
from autopar.layout.mesh import as_mesh
from autopar.planner.plans import Plan
from autopar.program.compiler import Compiler
from autopar.program.ends import refuse_strangers
from autopar.program.engine import Engine
from autopar.program.program import Program
from autopar.program.varying import Varying
from autopar.rank.update.kinds import OptimizerList, check_optimizer
from autopar.rank.update.scaling import FIRST_SCALE, Scaling
from autopar.runtime.control import job, world
from autopar.runtime.executors import check_fit, is_available
from autopar.runtime.state.release import forget_gradient
from autopar.runtime.state.startup import parse_startup
from autopar.trace import source
from autopar.trace.batch import signature_of
from autopar.trace.marks import marks_of
from autopar.trace.params import Params
from autopar.trace.specs import Specs
from autopar.trace.traced import Options

Optimizers = torch.optim.Optimizer | list[torch.optim.Optimizer] | tuple[torch.optim.Optimizer, ...]
_PRECISIONS: dict[str | None, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LONGEST_WAIT = 2e6
"""23 days, in seconds. Sockets count milliseconds in 31 bits."""


def parallelize(
    loss: Callable[..., Any],
    startup: Any,
    params: Any,
    *,
    mesh: Mesh | None = None,
    specs: Mapping[str, Sequence[Any]] | None = None,
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    strategy: Strategy = Strategy(),  # noqa: B008
    optimizer: Optimizers | None = None,
    clip_norm: float | None = None,
    precision: str | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    timeout: float = 600,
    varying: Mapping[str, int | Sequence[int]] | None = None,
) -> Program:
    """Compile single-device training code for a mesh. Allocates no weights and starts no process group.

    Args:
        loss: A callable or module that takes the batch. It returns a scalar tensor, a tuple that starts with one,
            or a mapping with "loss".
        startup: Where first values come from: None for the tensors' present values, a function that initialises
            them in place, a state dict, a path (a checkpoint, safetensors, a Hugging Face folder or a `torch.save`d
            state dict), or a list of these with later ones winning. Values are rank 0's.
        params: A module, a dict of name to tensor or module, or an iterable such as `model.parameters()`.
        mesh: By default the mesh of the marks, or with none `Mesh(dp=-1)`.
        specs: From a name or glob pattern to a spec, such as `{"*.up.weight": ("tp", None)}`.
        inputs: An example batch, as a tuple or a mapping of keywords, to compile for now.
        strategy: How to run the step, beyond the specs.
        optimizer: An ordinary `torch.optim` optimizer over the same parameters, or a list of several over different
            ones. `step` needs it.
        clip_norm: Clip by the global gradient norm. `program.grad_norm` is the norm before clipping.
        precision: "bf16", or "fp16" with a loss scale: compute under autocast. Weights and buffers keep their dtype.
        device: By default this rank's GPU if there is one, else the CPU.
        backend: "local", "gloo", "nccl" or "shm". By default AUTOPAR_BACKEND, or the best for how the job was started.
        timeout: Seconds that a rank waits for a live peer.
        varying: From a name or pattern of the batch to the dims whose sizes will change, so that the first compile
            serves all of them. By default a dim becomes a symbol once it has changed; `{}` turns that off.
    """
    return make_program(**locals(), own_batch=False)


def make_program(
    loss: Callable[..., Any],
    startup: Any,
    params: Any,
    own_batch: bool,
    *,
    mesh: Mesh | None = None,
    specs: Mapping[str, Sequence[Any]] | None = None,
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    strategy: Strategy = Strategy(),  # noqa: B008
    optimizer: Optimizers | None = None,
    clip_norm: float | None = None,
    precision: str | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    timeout: float = 600,
    varying: Mapping[str, int | Sequence[int]] | None = None,
) -> Program:
    origin = source.here()[0]
    if not _is_positive(timeout):
        raise SpecError(f"timeout is {timeout!r}", at=origin, fix="a positive number of seconds")
    if clip_norm is not None and not _is_positive(clip_norm):
        raise SpecError(f"clip_norm is {clip_norm!r}", at=origin, fix='a positive number; float("inf") only measures')
    if clip_norm is not None and optimizer is None:
        raise SpecError("clip_norm acts in step, which needs an optimizer", at=origin, fix="optimizer=...")
    run_device = world.checked_device(device)
    backend = world.choose_backend(backend, run_device)
    marked = Specs({} if specs is None else specs, None if mesh is None else as_mesh(mesh), job.world_size(), origin)
    compiler = _compiler(loss, params, marked, strategy, optimizer, precision, run_device, clip_norm, own_batch)
    compiler.varying, compiler.options = Varying(varying), replace(compiler.options, own_batch=own_batch)
    if marked.mesh and job.launched():
        check_fit(marked.mesh, backend)
    sources = parse_startup(startup, dict(compiler.params.named_modules()))
    engine = Engine(loss, compiler, sources, backend, min(float(timeout), _LONGEST_WAIT))
    compiler.params.claim()
    for state in compiler.params.states():
        forget_gradient(state.tensor)
    program, example = Program(engine), _example(loss, inputs)
    return program if example is None else program.compile(*example[0], **example[1])


def plan(
    loss: Callable[..., Any],
    params: Any,
    *,
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    world_size: int | None = None,
    cluster: Cluster | None = None,
    memory_limit: int | str | None = None,
    optimizer: Optimizers | None = None,
    precision: str | None = None,
) -> list[Plan]:
    """Search the meshes, specs and strategies for a step. Returns plans that fit, the fastest first.

    It allocates no weights and starts no process, so the model and the inputs may be on the meta device.

    Args:
        loss: As for `parallelize`. Marks are kept, and then so is their mesh.
        params: As for `parallelize`.
        inputs: An example of the global batch, as a tuple or a mapping of keywords.
        world_size: The number of ranks. By default that of the launched job, or else of one host of the cluster.
        cluster: The machines to plan for. By default, hosts of 8 H100s.
        memory_limit: Bytes for each rank, or text such as "80GiB". By default a device's memory.
        optimizer: Only its kind and its parameters count. By default AdamW.
        precision: As for `parallelize`.
    """
    strategy = Strategy(auto=True, recompute="auto", memory_limit=memory_limit, cluster=cluster)
    if world_size is None:
        world_size = job.world_size() if job.launched() or job.is_assumed() else strategy.machines.devices_per_host
    if type(world_size) is not int or world_size < 1:
        raise SpecError(f"world_size is {world_size!r}", at=source.here()[0], fix="a number of ranks from 1 up")
    limits.RANKS.check(world_size, "world_size is", at=source.here()[0])
    params = list(params) if isinstance(params, Iterator) else params
    if optimizer is None and callable(loss):
        states = Params(params, loss).states()
        trained = [state.tensor for state in states if state.chosen and state.tensor.requires_grad]
        optimizer = torch.optim.AdamW(trained) if trained else None
    marked = Specs({}, None, world_size, source.here()[0])
    compiler = _compiler(loss, params, marked, strategy, optimizer, precision, world.checked_device(None))
    if (example := _example(loss, inputs)) is None:
        raise SpecError("plan needs an example batch", at=source.here()[0], fix="inputs=(x, y); meta tensors will do")
    with progress.showing(job.is_first_rank):
        progress.because(f"ap.plan compares plans for {world_size} ranks")
        compiled = compiler.trace(loss, Engine(loss, compiler).batch(*example), "train")
        planner = compiler.auto_planner(compiled.traced, compiled.use)
        return planner.ranked_plans(world_size, set(dict(compiler.params.named_modules())))


def _example(loss: Callable[..., Any], inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if inputs is not None:
        return tuple(inputs if isinstance(inputs, tuple | list) else [inputs]), {}
    takes_nothing = signature_of(loss).replace(return_annotation=inspect.Signature.empty) == inspect.Signature()
    return ((), {}) if takes_nothing else None


def _compiler(
    loss: Callable[..., Any],
    params: Any,
    marked: Specs,
    strategy: Strategy,
    optimizer: Optimizers | None,
    precision: str | None,
    device: torch.device,
    clip_norm: float | None = None,
    own_batch: bool = False,
) -> Compiler:
    origin = source.here()[0]
    if not callable(loss):
        raise SpecError(f"loss is {type(loss).__name__}", at=origin, fix="a function from the batch to the loss")
    if not isinstance(strategy, Strategy):
        raise SpecError(f"strategy is {type(strategy).__name__}", at=origin, fix="ap.Strategy(...)")
    if precision not in (None, *_PRECISIONS):
        raise SpecError(f"precision is {precision!r}", at=origin, fix='"bf16", "fp16" or None')
    owned = Params(params, loss)
    states = owned.states()
    if isinstance(optimizer, list | tuple):
        optimizer = OptimizerList(optimizer)
    if optimizer is not None:
        check_optimizer(optimizer)
        if not own_batch:  # Beside a wrapped module's weights, it may hold any others.
            refuse_strangers(optimizer, states)
    marked.check_early((state.names, tuple(state.tensor.shape), marks_of(state.tensor)) for state in states)
    if strategy.sync and (marked.mesh or strategy.zero):
        strategy.check_mesh(marked.mesh or marked.default_mesh)
    # A plan for a device that this machine lacks can still be made and read.
    traced_device = device if is_available(device) else torch.device("cpu")
    scaling = Scaling(clip_norm and float(clip_norm), FIRST_SCALE if precision == "fp16" else None)
    options = Options(traced_device, strategy, _PRECISIONS.get(precision), planned_device=device)
    return Compiler(owned, marked, options, optimizer, scaling)


def _is_positive(number: Any) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool) and float(number) > 0
