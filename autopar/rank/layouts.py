"""How a value lies on each mesh axis, and so which part of it a rank holds."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .owners import Claim, Owners, held_count

DATA_AXIS = "dp"


class Subaxis(NamedTuple):
    """One half of an axis whose neighbouring coordinates form groups. Its `str` can stand where an axis's name does.

    With dp=6 in groups of 3, "dp[within 3]" joins 0, 1 and 2, and "dp[across 3]" joins 0 and 3.
    """

    axis: str
    group: int
    across: bool = False

    @staticmethod
    def named(name: str) -> Subaxis | None:
        found = re.fullmatch(r"(.+)\[(within|across) ([1-9]\d*)]", name) if isinstance(name, str) else None
        return Subaxis(found[1], int(found[3]), found[2] == "across") if found else None

    def __str__(self) -> str:
        return f"{self.axis}[{'across' if self.across else 'within'} {self.group}]"


Shape = tuple[int, ...]
Reduction = Literal["sum", "max", "min"]


@dataclass(frozen=True)
class Cut:
    """Each coordinate of the axis holds the indices of `dim` that it owns."""

    dim: int
    owners: Owners

    def owner_at(self, coordinate: int) -> int:
        return coordinate

    def peers(self, axis: str) -> str:
        """The name under which the ranks that have one copy between them communicate."""
        return axis


@dataclass(frozen=True)
class GroupCut(Cut):
    """Each group of neighbouring coordinates has a whole copy, which it cuts among its members.

    Only ZeRO lays tensors out so, after completion. No rule ever sees one.
    """

    group: int
    partial: bool = False
    """Whether each group's copy is only one term of a sum."""

    def owner_at(self, coordinate: int) -> int:
        return coordinate % self.group

    def peers(self, axis: str) -> str:
        return str(Subaxis(axis, self.group))


@dataclass(frozen=True)
class Partial:
    """Each coordinate of the axis holds one term; the value is their reduction."""

    op: Reduction = "sum"


Placement = Cut | Partial | None
"""What one axis does to a value. None is whole."""

Layout = tuple[Placement, ...]
"""One placement for each mesh axis. Axes that cut the same dim intersect, so each axis can change on its own."""


def with_placement(layout: Layout, axis: int, placement: Placement) -> Layout:
    return (*layout[:axis], placement, *layout[axis + 1 :])


def claims(layout: Layout, dim: int, coordinates: Sequence[int]) -> list[Claim]:
    cuts = zip(layout, coordinates)
    return [(cut.owners, cut.owner_at(at)) for cut, at in cuts if isinstance(cut, Cut) and cut.dim == dim]


def local_shape(shape: Sequence[int], layout: Layout, coordinates: Sequence[int]) -> Shape:
    return tuple(held_count(size, claims(layout, dim, coordinates)) for dim, size in enumerate(shape))
