"""Gathers a program's present values, as the files of an exported folder hold them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autopar.export.describe import Exportable
from autopar.ir.records import Input
from autopar.rank.standalone.folder import OPTIMIZER_FILE, STATE_FILE, WEIGHTS_FILE
from autopar.rank.update.kinds import parameters_of
from autopar.runtime.checkpoint.contents import has_no_value
from autopar.runtime.executors import Executor
from autopar.runtime.optimizer import sharded_optimizer
from autopar.runtime.state.sharded_state import sharded_state


def gather_values(
    step: Exportable, executor: Executor, scalars: dict[str, Any], saved: dict[str, str], groups: list[dict[str, Any]]
) -> tuple[dict[str, Any], list[str]]:
    """Each file's contents, which are complete on rank 0 alone; and the names of the tensors that have no value."""
    tensors, optimizer = step.traced.tensors, step.optimizer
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
        STATE_FILE: {**scalars, "buffers": buffers, "borrowed": borrowed},
    }
    if optimizer is not None:
        states = sharded_optimizer(optimizer).plain_state(optimizer, keep)
        numbered = {index: states[param] for index, param in enumerate(parameters_of(optimizer)) if param in states}
        files[OPTIMIZER_FILE] = {"state": numbered, "param_groups": groups}
    return files, [described.name for described in missing]
