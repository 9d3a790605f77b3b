"""The emitters of slices, collectives, buckets and sends."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir import ops
from autopar.ir.emitted import Collective
from autopar.ir.nodes import operands
from autopar.ir.rank_program import Bucket
from autopar.ir.reasons import Reason
from autopar.ir.records import (
    Origin,
    attach,
    carried_on,
    origin_of,
    placed,
    resharded,
    set_val,
    timing_of,
    type_of,
    val_of,
)
from autopar.ir.types import tensor_type
from autopar.layout import Cut, GroupCut, Layout, Owners, Partial
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.passes.emit.emitter import Emitter, emits
from autopar.rank import collectives
from autopar.rank.kernels.experts import grouped_outer
from autopar.rank.owners import combined
from autopar.rank.shards import take

aten = torch.ops.aten

_WRITES_INTO: dict[Any, Any] = {
    aten.mm.default: aten.mm.out,
    aten.bmm.default: aten.bmm.out,
    aten.add.Tensor: aten.add.out,
    aten.mul.Tensor: aten.mul.out,
    aten.sum.dim_IntList: aten.sum.IntList_out,
    grouped_outer: grouped_outer,
}
_SLOT_ALIGNMENT = 16


@emits(ops.reshard)
def _reshard(step: Emitter, node: fx.Node, value: fx.Node) -> fx.Node:
    change, val = resharded(node).step, step.type(node)
    axis = change.axes[0]
    old, new = change.before[axis], change.after[axis]
    split = _local_cut(step, change.axes, change.after, change.before) if isinstance(new, Cut) else ()
    join = _local_cut(step, change.axes, change.before, change.after) if isinstance(old, Cut) else ()
    op = (old.op,) if isinstance(old, Partial) and old.op != "sum" else ()
    if change.kind == "all_reduce":  # Across ZeRO's groups, the value stays cut.
        return start(step, node, collectives.all_reduce, (value, *op), val, val.nbytes)
    if change.kind == "slice" and isinstance(new, Cut):
        owner = step.trip if axis >= step.graph.time_axis else new.owner_at(step.position.coordinates[axis])
        return step.call(node, take, (value, *split, owner), val)
    size = step.local(type_of(node), change.before if split else change.after).nbytes
    return start(step, node, getattr(collectives, change.kind), (value, *split, *join, *op), val, size)


def _local_cut(step: Emitter, axes: Sequence[int], layout: Layout, others: Layout) -> tuple[int, Owners]:
    """The dim that these axes cut in `layout`, and who among their ranks owns what the rank holds under `others`."""
    cuts = [cut for axis in axes if isinstance(cut := layout[axis], Cut)]
    owners = step.position.owners(cuts[0], others)
    for axis, cut in zip(axes[1:], cuts[1:]):
        count = cut.group if isinstance(cut, GroupCut) else step.graph.mesh.shape[axis]
        owners = combined(owners, step.position.owners(cut, others), count)
    return cuts[0].dim, owners


def start(step: Emitter, node: fx.Node, function: Any, args: Sequence[Any], val: Tensor, size: int) -> fx.Node:
    change, mesh = resharded(node).step, step.graph.mesh
    started = step.call(node, function, (step.comm, args[0], change.peers(mesh), *args[1:]), val)
    axes = tuple(mesh.names[axis] for axis in change.axes)
    return step.record(
        started, Collective.of(change.kind, axes, size, origin_of(node), change.reason, change.subaxis(mesh))
    )


@emits(ops.wait)
def _wait(step: Emitter, node: fx.Node, begun: Any) -> Any:
    if resharded(operands(node)[0]).step.kind == "send":
        arrived = step.call(node, collectives.wait, (begun,), [step.type(node)])
        is_sender = begun.target is collectives.send
        return None if is_sender else step.call(node, operator.getitem, (arrived, 0), step.type(node))
    started, made = begun if isinstance(begun, tuple) else (begun, val_of(begun))
    if isinstance(made, list) and made and isinstance(made[0], fx.Node):  # The slots of a bucket.
        step.call(node, collectives.wait, (started,), val_of(started))
        return made
    return step.call(node, collectives.wait, (started,), made)


def lay_out_buckets(step: Emitter, nodes: Sequence[fx.Node]) -> None:
    """Give the step an argument for the memory of each bucket that is all-reduced."""
    for node in nodes:
        if node.target is not ops.bucket or resharded(node).step.kind != "all_reduce":
            continue
        numel = 0
        for member in operands(node):
            offset = -(-numel // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
            step.slots[member], numel = (node, offset), offset + step.type(member).numel()
        dtype, number = val_of(node)[0].dtype, len(step.program.buckets)
        step.program.buckets.append(Bucket(number, resharded(node).step.peers(step.graph.mesh), numel, dtype))
        step.buckets[node] = set_val(step.out.placeholder(f"bucket_{number}"), tensor_type((numel,), dtype))


@emits(ops.bucket)
def _bucket(step: Emitter, node: fx.Node, values: list[fx.Node], into: list[fx.Node]) -> tuple[fx.Node, list[Any]]:
    """Returns the start, and the slots or else the types of what its wait gives."""
    members, size = resharded(node).members, sum(type_of(value).nbytes for value in values)
    kind, axes = members[0].kind, members[0].axes
    if kind == "all_reduce":
        bucket = step.buckets[node]
        return start(step, node, collectives.all_reduce, (bucket,), type_of(bucket), size), list(values)
    types = [step.local(val, member.after) for val, member in zip(val_of(node), members)]
    sides = [(m.before, m.after) if kind == "all_gather" else (m.after, m.before) for m in members]
    cuts = [_local_cut(step, axes, *each) for each in sides]
    flat = tensor_type((sum(val.numel() for val in types),), types[0].dtype)
    function, args = getattr(collectives, f"{kind}_many"), (list(values), cuts, *([list(into)] if into else []))
    started = start(step, node, function, args, flat, flat.nbytes if kind == "all_gather" else size)
    if any(type_of(value).dtype != flat.dtype for value in values):
        started.kwargs = {"dtype": flat.dtype}
    return started, types


@emits(ops.pack)
def _pack(step: Emitter, node: fx.Node, value: fx.Node) -> fx.Node:
    """Have the op write straight into the bucket where it can, and copy otherwise."""
    (source,) = operands(node)
    if source.target is ops.total and pack_of_total(step, source):
        return value
    slot = slot_of(step, node)
    if value.target in _WRITES_INTO and not value.users and len(source.users) == 1:
        value.prepend(slot)
        value.target, value.kwargs = _WRITES_INTO[value.target], {**value.kwargs, "out": slot}
    else:
        step.call(node, aten.copy_.default, (slot, value), step.type(node))
    return slot


def slot_of(step: Emitter, pack: fx.Node) -> fx.Node:
    (bucket, offset), val = step.slots[pack], step.type(pack)
    return step.call(pack, collectives.slot, (step.buckets[bucket], offset, list(val.shape)), val)


def pack_of_total(step: Emitter, total: fx.Node) -> fx.Node | None:
    """The `pack` in whose slot a sum over microbatches can be added up."""
    (running,), users, axis = operands(total), list(total.users), carried_on(total)
    fits = axis == step.graph.time_axis and placed(running).layout[axis] == Partial() and type_of(total).itemsize >= 4
    return users[0] if fits and [user.target for user in users] == [ops.pack] else None


@emits(ops.send)
def _send(step: Emitter, node: fx.Node, value: fx.Node | None) -> fx.Node:
    graph, val, reason = step.graph, step.type(node), resharded(node).step.reason
    sender, receiver = resharded(node).sender, timing_of(node).stage
    assert sender is not None
    types, peer = [(list(val.shape), val.dtype)], graph.coordinate_of(sender)
    is_source = peer == step.position.coordinates[graph.pipeline_axis]
    if receiver is None:
        return start(step, node, collectives.broadcast, (value if is_source else types[0], peer), val, val.nbytes)
    if is_source:
        return between_stages(step, "send", [value], graph.coordinate_of(receiver), types, origin_of(node), reason)
    return between_stages(step, "recv", types, peer, types, origin_of(node), reason)


def between_stages(
    step: Emitter, kind: str, what: Any, peer: int, types: Any, origin: Origin, reason: Reason | None
) -> fx.Node:
    """Start a send or a receive."""
    vals, axes = tuple(tensor_type(tuple(shape), dtype) for shape, dtype in types), (PIPELINE_AXIS,)
    args = (step.comm, what, axes, peer)
    started = step.out.create_node("call_function", getattr(collectives, kind), args, name=f"{kind}_started")
    attach(set_val(started, vals), origin)
    return step.record(started, Collective.of(kind, axes, sum(val.nbytes for val in vals), origin, reason))
