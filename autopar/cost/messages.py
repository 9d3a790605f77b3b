"""The memory and the copies that each collective needs, as `rank/collectives.py` and `rank/averaging.py` make them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar.cost.compute import Load
from autopar.cost.links import Spread, spread_of
from autopar.cost.tape import ACTIVATIONS, BUFFERS, GRADIENTS, Block, Flight, TapeEvent, TapeValue
from autopar.cost.walk import Walk, handles, kind_of
from autopar.ir.emitted import Collective
from autopar.ir.records import require, type_of, val_of
from autopar.ir.types import tensor_type
from autopar.layout import DATA_AXIS
from autopar.layout.mesh import members_along
from autopar.rank import averaging, collectives
from autopar.rank.collectives import is_in_order
from autopar.rank.flat import EqualParts, equal_parts
from autopar.rank.shards import take

_CALLS_TO_MERGE = 3
"""For each tensor and owner: the views that cut a message up, and put its parts together."""
_MOST_OWNERS = 8
"""With more owners the views are made while the device is still busy."""


def _start(walk: Walk, flight: Flight) -> Flight:
    walk.tape.events.append(TapeEvent(walk.line, start=flight))
    return flight


def start_flight(walk: Walk, node: Any, size: Any, result: Any, held: Sequence[Block], **details: Any) -> Flight:
    record = require(node, Collective)
    axes = record.axes if node.target is averaging.overflow_together else node.args[2]
    return _start(walk, Flight(record.kind, axes, size, result, list(held), **details))


def _place(walk: Walk, node: Any) -> tuple[int, int]:
    """How many ranks gather or scatter together, and this one's position among them."""
    mesh, ranks, position = walk.rank.graph.mesh, 1, 0
    for peers, axis in zip(node.args[2], require(node, Collective).axes):
        count = members_along(peers, dict(zip(mesh.names, mesh.shape)))
        ranks, position = ranks * count, position * count + walk.rank.coordinates[mesh.names.index(axis)] % count
    return ranks, position


def _views(walk: Walk, node: fx.Node) -> None:
    walk.spend(Load(_CALLS_TO_MERGE * min(_place(walk, node)[0], _MOST_OWNERS)))


@handles(collectives.wait)
def _wait(walk: Walk, node: fx.Node) -> Any:
    flight: Flight = walk.read(node.args[0])
    if not flight.axes:
        return flight.result
    walk.tape.events.append(TapeEvent(walk.line - 1, wait=flight))
    walk.hold(walk.lingering)
    result = flight.result
    if flight.merged is not None:
        kind = flight.lingers[0].kind
        made = [TapeValue(walk.allocate(size, kind), val) for val, size in flight.merged]
        walk.spend(Load(len(made), 2 * sum(val.nbytes for val, _ in flight.merged)))
        result = made if isinstance(val_of(node), list) else made[0]
    arrived = [] if result is None else [result] if isinstance(result, TapeValue) else result
    walk.lingering = [*flight.lingers, *(value.block for value in arrived)]
    return result


@handles(collectives.all_reduce)
def _all_reduce(walk: Walk, node: fx.Node) -> Flight:
    value = walk.dense(node.args[1])
    return start_flight(walk, node, walk.rank.measure(node.args[1], value.tensor), value, [value.block])  # type: ignore[arg-type]


@handles(collectives.all_gather)
def _all_gather(walk: Walk, node: Any) -> Flight:
    value, val = walk.dense(node.args[1]), val_of(node)
    return _receiving(walk, node, value, walk.rank.measure(node, val), is_in_order(val.shape, *node.args[3:5]))


@handles(collectives.all_to_all)
def _all_to_all(walk: Walk, node: Any) -> Flight:
    source, val = node.args[1], val_of(node)
    value = _by_owner(walk, node, source, node.args[3:5])
    size = walk.rank.measure(source, type_of(source))
    return _receiving(walk, node, value, size, is_in_order(val.shape, *node.args[5:7]))


def _receiving(walk: Walk, node: fx.Node, sent: TapeValue, size: Any, in_order: bool) -> Flight:
    out = walk.new(node, val_of(node), kind_of([sent]))
    merged = None if in_order else [(out.tensor, out.block.size)]
    _views(walk, node)
    return start_flight(walk, node, size, out, [sent.block, out.block], lingers=[out.block], merged=merged)


@handles(collectives.all_gather_many)
def _all_gather_many(walk: Walk, node: Any) -> Flight:
    shards, cuts, dtype = node.args[1], node.args[3], type_of(node).dtype
    into = [walk.read(each) for each in node.args[4]] if len(node.args) > 4 else None
    wholes = [_resized(type_of(shard), dim, owners.size, dtype) for shard, (dim, owners) in zip(shards, cuts)]
    sizes = [walk.rank.measure(shard, whole) for shard, whole in zip(shards, wholes)]
    copied = sum(type_of(shard).numel() * (type_of(shard).itemsize + dtype.itemsize) for shard in shards)
    parts, casts = _parts(walk, node, wholes, cuts), "dtype" in node.kwargs
    if (in_pieces := _goes_in_pieces(walk, node, wholes, cuts)) or parts.is_one_tensor:
        held = [walk.dense(shard).block for shard in shards]
        walk.spend(Load(_CALLS_TO_MERGE * len(shards), copied if casts or (in_pieces and not into) else 0))
        result = into or [TapeValue(walk.allocate(size, BUFFERS), whole) for size, whole in zip(sizes, wholes)]
        return start_flight(walk, node, sum(sizes), result, [*held, *(value.block for value in result)])
    for shard in shards:
        walk.read(shard)
    walk.spend(Load(_calls(parts) + len(shards), copied))
    out = walk.allocate(sum(sizes) + _padding(parts, wholes), BUFFERS)
    if into:
        walk.spend(Load(1, 2 * sum(whole.nbytes for whole in wholes)))
    merged, held = None if into else list(zip(wholes, sizes)), [out, *(value.block for value in into or ())]
    return start_flight(walk, node, sum(sizes), into, held, lingers=[out], merged=merged)


@handles(collectives.reduce_scatter, collectives.reduce_scatter_many)
def _reduce_scatter(walk: Walk, node: Any) -> Flight:
    single = node.target is collectives.reduce_scatter
    sources, cuts = ([node.args[1]], [node.args[3:5]]) if single else (node.args[1], node.args[3])
    wholes = [type_of(source) for source in sources]
    whole, me = sum(map(walk.rank.measure, sources, wholes)), _place(walk, node)[1]
    vals = [_resized(val, dim, owners.count(me)) for val, (dim, owners) in zip(wholes, cuts)]
    size = sum(walk.rank.measure(node if single else source, val) for source, val in zip(sources, vals))
    sent, parts = [walk.dense(source).block for source in sources], _parts(walk, node, wholes, cuts)
    if _goes_in_pieces(walk, node, wholes, cuts) or parts.is_one_tensor:
        walk.spend(Load(_CALLS_TO_MERGE * len(sources)))
    else:
        walk.spend(Load(_calls(parts), (2 + parts.has_gaps) * int(whole)))
        sent = [walk.allocate(whole + _padding(parts, wholes), ACTIVATIONS if single else BUFFERS)]
        size += parts.length * wholes[0].itemsize - int(size)
    out = walk.allocate(size, ACTIVATIONS if single else GRADIENTS)
    for source in () if single else sources:
        mark_gradient(walk.read(source))
    results = [TapeValue(out, val) for val in vals]
    return start_flight(walk, node, whole, results[0] if single else results, [*sent, out])


def takes_pieces(walk: Walk, node: Any) -> bool:
    cluster = walk.rank.cluster
    return cluster.shared_memory and spread_of(node.args[2], walk.rank.graph.mesh, cluster.devices_per_host).hosts == 1


def _goes_in_pieces(walk: Walk, node: Any, wholes: Sequence[Tensor], cuts: Any) -> bool:
    return takes_pieces(walk, node) and all(is_in_order(x.shape, *cut) for x, cut in zip(wholes, cuts))


def _parts(walk: Walk, node: fx.Node, wholes: Sequence[Tensor], cuts: Any) -> EqualParts:
    forms = tuple((tuple(whole.shape), *cut) for whole, cut in zip(wholes, cuts))
    return equal_parts(forms, _place(walk, node)[0], wholes[0].itemsize)


def _padding(parts: EqualParts, wholes: Sequence[Tensor]) -> int:
    return parts.count * parts.length * wholes[0].itemsize - sum(whole.nbytes for whole in wholes)


def _calls(parts: EqualParts) -> int:
    """The views and copies between tensors and their message."""
    stretches = sum(len(parts.shares[index].stretches) for index in parts.others)
    return _CALLS_TO_MERGE + 2 * len(parts.shares) + _CALLS_TO_MERGE * stretches


def _by_owner(walk: Walk, node: fx.Node, source: fx.Node, cut: Any) -> TapeValue:
    """The flat tensor that is sent, sorted by who gets each element."""
    _views(walk, node)
    if is_in_order((val := type_of(source)).shape, *cut):
        return walk.dense(source)
    walk.read(source)
    walk.copy(source, val, BUFFERS)
    return walk.copy(source, val, ACTIVATIONS)


def _resized(val: Tensor, dim: int, size: int, dtype: torch.dtype | None = None) -> Tensor:
    return tensor_type((*val.shape[:dim], size, *val.shape[dim + 1 :]), dtype or val.dtype)


def mark_gradient(value: TapeValue) -> None:
    """Only its use tells a weight's gradient from backward's other values."""
    if value.block.first is not None and not value.block.stays:
        value.block.kind = GRADIENTS


@handles(take)
def _take(walk: Walk, node: Any) -> TapeValue:
    value, val = walk.read(node.args[0]), val_of(node)
    if value.tensor.is_contiguous() and is_in_order(value.tensor.shape, *node.args[1:3]):
        walk.spend(Load(2))
        return TapeValue(value.block, val)
    return walk.copy(node, val, kind_of([value]))


@handles(collectives.slot)
def _slot(walk: Walk, node: fx.Node) -> TapeValue:
    walk.spend(Load(1))
    return TapeValue(walk.read(node.args[0]).block, val_of(node))


@handles(collectives.send)
def _send(walk: Walk, node: Any) -> Flight:
    what = node.args[1]
    if isinstance(what, fx.Node):
        values = walk.read(what)
        values = values if isinstance(values, list) else values.opened(walk)
    else:
        values = [walk.dense(each) for each in what]
    size = sum(walk.rank.measure(node, val) for val in val_of(node))
    return start_flight(walk, node, size, None, [value.block for value in values], peer=node.args[3])


@handles(collectives.recv)
def _recv(walk: Walk, node: Any) -> Flight:
    values = [walk.new(node, val, ACTIVATIONS) for val in val_of(node)]
    blocks = [value.block for value in values]
    return start_flight(walk, node, sum(block.size for block in blocks), values, blocks, peer=node.args[3])


@handles(collectives.broadcast)
def _broadcast(walk: Walk, node: Any) -> Flight:
    if isinstance(node.args[1], fx.Node):
        out = walk.copy(node, val_of(node), kind_of([walk.read(node.args[1])]))
    else:
        out = walk.new(node, val_of(node), ACTIVATIONS)
    return start_flight(walk, node, out.block.size, out, [out.block], peer=node.args[3])


def replica_spreads(walk: Walk) -> tuple[Spread, Spread]:
    """The replicas that average within a host first, and those that exchange."""
    graph = walk.rank.graph
    spread = spread_of((DATA_AXIS,), graph.mesh, walk.rank.cluster.devices_per_host)
    is_nested = graph.strategy.sync and graph.strategy.sync.hierarchical
    return (Spread(1, spread.local), Spread(spread.hosts, 1)) if is_nested else (Spread(1, 1), spread)


_PASSES_OVER_BUFFER: dict[Any, int] = {
    averaging.fill_bucket: 2,
    averaging.take_average: 2,
    averaging.average_on_host: 2,
    averaging.average_with_all: 2,
    averaging.average_with_one: 5,
    averaging.to_difference: 17,
    averaging.send_round_ring: 12,
    averaging.add_differences: 27,
}


@handles(*_PASSES_OVER_BUFFER, averaging.round_at, averaging.find_ranges, averaging.share_on_host)
def _exchange(walk: Walk, node: fx.Node) -> Any:
    """The leader of a host has the most to do, so every rank is costed as one."""
    read = [walk.read(each) for each in node.all_input_nodes]
    buffer = next((value for value in read if isinstance(value, TapeValue)), None)
    host, leaders = replica_spreads(walk)
    if buffer is None or node.target is averaging.find_ranges:
        axes = walk.rank.graph.replica_axes if buffer else ()
        flight = Flight("all_reduce", axes, require(node, Collective).bytes if axes else 0, occasional=True)
        return _start(walk, flight) if axes else flight
    seconds = Load(1, _PASSES_OVER_BUFFER.get(node.target, 0) * buffer.tensor.nbytes).seconds(walk.rank.cluster)
    walk.tape.seconds[-1] += seconds
    walk.tape.occasional_seconds += seconds
    size, count = buffer.block.size, round(leaders.hosts * leaders.local)
    flight = Flight("send", (DATA_AXIS,), size, spread=None if host.local == 1 else leaders, occasional=True)
    if node.target is averaging.average_on_host:
        flight.kind, flight.spread = "all_reduce", host
    elif node.target is averaging.share_on_host:
        flight.kind, flight.spread = "broadcast", host if count > 1 else Spread(1, 1)
    elif node.target is averaging.average_with_all:
        flight.kind = "all_reduce"
    elif node.target is averaging.average_with_one:
        flight.held = [walk.allocate(size, BUFFERS)] if count > 1 else []
    elif node.target is averaging.send_round_ring:
        message = size // buffer.tensor.dtype.to_real().itemsize + averaging.HEADER_BYTES
        flight.size, flight.held = min(2, count - 1) * message, [walk.allocate(3 * message * (count > 1), BUFFERS)]
        flight.result = TapeValue(flight.held[0], tensor_type((0,), buffer.tensor.dtype))
        walk.allocate(2 * size * (count > 1), BUFFERS)
    else:
        return None
    return _start(walk, flight)


@handles(averaging.overflow_together)
def _overflow(walk: Walk, node: fx.Node) -> Flight:
    value = walk.read(node.args[1])
    return start_flight(walk, node, value.tensor.nbytes, value, [value.block])
