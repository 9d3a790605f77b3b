"""A layout says, for each mesh axis, whether a value is whole, a partial reduction, or cut."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from autopar.layout.mesh import DATA_AXIS, Mesh, Subaxis
from autopar.layout.owners import Claim, Owners, held_count, held_ranges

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


@dataclass(frozen=True)
class Apart(Partial):
    """Each replica holds a value of its own, and their mean stands for all. Only stored tensors are laid out so."""


Placement = Cut | Partial | None
"""What one axis does to a value. None is whole."""

Layout = tuple[Placement, ...]
"""One placement for each mesh axis. Axes that cut the same dim intersect, so each axis can change on its own."""


def whole(mesh: Mesh) -> Layout:
    return (None,) * len(mesh.names)


def with_placement(layout: Layout, axis: int, placement: Placement) -> Layout:
    return (*layout[:axis], placement, *layout[axis + 1 :])


def apart(layout: Layout, mesh: Mesh) -> Layout:
    return with_placement(layout, mesh.names.index(DATA_AXIS), Apart())


def is_apart(layout: Layout) -> bool:
    return Apart() in layout


def together(layout: Layout) -> Layout:
    return tuple(None if placement == Apart() else placement for placement in layout)


def claims(layout: Layout, dim: int, coordinates: Sequence[int]) -> list[Claim]:
    cuts = zip(layout, coordinates)
    return [(cut.owners, cut.owner_at(at)) for cut, at in cuts if isinstance(cut, Cut) and cut.dim == dim]


def copies_along(placement: Placement, size: int) -> int:
    """How many coordinates of an axis of this size hold each element."""
    return size // placement.group if isinstance(placement, GroupCut) else 1 if isinstance(placement, Cut) else size


def local_shape(shape: Sequence[int], layout: Layout, coordinates: Sequence[int]) -> Shape:
    return tuple(held_count(size, claims(layout, dim, coordinates)) for dim, size in enumerate(shape))


def held_indices(shape: Sequence[int], layout: Layout, coordinates: Sequence[int]) -> list[list[range]]:
    """For each dim, the global indices that the rank at `coordinates` holds."""
    return [held_ranges(size, claims(layout, dim, coordinates)) for dim, size in enumerate(shape)]


def cutting_axes(layout: Layout, dim: int, mesh: Mesh) -> tuple[str, ...]:
    """The names of the axes that cut `dim`, major first: a minor axis changes owner more often."""
    named = zip(layout, mesh.names)
    cuts = [(cut.owners, cut.peers(name)) for cut, name in named if isinstance(cut, Cut) and cut.dim == dim]
    return tuple(name for _, name in sorted(cuts, key=lambda cut: len(cut[0].runs) * cut[0].repeat))


def describe(shape: Sequence[int], layout: Layout, mesh: Mesh) -> str:
    """For example "[8@dp, 16] sum@tp"."""
    dims = ["@".join([str(size), *cutting_axes(layout, dim, mesh)]) for dim, size in enumerate(shape)]
    partial = [f" {state.op}@{name}" for state, name in zip(layout, mesh.names) if isinstance(state, Partial)]
    for state, name in zip(layout, mesh.names):
        if isinstance(state, GroupCut) and state.partial:
            partial.append(f" sum@{Subaxis(name, state.group, across=True)}")
    return f"[{', '.join(dims)}]{''.join(partial)}"
