"""Puts other values in the place of sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import fx

from autopar.layout.sizes import Size, Values, example
from autopar.rank.owners import Owners


class Substitution:
    """Replaces each `Size` in a type, a layout, a record, or any nest of them. What has none stays the same object.

    An object of another kind that holds sizes has a method `substituted`, which takes the substitution.
    """

    def __init__(self, value_of: Callable[[Size], Any]) -> None:
        self._value_of = value_of
        self._known: dict[int, tuple[Any, Any]] = {}

    @staticmethod
    def at(values: Values) -> Substitution:
        return Substitution(lambda size: size.at(values))

    @staticmethod
    def in_part(rows: int) -> Substitution:
        """For an independent microbatch of so many rows. Other symbols stay."""
        return Substitution(lambda size: size.sizes.in_part(size, rows))

    def __call__(self, item: Any) -> Any:
        if item is None or isinstance(item, int | str | fx.Node):
            return item
        if id(item) not in self._known:
            self._known[id(item)] = item, self._replaced(item)
        return self._known[id(item)][1]

    def _replaced(self, item: Any) -> Any:
        if isinstance(item, Size):
            return self._value_of(item)
        if isinstance(item, Owners):
            runs, repeat = self(item.runs), self(item.repeat)
            return item if runs is item.runs and repeat is item.repeat else Owners.of(runs, repeat)
        if hasattr(item, "substituted"):
            return item.substituted(self)
        if isinstance(item, tuple | list):
            parts = list(map(self, item))
            if all(new is old for new, old in zip(parts, item)):
                return item
            return item._make(parts) if hasattr(item, "_make") else type(item)(parts)
        if isinstance(item, dict):
            return {key: self(value) for key, value in item.items()}
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            changed = {name: new for name, old in vars(item).items() if (new := self(old)) is not old}
            return dataclasses.replace(item, **changed) if changed else item
        return item


def sizes_in(item: Any) -> list[Size]:
    found: list[Size] = []

    def note(size: Size) -> Size:
        found.append(size)
        return size

    Substitution(note)(item)
    return found


def differs_by_part(item: Any) -> bool:
    return any(size.differs_by_part for size in sizes_in(item))


def has_symbols(item: Any) -> bool:
    return Substitution(example)(item) is not item
