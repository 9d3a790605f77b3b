"""One rank's optimizers, for a step that ends with a list of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from autopar.rank.update import Updates
from autopar.rank.update.scaling import Scaling
from autopar.runtime.optimizer.ranks import RankOptimizer


@dataclass
class RankOptimizers:
    """All are clipped by one norm, and skipped together."""

    members: Sequence[RankOptimizer]
    scaling: Scaling = field(compare=False)
    can_be_recorded = False

    @property
    def has_stepped(self) -> bool:
        return any(member.has_stepped for member in self.members)

    def step(self, updates: Updates, squared_norm: Tensor | None) -> None:
        self.members[0].confirm()
        grads = [grad for _, grad in updates.values()]
        overflow = None if squared_norm is None else self.scaling.apply(grads, squared_norm)
        for member in self.members:
            member.step({name: each for name, each in updates.items() if name in member.by_name}, None, overflow)
            if member.failure is not None:
                return
