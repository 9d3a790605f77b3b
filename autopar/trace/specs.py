"""Brings marks, `specs=` patterns and the data axis together into one spec for each tensor."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from autopar.errors import PlanError, SpecError
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import sample_dim, shape_of
from autopar.ir.parts import filled_parts
from autopar.ir.records import Marked, amend, input_of, marked, origin_of
from autopar.layout import DATA_AXIS, Mesh, Shape, Spec
from autopar.layout.mesh import TIME_AXIS, fill_world
from autopar.layout.spec import UserSpec, combine, parse_spec
from autopar.trace.marks import Mark
from autopar.trace.source import nearest_names
from autopar.trace.traced import Traced


class Specs:
    """All that the user has said about where tensors live. Marks on an example batch hold for later batches too."""

    def __init__(self, patterns: Any, mesh: Mesh | None, world_size: int | None, origin: str) -> None:
        if not isinstance(patterns, Mapping) or not all(isinstance(key, str) for key in patterns):
            raise SpecError("specs must map names or patterns to specs", at=origin, fix='{"*.up.weight": ("tp", None)}')
        self._patterns = dict(patterns)
        self._unmatched = set(patterns)
        self._world_size, self._origin = world_size, origin
        self._batch_marks: dict[str, list[Mark]] = {}
        self.chosen: Mapping[str, UserSpec] = {}
        """What the planner has added, by a tensor's first name."""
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
        """Give the graph its mesh, and its placeholders and marks their specs. The planner does so for each try."""
        mesh = self._common_mesh(mark for _, mark in traced.marks) or self.default_mesh
        marks: dict[fx.Node, list[Mark]] = {}
        for node, mark in traced.marks:
            marks.setdefault(node, []).append(mark)
            if node.op != "placeholder":
                amend(node, Marked, spec=mark.spec, asked=mark.spec, purpose=f"the mark at {mark.spec.origin}")
        batch_marks = dict(self._batch_marks)
        for node, names in traced.names.items():
            own = marks.get(node, [])
            if input_of(node).role == "batch":
                earlier = [m for m in batch_marks.get(names[0], []) if len(m.spec.dims) == len(shape_of(node))]
                own = batch_marks[names[0]] = own or earlier
            self._set_spec(node, names, own, mesh)
        if is_loss:
            self._check_all_matched([name for names in traced.names.values() for name in names])
        batch = [node for node in traced.names if input_of(node).role == "batch" and shape_of(node)]
        _divide_batch(traced.graph, [node for node in batch if input_of(node) not in traced.derived], mesh)
        if DATA_AXIS in mesh.names and not traced.graph.has_own_rows:
            for node in (node for node in batch if marked(node).selects):
                _cut_batch([node])  # What a mask selects is dealt evenly, whichever ranks it comes from.
        self.mesh = traced.graph.mesh = mesh
        self._batch_marks = batch_marks

    def _set_spec(self, node: fx.Node, names: Sequence[str], marks: list[Mark], mesh: Mesh) -> None:
        """Note what the user said of a placeholder, and that with the planner's choice."""
        shape, chosen = shape_of(node), self.chosen.get(names[0], ())
        spec = asked = self._spec_of(names, shape, marks, mesh)
        if shape and len(chosen) == len(shape):
            spec = combine(asked, parse_spec(chosen, shape, mesh, name=names[0], origin="the planner"), f'"{names[0]}"')
        amend(node, Marked, spec=spec, asked=asked)

    def _common_mesh(self, marks: Iterable[Mark]) -> Mesh | None:
        mesh = self.mesh
        for mark in marks:
            own = fill_world(mark.mesh, self._world_size)
            if mesh not in (None, own):
                raise SpecError(
                    f"a tensor is marked on {own!r}, but the program runs on {mesh!r}",
                    at=mark.spec.origin,
                    fix="use one mesh for every mark and for parallelize",
                )
            mesh = own
        return mesh

    def _spec_of(self, names: Sequence[str], shape: Shape, marks: list[Mark], mesh: Mesh) -> Spec | None:
        label, spec = f'"{names[0]}"', None
        for mark in marks:
            spec = combine(spec, mark.spec, label)
        for pattern, given in self._patterns.items():
            if any(matches(pattern, name) for name in names):
                self._unmatched.discard(pattern)
                shown = label if pattern in names else f'{label} (matched by "{pattern}")'
                parsed = parse_spec(given, shape, mesh, name=shown, origin=self._origin)
                spec = combine(spec, Spec(parsed.dims, f'"{pattern}"'), label)
        return spec

    def _check_all_matched(self, names: list[str]) -> None:
        for pattern in self._patterns:
            if pattern in self._unmatched:
                fix = nearest_names(pattern, names)
                raise SpecError(f'the pattern "{pattern}" matches no tensor', at=self._origin, fix=fix)


def matches(pattern: str, name: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _divide_batch(graph: ShardedGraph, batch: list[fx.Node], mesh: Mesh) -> None:
    """Cut the batch over the data axis and into microbatches, unless the trace was of one such part already."""
    strategy = graph.strategy
    if graph.has_own_rows:
        _leave_data_axis(graph)
    elif DATA_AXIS in mesh.names:
        _cut_batch(batch)
    if batch and not strategy.independent_microbatches:
        tables = _tables(graph, batch) if strategy.microbatches > 1 else set()
        graph.microbatches = _cut_in_time([node for node in batch if node not in tables], mesh, strategy.microbatches)
    elif batch and strategy.microbatches > 1:
        _check_rows_are_samples(batch[0])


def _cut_batch(batch: list[fx.Node]) -> None:
    """The data axis cuts dim 0 of each batch tensor that leaves it open and is as long there as the first."""
    for node in batch:
        shape = shape_of(node)
        spec = marked(node).spec or Spec((None,) * len(shape), "the data axis")
        if shape[0] == shape_of(batch[0])[0] and spec.dims[0] is None and spec.dim_of(DATA_AXIS) is None:
            amend(node, Marked, spec=Spec(((DATA_AXIS,), *spec.dims[1:]), spec.origin))


def _leave_data_axis(graph: ShardedGraph) -> None:
    """A replica has its rows already, and all else to itself."""
    for node in graph.fx.nodes:
        spec = marked(node).spec
        if spec is None or (dim := spec.dim_of(DATA_AXIS)) is None:
            continue
        if node.op == "placeholder" and (input_of(node).role != "batch" or dim):
            how, who = ("under ap.wrap", "data rank runs") if graph.own_batch else ("with sync", "replica trains")
            raise PlanError(
                f'dp cuts dim {dim} of "{input_of(node).name}", but {how} it cuts only dim 0 of the batch',
                at=spec.origin,
                why=f"each {who} a whole model of its own, on its own rows",
                fix="another axis for a weight; for the batch, its samples along dim 0",
            )
        dims = (axes and tuple(axis for axis in axes if axis != DATA_AXIS) for axes in spec.dims)
        amend(node, Marked, spec=Spec(tuple(dims), spec.origin))


def _check_rows_are_samples(first: fx.Node) -> None:
    if dim := sample_dim(first):
        raise PlanError(
            f'independent microbatches are parts of dim 0, but dp cuts dim {dim} of "{input_of(first).name}"',
            fix="pass the batch with its samples along dim 0, and transpose it in the loss",
        )


def _tables(graph: ShardedGraph, batch: list[fx.Node]) -> set[fx.Node]:
    """The tensors whose rows others pick, as tokens pick images. One that is as long as the batch is so by chance."""
    sources: dict[fx.Node, frozenset[fx.Node]] = {node: frozenset([node]) for node in batch}
    found: set[fx.Node] = set()
    for node in graph.fx.nodes:
        if node.op != "call_function" or origin_of(node).phase != "forward":
            continue
        table, *others = [sources.get(each, frozenset()) for each in node.all_input_nodes] or [frozenset()]
        sources[node] = table.union(*others)
        if node.target is torch.ops.aten.index_select.default and node.args[1] == 0 and batch[0] not in table:
            found |= table if any(each and each.isdisjoint(table) for each in others) else set()
    return found


def _cut_in_time(batch: list[fx.Node], mesh: Mesh, wanted: int) -> int:
    """Cut each rank's samples again, into microbatches. Returns how many there are rows for."""
    sizes, first = dict(zip(mesh.names, mesh.shape)), sample_dim(batch[0])
    specs = {node: marked(node).spec or Spec((None,) * len(shape_of(node)), "microbatches") for node in batch}
    rows = shape_of(batch[0])[first]
    ranks = math.prod(sizes[axis] for axis in specs[batch[0]].dims[first] or ())
    count = filled_parts(rows, ranks, wanted)
    if count == 1:
        return 1
    for node, spec in specs.items():
        if shape_of(node)[dim := sample_dim(node)] == rows:
            dims = (*spec.dims[:dim], (*(spec.dims[dim] or ()), TIME_AXIS), *spec.dims[dim + 1 :])
            amend(node, Marked, spec=Spec(dims, spec.origin))
    return count
