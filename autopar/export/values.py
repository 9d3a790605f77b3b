"""Gathers a program's present values, as the files of an exported folder hold them."""

from __future__ import annotations

from typing import Any

from torch import Tensor, optim

from autopar.ir.records import Input
from autopar.program.engine import Engine
from autopar.rank.standalone.files import OPTIMIZER_FILE, STATE_FILE, WEIGHTS_FILE
from autopar.runtime.checkpoint.contents import has_no_value
from autopar.runtime.optimizer import parameters_of, sharded_optimizer
from autopar.runtime.state.sharded_state import sharded_state
from autopar.trace.step import Traced


def gather_values(
    engine: Engine, traced: Traced, saved: dict[str, str], groups: list[dict[str, Any]]
) -> tuple[dict[str, Any], list[str]]:
    """Each file's contents, which are complete on rank 0 alone; and the names of the tensors that have no value."""
    executor, tensors = engine.connected(), traced.tensors
    if engine.awaits_startup or not any(has_no_value(state.tensor) for state in traced.states):
        engine.start()
    missing = [described for described, tensor in tensors.items() if has_no_value(tensor)]
    keep, wholes = executor.receives(0), dict[Input, Tensor]()
    for described in (described for described in tensors if described not in missing):
        whole = sharded_state(tensors[described]).whole(executor)
        if keep:
            wholes[described] = whole.cpu()
    owned, borrowed = ({d.name: v for d, v in wholes.items() if d.role == role} for role in ("state", "borrowed"))
    in_state_dict = set(saved.values())
    buffers = {name: value for name, value in owned.items() if name not in in_state_dict}
    files: dict[str, Any] = {
        WEIGHTS_FILE: {key: owned[name] for key, name in saved.items() if name in owned},
        STATE_FILE: {**engine.scalars(), "buffers": buffers, "borrowed": borrowed},
    }
    if engine.optimizer is not None:
        files[OPTIMIZER_FILE] = {"state": _optimizer_state(engine.optimizer, keep), "param_groups": groups}
    return files, [described.name for described in missing]


def _optimizer_state(optimizer: optim.Optimizer, keep: bool) -> dict[int, dict[str, Any]]:
    states = {}
    for index, param in enumerate(parameters_of(optimizer)):
        if (state := sharded_optimizer(optimizer).whole_state(id(param))) and keep:
            states[index] = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in state.items()}
    return states
