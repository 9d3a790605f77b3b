"""A layout says, for each mesh axis, whether a value is whole, a partial reduction, or cut."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autopar.layout.mesh import DATA_AXIS, Mesh, Subaxis
from autopar.rank.layouts import (
    Cut,
    GroupCut,
    Layout,
    Partial,
    Placement,
    claims,
    with_placement,
)
from autopar.rank.owners import Owners, held_ranges


@dataclass(frozen=True)
class Apart(Partial):
    """Each replica holds a value of its own, and their mean stands for all. Only stored tensors are laid out so."""


@dataclass(frozen=True)
class Routed(Cut):
    """Each row is with whoever has its expert, and has come from its `owners`. Only a call knows a rank's share."""

    experts: Owners


def is_routed(layout: Layout) -> bool:
    return Routed in map(type, layout)


def whole(mesh: Mesh) -> Layout:
    return (None,) * len(mesh.names)


def apart(layout: Layout, mesh: Mesh) -> Layout:
    return with_placement(layout, mesh.names.index(DATA_AXIS), Apart())


def is_apart(layout: Layout) -> bool:
    return Apart() in layout


def together(layout: Layout) -> Layout:
    return tuple(None if placement == Apart() else placement for placement in layout)


def copies_along(placement: Placement, size: int) -> int:
    """How many coordinates of an axis of this size hold each element."""
    return size // placement.group if isinstance(placement, GroupCut) else 1 if isinstance(placement, Cut) else size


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
    if is_routed(layout):
        dims[0] += " by expert"
    partial = [f" {state.op}@{name}" for state, name in zip(layout, mesh.names) if isinstance(state, Partial)]
    for state, name in zip(layout, mesh.names):
        if isinstance(state, GroupCut) and state.partial:
            partial.append(f" sum@{Subaxis(name, state.group, across=True)}")
    return f"[{', '.join(dims)}]{''.join(partial)}"
