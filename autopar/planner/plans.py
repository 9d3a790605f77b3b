"""A plan as plain values that a user can read, edit and keep."""

from __future__ import annotations

import dataclasses
import fnmatch
import glob
import itertools
import json
import os
import string
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from autopar.cost.estimate import Estimate
from autopar.errors import AutoparError, SpecError
from autopar.ir.cluster import Cluster
from autopar.ir.files import check_fields, read_json, write_json
from autopar.ir.layers import folded
from autopar.ir.strategy import Decentralized, Strategy
from autopar.ir.units import size
from autopar.layout import ANY, Mesh
from autopar.layout.spec import UserSpec, parse_spec, show

VERSION = 3
_PLANNED_ORDER = ("pp", "dp", "tp")
_ANY_TEXT = "<any>"
_T = TypeVar("_T")


@dataclass(frozen=True)
class Plan:
    """One way to run a step: `parallelize(..., mesh=plan.mesh, specs=plan.specs, strategy=plan.strategy)`.

    `estimate` is what was predicted when the plan was made. It does not follow an edit, and a file may leave it out.
    """

    mesh: Mesh
    specs: dict[str, UserSpec]
    strategy: Strategy
    estimate: Estimate | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON."""
        data = {
            "version": VERSION,
            "mesh": _mesh_data(self.mesh),
            "specs": {name: [_ANY_TEXT if e is ANY else e for e in spec] for name, spec in self.specs.items()},
            "strategy": _changed(self.strategy),
        }
        write_json(path, data | ({"estimate": self.estimate.to_dict()} if self.estimate else {}))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Read what `save` wrote, or a person has edited since. An error names the field."""
        data, where = read_json(path, "plan"), f'the plan "{os.fspath(path)}"'
        if type(version := data.get("version")) is not int or not 1 <= version <= VERSION:
            fix = "upgrade autopar" if type(version) is int and version > VERSION else f'"version": {VERSION}'
            raise SpecError(f"version is {version!r}, not a number from 1 to {VERSION}", at=where, fix=fix)

        def field(name: str, read: Callable[[Any], _T], default: Any = None) -> _T:
            try:
                return read(_table(data.get(name, default), name))
            except AutoparError as error:
                details = {**error.details, "at": f"{where}, under {name}"}
                raise SpecError(error.message, **details) from None

        check_fields(data, ("version", "mesh", "specs", "strategy", "estimate"), where)
        mesh = field("mesh", lambda table: _read_mesh(table, version, is_rewritten=next(iter(data)) != "version"))
        specs = field("specs", lambda table: {name: _read_spec(name, each, mesh) for name, each in table.items()}, {})
        estimate = None if data.get("estimate") is None else field("estimate", Estimate.from_dict)
        return Plan(mesh, specs, field("strategy", _read_strategy, {}), estimate)

    def __repr__(self) -> str:
        shown = {name: getattr(self.strategy, name) for name in _changed(self.strategy) if name != "cluster"}
        lines = [f"{self.mesh!r}, Strategy({', '.join(f'{name}={value!r}' for name, value in shown.items())})"]
        if self.estimate:
            lines[0] += f": {self.estimate.step_seconds:.3g} s and {size(self.estimate.peak_bytes)} predicted"
        return "\n".join([*lines, *(f'  "{name}": {show(spec)}' for name, spec in self.specs.items())])


def as_patterns(values: Mapping[str, _T], names: Collection[str]) -> dict[str, _T]:
    """With one pattern for all layers, where that matches just the same of `names`."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in values:
        alike[folded(name)].append(name)
    patterns: dict[str, _T] = {}
    for pattern, members in alike.items():
        matched = {name for name in names if fnmatch.fnmatchcase(name, pattern)}
        is_one = len(members) > 1 and matched == set(members) and all(values[m] == values[members[0]] for m in members)
        patterns |= {pattern: values[members[0]]} if is_one else {name: values[name] for name in members}
    return patterns


def as_ranges(names: Iterable[str]) -> tuple[str, ...]:
    """Names that differ in their last digit as one pattern, such as "layers.4[0-8]"."""
    patterns = []
    for start, members in itertools.groupby(names, lambda name: name[:-1]):
        ends = "".join(name[-1] for name in members)
        is_run = len(ends) > 2 and ends in string.digits and start == glob.escape(start)
        patterns += [f"{start}[{ends[0]}-{ends[-1]}]"] if is_run else [start + end for end in ends]
    return tuple(patterns)


def _mesh_data(mesh: Mesh) -> dict[str, Any]:
    """The axes' order is in lists, since a tool may sort an object's keys."""
    sizes: dict[str, Any] = dict(zip(mesh.names, mesh.shape))
    if "names" not in sizes and mesh == Mesh(**sizes):
        return {"names": mesh.names, "shape": mesh.shape}
    return {"names": mesh.names, "ranks": np.reshape(mesh.groups(mesh.names), mesh.shape).tolist()}


def _changed(strategy: Strategy) -> dict[str, Any]:
    values = {name: value for name, value in vars(strategy).items() if value != getattr(Strategy(), name)}
    values |= {"sync": vars(strategy.sync)} if strategy.sync else {}
    return values | ({"cluster": strategy.cluster.to_dict()} if strategy.cluster else {})


def _table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SpecError(f"{name} is {'missing' if value is None else repr(value)}", fix=f'"{name}": {{...}}')
    return value


def _read_mesh(table: dict[str, Any], version: int, is_rewritten: bool) -> Mesh:
    if "names" not in table and not any(isinstance(value, list) for value in table.values()):
        mesh = Mesh(**table)
        # Version 1 went by the order of the keys. It was written with "version" first, so a tool's hand shows.
        planned = {name: table[name] for name in _PLANNED_ORDER if name in table}
        is_doubtful = is_rewritten and list(table) != list(planned)
        if len(table) > 1 and (version > 1 or is_doubtful):
            meant = Mesh(**planned | table) if is_doubtful else mesh
            raise SpecError(
                "the mesh's axes are keys, which have no order in JSON",
                why="the order decides which axes cross hosts, and a tool that sorts keys changes it",
                fix=f'"mesh": {json.dumps(_mesh_data(meant), ensure_ascii=False)}, with the outermost axis first',
            )
        return mesh
    check_fields(table, ("names", "shape", "ranks"), "mesh", required=["names"])
    names, shape = table["names"], table.get("shape")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise SpecError(f"names is {names!r}", fix='distinct names, such as ["dp", "tp"]')
    if ("shape" in table) == ("ranks" in table):
        raise SpecError('the mesh needs either "shape" or "ranks"', fix='{"names": ["dp", "tp"], "shape": [2, 4]}')
    if "ranks" in table:
        return Mesh(table["ranks"], names=names)
    if not isinstance(shape, list) or len(shape) != len(names):
        raise SpecError(f"shape is {shape!r}", fix=f"a list with one size for each of {json.dumps(names)}")
    return Mesh(**dict(zip(names, shape)))


def _read_spec(name: str, entries: Any, mesh: Mesh) -> UserSpec:
    if isinstance(entries, list):
        entries = tuple(
            ANY if each == _ANY_TEXT else tuple(each) if isinstance(each, list) else each for each in entries
        )
    shape = (1,) * (len(entries) if isinstance(entries, tuple) else 2)  # Only the form and the axes can be checked yet.
    parse_spec(entries, shape, mesh, name=f'"{name}"', origin="")
    return entries


def _read_strategy(table: dict[str, Any]) -> Strategy:
    check_fields(table, [each.name for each in dataclasses.fields(Strategy)], "strategy")
    values = dict(table)
    if table.get("sync") is not None:
        check_fields(table["sync"], [each.name for each in dataclasses.fields(Decentralized)], "sync")
        values["sync"] = Decentralized(**table["sync"])
    if table.get("cluster") is not None:
        values["cluster"] = Cluster.from_dict(_table(table["cluster"], "cluster"), "cluster")
    return Strategy(**values)
