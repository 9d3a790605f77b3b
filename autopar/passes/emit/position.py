"""All that a rank's code depends on: how much of each cut the rank holds, on one trip of its loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autopar.ir.records import Choice, FactorCut, RoutedCut
from autopar.layout import Cut, Layout, Owners, Shape
from autopar.layout.layout import Routed, claims
from autopar.rank.owners import held_count
from autopar.rank.shards import local_owners
from autopar.rules.facts import Facts


class Position:
    """Coordinates that remember what they were asked. Others that give the same answers can share the same code."""

    def __init__(self, coordinates: Sequence[int]) -> None:
        self.coordinates = coordinates
        self._answers: dict[tuple[Any, ...], Any] = {}
        self.inner: list[tuple[Position, int, int]] = []
        """For each trip of a loop in this code: the position of its body, the loop's axis, and the trip."""

    def shape(self, shape: Sequence[int], layout: Layout) -> Shape:
        return tuple(self.held(size, _on_dim(layout, dim)) for dim, size in enumerate(shape))

    def held(self, size: int, cuts: Layout) -> int:
        """How many of `size` indices the rank holds under these cuts of dim 0."""
        return self._ask(_held, size, cuts) if any(cuts) else size

    def runs(self, cuts: Layout) -> tuple[int, ...]:
        """The indices that the rank holds under these cuts of dim 0, as starts and stops in turn."""
        return self._ask(_runs, cuts)

    def owners(self, cut: Cut, others: Layout) -> Owners:
        return self._ask(local_owners, Cut(0, cut.owners), _on_dim(others, cut.dim))

    def agrees_with(self, coordinates: Sequence[int]) -> bool:
        if not all(body.agrees_with(on_trip(coordinates, axis, trip)) for body, axis, trip in self.inner):
            return False
        return all(ask(*about, coordinates) == answer for (ask, *about), answer in self._answers.items())

    def _ask(self, ask: Callable[..., Any], *about: Any) -> Any:
        if (answer := self._answers.get((ask, *about))) is None:
            answer = self._answers[(ask, *about)] = ask(*about, self.coordinates)
        return answer


def on_trip(coordinates: Sequence[int], axis: int, trip: int) -> tuple[int, ...]:
    return (*coordinates[:axis], trip, *coordinates[axis + 1 :])


def _on_dim(layout: Layout, dim: int) -> Layout:
    cuts = (cut if isinstance(cut, Cut) and cut.dim == dim else None for cut in layout)
    return tuple(replace(cut, dim=0) if cut and dim else cut for cut in cuts)


def _held(size: int, cuts: Layout, coordinates: Sequence[int]) -> int:
    """Of routed rows it is the number to expect, which is 0 only if the rank surely gets none."""
    if not (routed := [cut for cut in cuts if isinstance(cut, Routed)]):
        return held_count(size, claims(cuts, 0, coordinates))
    rows = _held(size, tuple(None if isinstance(cut, Routed) else cut for cut in cuts), coordinates)
    count, experts = routed[0].experts.size, [Cut(0, cut.experts) if cut in routed else None for cut in cuts]
    return (rows * _held(count, tuple(experts), coordinates) + count - 1) // count


def _runs(cuts: Layout, coordinates: Sequence[int]) -> tuple[int, ...]:
    """Unlike `held_ranges`, this keeps symbols."""
    held, *others = ([run for at, *run in each.spans() if at == own] for each, own in claims(cuts, 0, coordinates))
    for runs in others:
        held = [[max(a, c), min(b, d)] for a, b in held for c, d in runs if c < b and a < d]
    return tuple(end for run in held for end in run)


@dataclass
class Shard:
    """One rank's part of one op, as a rule's `resize` sees it."""

    facts: Facts
    choices: Sequence[Choice]
    position: Position
    shape: list[int]

    def size(self, factor: str) -> int:
        return self._held(factor, self.facts.sizes[factor])

    def start(self, window: str) -> int:
        factor, start, _ = self.facts.window(window)
        return self._held(factor, start)

    def positions(self, factor: str) -> list[int] | None:
        cuts = [self.facts.owners_of(factor, choice) for choice in self.choices]
        return [*self.position.runs(tuple(Cut(0, cut) if cut else None for cut in cuts))] if any(cuts) else None

    def is_empty(self) -> bool:
        return any(isinstance(choice, FactorCut) and not self.size(choice.factor) for choice in self.choices)

    def _held(self, factor: str, stop: int) -> int:
        return self.position.held(stop, tuple(self._cut(factor, stop, choice) for choice in self.choices))

    def _cut(self, factor: str, stop: int, choice: Choice) -> Cut | None:
        if isinstance(choice, RoutedCut) and factor == choice.factor:
            return Routed(0, choice.owners, choice.passed.owners)
        if (cut := self.facts.owners_of(factor, choice)) is None:
            return None
        return Cut(0, cut if stop == self.facts.sizes[factor] else cut.window(0, stop))
