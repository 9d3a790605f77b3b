"""Writes one rank's program: the shared graph with that rank's sizes, and real collectives."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir import collectives, onednn, ops
from autopar.ir.graph import ShardedGraph, op_name, operands, result_types, shape_of, tensor_type
from autopar.ir.rank import Bucket, Collective, RankProgram
from autopar.layout import Cut, Layout, Pending
from autopar.layout.layout import local_shape, with_placement
from autopar.layout.owners import held_count
from autopar.layout.shards import local_owners, take
from autopar.passes.names import value_names
from autopar.rules.facts import Choice, FactorCut, Facts

aten = torch.ops.aten

_WRITES_INTO = {
    aten.mm.default: aten.mm.out,
    aten.bmm.default: aten.bmm.out,
    aten.add.Tensor: aten.add.out,
    aten.mul.Tensor: aten.mul.out,
    aten.sum.dim_IntList: aten.sum.IntList_out,
}
_SLOT_ALIGNMENT = 16


def emit(graph: ShardedGraph, rank: int) -> RankProgram:
    """Expects a checked graph. Local shapes come from layouts, so this costs the same on any mesh."""
    return _Emitter(graph, rank).program


@dataclass
class _Shard:
    """One rank's part of one op, as a rule's `resize` sees it."""

    facts: Facts
    choices: Sequence[Choice]
    coordinates: Sequence[int]
    shape: list[int]

    def size(self, factor: str) -> int:
        return self._held(factor, self.facts.sizes[factor])

    def start(self, window: str) -> int:
        factor, start, _ = self.facts.window(window)
        return self._held(factor, start)

    def is_empty(self) -> bool:
        return any(isinstance(choice, FactorCut) and not self.size(choice.factor) for choice in self.choices)

    def _held(self, factor: str, stop: int) -> int:
        cuts = [(self.facts.owners_of(factor, choice), at) for choice, at in zip(self.choices, self.coordinates)]
        whole = stop == self.facts.sizes[factor]
        return held_count(stop, [(cut if whole else cut.window(0, stop), at) for cut, at in cuts if cut is not None])


class _Emitter:
    def __init__(self, graph: ShardedGraph, rank: int) -> None:
        self._graph, self._at = graph, graph.mesh.coordinates(rank)
        self._names = value_names(graph)
        self._out = fx.Graph()
        self._values: dict[fx.Node, Any] = {}
        self._types: dict[tuple[int, Layout], Tensor] = {}
        self._slots: dict[fx.Node, tuple[fx.Node, int]] = {}
        self.program = RankProgram(self._out, graph.constants)
        self._comm, self._optimizer = (self._out.placeholder(name) for name in ("comm", "optimizer"))
        for node in graph.placeholders:
            self._values[node] = self._node(node, "placeholder", self._names[node], (), self._type(node))
        for node in graph.fx.find_nodes(op="call_function", target=ops.bucket):
            if node.meta["step"].kind == "all_reduce":
                self._lay_out_bucket(node)
        for node in graph.fx.nodes:
            if node.op != "placeholder":
                self._values[node] = self._emit(node)
        for node in self._out.nodes:
            node.meta["onednn"] = onednn.is_faster(node, graph.device)

    def _emit(self, node: fx.Node) -> Any:
        args: Any = fx.map_arg(node.args, self._values.__getitem__)
        target = node.target
        if node.op == "output":
            return self._out.output(args[0])
        if node.op == "get_attr":
            return self._node(node, "get_attr", target, (), self._type(node))
        if target in (ops.mark, ops.like, ops.updated):
            return args[0]
        if target in (ops.unpack, operator.getitem) and isinstance(args[0], list):
            return args[0][args[1]]
        if target is ops.unpack:
            return self._call(node, operator.getitem, args, self._type(node))
        if target is ops.write:
            return self._call(node, aten.copy_.default, args, args[0].meta["val"])
        if target is ops.update:
            names, params, grads, norm = args
            updates = dict(zip(names, zip(params, grads)))
            return self._call(node, collectives.optimizer_step, (self._optimizer, updates, *filter(None, [norm])), None)
        if target is ops.probe:
            return self._call(node, target, args, None)
        if target is ops.reshard:
            return self._reshard(node, args[0])
        if target is ops.pack:
            return self._pack(node, args[0])
        if target is ops.bucket:
            return self._bucket(node, *args)
        if target is ops.wait:
            started, made = args[0] if isinstance(args[0], tuple) else (args[0], args[0].meta["val"])
            if isinstance(made, list) and made and isinstance(made[0], fx.Node):  # The slots of a bucket.
                self._call(node, collectives.wait, (started,), started.meta["val"])
                return made
            return self._call(node, collectives.wait, (started,), made)
        return self._compute(node, args, fx.map_arg(node.kwargs, self._values.__getitem__))

    def _compute(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if "facts" not in node.meta:
            made = self._call(node, node.target, args, self._type(node))
            made.kwargs = kwargs
            return made
        facts, choices = node.meta["facts"], node.meta["choices"]
        layouts = list(zip(*(facts.placements(choice)[1] for choice in choices)))
        types = [None if val is None else self._local(val, each) for val, each in zip(result_types(node), layouts)]
        single = isinstance(node.meta["val"], Tensor)
        shard = _Shard(facts, choices, self._at, list(getattr(types[0], "shape", ())) if types else [])
        if shard.is_empty():  # Some kernels crash on an empty shard, and none has work to do there.
            filled = [None if val is None else self._neutral(node, val, each) for val, each in zip(types, layouts)]
            return filled[0] if single else filled
        if facts.rule.resize:
            args, kwargs = _with_arguments(node.target, args, kwargs, facts.rule.resize(shard))
        if facts.fallback or facts.rule.contiguous:
            dense = lambda v: self._call(node, aten.contiguous.default, (v,), v.meta["val"])  # noqa: E731
            args, kwargs = fx.map_arg((args, kwargs), dense)
        made = self._call(node, node.target, args, types[0] if single else types or None)
        made.kwargs, made.meta["probe"] = kwargs, node.meta.get("probe")
        return made

    def _neutral(self, node: fx.Node, val: Tensor, layout: Layout) -> fx.Node:
        op = next((placement.op for placement in layout if isinstance(placement, Pending)), "sum")
        made = self._call(node, aten.full.default, (list(val.shape), _neutral_element(op, val.dtype)), val)
        made.kwargs = {"dtype": val.dtype, "device": self._graph.device}
        return made

    def _reshard(self, node: fx.Node, value: fx.Node) -> fx.Node:
        step, val = node.meta["step"], self._type(node)
        axis = step.axes[0]
        old, new = step.before[axis], step.after[axis]
        split = (new.dim, local_owners(new, step.before, self._at)) if isinstance(new, Cut) else ()
        join = (old.dim, local_owners(old, step.after, self._at)) if isinstance(old, Cut) else ()
        if step.kind == "slice":
            return self._call(node, take, (value, *split, self._at[axis]), val)
        op = (old.op,) if isinstance(old, Pending) and old.op != "sum" else ()
        size = self._local(
            node.meta["val"], with_placement(step.before, axis, None) if not split else step.before
        ).nbytes
        return self._start(node, getattr(collectives, step.kind), value, (*split, *join, *op), val, size)

    def _bucket(self, node: fx.Node, values: list[fx.Node], into: list[fx.Node]) -> tuple[fx.Node, list[Any]]:
        """Returns the start, and the slots or else the types of what its wait gives."""
        steps, size = node.meta["steps"], sum(value.meta["val"].nbytes for value in values)
        kind, axis = steps[0].kind, steps[0].axes[0]
        if kind == "all_reduce":
            bucket = self._slots[operands(node)[0]][0]
            return self._start(node, collectives.all_reduce, bucket, (), bucket.meta["val"], size), list(values)
        types = [self._local(val, step.after) for val, step in zip(node.meta["val"], steps)]
        sides = [(s.before[axis], s.after) if kind == "all_gather" else (s.after[axis], s.before) for s in steps]
        cuts = [(cut.dim, local_owners(cut, others, self._at)) for cut, others in sides]
        flat = tensor_type((sum(val.numel() for val in types),), types[0].dtype)
        function, rest = getattr(collectives, f"{kind}_many"), (cuts, list(into)) if into else (cuts,)
        return self._start(node, function, list(values), rest, flat, max(size, flat.nbytes)), types

    def _start(self, node: fx.Node, function: Any, value: Any, rest: Any, val: Tensor, size: int) -> fx.Node:
        step, origin = node.meta["step"], node.meta["origin"]
        axes = tuple(self._graph.mesh.names[axis] for axis in step.axes)
        started = self._call(node, function, (self._comm, value, axes, *rest), val)
        record = Collective(step.kind, axes, size, origin.phase, origin.source, step.reason, origin.module)
        started.meta["collective"] = record
        self.program.collectives.append(record)
        return started

    def _lay_out_bucket(self, node: fx.Node) -> None:
        offsets, numel = [], 0
        for member in operands(node):
            offsets.append(-(-numel // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT)
            numel = offsets[-1] + self._type(member).numel()
        dtype, number = node.meta["val"][0].dtype, len(self.program.buckets)
        axes = tuple(self._graph.mesh.names[axis] for axis in node.meta["step"].axes)
        self.program.buckets.append(Bucket(number, axes, numel, dtype))
        bucket = self._out.placeholder(f"bucket_{number}")
        bucket.meta["val"] = tensor_type((numel,), dtype)
        self._slots.update({member: (bucket, offset) for member, offset in zip(operands(node), offsets)})

    def _pack(self, node: fx.Node, value: fx.Node) -> fx.Node:
        """Have the op write straight into the bucket where it can, and copy otherwise."""
        (bucket, offset), val = self._slots[node], self._type(node)
        slot = self._call(node, collectives.slot, (bucket, offset, list(val.shape)), val)
        if value.target in _WRITES_INTO and not value.users and len(operands(node)[0].users) == 1:
            value.prepend(slot)
            value.target, value.kwargs = _WRITES_INTO[value.target], {**value.kwargs, "out": slot}
        else:
            self._call(node, aten.copy_.default, (slot, value), val)
        return slot

    def _type(self, value: fx.Node) -> Tensor:
        return self._local(value.meta["val"], value.meta["layout"])

    def _local(self, val: Tensor, layout: Layout) -> Tensor:
        key = (id(val), layout)
        if key not in self._types:
            self._types[key] = tensor_type(local_shape(val.shape, layout, self._at), val.dtype)
        return self._types[key]

    def _call(self, node: fx.Node, target: Any, args: Sequence[Any], val: Any) -> fx.Node:
        return self._node(node, "call_function", target, args, val)

    def _node(self, node: fx.Node, op: str, target: Any, args: Sequence[Any], val: Any) -> fx.Node:
        made = self._out.create_node(op, target, tuple(args), name=self._names.get(node) or op_name(target))
        made.meta.update(val=val, origin=node.meta["origin"])
        return made


def _with_arguments(op: Any, args: Any, kwargs: Any, changed: dict[str, Any]) -> tuple[Any, Any]:
    formal, values = torch_private.arguments(op), torch_private.flat_arguments(op, args, kwargs)
    count = max([len(args), *(i + 1 for i, a in enumerate(formal) if a.name in changed and not a.kwarg_only)])
    named = {argument.name: changed[argument.name] for argument in formal[count:] if argument.name in changed}
    return [changed.get(argument.name, value) for argument, value in zip(formal[:count], values)], {**kwargs, **named}


def _neutral_element(op: str, dtype: torch.dtype) -> float | bool:
    if op == "sum" or dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def emit_startup(graph: ShardedGraph, rank: int) -> fx.GraphModule:
    """A module from each state's whole first value to the shard that `rank` keeps."""
    out, at, names = fx.Graph(), graph.mesh.coordinates(rank), value_names(graph)
    states = {node: out.placeholder(names[node]) for node in graph.placeholders if node.meta["input"].role == "state"}
    shards = {}
    for node, value in states.items():
        layout, dtype = node.meta["layout"], node.meta["val"].dtype
        value.meta["val"] = node.meta["val"]
        for axis, cut in enumerate(layout):
            if isinstance(cut, Cut):
                arguments: Any = (value, cut.dim, local_owners(cut, layout[:axis], at), at[axis])
                value = out.create_node("call_function", take, arguments, name=f"{names[node]}_shard")
                value.meta["val"] = tensor_type(local_shape(shape_of(node), layout[: axis + 1], at), dtype)
        shards[node.meta["input"].name] = value
    out.output(shards)
    return RankProgram(out, {}).module()
