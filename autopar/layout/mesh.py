"""A mesh: ranks arranged along named axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch.distributed.device_mesh import DeviceMesh

from autopar import limits
from autopar.errors import SpecError
from autopar.rank.layouts import DATA_AXIS as DATA_AXIS
from autopar.rank.layouts import Subaxis

PIPELINE_AXIS = "pp"
SEQUENCE_AXIS = "cp"
TIME_AXIS = "<microbatch>"


class Mesh:
    """Ranks arranged along named axes. A plain value: making one starts nothing.

    `Mesh(dp=2, tp=2)` numbers the ranks in row-major order. One size may be -1: what the launched world leaves.
    `Mesh([[0, 2], [1, 3]], names=("dp", "tp"))` places them by hand.
    """

    def __init__(self, ranks: Any = None, /, *, names: Sequence[str] | None = None, **sizes: int) -> None:
        self._placed: tuple[int, ...] | None = None
        if isinstance(ranks, DeviceMesh):
            ranks, names = ranks.mesh.tolist(), names or ranks.mesh_dim_names
        if ranks is None and names is None:
            self._names, self._shape = tuple(sizes), _checked_sizes(sizes)
        elif sizes or ranks is None or names is None:
            raise SpecError(
                "a mesh takes either sizes, or ranks together with axis names",
                fix='Mesh(dp=2, tp=2), Mesh([[0, 2], [1, 3]], names=("dp", "tp")) or a DeviceMesh with mesh_dim_names',
            )
        else:
            self._names = (names,) if isinstance(names, str) else tuple(names)
            grid = _checked_grid(ranks, self._names)
            self._shape, order = grid.shape, tuple(grid.flatten().tolist())
            self._placed = None if order == tuple(range(grid.size)) else order

    @property
    def names(self) -> tuple[str, ...]:
        """The axes' names, major first."""
        return self._names

    @property
    def shape(self) -> tuple[int, ...]:
        """The axes' sizes."""
        return self._shape

    @property
    def size(self) -> int:
        """The number of ranks."""
        if -1 in self._shape:
            raise SpecError(f"the size of {self!r} depends on the launched world", fix="program.mesh.size")
        return math.prod(self._shape)

    def coordinates(self, rank: int) -> tuple[int, ...]:
        """Where `rank` is along each axis."""
        if not isinstance(rank, Integral) or not 0 <= rank < self.size:
            raise SpecError(f"there is no rank {rank!r}", mesh=self, fix=f"a rank from 0 to {self.size - 1}")
        position = self._placed.index(rank) if self._placed else rank
        return tuple(int(index) for index in np.unravel_index(position, self._shape))

    def groups(self, axes: Sequence[str]) -> list[tuple[int, ...]]:
        """The sets of ranks that differ only along `axes`, each in coordinate order."""
        for at, name in enumerate(axes):
            if name not in self._names and (half := Subaxis.named(name)):
                outer = math.prod(axis_size(self, each) for each in axes[:at])
                wider = np.array(self.groups([*axes[:at], half.axis, *axes[at + 1 :]]))
                rows = wider.reshape(len(wider), outer, axis_size(self, half.axis) // half.group, half.group, -1)
                rows = np.moveaxis(rows, 3 if half.across else 2, 1)
                return [tuple(row) for row in rows.reshape(len(wider) * rows.shape[1], -1).tolist()]
        if not set(axes) <= set(self._names) or len(set(axes)) < len(axes):
            raise SpecError(f"{axes!r} is no list of this mesh's axes", mesh=self, fix=f'["{self._names[-1]}"]')
        grid = np.array(self._placed or range(self.size)).reshape(self._shape)
        inner = [self._names.index(axis) for axis in axes]
        moved = np.moveaxis(grid, inner, range(-len(inner), 0))
        return [tuple(row) for row in moved.reshape(-1, math.prod(self._shape[i] for i in inner)).tolist()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._names, self._shape, self._placed))

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in zip(self._names, self._shape))

    def __repr__(self) -> str:
        if self._placed:
            return f"Mesh({np.reshape(self._placed, self._shape).tolist()}, names={self._names})"
        return f"Mesh({self})"


def as_mesh(mesh: object) -> Mesh:
    """`mesh` itself, or the equivalent of a torch `DeviceMesh`."""
    if isinstance(mesh, Mesh):
        return mesh
    if isinstance(mesh, DeviceMesh):
        return Mesh(mesh)
    raise SpecError(f"expected a mesh, not {type(mesh).__name__}", fix="ap.Mesh(dp=2, tp=2)")


def axis_size(mesh: Mesh, name: str) -> int:
    """1 for an axis that the mesh lacks."""
    return mesh.shape[mesh.names.index(name)] if name in mesh.names else 1


def batch_axes(mesh: Mesh) -> tuple[int, ...]:
    """The positions of `dp` and `cp`, where they have several ranks. ZeRO shards over the axes that cut the batch."""
    named = enumerate(zip(mesh.names, mesh.shape))
    return tuple(at for at, (name, size) in named if name in (DATA_AXIS, SEQUENCE_AXIS) and size > 1)


def members_along(name: str, sizes: Mapping[str, Any]) -> Any:
    """How many ranks an axis or a `Subaxis` joins, if the axes have these sizes, which may be symbols."""
    if name in sizes or not (half := Subaxis.named(name)):
        return sizes[name]
    if not half.across:
        return half.group
    return size // half.group if isinstance(size := sizes[half.axis], int) else size / half.group


def fill_world(mesh: Mesh, world_size: int | None) -> Mesh:
    """Replace a size of -1 by what `world_size` leaves, or by 1 when nothing was launched."""
    if -1 not in mesh.shape:
        return mesh
    fixed = -math.prod(mesh.shape)
    left = max(1, (world_size or 1) // fixed)
    sizes: dict[str, Any] = {name: left if size == -1 else size for name, size in zip(mesh.names, mesh.shape)}
    return Mesh(**sizes)


@functools.lru_cache(maxsize=64)
def with_time(mesh: Mesh, microbatches: int, inner: tuple[int, ...] = ()) -> Mesh:
    """The mesh's axes, one whose coordinates are microbatches, and one for each trip count of the loops within."""
    sizes: dict[str, Any] = dict(zip(mesh.names, mesh.shape)) | {TIME_AXIS: microbatches}
    sizes |= {f"<loop {depth}>": trips for depth, trips in enumerate(inner, 1)}
    return Mesh(**sizes) if microbatches > 1 or inner else mesh


def _checked_sizes(sizes: dict[str, int]) -> tuple[int, ...]:
    if not sizes:
        raise SpecError("a mesh needs at least one axis", fix="Mesh(dp=2)")
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, Integral) or (size < 1 and size != -1):
            raise SpecError(f'the axis "{name}" has the size {size!r}', fix="a whole number from 1 up, or -1")
    if list(sizes.values()).count(-1) > 1:
        raise SpecError("only one axis may have the size -1", fix="give the others their sizes")
    shape = tuple(map(int, sizes.values()))
    _check_limits([abs(size) for name, size in zip(sizes, shape) if not _is_time(name)])
    return shape


def _is_time(name: str) -> bool:
    return name == TIME_AXIS or name.startswith("<loop ")


def _check_limits(shape: Sequence[int]) -> None:
    limits.AXES.check(len(shape), "the number of the mesh's axes is")
    limits.RANKS.check(math.prod(shape), "the mesh's size is")


def _checked_grid(ranks: Any, names: tuple[str, ...]) -> np.ndarray:
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise SpecError(f"a mesh's axes need distinct names, not {names!r}", fix='names=("dp", "tp")')
    shape: list[int] = []
    row = ranks
    while isinstance(row, list | tuple | range) and row and len(shape) < len(names):  # Before a range is spelled out.
        shape, row = [*shape, len(row)], row[0]
    _check_limits([*shape, *getattr(row, "shape", ())])
    try:
        grid = np.asarray(ranks)
    except ValueError:
        raise SpecError(f"the ranks {ranks!r} do not form a grid", fix="rows of one length") from None
    if grid.ndim != len(names):
        raise SpecError(f"the ranks have {grid.ndim} axes, but {len(names)} are named", fix="one name for each axis")
    if grid.dtype.kind not in "iu" or not grid.size or sorted(grid.flatten().tolist()) != list(range(grid.size)):
        raise SpecError(f"the ranks {grid.tolist()} are not 0 to {grid.size - 1}", fix="name each rank exactly once")
    return grid
