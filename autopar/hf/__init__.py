"""The plug-in for transformers' `Trainer`, and TRL's `SFTTrainer` and `DPOTrainer`. It is built on `ap.wrap`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from autopar.hf.accelerator import OnDataRanks
from autopar.hf.between_runs import take_over
from autopar.hf.checkpoints import Checkpointing
from autopar.hf.refusals import check_mesh, check_trainer
from autopar.hf.training import Training
from autopar.ir.strategy import Strategy
from autopar.layout import Mesh
from autopar.program.wrap import program_of, trainers_strategy, wrap

__all__ = ["parallelize"]

_T = TypeVar("_T")


def parallelize(
    trainer: _T,
    *,
    mesh: Mesh | None = None,
    specs: Mapping[str, Sequence[Any]] | None = None,
    strategy: Strategy = Strategy(),  # noqa: B008
    backend: str | None = None,
    timeout: float | None = None,
    varying: Mapping[str, int | Sequence[int]] | None = None,
) -> _T:
    """Make a trainer run on a mesh, with the numbers of its own DDP on as many data ranks. Changes it, and returns it.

    The keywords are those of `ap.parallelize`. With no `specs`, the planner fills an axis named tp. `timeout` is by
    default the trainer's `ddp_timeout`. `ap.program_of(trainer.model)` is the program.
    """
    changed: Any = trainer
    check_trainer(changed)
    check_mesh(changed, mesh, strategy, backend)
    options = {
        "mesh": mesh,
        "specs": specs,
        "strategy": trainers_strategy(mesh, specs, strategy),
        "device": changed.args.device,
        "backend": backend,
        "timeout": changed.args.ddp_timeout if timeout is None else timeout,
        "varying": varying,
    }
    program = program_of(wrap(take_over(changed.model), **options))
    _mix_into(changed.accelerator, OnDataRanks)
    changed.accelerator.join(program)
    _mix_into(changed, Training, Checkpointing)
    changed.start_on(program, options)
    return trainer


def _mix_into(instance: Any, *mixins: type) -> None:
    instance.__class__ = _mixed(instance.__class__, mixins)


@functools.cache
def _mixed(kind: type, mixins: tuple[type, ...]) -> type:
    """It keeps the class's name, which model cards and loggers show."""
    return type(kind.__name__, (*mixins, kind), {"__module__": kind.__module__})
