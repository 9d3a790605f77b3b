"""Brings marks, `specs=` patterns and the data axis together into one spec for each tensor."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from autopar.errors import PlanError, SpecError
from autopar.ir.graph import shape_of
from autopar.layout import DATA_AXIS, Mesh, Shape, Spec
from autopar.layout.mesh import PIPELINE_AXIS, fill_world
from autopar.layout.spec import combine, parse_spec
from autopar.trace.marks import Mark
from autopar.trace.source import nearest_names
from autopar.trace.step import Traced


class Specs:
    """All that the user has said about where tensors live. Marks on an example batch hold for later batches too."""

    def __init__(self, patterns: Any, mesh: Mesh | None, world_size: int | None, origin: str) -> None:
        if not isinstance(patterns, Mapping) or not all(isinstance(key, str) for key in patterns):
            raise SpecError("specs must map names or patterns to specs", at=origin, fix='{"*.up.weight": ("tp", None)}')
        self._patterns = dict(patterns)
        self._unmatched = set(patterns)
        self._world_size, self._origin = world_size, origin
        self._batch_marks: dict[str, list[Mark]] = {}
        self.default_mesh = fill_world(Mesh(dp=-1), world_size)
        self.mesh = mesh and fill_world(mesh, world_size)
        """None until it is given, or a mark or a trace decides it."""

    def check_early(self, tensors: Iterable[tuple[Sequence[str], Shape, list[Mark]]]) -> None:
        """Report what is wrong with the specs of these tensors, before anything is traced."""
        tensors = list(tensors)
        self.mesh = self._common_mesh(mark for _, _, marks in tensors for mark in marks)
        if self.mesh:
            for names, shape, marks in tensors:
                self._spec_of(names, shape, marks, self.mesh)

    def apply(self, traced: Traced, is_loss: bool) -> None:
        """Give the graph its mesh, and its placeholders and marks their specs."""
        mesh = self._common_mesh(mark for _, mark in traced.marks) or self.default_mesh
        if dict(zip(mesh.names, mesh.shape)).get(PIPELINE_AXIS, 1) > 1:
            raise PlanError(
                'the axis name "pp" is kept for pipeline stages, which are not supported yet',
                mesh=mesh,
                fix="Strategy(zero=3) on dp, or a tensor axis",
            )
        marks: dict[fx.Node, list[Mark]] = {}
        for node, mark in traced.marks:
            marks.setdefault(node, []).append(mark)
            if node.op != "placeholder":
                node.meta.update(spec=mark.spec, purpose=f"the mark at {mark.spec.origin}")
        batch_marks = dict(self._batch_marks)
        for node, names in traced.names.items():
            own = marks.get(node, [])
            if node.meta["input"].role == "batch":
                earlier = [m for m in batch_marks.get(names[0], []) if len(m.spec.dims) == len(shape_of(node))]
                own = batch_marks[names[0]] = own or earlier
            if spec := self._spec_of(names, shape_of(node), own, mesh):
                node.meta["spec"] = spec
        if is_loss:
            self._check_all_matched([name for names in traced.names.values() for name in names])
        if DATA_AXIS in mesh.names:
            _cut_batch([node for node in traced.names if node.meta["input"].role == "batch" and shape_of(node)])
        self.mesh = traced.graph.mesh = mesh
        self._batch_marks = batch_marks

    def _common_mesh(self, marks: Iterable[Mark]) -> Mesh | None:
        mesh = self.mesh
        for mark in marks:
            marked = fill_world(mark.mesh, self._world_size)
            if mesh not in (None, marked):
                raise SpecError(
                    f"a tensor is marked on {marked!r}, but the program runs on {mesh!r}",
                    at=mark.spec.origin,
                    fix="use one mesh for every mark and for parallelize",
                )
            mesh = marked
        return mesh

    def _spec_of(self, names: Sequence[str], shape: Shape, marks: list[Mark], mesh: Mesh) -> Spec | None:
        label, spec = f'"{names[0]}"', None
        for mark in marks:
            spec = combine(spec, mark.spec, label)
        for pattern, given in self._patterns.items():
            if any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names):
                self._unmatched.discard(pattern)
                shown = label if pattern in names else f'{label} (matched by "{pattern}")'
                parsed = parse_spec(given, shape, mesh, name=shown, origin=self._origin)
                spec = combine(spec, Spec(parsed.dims, f'"{pattern}"'), label)
        return spec

    def _check_all_matched(self, names: list[str]) -> None:
        for pattern in (pattern for pattern in self._patterns if pattern in self._unmatched):
            fix = nearest_names(pattern, names)
            raise SpecError(f'the pattern "{pattern}" matches no tensor', at=self._origin, fix=fix)


def _cut_batch(batch: list[fx.Node]) -> None:
    """The data axis cuts dim 0 of each batch tensor that leaves it open and is as long there as the first."""
    for node in batch:
        shape = shape_of(node)
        spec: Spec = node.meta.get("spec") or Spec((None,) * len(shape), "the data axis")
        if shape[0] == shape_of(batch[0])[0] and spec.dims[0] is None and spec.dim_of(DATA_AXIS) is None:
            node.meta["spec"] = Spec(((DATA_AXIS,), *spec.dims[1:]), spec.origin)
