"""Loads a checkpoint into a program. Nothing changes until every rank has read and checked all of its part."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from autopar.errors import CheckpointError, some
from autopar.ir.state import State
from autopar.layout.layout import together
from autopar.runtime.checkpoint.agreement import agreed
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.contents import Contents, has_no_value
from autopar.runtime.checkpoint.optimizer import StagedOptimizer, match_optimizers
from autopar.runtime.checkpoint.outside import Values, are_values
from autopar.runtime.checkpoint.reader import Checkpoint
from autopar.runtime.checkpoint.values import is_table
from autopar.runtime.executors import Executor
from autopar.runtime.replicas.checkpoint import SavedReplicas
from autopar.runtime.state.sharded_state import Sharded, sharded_state


def load(path: Path, contents: Contents, executor: Executor, skips_startup: bool) -> tuple[dict[str, Any], Any, str]:
    """Call this inside `calling`. Returns the program's scalars, `extra`, and a warning for the user if any."""
    doing, staged = f'loading "{path}"', _Staged(path, contents, executor)
    first, *others = agreed(executor, doing, lambda: staged.read(skips_startup))
    if any(other != first for other in others):
        agreed(executor, doing, lambda: _refuse_different(path))
    set_extra_states(contents.keepers(), staged.extra_states, executor, doing, staged.run_own_load)
    staged.commit()
    return staged.scalars, staged.extra, staged.note


def _outside_values(checkpoint: Checkpoint) -> list[tuple[list[str], Tensor]]:
    """Format 1 has none."""
    found: dict[int, tuple[list[str], Stored]] = {}
    for key in checkpoint.names("outside"):
        if not isinstance(stored := checkpoint.get("outside", key), Stored):
            raise checkpoint.malformed("outside", key)
        found.setdefault(id(stored), ([], stored))[0].append(key)
    return [(keys, stored.whole()) for keys, stored in found.values()]


def _refuse_different(path: Path) -> None:
    raise CheckpointError(f'the ranks see different checkpoints at "{path}"', fix="a folder that all hosts share")


def set_extra_states(
    keepers: Mapping[str, nn.Module],
    values: Mapping[str, Any],
    executor: Executor,
    doing: str,
    then: Callable[[], None] = lambda: None,
) -> None:
    """This runs the model's own code, which may fail, as may `then`, so it is undone in that case."""
    before = {}

    def set_all() -> None:
        for name, value in values.items():
            with contextlib.suppress(Exception):  # A module on the meta device may have none to give yet.
                before[name] = copy.deepcopy(keepers[name].get_extra_state())
            keepers[name].set_extra_state(value)

    try:
        agreed(executor, doing, set_all)
        then()
    except CheckpointError:
        for name, value in reversed(before.items()):
            with contextlib.suppress(Exception):
                keepers[name].set_extra_state(value)
        raise


class _Staged:
    """This process's part of a checkpoint, in memory."""

    def __init__(self, path: Path, contents: Contents, executor: Executor) -> None:
        self._path, self._contents, self._executor = path, contents, executor
        self.scalars: dict[str, Any] = {}
        self.extra: Any = None
        self.extra_states: dict[str, Any] = {}
        self.note = ""
        self._written: list[str] = []
        self._in_python: Values = []
        self._put_outside: Callable[[], None] = lambda: None
        self._tensors: dict[State, Sharded] = {}
        self._optimizers: list[StagedOptimizer] = []

    def read(self, skips_startup: bool) -> str:
        """Returns what tells this save from others."""
        checkpoint, contents, executor = Checkpoint(self._path), self._contents, self._executor
        program = checkpoint.get("program")
        self.scalars, self._written = program["scalars"], program["written_buffers"]
        is_sound = is_table(self.scalars, int | float) and isinstance(self._written, list)
        if not (is_sound and 0 < self.scalars.get("loss_scale", 1) < math.inf):
            raise checkpoint.malformed("program")
        stored = self._match_model(checkpoint, skips_startup)
        self._optimizers, self._unread = match_optimizers(checkpoint, contents.optimizers)
        self.extra = checkpoint.get("extra")
        self.extra_states = {name: checkpoint.get("model", name) for name in contents.keepers()}
        self._replicas = replicas = SavedReplicas(checkpoint, executor, contents.replicas)
        self.note = replicas.note(self._path)
        for state, each in stored.items():
            key = ("model" if state.name in state.saved else "buffers", state.name)
            self._tensors[state] = replicas.read_weight(state, key, each, contents.layout(state, executor.mesh))
        by_name = contents.by_name()
        for optimizer in self._optimizers:
            for state in (by_name[name] for names in optimizer.optimized.groups for name in names):
                stepped = contents.stepped_layouts.get(state.name, together(self._tensors[state].layout))
                optimizer.read(state.name, state.tensor, stored[state].dtype, stepped, replicas, executor)
            for name, param in optimizer.optimized.plain.items():
                optimizer.read(name, param, param.dtype, None, replicas, executor)
        if contents.outside is not None:
            values = _outside_values(checkpoint)
            self._put_outside = contents.outside.stage(values, contents.reached() if values else {})
        self._in_python = checkpoint.get("python") if ("python",) in checkpoint else []
        if not are_values(self._in_python):
            raise checkpoint.malformed("python")
        return checkpoint.files[0]

    def run_own_load(self) -> None:
        with contextlib.ExitStack() as undo:
            for optimizer in self._optimizers:
                optimizer.run_own_load(self._executor, undo)
            undo.pop_all()

    def commit(self) -> None:
        self._put_outside()
        if (outside := self._contents.outside) is not None:
            outside.load_values(self._in_python)
        for state, value in self._tensors.items():
            sharded_state(state.tensor).restore(value, state.name, has_changed=state.name in self._written)
        self._replicas.commit()
        for optimizer in self._optimizers:
            optimizer.commit()
            self._contents.optimizers.add(optimizer.optimized.user)
        self._contents.optimizers.unread = self._unread

    def _match_model(self, checkpoint: Checkpoint, skips_startup: bool) -> dict[State, Stored]:
        ours, theirs = dict.fromkeys(self._contents.names()), dict.fromkeys(checkpoint.names("model"))
        if ours.keys() != theirs.keys():
            raise CheckpointError(
                f'the checkpoint "{self._path}" is of another model',
                lacks=some([name for name in ours if name not in theirs]) or None,
                adds=some([name for name in theirs if name not in ours]) or None,
                fix="the model that was saved; to take the weights that fit, pass the path as startup",
            )
        stored: dict[State, Stored] = {}
        for state in self._contents.states:
            keys = [("model", name) for name in state.saved]
            if not keys:
                # Such a buffer follows from the model's settings, unless something else gives it its value.
                empty, key = has_no_value(state.tensor), ("buffers", state.name)
                if empty or state.name in self._written:
                    keys = [key]
                elif (skips_startup or sharded_state(state.tensor).has_changed) and key in checkpoint:
                    keys = [key] if checkpoint.get(*key).shape == state.tensor.shape else []
                if empty and key not in checkpoint:
                    raise self._another_model(f'it lacks the buffer "{state.name}", which is on the meta device')
            found = [checkpoint.get(*key) for key in keys]
            if any(each is not found[0] for each in found):
                raise self._another_model(f"{some(list(state.saved))} are tied in this model, but not there")
            if found and found[0].shape != state.tensor.shape:
                shapes = f"{list(found[0].shape)} there, but {list(state.tensor.shape)} in this model"
                raise self._another_model(f'"{state.name}" is {shapes}')
            if found:
                stored[state] = found[0]
        return stored

    def _another_model(self, problem: str) -> CheckpointError:
        return CheckpointError(f'the checkpoint "{self._path}" is of another model: {problem}')
