"""The shared graph as a tree of modules, in which equal layers are folded into one."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import op_name, operands, results, ring_of, shard_bytes
from autopar.ir.reasons import in_words, is_bucket
from autopar.ir.records import Resharded, find, input_of, origin_of, placed, resharded, timing_of, type_of, val_of
from autopar.ir.traits import is_collective, traits
from autopar.ir.units import size
from autopar.layout import DATA_AXIS, SEQUENCE_AXIS, Layout
from autopar.layout.layout import describe, whole
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.passes.emit.names import value_names
from autopar.report.attention import why_keys
from autopar.report.page.sources import Sources
from autopar.report.page.tensors import dtype_name
from autopar.report.pipeline import placed_ops
from autopar.report.sweep import run_twice

_EXCHANGES = {
    ops.start_averaging: "starts averaging the weights with other replicas",
    ops.gossip: "sends the weights' changes to both neighbours, in 8 bits",
    ops.overflow: "tells every replica whether any has overflowed",
}
_MOST_OPERANDS = 6


class _OpKind(NamedTuple):
    """All that an op has in common with its twin in another layer."""

    phase: str
    call: str
    type: str
    source: str
    stage: int | None
    is_collective: bool


@dataclass
class _ShownModule:
    ops: list[tuple[_OpKind, fx.Node]] = field(default_factory=list)
    children: dict[str, _ShownModule] = field(default_factory=lambda: defaultdict(_ShownModule))

    def signature(self) -> frozenset[Any]:
        """Without order: the schedule moves a layer's collectives by what its neighbours do."""
        own = Counter(kind for kind, _ in self.ops)
        return frozenset([*own.items(), *((name, child.signature()) for name, child in self.children.items())])


def module_tree(graph: ShardedGraph, sources: Sources) -> list[dict[str, Any]]:
    """The step's tree; and the buckets, which serve many layers at once and so would keep any from folding."""
    return _ModuleTree(graph, sources).roots()


class _ModuleTree:
    def __init__(self, graph: ShardedGraph, sources: Sources) -> None:
        self._graph, self._sources = graph, sources
        self._placed = set(placed_ops(graph))
        self._twice = run_twice(graph)
        self._names: dict[fx.Node, str] = {}
        self._types: dict[tuple[int, Layout | None], str] = {}
        wanted, used = value_names(graph), Counter[str]()
        for node in graph.fx.nodes:
            if node.op == "placeholder":
                self._names[node] = input_of(node).name
            elif traits(node).hidden and node.all_input_nodes:
                self._names[node] = self._names[_passed_on(node)]
            else:
                waits = [user for user in node.users if user.target is ops.wait]
                name = wanted.get(waits[0] if waits else node, node.name)
                self._names[node] = f"{name}_{used[name]}" if used[name] else name
                used[name] += 1

    def roots(self) -> list[dict[str, Any]]:
        step, buckets = _ShownModule(), _ShownModule()
        shown = [n for n in self._graph.ops() if n.op == "call_function" and not traits(n).hidden]
        for node in sorted(shown, key=lambda node: (origin_of(node).phase != "forward", origin_of(node).position)):
            self._holder(node, step, buckets)
        for node in shown:
            self._holder(node, step, buckets).ops.append((self._kind(node), node))
        roots = [("the step", step), ("buckets", buckets)] if buckets.ops else [("the step", step)]
        return [self._described(name, module, 1) for name, module in roots]

    def _holder(self, node: fx.Node, step: _ShownModule, buckets: _ShownModule) -> _ShownModule:
        """Makes the module if it is new, so children come in the order in which they are first asked for."""
        if node.target is ops.bucket:
            return buckets
        for name in filter(None, origin_of(node).module.split(".")):
            step = step.children[name]
        return step

    def _kind(self, node: fx.Node) -> _OpKind:
        origin, call = origin_of(node), op_name(node.target)
        step = resharded(node).step if find(node, Resharded) else None
        if step:
            call = f"{step.kind}@{','.join(step.peers(self._graph.axes))}"
        elif node.target is ops.transfer:
            call = f"send@{PIPELINE_AXIS}"
        elif node.target in _EXCHANGES:
            call = f"{call}@{DATA_AXIS}"
        elif ring_of(node):
            call = f"ring_{call}@{SEQUENCE_AXIS}"
        communicates = is_collective(node) or node.target in (ops.transfer, *_EXCHANGES) or bool(ring_of(node))
        types = "" if node.target is ops.bucket else ", ".join(self._type(value) for value in _values(node))
        phase = "recompute" if origin.again or node in self._twice else origin.phase
        has_no_line = node.target is ops.transfer or (step and is_bucket(step.reason))
        stage = timing_of(node).stage if node in self._placed else None
        return _OpKind(phase, call, types, "" if has_no_line else origin.source, stage, communicates)

    def _type(self, value: fx.Node) -> str:
        val, layout, axes = type_of(value), placed(value).layout, self._graph.axes
        if (key := (id(val), layout)) not in self._types:
            self._types[key] = dtype_name(val.dtype) + describe(val.shape, layout or whole(axes), axes)
        return self._types[key]

    def _described(self, name: str, module: _ShownModule, copies: int) -> dict[str, Any]:
        while not module.ops and len(module.children) == 1 and copies == 1 and name != "the step":
            ((inner, module),) = module.children.items()
            name = f"{name}.{inner}"
        twins: dict[Any, list[str]] = defaultdict(list)
        for inner, child in module.children.items():
            twins[child.signature() if inner.isdecimal() else inner].append(inner)
        children = [self._described(_numbers(names), module.children[names[0]], len(names)) for names in twins.values()]
        calls = Counter(kind.call for kind, _ in module.ops if kind.is_collective)
        for each in children:
            calls.update({call: count * each["copies"] for call, count in each["calls"].items()})
        stages = {kind.stage for kind, _ in module.ops if kind.stage is not None}
        return {
            "name": name,
            "copies": copies,
            "count": len(module.ops) + sum(child["count"] * child["copies"] for child in children),
            "calls": calls,
            "stages": sorted(stages.union(*(child["stages"] for child in children))),
            "ops": [self._op(kind, node) for kind, node in module.ops],
            "children": children,
        }

    def _op(self, kind: _OpKind, node: fx.Node) -> dict[str, Any]:
        given = [self._names[value] for value in operands(node)]
        if len(given) > _MOST_OPERANDS:
            given[_MOST_OPERANDS - 1 :] = [f"and {len(given) - _MOST_OPERANDS + 1} more"]
        op = {
            "phase": kind.phase,
            "results": ", ".join(self._names[value] for value in _values(node) if node.target is not ops.bucket),
            "call": kind.call,
            "operands": ", ".join(given),
            "type": kind.type,
            "source": self._sources.number(kind.source),
        }
        return op | {"reason": self._reason(node)} if kind.is_collective else op

    def _reason(self, node: fx.Node) -> str:
        if node.target in _EXCHANGES:
            return _EXCHANGES[node.target]
        if ring_of(node):
            return why_keys(node)
        values = operands(node)
        if node.target is ops.transfer:
            layouts: list[tuple[Layout, ...]] = [(placed(node).layout,)]
            reason = f"from stage {timing_of(values[0]).stage} to stage {timing_of(node).stage}"
        else:
            layouts = [(step.before, step.after) for step in resharded(node).members or [resharded(node).step]]
            reason = in_words(resharded(node).step.reason)
        count = sum(max(shard_bytes(value, layout) for layout in sides) for value, sides in zip(values, layouts))
        return f"{size(count)}: {reason}"


def _values(node: fx.Node) -> list[fx.Node]:
    if isinstance(val_of(node), Tensor):
        return [node]
    return [value for _, value in results(node)] if all(u.target is operator.getitem for u in node.users) else []


def _passed_on(node: fx.Node) -> fx.Node:
    value = operands(node)[0]
    return operands(operands(value)[0])[node.args[1]] if node.target is ops.unpack else value  # type: ignore[index]


def _numbers(names: list[str]) -> str:
    """For example "0–3, 5"."""
    if len(names) == 1:
        return names[0]
    spans: list[list[int]] = []
    for number in sorted(map(int, names)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ", ".join(str(low) if low == high else f"{low}–{high}" for low, high in spans)
