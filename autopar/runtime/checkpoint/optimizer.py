"""Reads an optimizer's settings and state from a checkpoint, and later puts them into the user's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, optim

from autopar import torch_private
from autopar.errors import CheckpointError, some
from autopar.ir.state import State
from autopar.layout import Layout
from autopar.layout.layout import whole
from autopar.rank.checksums import checksum
from autopar.rank.update.kinds import is_elementwise, loads_its_own_way, misfit, parameters_of, saves_its_own_way
from autopar.runtime.checkpoint.agreement import agreed
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.reader import Checkpoint
from autopar.runtime.checkpoint.values import is_table
from autopar.runtime.executors import Executor
from autopar.runtime.optimizer import sharded_optimizer
from autopar.runtime.replicas.checkpoint import SavedReplicas
from autopar.runtime.state.sharded_state import Sharded
from autopar.tree import Tree

_WEIGHTS_ONLY = "to take only the weights, pass the path as startup"
OWN_FORM = ("optimizer", "own_form")


def own_form(user: optim.Optimizer, executor: Executor) -> dict[str, Any]:
    """What the optimizer's own `state_dict` gives. Its "state" is left out if that is as the checkpoint has it."""
    sharded, form = sharded_optimizer(user), dict[str, Any]()
    state = sharded.plain_state(user)

    def make() -> None:
        numbers = {param: number for number, param in enumerate(parameters_of(user))}
        before = _marks({numbers.get(key, key): value for key, value in state.items()})
        made = sharded.state_dict(user, state)
        is_plain = isinstance(made, dict) and _marks(made.get("state")) == before
        form.update(state_dict=made | {"state": None} if is_plain else made, has_plain_state=is_plain)

    agreed(executor, "the optimizer's state_dict()", make)
    return form


def _marks(state: Any) -> object:
    """Equal for as long as nothing in a state is replaced or written to."""
    tree = Tree(state)
    return tree.signature, [(id(tensor), checksum(tensor), tensor) for tensor in tree.tensors]


class StagedOptimizer:
    """Reading checks everything, so that `commit` cannot fail halfway, whatever the files hold."""

    def __init__(self, checkpoint: Checkpoint, user: optim.Optimizer, groups: list[list[State]]) -> None:
        self._checkpoint, self._user = checkpoint, user
        if ("optimizer", "class") not in checkpoint:
            raise CheckpointError(f'the checkpoint "{checkpoint.folder}" has no optimizer state', fix=_WEIGHTS_ONLY)
        if (kind := checkpoint.get("optimizer", "class")) != type(user).__name__:
            raise self._another(f"{kind}, not {type(user).__name__}")
        self._groups = checkpoint.get("optimizer", "param_groups")
        self._attributes = checkpoint.get("optimizer", "attributes")
        if not isinstance(self._groups, list) or not all(is_table(group, object) for group in self._groups):
            raise checkpoint.malformed("optimizer", "param_groups")
        if not _are_settings(self._attributes, user):
            raise checkpoint.malformed("optimizer", "attributes")
        self._state: dict[Any, Any] = {}
        if ("optimizer", "common_state") in checkpoint:
            self._state |= checkpoint.get("optimizer", "common_state")
        if len(groups) != len(self._groups):
            raise self._another(f"one with {len(self._groups)} parameter groups, not {len(groups)}")
        for index, (states, saved) in enumerate(zip(groups, self._groups)):
            if differing := sorted({state.name for state in states} ^ set(saved["params"])):
                raise self._another(f"only one of the two has {some(differing)} in its group {index}")
        self._own_form = checkpoint.get(*OWN_FORM) if OWN_FORM in checkpoint else None
        if self._own_form is not None:
            if not is_table(self._own_form, object) or self._own_form.keys() != {"state_dict", "has_plain_state"}:
                raise checkpoint.malformed(*OWN_FORM)
            if [[state.name for state in states] for states in groups] != [saved["params"] for saved in self._groups]:
                raise self._another("its own state dict has the parameters in another order")
        # A checkpoint with no such entry cannot give an optimizer what its own `state_dict` adds.
        self._uses_own_load = self._own_form is not None or (loads_its_own_way(user) and not saves_its_own_way(user))

    def read(
        self, state: State, saved_dtype: torch.dtype, stepped: Layout, replicas: SavedReplicas, executor: Executor
    ) -> None:
        """One parameter's state. What had the parameter's `saved_dtype` gets its present one."""
        checkpoint, param, elementwise = self._checkpoint, state.tensor, is_elementwise(self._user)
        if self._uses_own_load and replicas.resumes:
            raise CheckpointError(
                "replicas cannot resume an optimizer that has overrides or hooks for its state dict", fix=_WEIGHTS_ONLY
            )
        section, values = ("optimizer", "state", state.name), {}
        for key in checkpoint.names(*section):
            values[key] = value = checkpoint.get(*section, key)
            if not isinstance(value, Stored):
                continue
            if elementwise and value.shape not in ((), param.shape):
                raise self._another(f'the {key} of "{state.name}" is {list(value.shape)}')
            follows_param = value.dtype == saved_dtype and key != "step" and (value.shape or not param.ndim)
            dtype = param.dtype if follows_param else value.dtype
            layout = stepped if elementwise and value.shape else whole(executor.mesh)
            own = replicas.read((*section, key), value, layout, dtype)
            values[key] = own or (value.sharded(layout, executor, dtype) if value.shape else value.whole(dtype))
        if (other := ("optimizer", "other_state", state.name)) in checkpoint:
            values |= checkpoint.get(*other)
        if unfit := misfit(self._user, values, param):
            raise self._another(f'the {unfit} of "{state.name}" is not {list(param.shape)}')
        if values:
            self._state[param] = values

    def run_own_load(self, executor: Executor) -> None:
        """Run the optimizer's own `load_state_dict` and hooks. They may fail, and what they have set is then undone."""
        if not self._uses_own_load:
            return
        user, sharded = self._user, sharded_optimizer(self._user)
        numbers = {param: number for number, param in enumerate(parameters_of(user))}
        state = {
            numbers.get(key, key): {k: v.whole() if isinstance(v, Sharded) else v for k, v in values.items()}
            if isinstance(key, Tensor)
            else values
            for key, values in self._state.items()
        }
        groups = [
            saved | {"params": [numbers[param] for param in group["params"]]}
            for group, saved in zip(user.param_groups, self._groups)
        ]
        form = self._own_form or {"state_dict": {"param_groups": groups}, "has_plain_state": True}
        before = dict(vars(user))

        def load() -> None:
            with sharded.lending(user, {}):
                vars(user).update(self._attributes)
                user.load_state_dict(
                    form["state_dict"] | {"state": state} if form["has_plain_state"] else form["state_dict"]
                )
                self._state, self._groups, self._attributes = user.state, user.param_groups, {}
                user.param_groups = before["param_groups"]

        try:
            agreed(executor, "the optimizer's load_state_dict()", load)
        except CheckpointError:
            vars(user).clear()
            vars(user).update(before)
            raise

    def commit(self) -> None:
        user, sharded = self._user, sharded_optimizer(self._user)
        user.state = self._state  # type: ignore[assignment]
        sharded.take_state(user)
        vars(user).update(self._attributes)
        for group, saved in zip(user.param_groups, self._groups):
            for key, value in saved.items():
                if _can_copy(value, group.get(key)):  # The user may hold a learning rate that is a tensor.
                    group[key].detach().copy_(value)
                elif key not in ("params", "param_names"):
                    group[key] = value

    def _another(self, problem: str) -> CheckpointError:
        message = f'the checkpoint "{self._checkpoint.folder}" is of another optimizer: {problem}'
        return CheckpointError(message, fix=_WEIGHTS_ONLY)


def _are_settings(attributes: Any, user: optim.Optimizer) -> bool:
    """Whether they are plain values that would replace none of the optimizer's own machinery."""
    reserved = {"state", "defaults", "param_groups", *torch_private.optimizer_hook_tables(user)}
    if not is_table(attributes, int | float | str):
        return False
    return not any(key in reserved or callable(getattr(user, key, None)) for key in attributes)


def _can_copy(value: object, into: object) -> bool:
    if not (isinstance(value, Tensor) and isinstance(into, Tensor)):
        return False
    return value.shape == into.shape and value.layout == into.layout and not (value.is_meta or into.is_meta)
