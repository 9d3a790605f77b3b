"""`AutoparStrategy`: Lightning's DDP strategy, with a program in the place of `DistributedDataParallel`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, optim

from autopar.errors import AutoparError, LaunchError, PlanError
from autopar.ir.strategy import Strategy
from autopar.layout import DATA_AXIS, Mesh
from autopar.layout.mesh import PIPELINE_AXIS, as_mesh, axis_size, fill_world
from autopar.lightning.calls import CompiledCalls
from autopar.lightning.data_ranks import DataRanks
from autopar.lightning.refusals import refuse_options
from autopar.program.program import Program
from autopar.program.wrap import program_of, trainers_strategy, wrap
from autopar.runtime.control import job
from autopar.runtime.optimizer import sharded_optimizer
from autopar.runtime.state.shard_tensor import ShardTensor


class AutoparStrategy(DDPStrategy):
    """For `Trainer(strategy=...)`. It gives the numbers of Lightning's DDP with as many processes as `dp` has ranks.

    The mesh has one rank for each of the trainer's devices, or with `devices=1` all of them in this process. The
    keywords are those of `ap.parallelize`, and `start_method` is DDP's. Specs name the LightningModule's parameters.
    With no `specs`, the planner fills an axis named tp.
    """

    strategy_name = "autopar"

    def __init__(
        self,
        *,
        mesh: Mesh | None = None,
        specs: Mapping[str, Sequence[Any]] | None = None,
        strategy: Strategy = Strategy(),  # noqa: B008
        backend: str | None = None,
        timeout: float = 1800,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        super().__init__(timeout=timedelta(seconds=timeout), start_method=start_method)
        self._mesh = Mesh(dp=-1) if mesh is None else as_mesh(mesh)
        self._specs, self._strategy, self._backend, self._seconds = specs, strategy, backend, timeout
        self._data: DataRanks | None = None
        self._calls: CompiledCalls | None = None
        self._program: Program | None = None
        self._undo = contextlib.ExitStack()
        self._has_failed = False

    @property
    def program(self) -> Program:
        """That of the present or the latest run: for `gathered`, `save_weights` and `explain`."""
        if self._program is None:
            raise PlanError("the strategy has no program yet", fix="ask for it in on_fit_start, or later")
        return self._program

    # Starting and ending

    def _configure_launcher(self) -> None:
        if self.num_nodes * self.num_processes > 1:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        processes = self.num_nodes * self.num_processes
        if job.launched() and job.world_size() != processes:
            problem = f"the job has {job.world_size()} processes, but devices times num_nodes is {processes}"
            raise LaunchError(problem, fix=f"Trainer(devices={job.world_size() // self.num_nodes})")
        mesh = fill_world(self._mesh, processes)
        if (mesh.size != processes and processes > 1) or axis_size(mesh, DATA_AXIS) > processes:
            problem = f"the mesh has {mesh.size} ranks, but devices times num_nodes is {processes}"
            raise LaunchError(problem, mesh=mesh, fix="as many devices as ranks, or dp=-1")
        if processes > 1:
            if job.launched():
                job.open_default_group(self.root_device, self._seconds)
            super().setup_distributed()
        self._data = self._data or DataRanks(mesh)
        self._data.share_generators(self.root_device)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self._undo.close()
        refuse_options(trainer, self._strategy, self._ranks.size)
        if self._ranks.size == 1:  # It would shuffle what one device reads in order.
            trainer._accelerator_connector.use_distributed_sampler = False
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self._module)
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self._has_failed = False
        self._undo.enter_context(self._ranks.counted_once_by_metrics())
        self._undo.callback(self._end_program)
        self._start_program()

    def on_train_start(self) -> None:
        # The first plan decides where the weights are, and that must not be the sanity check's.
        engine = self.program._engine
        if self.program.compiles and (engine.compiler.options.strategy.auto or self._has_pipeline):
            self.program.gather()
            self._start_program()

    def _start_program(self) -> None:
        self._end_program()
        wrap(
            self._module,
            mesh=self._mesh,
            specs=self._specs,
            strategy=trainers_strategy(self._mesh, self._specs, self._strategy),
            optimizer=self.optimizers[0] if len(self.optimizers) == 1 else None,
            device=self.root_device,
            backend=self._backend,
            timeout=self._seconds,
        )
        self._program = program_of(self._module)
        self._calls = CompiledCalls(self._module, self._program)

    def _end_program(self) -> None:
        if self._calls is not None:
            self._calls.close()
            self._calls = None

    def on_exception(self, exception: BaseException) -> None:
        self._undo.close()
        self._has_failed = True
        if self.world_size == 1 and self._program is not None:  # Peers may be anywhere, so only then.
            with contextlib.suppress(AutoparError):
                self._give_back()
                self._has_failed = False

    def teardown(self) -> None:
        """The module and the optimizers are plain ones again."""
        self._undo.close()
        if not self._has_failed:
            if self._program is not None:
                self._give_back()
            super().teardown()

    def _give_back(self) -> None:
        self.program.gather()
        with self.program._engine.started("gathering the optimizers' state"):
            for optimizer in self.optimizers:
                sharded_optimizer(optimizer).give_back(optimizer)
        self._module.zero_grad()

    # Steps

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._compiled.take_weights()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        runs_ahead = self._has_pipeline or self._strategy.microbatches > 1 or self._strategy.cuda_graphs
        if not (runs_ahead and self._module.automatic_optimization) or isinstance(args[0], Iterator):
            return super().training_step(*args, **kwargs)
        with self.precision_plugin.train_step_context():
            return self._compiled.training_step(*args)

    def on_validation_start(self) -> None:
        self._compiled.take_weights()

    on_test_start = on_predict_start = on_validation_start

    # Data ranks

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._ranks.size, "rank": self._ranks.rank}

    def process_dataloader(self, dataloader: Any) -> Any:
        if int(os.environ.get("PL_SEED_WORKERS", 0)) and getattr(dataloader, "worker_init_fn", False) is None:
            dataloader.worker_init_fn = functools.partial(pl_worker_init_function, rank=self._ranks.rank)
        return dataloader

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return super().reduce(tensor, self._ranks.group_for(group), reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._ranks.size == 1 and group in (None, dist.group.WORLD):
            return (tensor if sync_grads else tensor.detach()).unsqueeze(0).clone()
        return super().all_gather(tensor, self._ranks.group_for(group), sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Over all processes, which must act alike."""
        votes = int(super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum"))
        return votes == self.world_size if all else votes > 0

    # Checkpoints, in Lightning's own form. They are loaded before `setup`, into the plain module.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()  # The module may override it, to leave out a frozen part.
        wholes: dict[object, Tensor] = {}
        for name, value in list(state.items()):
            if isinstance(value, ShardTensor):
                key = value.store, value.viewed  # Tied weights stay one tensor.
                state[name] = wholes[key] = wholes[key] if key in wholes else value.plain().cpu()
        return state

    def optimizer_state(self, optimizer: optim.Optimizer) -> dict[str, Any]:
        user = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        if self._calls is None:
            return super().optimizer_state(user)
        sharded = sharded_optimizer(user)
        with self.program._engine.started("optimizer_state"):
            state = sharded.plain_state(user, self.is_global_zero)
        return sharded.state_dict(user, state) if self.is_global_zero else {}

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _compiled(self) -> CompiledCalls:
        assert self._calls is not None
        return self._calls

    @property
    def _ranks(self) -> DataRanks:
        if self._data is None:
            raise LaunchError("the data ranks are not known before a run starts", fix="ask in the setup hook, or later")
        return self._data

    @property
    def _has_pipeline(self) -> bool:
        return axis_size(self.program.mesh, PIPELINE_AXIS) > 1
