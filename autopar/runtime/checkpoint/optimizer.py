"""Reads an optimizer's settings and state from a checkpoint, and later puts them into the user's."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from typing import Any

import torch
from torch import Tensor, optim

from autopar import torch_private
from autopar.errors import CheckpointError, some
from autopar.layout import Layout
from autopar.layout.layout import whole
from autopar.rank.checksums import checksum
from autopar.rank.update.kinds import (
    inner_optimizers,
    is_elementwise,
    loads_its_own_way,
    misfit,
    parameters_of,
    saves_its_own_way,
)
from autopar.runtime.checkpoint.agreement import agreed
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.reader import Checkpoint
from autopar.runtime.checkpoint.values import is_table
from autopar.runtime.executors import Executor
from autopar.runtime.optimizer import sharded_optimizer
from autopar.runtime.optimizer.attached import Attached, Identity, Optimized
from autopar.runtime.replicas.checkpoint import SavedReplicas
from autopar.runtime.state.sharded_state import Sharded
from autopar.tree import Tree

_WEIGHTS_ONLY = "to take only the weights, pass the path as startup"


def section_name(index: int) -> str:
    return f"optimizer_{index}" if index else "optimizer"


def match_optimizers(checkpoint: Checkpoint, attached: Attached) -> tuple[list[StagedOptimizer], set[Identity]]:
    """Pairs optimizers with sections, by class and parameters. Also returns what has state, and none to take it."""
    sections = itertools.takewhile(lambda each: (each, "class") in checkpoint, map(section_name, itertools.count()))
    left = {section: _identity(checkpoint, section) for section in sections}
    present = attached.present(lambda identities: Counter(identities) <= Counter(left.values()))
    pairs: list[tuple[str, Optimized]] = []
    known = {each.identity for each in present}
    found = [each for each in attached.others() if each.identity not in known] if set(left.values()) - known else []
    for identity in dict.fromkeys(left.values()):
        saved = [section for section, other in left.items() if other == identity]
        takers = [each for each in (*present, *found) if each.identity == identity]
        if takers and (len(takers) != len(saved) or (len(saved) > 1 and identity not in known)):
            raise CheckpointError(
                f'the checkpoint "{checkpoint.folder}" has {len(saved)} {identity[0]} for the same parameters, and this'
                f" process has {len(takers)}, so it is not clear which takes which state",
                fix="delete an optimizer that is no longer used; or keep each one's state_dict() in extra",
            )
        pairs += zip(saved, takers)
    left = {section: identity for section, identity in left.items() if section not in dict(pairs)}
    # Staging one that matches none says how it differs.
    pairs += [(next(iter(left), ""), each) for each in present if not any(each is other for _, other in pairs)]
    unread = {each for section, each in left.items() if any(checkpoint.names(section, "state", n) for n in each[1])}
    return [StagedOptimizer(checkpoint, *pair) for pair in pairs], unread


def _identity(checkpoint: Checkpoint, section: str) -> Identity:
    groups = checkpoint.get(section, "param_groups")
    if not isinstance(groups, list) or not all(is_table(group, object) for group in groups):
        raise checkpoint.malformed(section, "param_groups")
    return checkpoint.get(section, "class"), frozenset(name for group in groups for name in group["params"])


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

    def __init__(self, checkpoint: Checkpoint, section: str, optimized: Optimized) -> None:
        user, groups = optimized.user, optimized.groups
        self._checkpoint, self._section, self._user, self.optimized = checkpoint, section, user, optimized
        if (section, "class") not in checkpoint:
            problem = f'the checkpoint "{checkpoint.folder}" has no optimizer state for this {type(user).__name__}'
            raise CheckpointError(problem, fix=_WEIGHTS_ONLY)
        if (kind := checkpoint.get(section, "class")) != type(user).__name__:
            raise self._another(f"{kind}, not {type(user).__name__}")
        self._groups = checkpoint.get(section, "param_groups")
        self._attributes = checkpoint.get(section, "attributes")
        if not _are_settings(self._attributes, user):
            raise checkpoint.malformed(section, "attributes")
        self._state: dict[Any, Any] = {}
        if (section, "common_state") in checkpoint:
            self._state |= checkpoint.get(section, "common_state")
        if len(groups) != len(self._groups):
            raise self._another(f"one with {len(self._groups)} parameter groups, not {len(groups)}")
        for index, (names, saved) in enumerate(zip(groups, self._groups)):
            if differing := sorted(set(names) ^ set(saved["params"])):
                raise self._another(f"only one of the two has {some(differing)} in its group {index}")
        self._own_form = checkpoint.get(section, "own_form") if (section, "own_form") in checkpoint else None
        if self._own_form is not None:
            if not is_table(self._own_form, object) or self._own_form.keys() != {"state_dict", "has_plain_state"}:
                raise checkpoint.malformed(section, "own_form")
            if list(map(list, groups)) != [saved["params"] for saved in self._groups]:
                raise self._another("its own state dict has the parameters in another order")
        # A checkpoint with no such entry cannot give an optimizer what its own `state_dict` adds.
        self._uses_own_load = self._own_form is not None or (loads_its_own_way(user) and not saves_its_own_way(user))

    def read(
        self,
        name: str,
        param: Tensor,
        saved_dtype: torch.dtype,
        stepped: Layout | None,
        replicas: SavedReplicas,
        executor: Executor,
    ) -> None:
        """One parameter's state. What had the parameter's `saved_dtype` gets its present one.

        A plain parameter is `stepped` in no layout.
        """
        checkpoint, elementwise = self._checkpoint, is_elementwise(self._user)
        if self._uses_own_load and replicas.resumes:
            raise CheckpointError(
                "replicas cannot resume an optimizer that has overrides or hooks for its state dict", fix=_WEIGHTS_ONLY
            )
        section, values = (self._section, "state", name), {}
        for key in checkpoint.names(*section):
            values[key] = value = checkpoint.get(*section, key)
            if not isinstance(value, Stored):
                continue
            if elementwise and value.shape not in ((), param.shape):
                raise self._another(f'the {key} of "{name}" is {list(value.shape)}')
            follows_param = value.dtype == saved_dtype and key != "step" and (value.shape or not param.ndim)
            dtype = param.dtype if follows_param else value.dtype
            if stepped is None:
                values[key] = value.whole(dtype).to(param.device if value.shape else "cpu")
                continue
            layout = stepped if elementwise and value.shape else whole(executor.mesh)
            own = replicas.read((*section, key), value, layout, dtype)
            values[key] = own or (value.sharded(layout, executor, dtype) if value.shape else value.whole(dtype))
        if (other := (self._section, "other_state", name)) in checkpoint:
            values |= checkpoint.get(*other)
        if unfit := misfit(self._user, values, param):
            raise self._another(f'the {unfit} of "{name}" is not {list(param.shape)}')
        if values:
            self._state[param] = values

    def run_own_load(self, executor: Executor, undo: contextlib.ExitStack) -> None:
        """Run the optimizer's own `load_state_dict` and hooks. They may fail, and `undo` resets what they have set."""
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
                for each in (user, *inner_optimizers(user)):  # SAM shares its groups with the one that it wraps.
                    if each.param_groups is self._groups:
                        each.param_groups = before["param_groups"]

        undo.callback(vars(user).update, before)
        undo.callback(vars(user).clear)
        agreed(executor, "the optimizer's load_state_dict()", load)

    def commit(self) -> None:
        user, sharded = self._user, sharded_optimizer(self._user)
        kept = {param: state for param in self.optimized.foreign if (state := sharded.held_state(id(param)))}
        user.state = kept | self._state  # type: ignore[assignment]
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
