"""The optimizers that belong to a program's checkpoint."""

from __future__ import annotations

import weakref

from torch import optim

from autopar.rank.update.kinds import check_optimizer, inner_optimizers


class Attached:
    """Those of `optimizer=`, and then each that has stepped the program's weights, for as long as the user keeps it."""

    def __init__(self, given: optim.Optimizer | None) -> None:
        self._optimizers: weakref.WeakKeyDictionary[optim.Optimizer, None] = weakref.WeakKeyDictionary()
        if given is not None:
            self.add(given)

    def add(self, optimizer: optim.Optimizer) -> None:
        if optimizer not in self._optimizers:
            check_optimizer(optimizer)
            if "state" in vars(optimizer):  # A trainer's wrapper has none of its own.
                self._optimizers[optimizer] = None
            for inner in inner_optimizers(optimizer):
                self.add(inner)

    def all(self) -> list[optim.Optimizer]:
        return list(self._optimizers)
