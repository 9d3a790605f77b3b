"""Groups the tensors and collectives that differ only in the number of their layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, get_args

from torch import fx

from autopar.ir import ops
from autopar.ir.emitted import Collective
from autopar.ir.graph import ShardedGraph
from autopar.ir.layers import folded
from autopar.ir.nodes import shape_of
from autopar.ir.reasons import BetweenPieces, is_bucket, scope_of
from autopar.ir.records import Phase, completed, input_of, marked, placed
from autopar.ir.units import size
from autopar.layout.layout import with_placement
from autopar.layout.mesh import batch_axes
from autopar.layout.spec import UserSpec, show, spec_of


class TensorGroup(NamedTuple):
    names: list[str]
    shape: str
    spec: str
    origin: str
    zero: str
    """As a spec: how it is stored at ZeRO's stage 3, or updated at the others. Empty if ZeRO adds no cut."""
    is_whole: bool
    """Whether it has no spec of the user's, and no cut reaches it, not even ZeRO's."""


class CollectiveGroup(NamedTuple):
    phase: str
    kind: str
    axes: str
    module: str
    source: str
    reason: str
    records: list[Collective]

    @property
    def sizes(self) -> str:
        low, high = (size(pick(record.bytes for record in self.records)) for pick in (min, max))
        return low if low == high else f"{low} to {high}"


def label(names: Sequence[str]) -> str:
    return names[0] if len(set(names)) == 1 else f"{folded(names[0])} x{len(set(names))}"


def spec_and_origin(graph: ShardedGraph, node: fx.Node) -> tuple[str, str]:
    """A placeholder's completed spec, and why it is so."""
    spec, given = _spec(graph, node), marked(node).spec
    inferred = [reason for reason in completed(node).reasons if reason and not (given and reason == given.origin)]
    why = [*([f"from {given.origin}"] if given else []), *(f"follows {each}" for each in dict.fromkeys(inferred))]
    return show(spec), "; ".join(why)


def _spec(graph: ShardedGraph, node: fx.Node) -> UserSpec:
    return spec_of(graph.input_layouts[input_of(node)], len(shape_of(node)), graph.mesh)


def gradients_of(graph: ShardedGraph) -> dict[str, fx.Node]:
    """By the parameter's name, whether the step returns them or its optimizer takes them."""
    found = dict(zip(graph.gradient_names, graph.outputs[1]))
    for update in graph.calls(ops.update):
        found.update(zip(update.args[0], update.args[2]))
    return found


def zero_title(graph: ShardedGraph) -> str:
    """What `TensorGroup.zero` says."""
    return "ZeRO stores" if graph.strategy.zero == 3 else "ZeRO updates"


def _zero_spec(graph: ShardedGraph, node: fx.Node, gradient: fx.Node | None) -> str:
    held = node if graph.strategy.zero == 3 else gradient
    if not graph.strategy.zero or held is None or input_of(node) not in graph.parameters:
        return ""
    sharded = used = graph.input_layouts[input_of(node)]
    for axis in batch_axes(graph.mesh):
        sharded = with_placement(sharded, axis, used[axis] or placed(held).layout[axis])
    return "" if sharded == used else show(spec_of(sharded, len(shape_of(node)), graph.mesh))


def tensor_groups(graph: ShardedGraph) -> list[TensorGroup]:
    groups: dict[tuple[str, str, str, str, str, bool], list[str]] = defaultdict(list)
    gradients = gradients_of(graph)
    for node in graph.placeholders:
        described = input_of(node)
        if described.role != "number":
            zero = _zero_spec(graph, node, gradients.get(described.name))
            is_whole = not marked(node).spec and not any(_spec(graph, node)) and not zero
            key = folded(described.name), str(list(shape_of(node))), *spec_and_origin(graph, node), zero, is_whole
            groups[key].append(described.name)
    return [TensorGroup(names, *key[1:]) for key, names in groups.items()]


def tensor_table(graph: ShardedGraph, groups: Sequence[TensorGroup]) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each group that is not whole."""
    rows = [[label(each.names), each.shape, each.spec, each.zero, each.origin] for each in groups if not each.is_whole]
    header = ["tensor", "shape", "spec", zero_title(graph), "origin"]
    if not any(group.zero for group in groups):
        for row in (header, *rows):
            del row[3]
    return header, rows


def collective_groups(collectives: Sequence[Collective]) -> list[CollectiveGroup]:
    groups: dict[tuple[str, ...], list[Collective]] = defaultdict(list)
    for record in sorted(collectives, key=lambda record: get_args(Phase).index(record.phase)):
        place = (folded(record.module), record.source, record.reason)
        if is_bucket(record.cause):
            place = ("", "", scope_of(record.half))
        elif isinstance(record.cause, BetweenPieces):
            place = ("", "", record.reason)  # The cut between stages causes it, not the line that made a value in it.
        groups[(record.phase, record.kind, ",".join(record.axes), *place)].append(record)
    found = []
    for (phase, kind, axes, module, source, _), records in groups.items():
        reason = records[0].reason
        if any(record.reason != reason for record in records):
            what = "gathers weights" if kind == "all_gather" else "sums gradients"
            reason = f"{scope_of(records[0].half)}{what}, a bucket at a time"
        found.append(CollectiveGroup(phase, kind, axes, module, source, reason, records))
    return found
