"""Specs: what a user says about a tensor's dims."""

from __future__ import annotations

import difflib
import enum
from dataclasses import dataclass

from autopar.errors import SpecError
from autopar.layout.layout import Layout, cutting_axes
from autopar.layout.mesh import PIPELINE_AXIS, Mesh, axis_size


class _Open(enum.Enum):
    """In a spec, `ANY` lets completion decide how this dim is cut."""

    ANY = "ANY"

    def __repr__(self) -> str:
        return "ANY"


ANY = _Open.ANY

Entry = str | tuple[str, ...] | _Open | None
UserSpec = tuple[Entry, ...]


@dataclass(frozen=True)
class Spec:
    """A checked spec: for each dim the axes that cut it, major first, or None where it is open."""

    dims: tuple[tuple[str, ...] | None, ...]
    origin: str

    def dim_of(self, axis: str) -> int | None:
        return next((dim for dim, axes in enumerate(self.dims) if axes and axis in axes), None)

    def __str__(self) -> str:
        return show(tuple(ANY if axes is None else _entry(axes) for axes in self.dims))


def parse_spec(spec: object, shape: tuple[int, ...], mesh: Mesh, *, name: str, origin: str) -> Spec:
    """Check a user's spec for the tensor called `name`."""
    example = show(tuple(mesh.names[-1] if dim == 0 else None for dim in range(len(shape))))

    def error(problem: str, fix: str = example) -> SpecError:
        return SpecError(f"the spec of {name} {problem}", at=origin, mesh=mesh, fix=fix)

    if not isinstance(spec, tuple | list):
        raise error(f"is {spec!r}, not a tuple with one entry for each dim")
    dims: list[tuple[str, ...] | None] = []
    for entry in spec:
        axes = () if entry is None else (entry,) if isinstance(entry, str) else entry
        if entry is not ANY and not (isinstance(axes, tuple | list) and all(isinstance(a, str) for a in axes)):
            raise error(f"holds {entry!r}", "None, an axis name, a tuple of axis names or ap.ANY for each dim")
        dims.append(None if entry is ANY else tuple(axes))
    named = [axis for axes in dims for axis in axes or ()]
    for axis in named:
        if axis not in mesh.names:
            unused = [other for other in mesh.names if other not in named] or list(mesh.names)
            nearest = (difflib.get_close_matches(axis[:100], unused) or unused[-1:])[0]
            fixed = show(tuple(spec)).replace(f'"{axis}"', f'"{nearest}"')
            raise error(f'names the axis "{axis}", which this mesh lacks', fixed)
        if axis == PIPELINE_AXIS and axis_size(mesh, axis) > 1:
            raise error('names the axis "pp", which holds stages and cuts no dim', "ap.stage(module, index)")
        if named.count(axis) > 1:
            raise error(f'names the axis "{axis}" twice, but an axis can cut only one dim')
    if len(dims) != len(shape):
        raise error(f"has length {len(dims)}, but its shape {list(shape)} has {len(shape)} dims")
    return Spec(tuple(dims), origin)


def combine(first: Spec | None, second: Spec, name: str) -> Spec:
    """The spec that says all that both say."""
    if first is None or first.dims == second.dims:
        return first or second
    dims = tuple(b if a is None else a for a, b in zip(first.dims, second.dims))
    named = [axis for axes in dims for axis in axes or ()]
    if len(set(named)) < len(named) or any(b is not None and b != kept for b, kept in zip(second.dims, dims)):
        raise SpecError(
            f"two specs of {name} contradict each other",
            first=f"{first} from {first.origin}",
            second=f"{second} from {second.origin}",
            fix="remove one, or write ap.ANY for the dims that it need not decide",
        )
    return Spec(dims, f"{first.origin} and {second.origin}")


def spec_of(layout: Layout, ndim: int, mesh: Mesh) -> UserSpec:
    """A layout in the form that users write."""
    return tuple(_entry(cutting_axes(layout, dim, mesh)) for dim in range(ndim))


def show(spec: UserSpec) -> str:
    return repr(spec).replace("'", '"')


def _entry(axes: tuple[str, ...]) -> Entry:
    return None if not axes else axes[0] if len(axes) == 1 else axes
