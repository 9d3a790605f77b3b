"""The optimizers that belong to a program's checkpoint."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, optim

from autopar.errors import CheckpointError
from autopar.ir.state import State
from autopar.rank.update.kinds import check_optimizer, inner_optimizers, parameters_of
from autopar.runtime.optimizer.ranks import RankState

Identity = tuple[str, frozenset[str]]
"""An optimizer's class, and the names of its parameters."""

_GIVEN_FOR: weakref.WeakKeyDictionary[optim.Optimizer, set[int]] = weakref.WeakKeyDictionary()
"""For one that was passed as `optimizer=`: the ids of those programs' tensors."""


@dataclass
class Optimized:
    """An optimizer, as one program sees it."""

    user: optim.Optimizer
    groups: list[dict[str, Tensor]]
    """The program's own parameters in each group."""
    plain: dict[str, Tensor]
    """Those of no program, named by their position. Nothing else would save their state."""
    foreign: list[Tensor]
    """Those of other programs, whose checkpoints have their state."""

    @property
    def identity(self) -> Identity:
        return type(self.user).__name__, frozenset(name for group in self.groups for name in group)

    def named(self) -> dict[str, Tensor]:
        return {name: param for group in self.groups for name, param in group.items()} | self.plain


class Attached:
    """Those of `optimizer=`, and then each that has stepped the program's weights, for as long as the user keeps it."""

    def __init__(
        self, given: optim.Optimizer | None, states: Callable[[], Sequence[State]], is_claimed: Callable[[Tensor], bool]
    ) -> None:
        self._states, self._is_claimed = states, is_claimed
        self._optimizers: weakref.WeakKeyDictionary[optim.Optimizer, None] = weakref.WeakKeyDictionary()
        self.unread: set[Identity] = set()
        """Those whose state the latest checkpoint had, when there was no optimizer to take it."""
        if given is not None:
            self.add(given)
        for optimizer in self._optimizers:
            _GIVEN_FOR.setdefault(optimizer, set()).update(id(state.tensor) for state in states())

    def add(self, optimizer: optim.Optimizer) -> None:
        if optimizer not in self._optimizers:
            check_optimizer(optimizer)
            if "state" in vars(optimizer):  # A list, or a trainer's wrapper, has none of its own.
                self._optimizers[optimizer] = None
            for inner in inner_optimizers(optimizer):
                self.add(inner)

    def all(self) -> list[optim.Optimizer]:
        return list(self._optimizers)

    def present(self, is_expected: Callable[[list[Identity]], bool]) -> list[Optimized]:
        """If they are not as expected, one may be garbage that has yet to be collected."""
        if not is_expected([self._seen(each).identity for each in self._optimizers]):
            gc.collect()
        return list(map(self._seen, self._optimizers))

    def others(self) -> list[Optimized]:
        """Those that hold its weights, and have not stepped yet. Nothing has told autopar of them."""
        own = {id(state.tensor) for state in self._states()}
        found = weakref.WeakSet(
            each
            for each in gc.get_objects()
            if issubclass(type(each), optim.Optimizer)
            and {"state", "param_groups"} <= vars(each).keys()
            and not (each in self._optimizers or isinstance(each.state, RankState))
            and own.isdisjoint(_GIVEN_FOR.get(each, ()))
            and not own.isdisjoint(map(id, parameters_of(each)))
        )
        if len({self._seen(each).identity for each in found}) < len(found):
            gc.collect()
        return list(map(self._seen, found))

    def refuse_if_unread(self, optimizer: optim.Optimizer) -> None:
        """Before its step, which would start afresh in the middle of a run."""
        is_new = self.unread and optimizer not in self._optimizers
        if is_new and self._seen(optimizer).identity in self.unread and not optimizer.state:
            raise CheckpointError(
                f"this {type(optimizer).__name__} was made after program.load, so it lacks the checkpoint's state",
                fix="make it before the load; to start it afresh, pass the path as startup instead",
            )

    def _seen(self, user: optim.Optimizer) -> Optimized:
        by_id = {id(state.tensor): state.name for state in self._states()}
        groups = [{by_id[id(p)]: p for p in group["params"] if id(p) in by_id} for group in user.param_groups]
        strangers = {f"#{at}": param for at, param in enumerate(parameters_of(user)) if id(param) not in by_id}
        plain = {name: param for name, param in strangers.items() if not self._is_claimed(param)}
        return Optimized(user, groups, plain, [param for name, param in strangers.items() if name not in plain])
