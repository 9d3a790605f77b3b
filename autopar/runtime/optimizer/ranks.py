"""An optimizer of the user's class for one rank's tensors."""

from __future__ import annotations

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from autopar import torch_private
from autopar.rank.kernels import seeded_generator
from autopar.rank.update import RankUpdate, Updates, blank
from autopar.rank.update.kinds import OwnHook, global_step_hooks, parameters_of, step_fused
from autopar.rank.update.scaling import Scaling
from autopar.runtime.executors import Executor
from autopar.runtime.state.release import updating

_NOT_SHARED = ("step", "zero_grad", "state", "param_groups")


class RankState(defaultdict[Any, Any]):
    """The `state` of an optimizer that autopar itself steps."""


class RankOptimizer(RankUpdate):
    def __init__(self, user: optim.Optimizer, confirm: Callable[[], None]) -> None:
        super().__init__(object.__new__(type(user)), Scaling(None, None), confirm)
        self._read: dict[str, Any] = {}
        self.inner.state, self.inner.param_groups = RankState(dict), []
        self.stand_ins: dict[int, Tensor] = {}
        """By the id of the user's parameter."""
        self.key = 0
        """Seeds the random draws of an optimizer that may make any, so that replicas stay equal."""
        self.failure: Exception | None = None
        """What the user's code raised. It waits until every rank has the weights as that code left them."""

    def follow(self, user: optim.Optimizer) -> None:
        """Take the attributes that were set or deleted since the last step."""
        own, self.has_stepped, self.failure = vars(self.inner), False, None
        for key in self._read.keys() - vars(user).keys():  # As `GradScaler`'s, after its step.
            del self._read[key]
            own.pop(key, None)
        hooks = torch_private.optimizer_hook_tables(user)  # To keep ours would be a cycle, which holds the weights.
        for key, value in vars(user).items():
            if self._read.get(key, ...) is not value and key not in _NOT_SHARED and key not in hooks:
                self._read[key], own[key] = value, _mirrored(value, self.stand_ins)
        for name in hooks:
            own[name] = {}

    def _update(self, overflow: Tensor | None) -> bool:
        """If there are hooks, they have run around the user's own `step()`, which has led here."""
        if global_step_hooks():
            vars(self.inner)["step"] = torch_private.step_without_hooks(self.inner)
        try:
            return step_fused(self.inner, overflow)
        finally:
            vars(self.inner).pop("step", None)


class WholeOptimizer(RankOptimizer):
    """Steps whole tensors with code that may do anything, so it runs once for `count` ranks of a process."""

    def __init__(self, user: optim.Optimizer, executor: Executor, count: int) -> None:
        super().__init__(user, executor.confirm)
        self._executor, self._count = executor, count
        self._stepped: list[Tensor] = []
        self._ranks_left = 0
        self._user = weakref.ref(user)

    def follow(self, user: optim.Optimizer) -> None:
        super().follow(user)
        self._ranks_left = self._count
        for name in torch_private.optimizer_hook_tables(user):
            hooks = vars(user)[name].items()
            vars(self.inner)[name] = {key: hook for key, hook in hooks if not isinstance(hook, OwnHook)}
        for param in parameters_of(user):
            stand_in = self.stand_ins[id(param)].requires_grad_(param.requires_grad)
            stand_in.__dict__ = vars(param)  # Some optimizers read marks such as `param.lr_scale`.

    def step(self, updates: Updates, squared_norm: Tensor | None, overflow: Tensor | None = None) -> None:
        params, stand_ins = [param for param, _ in updates.values()], [self.by_name[name] for name in updates]
        if self._ranks_left == self._count:
            for stand_in, param in zip(stand_ins, params):
                stand_in.data = param
            try:
                with seeded_generator(self.key, torch.device("cpu")), seeded_generator(self.key, self._executor.device):
                    super().step(updates, squared_norm, overflow)
                self._stepped = [stand_in.data for stand_in in stand_ins]
            finally:
                for stand_in in stand_ins:
                    stand_in.data = blank(stand_in, stand_in.device)
        for param, stepped in zip(params, self._stepped):
            if not param.is_set_to(stepped):  # It is another rank's, or the step assigned its `.data`.
                param.copy_(stepped)
        self._ranks_left -= 1
        self._stepped = self._stepped if self._ranks_left else []

    def _update(self, overflow: Tensor | None) -> bool:
        """The user's object stands for the inner one meanwhile, since a hook may know it by name or by identity."""
        user = self._user()
        assert user is not None
        own, inner = vars(user), vars(self.inner)
        inner.update({key: own[key] for key in own.keys() & {"step"}})  # A scheduler has wrapped it.
        user.__dict__ = inner
        try:
            with updating():
                return step_fused(user, overflow)
        except Exception as error:
            self.failure = error
            return False
        finally:
            user.__dict__ = own
            inner.pop("step", None)

    def hand_back(self, user: optim.Optimizer) -> None:
        """Give the user's optimizer the attributes as the step left them."""
        params = {id(self.stand_ins[id(param)]): param for param in parameters_of(user)}
        kept = (*_NOT_SHARED, *torch_private.optimizer_hook_tables(user))
        vars(user).update({key: _mirrored(v, params) for key, v in vars(self.inner).items() if key not in kept})
        self._read.clear()


def _mirrored(value: Any, others: Mapping[int, Tensor]) -> Any:
    """With `others` in place of the tensors that have their ids, and of those ids. What holds neither is not copied."""
    if isinstance(value, Tensor):
        return others.get(id(value), value)
    if type(value) is int and value in others:
        return id(others[value])
    if not isinstance(value, dict) and type(value) not in (list, tuple, set, frozenset):
        return value
    old = list(value.items() if isinstance(value, dict) else value)
    new = [_mirrored(each, others) for each in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    if not isinstance(value, dict):
        return type(value)(new)
    (table := copy.copy(value)).clear()
    table.update(new)
    return table
