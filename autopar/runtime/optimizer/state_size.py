"""How much state an optimizer keeps, told from its class and settings, without running it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import optim

from autopar.ir.state import State

UNKNOWN_COPIES = 2
"""A class that is not torch's is taken to keep as much as Adam."""

_COPIES: dict[str, Callable[[Mapping[str, Any]], int]] = {
    "SGD": lambda group: bool(group.get("momentum")),
    "Adam": lambda group: 2 + bool(group.get("amsgrad")),
    "AdamW": lambda group: 2 + bool(group.get("amsgrad")),
    "RMSprop": lambda group: 1 + bool(group.get("momentum")) + bool(group.get("centered")),
    "Adafactor": lambda group: 0,
    **dict.fromkeys(("Adagrad", "ASGD", "Muon"), lambda group: 1),
    **dict.fromkeys(("Adadelta", "Adamax", "NAdam", "RAdam", "Rprop"), lambda group: 2),
}


def state_copies(optimizer: optim.Optimizer, states: Iterable[State]) -> dict[str, int]:
    """By a parameter's name: how many tensors of its size the optimizer keeps for it."""
    kinds = (kind.__name__ for kind in type(optimizer).__mro__ if kind is getattr(optim, kind.__name__, None))
    count = next((_COPIES[kind] for kind in kinds if kind in _COPIES), lambda group: UNKNOWN_COPIES)
    by_id = {id(param): int(count(group)) for group in optimizer.param_groups for param in group["params"]}
    return {state.name: by_id[id(state.tensor)] for state in states if id(state.tensor) in by_id}
