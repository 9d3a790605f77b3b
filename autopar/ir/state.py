"""A parameter or buffer that a program owns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class State:
    """One tensor. A tied one has several names; the first is the one shown."""

    tensor: Tensor
    chosen: bool
    """Whether `params` asks to train it, if it requires grad."""
    names: list[str] = field(default_factory=list)
    saved: dict[str, int] = field(default_factory=dict)
    """The names under which a state dict has it, each with its position there."""
    slots: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    """Where modules keep it."""

    @property
    def name(self) -> str:
        return self.names[0]

    def add_name(self, name: str, position: int | None, slot: tuple[dict[str, Any], str] | None) -> None:
        if name not in self.names:
            self.names.append(name)
        if position is not None:
            self.saved.setdefault(name, position)
        if slot is not None:
            self.slots.append(slot)
