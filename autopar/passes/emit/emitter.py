"""Writes the shared graph's nodes as one rank runs them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir import collectives, loop, onednn, ops
from autopar.ir.graph import ShardedGraph, op_name, operands, result_types, tensor_type
from autopar.ir.rank import Bucket, RankProgram
from autopar.ir.records import (
    Collective,
    Completed,
    Emitted,
    Origin,
    Probed,
    amend,
    attach,
    completed,
    find,
    origin_of,
    placed,
    resharded,
    set_val,
    timing_of,
    type_of,
    val_of,
)
from autopar.layout import Cut, Layout, Partial
from autopar.layout.layout import with_placement
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.layout.shards import take
from autopar.passes.emit.names import total_labels
from autopar.passes.emit.position import Position, Shard
from autopar.passes.replicas.emit import AVERAGING_OPS, Averaging
from autopar.rules.facts import facts_of

aten = torch.ops.aten

_WRITES_INTO = {
    aten.mm.default: aten.mm.out,
    aten.bmm.default: aten.bmm.out,
    aten.add.Tensor: aten.add.out,
    aten.mul.Tensor: aten.mul.out,
    aten.sum.dim_IntList: aten.sum.IntList_out,
}
_SLOT_ALIGNMENT = 16


class Emitter:
    """Writes a rank's step, or one piece of its loop."""

    _microbatch: fx.Node
    _totals: fx.Node
    _averaging: Averaging | None = None

    def __init__(self, graph: ShardedGraph, at: Sequence[int], names: dict[fx.Node, str], keeps: bool = False) -> None:
        self._graph, self._names, self._keeps, self.position = graph, names, keeps, Position(at)
        self.out = fx.Graph()
        self.values: dict[fx.Node, Any] = {}
        self.buckets: dict[fx.Node, fx.Node] = {}
        """The memory of each all-reduced bucket."""
        self._types: dict[tuple[int, Layout], Tensor] = {}
        self._slots: dict[fx.Node, tuple[fx.Node, int]] = {}
        self._labels: dict[fx.Node, str] = {}
        self.program = RankProgram(self.out, graph.constants)
        self.comm = self.out.placeholder("comm")

    def take_inputs(self, nodes: Sequence[fx.Node]) -> None:
        """Begin a step that is made of these nodes."""
        self._optimizer, held = self.out.placeholder("optimizer"), set(nodes)
        self._averaging = Averaging(self._graph, self) if self._graph.strategy.sync else None
        for index, node in enumerate(self._graph.placeholders):
            if node in held:
                self.program.inputs.append(index)
                self.values[node] = self._node(node, "placeholder", self._names[node], (), self._type(node))
        for node in nodes:
            if node.target is ops.bucket and resharded(node).step.kind == "all_reduce":
                self._lay_out_bucket(node)
        self._labels.update(total_labels(nodes, self._names))

    def for_piece(self, microbatch: int, keeps: bool) -> Emitter:
        """Begin a piece of this step's loop. It `keeps` forward's values, or else recomputes the marked ones."""
        piece = Emitter(self._graph, (*self.position.coordinates[:-1], microbatch), self._names, keeps)
        piece._microbatch, piece._totals = (piece.out.placeholder(name) for name in ("microbatch", "totals"))
        piece._slots, piece._labels = self._slots, self._labels
        return piece

    def take_bundle(self, name: str, values: Sequence[fx.Node], step: Emitter | None = None) -> None:
        """Give a piece one more argument. A bundle of the `step` serves every microbatch; any other is emptied."""
        with self.out.inserting_after(self.out.find_nodes(op="placeholder")[-1]):
            bundle = self.out.placeholder(name)
        types = [val_of(step.buckets[v]) if step and v in step.buckets else self._type(v) for v in values]
        set_val(bundle, tuple(types))
        for value, item in zip(values, self._unbundled(bundle, types, drains=step is None, like=values)):
            (self.buckets if step and value in step.buckets else self.values)[value] = item

    def flat(self, values: Sequence[fx.Node]) -> list[fx.Node]:
        """The emitted nodes that stand for these values."""
        found: list[fx.Node] = []
        fx.map_arg([self.values[value] for value in values], found.append)
        return found

    def adopt(self, piece: Emitter, values: Sequence[fx.Node], flat: Sequence[fx.Node], bundle: fx.Node) -> None:
        """Go on with values that a piece has returned in a bundle."""
        items = iter(self._unbundled(bundle, [val_of(node) for node in flat], drains=True, like=flat))
        self.values.update({value: fx.map_arg(piece.values[value], lambda _: next(items)) for value in values})

    def _unbundled(self, bundle: fx.Node, types: list[Any], drains: bool, like: Sequence[fx.Node]) -> list[fx.Node]:
        if not types:
            return []
        opened = self.out.call_function(loop.drain if drains else loop.bundle, (bundle,))
        set_val(opened, types)
        items = []
        for index, (val, model) in enumerate(zip(types, like)):
            name = "bucket" if model.target is ops.bucket else self._names.get(model, model.name)
            items.append(self.out.create_node("call_function", operator.getitem, (opened, index), name=name))
            set_val(items[-1], val)
        return items

    def emit(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            self.values[node] = self._emit(node)

    def finish(self) -> RankProgram:
        for node in self.out.nodes:
            if onednn.is_faster(node, self._graph.device):
                amend(node, Emitted, onednn=True)
        return self.program

    def _emit(self, node: fx.Node) -> Any:
        args: Any = fx.map_arg(node.args, self.values.get)  # None for what is on another stage.
        target = node.target
        if node.op == "output":
            if self._averaging:
                self._averaging.record_results()
            results, gradients, written = args[0]
            gradients = [grad or self._absent(each) for grad, each in zip(gradients, self._graph.outputs[1])]
            return self.out.output((results, gradients, written))
        if node.op == "get_attr":
            return self._node(node, "get_attr", target, (), self._type(node))
        if self._averaging and target in AVERAGING_OPS:
            return self._averaging.emit(node)
        if target in (ops.mark, ops.like, ops.updated, ops.averaged, ops.transfer, ops.part):
            return args[0]
        if target is ops.either:
            return args[self._keeps]
        if target in (ops.accumulate, ops.total, ops.previous):
            return self._keep(node, args[0])
        if target is ops.rekey:
            return self._call(node, aten.add.Tensor, (args[0], self._microbatch), self._type(node))
        if target is ops.send:
            return self._send(node, args[0])
        if target is collectives.sum_of_squares:
            own, val = [*filter(None, args[0])], self._type(node)
            return self._call(node, target, (own, args[1]), val) if own else self._neutral(node, val, ())
        if target in (ops.unpack, operator.getitem) and isinstance(args[0], list):
            return args[0][args[1]]
        if target is ops.unpack:
            return self._call(node, operator.getitem, args, self._type(node))
        if target is ops.write:
            return self._call(node, aten.copy_.default, args, val_of(args[0]))
        if target is ops.update:
            names, params, grads, norm = args
            updates = {name: (param, grad) for name, param, grad in zip(names, params, grads) if grad}
            return self._call(node, collectives.optimizer_step, (self._optimizer, updates, *filter(None, [norm])), None)
        if target is ops.probe:
            return self._call(node, target, args, None)
        if target is ops.reshard:
            return self._reshard(node, args[0])
        if target is ops.pack:
            return self._pack(node, args[0])
        if target is ops.bucket:
            return self._bucket(node, *args)
        if target is ops.wait and resharded(operands(node)[0]).step.kind == "send":
            (started,), val = args, self._type(node)
            arrived = self._call(node, collectives.wait, (started,), [val])
            return None if started.target is collectives.send else self._call(node, operator.getitem, (arrived, 0), val)
        if target is ops.wait:
            started, made = args[0] if isinstance(args[0], tuple) else (args[0], val_of(args[0]))
            if isinstance(made, list) and made and isinstance(made[0], fx.Node):  # The slots of a bucket.
                self._call(node, collectives.wait, (started,), val_of(started))
                return made
            return self._call(node, collectives.wait, (started,), made)
        return self._compute(node, args, fx.map_arg(node.kwargs, self.values.__getitem__))

    def _compute(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if not find(node, Completed):
            made = self._call(node, node.target, args, self._type(node))
            made.kwargs = kwargs
            return made
        facts, choices = facts_of(node), completed(node).choices
        layouts = list(zip(*(facts.placements(choice)[1] for choice in choices)))
        types = [None if val is None else self._local(val, each) for val, each in zip(result_types(node), layouts)]
        single = isinstance(val_of(node), Tensor)
        shard = Shard(facts, choices, self.position, list(getattr(types[0], "shape", ())) if types else [])
        if shard.is_empty():  # Some kernels crash on an empty shard, and none has work to do there.
            filled = [None if val is None else self._neutral(node, val, each) for val, each in zip(types, layouts)]
            return filled[0] if single else filled
        if facts.rule.resize:
            args, kwargs = _with_arguments(node.target, args, kwargs, facts.rule.resize(shard))
        if facts.fallback or facts.rule.contiguous:
            dense = lambda v: self._call(node, aten.contiguous.default, (v,), val_of(v))  # noqa: E731
            args, kwargs = fx.map_arg((args, kwargs), dense)
        made = self._call(node, node.target, args, types[0] if single else types or None)
        made.kwargs, probed = kwargs, find(node, Probed)
        return attach(made, probed) if probed else made

    def _neutral(self, node: fx.Node, val: Tensor, layout: Layout) -> fx.Node:
        op = next((placement.op for placement in layout if isinstance(placement, Partial)), "sum")
        made = self._call(node, aten.full.default, (list(val.shape), _neutral_element(op, val.dtype)), val)
        made.kwargs = {"dtype": val.dtype, "device": self._graph.device}
        return made

    def _reshard(self, node: fx.Node, value: fx.Node) -> fx.Node:
        step, val = resharded(node).step, self._type(node)
        axis = step.axes[0]
        old, new = step.before[axis], step.after[axis]
        split = (new.dim, self.position.owners(new, step.before)) if isinstance(new, Cut) else ()
        join = (old.dim, self.position.owners(old, step.after)) if isinstance(old, Cut) else ()
        op = (old.op,) if isinstance(old, Partial) and old.op != "sum" else ()
        if step.kind == "all_reduce":  # Across ZeRO's groups, the value stays cut.
            return self._start(node, collectives.all_reduce, value, op, val, val.nbytes)
        if step.kind == "slice" and isinstance(new, Cut):
            is_time = axis == self._graph.time_axis
            owner = self._microbatch if is_time else new.owner_at(self.position.coordinates[axis])
            return self._call(node, take, (value, *split, owner), val)
        size = self._local(val_of(node), with_placement(step.before, axis, None) if not split else step.before).nbytes
        return self._start(node, getattr(collectives, step.kind), value, (*split, *join, *op), val, size)

    def _bucket(self, node: fx.Node, values: list[fx.Node], into: list[fx.Node]) -> tuple[fx.Node, list[Any]]:
        """Returns the start, and the slots or else the types of what its wait gives."""
        steps, size = resharded(node).members, sum(type_of(value).nbytes for value in values)
        kind, axis = steps[0].kind, steps[0].axes[0]
        if kind == "all_reduce":
            bucket = self.buckets[node]
            return self._start(node, collectives.all_reduce, bucket, (), val_of(bucket), size), list(values)
        types = [self._local(val, step.after) for val, step in zip(val_of(node), steps)]
        sides = [(s.before[axis], s.after) if kind == "all_gather" else (s.after[axis], s.before) for s in steps]
        cuts = [(cut.dim, self.position.owners(cut, others)) for cut, others in sides if isinstance(cut, Cut)]
        flat = tensor_type((sum(val.numel() for val in types),), types[0].dtype)
        function, rest = getattr(collectives, f"{kind}_many"), (cuts, list(into)) if into else (cuts,)
        started = self._start(node, function, list(values), rest, flat, flat.nbytes if kind == "all_gather" else size)
        if any(type_of(value).dtype != flat.dtype for value in values):
            started.kwargs = {"dtype": flat.dtype}
        return started, types

    def _start(self, node: fx.Node, function: Any, value: Any, rest: Any, val: Tensor, size: int) -> fx.Node:
        step, origin = resharded(node).step, origin_of(node)
        axes = tuple(self._graph.mesh.names[axis] for axis in step.axes)
        started = self._call(node, function, (self.comm, value, step.peers(self._graph.mesh), *rest), val)
        half = step.subaxis(self._graph.mesh)
        reason = (
            f"{'across' if half.across else 'within'} groups of {half.group}: {step.reason}" if half else step.reason
        )
        record = Collective(step.kind, axes, size, origin.phase, origin.source, reason, origin.module)
        self.program.collectives.append(record)
        return attach(started, record)

    def _lay_out_bucket(self, node: fx.Node) -> None:
        offsets, numel = [], 0
        for member in operands(node):
            offsets.append(-(-numel // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT)
            numel = offsets[-1] + self._type(member).numel()
        dtype, number = val_of(node)[0].dtype, len(self.program.buckets)
        self.program.buckets.append(Bucket(number, resharded(node).step.peers(self._graph.mesh), numel, dtype))
        bucket = self.buckets[node] = self.out.placeholder(f"bucket_{number}")
        set_val(bucket, tensor_type((numel,), dtype))
        self._slots.update({member: (node, offset) for member, offset in zip(operands(node), offsets)})

    def _pack(self, node: fx.Node, value: fx.Node) -> fx.Node:
        """Have the op write straight into the bucket where it can, and copy otherwise."""
        if operands(node)[0].target is ops.total and self._own_slot(operands(node)[0]):
            return value
        slot, val = self._slot(node), self._type(node)
        if value.target in _WRITES_INTO and not value.users and len(operands(node)[0].users) == 1:
            value.prepend(slot)
            value.target, value.kwargs = _WRITES_INTO[value.target], {**value.kwargs, "out": slot}
        else:
            self._call(node, aten.copy_.default, (slot, value), val)
        return slot

    def _slot(self, pack: fx.Node) -> fx.Node:
        (bucket, offset), val = self._slots[pack], self._type(pack)
        return self._call(pack, collectives.slot, (self.buckets[bucket], offset, list(val.shape)), val)

    def _own_slot(self, total: fx.Node) -> fx.Node | None:
        """The `pack` in whose slot a sum over microbatches can be added up."""
        (running,), users = operands(total), list(total.users)
        fits = placed(running).layout[-1] == Partial() and type_of(total).itemsize >= 4
        return users[0] if fits and [user.target for user in users] == [ops.pack] else None

    def _keep(self, node: fx.Node, value: fx.Node | None) -> fx.Node | None:
        """The ops that reach from one microbatch to the next."""
        running = operands(node)[0] if node.target is ops.total else node
        place, on_time = (self._totals, self._labels[running]), placed(running).layout[-1]
        if node.target is ops.previous:
            return self._call(node, loop.carried, (*place, value), self._type(node))
        if node.target is ops.total and isinstance(on_time, Cut):
            owners = self.position.owners(on_time, placed(node).layout)
            return self._call(node, loop.collected, (*place, on_time.dim, owners), self._type(node))
        if node.target is ops.total:
            return self._call(node, loop.total, (*place, type_of(node).dtype), self._type(node))
        if isinstance(on_time, Cut):
            return self._call(node, loop.collect, (*place, value, self._microbatch), None)
        if on_time is None:
            return self._call(node, loop.carry, (*place, value), None)
        pack = self._own_slot(next(iter(node.users)))
        options: Any = {"out": self._slot(pack)} if pack else {} if on_time.op == "sum" else {"op": on_time.op}
        if on_time.op == "sum" and value is not None and self._is_plain_product(value, operands(node)[0]):
            made = self._call(node, loop.accumulate_product, (*place, *value.args), None)
            self.out.erase_node(value)
        else:
            made = self._call(node, loop.accumulate, (*place, value), None)
        made.kwargs = options
        return made

    def _is_plain_product(self, made: fx.Node, term: fx.Node) -> bool:
        """Whether only its total needs this term, and the kernel that adds in place is the best there is for it."""
        while term.target is ops.part and len(term.users) == 1:
            term = operands(term)[0]
        is_alone = term.target is made.target is aten.mm.default and len(term.users) == 1 and not made.users
        return is_alone and type_of(made).itemsize >= 4 and not onednn.is_faster(made, self._graph.device)

    def _send(self, node: fx.Node, value: fx.Node | None) -> fx.Node:
        graph, step, origin, val = self._graph, resharded(node).step, origin_of(node), self._type(node)
        sender, receiver = resharded(node).sender, timing_of(node).stage
        assert sender is not None
        types, peer = [(list(val.shape), val.dtype)], graph.coordinate_of(sender)
        is_source = peer == self.position.coordinates[graph.pipeline_axis]
        if receiver is None:
            return self._start(node, collectives.broadcast, value if is_source else types[0], (peer,), val, val.nbytes)
        if is_source:
            return self.between_stages("send", [value], graph.coordinate_of(receiver), types, origin, step.reason)
        return self.between_stages("recv", types, peer, types, origin, step.reason)

    def between_stages(self, kind: str, what: Any, peer: int, types: Any, origin: Origin, reason: str) -> fx.Node:
        """Start a send or a receive."""
        vals, axes = tuple(tensor_type(tuple(shape), dtype) for shape, dtype in types), (PIPELINE_AXIS,)
        args = (self.comm, what, axes, peer)
        started = self.out.create_node("call_function", getattr(collectives, kind), args, name=f"{kind}_started")
        record = Collective(kind, axes, sum(v.nbytes for v in vals), origin.phase, origin.source, reason, origin.module)
        self.program.collectives.append(record)
        return attach(set_val(started, vals), origin, record)

    def _absent(self, gradient: fx.Node) -> fx.Node:
        """A rank's empty shard of another stage's gradient."""
        return self._neutral(gradient, self._local(val_of(gradient), self._graph.stored(gradient)), ())

    def _type(self, value: fx.Node) -> Tensor:
        return self._local(val_of(value), placed(value).layout)

    def _local(self, val: Tensor, layout: Layout) -> Tensor:
        key = (id(val), layout)
        if key not in self._types:
            self._types[key] = tensor_type(self.position.shape(val.shape, layout), val.dtype)
        return self._types[key]

    def _call(self, node: fx.Node, target: Any, args: Sequence[Any], val: Any) -> fx.Node:
        return self._node(node, "call_function", target, args, val)

    def _node(self, node: fx.Node, op: str, target: Any, args: Sequence[Any], val: Any) -> fx.Node:
        made = self.out.create_node(op, target, tuple(args), name=self._names.get(node) or op_name(target))
        return attach(set_val(made, val), origin_of(node))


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
