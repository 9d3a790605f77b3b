"""The memory and the copies that each collective needs, as `ir/collectives.py` and `ir/averaging.py` make them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from autopar.cost.compute import Load
from autopar.cost.links import Spread, spread_of
from autopar.cost.tape import ACTIVATIONS, BUFFERS, GRADIENTS, Block, Event, Flight, Value
from autopar.cost.walk import Walk, handles, kind_of
from autopar.ir import averaging, collectives
from autopar.ir.collectives import is_in_order
from autopar.ir.graph import tensor_type
from autopar.layout import DATA_AXIS
from autopar.layout.shards import take

_CALLS_TO_MERGE = 3
"""For each tensor and owner: the views that cut a message up, and put its parts together."""
_MOST_OWNERS = 8
"""With more owners the views are made while the device is still busy."""


def _start(walk: Walk, flight: Flight) -> Flight:
    walk.tape.events.append(Event(walk.line, start=flight))
    return flight


def _flight(walk: Walk, node: fx.Node, size: Any, result: Any, held: Sequence[Block], **details: Any) -> Flight:
    record = node.meta["collective"]
    return _start(walk, Flight(record.kind, record.axes, size, result, list(held), **details))


def _views(walk: Walk, node: fx.Node, tensors: int) -> None:
    graph = walk.rank.graph
    owners = graph.mesh.shape[graph.mesh.names.index(node.meta["collective"].axes[0])]
    walk.spend(Load(_CALLS_TO_MERGE * tensors * min(owners, _MOST_OWNERS)))


@handles(collectives.wait)
def _wait(walk: Walk, node: fx.Node) -> Any:
    flight: Flight = walk.read(node.args[0])
    if not flight.axes:
        return flight.result
    walk.tape.events.append(Event(walk.line - 1, wait=flight))
    walk.hold(walk.lingering)
    result = flight.result
    if flight.merged is not None:
        kind = flight.lingers[0].kind
        made = [Value(walk.allocate(size, kind), val) for val, size in flight.merged]
        walk.spend(Load(len(made), 2 * sum(val.nbytes for val, _ in flight.merged)))
        result = made if isinstance(node.meta["val"], list) else made[0]
    arrived = [] if result is None else [result] if isinstance(result, Value) else result
    walk.lingering = [*flight.lingers, *(value.block for value in arrived)]
    return result


@handles(collectives.all_reduce)
def _all_reduce(walk: Walk, node: fx.Node) -> Flight:
    value = walk.dense(node.args[1])
    return _flight(walk, node, walk.rank.measure(node.args[1], value.tensor), value, [value.block])  # type: ignore[arg-type]


@handles(collectives.all_gather)
def _all_gather(walk: Walk, node: Any) -> Flight:
    value, val = walk.dense(node.args[1]), node.meta["val"]
    return _receiving(walk, node, value, walk.rank.measure(node, val), is_in_order(val.shape, *node.args[3:5]))


@handles(collectives.all_to_all)
def _all_to_all(walk: Walk, node: Any) -> Flight:
    source, val = node.args[1], node.meta["val"]
    value = _by_owner(walk, node, [source], [node.args[3:5]])
    size = walk.rank.measure(source, source.meta["val"])
    return _receiving(walk, node, value, size, is_in_order(val.shape, *node.args[5:7]))


def _receiving(walk: Walk, node: fx.Node, sent: Value, size: Any, in_order: bool) -> Flight:
    out = walk.new(node, node.meta["val"], kind_of([sent]))
    merged = None if in_order else [(out.tensor, out.block.size)]
    _views(walk, node, 1)
    return _flight(walk, node, size, out, [sent.block, out.block], lingers=[out.block], merged=merged)


@handles(collectives.all_gather_many)
def _all_gather_many(walk: Walk, node: Any) -> Flight:
    shards, cuts = node.args[1], node.args[3]
    into = [walk.read(each) for each in node.args[4]] if len(node.args) > 4 else None
    wholes = [_resized(shard.meta["val"], dim, owners.size) for shard, (dim, owners) in zip(shards, cuts)]
    sizes = [walk.rank.measure(shard, whole) for shard, whole in zip(shards, wholes)]
    if _goes_in_pieces(walk, node, wholes, cuts):
        parts = [walk.dense(shard) for shard in shards]
        walk.spend(Load(_CALLS_TO_MERGE * len(shards), 0 if into else 2 * sum(each.tensor.nbytes for each in parts)))
        result = into or [Value(walk.allocate(size, BUFFERS), whole) for size, whole in zip(sizes, wholes)]
        return _flight(walk, node, sum(sizes), result, [value.block for value in (*parts, *result)])
    part = _joined(walk, shards, BUFFERS)
    _views(walk, node, len(shards))
    if len(shards) == 1 and is_in_order(wholes[0].shape, *cuts[0]):
        result = into or [Value(walk.allocate(sizes[0], BUFFERS), wholes[0])]
        return _flight(walk, node, sizes[0], result, [part, result[0].block])
    out = walk.allocate(sum(sizes), BUFFERS)
    if into:
        walk.spend(Load(len(into), 2 * sum(whole.nbytes for whole in wholes)))
    merged, held = None if into else list(zip(wholes, sizes)), [part, out, *(value.block for value in into or ())]
    return _flight(walk, node, out.size, into, held, lingers=[out], merged=merged)


@handles(collectives.reduce_scatter, collectives.reduce_scatter_many)
def _reduce_scatter(walk: Walk, node: Any) -> Flight:
    single = node.target is collectives.reduce_scatter
    sources, cuts = ([node.args[1]], [node.args[3:5]]) if single else (node.args[1], node.args[3])
    if _goes_in_pieces(walk, node, [source.meta["val"] for source in sources], cuts):
        sent = [walk.dense(source).block for source in sources]
        walk.spend(Load(_CALLS_TO_MERGE * len(sources)))
    else:
        sent = [_by_owner(walk, node, sources, cuts).block]
    graph, at = walk.rank.graph, walk.rank.coordinates
    me = at[graph.mesh.names.index(node.meta["collective"].axes[0])]
    vals = [_resized(source.meta["val"], dim, owners.count(me)) for source, (dim, owners) in zip(sources, cuts)]
    size = sum(walk.rank.measure(node if single else source, val) for source, val in zip(sources, vals))
    out = walk.allocate(size, ACTIVATIONS if single else GRADIENTS)
    for source in () if single else sources:
        mark_gradient(walk.read(source))
    results = [Value(out, val) for val in vals]
    whole = sum(walk.rank.measure(source, source.meta["val"]) for source in sources)
    return _flight(walk, node, whole, results[0] if single else results, [*sent, out])


def _goes_in_pieces(walk: Walk, node: fx.Node, wholes: Sequence[Tensor], cuts: Any) -> bool:
    cluster = walk.rank.cluster
    is_near = spread_of(node.meta["collective"].axes, walk.rank.graph.mesh, cluster.devices_per_host).hosts == 1
    return cluster.shared_memory and is_near and all(is_in_order(x.shape, *cut) for x, cut in zip(wholes, cuts))


def _by_owner(walk: Walk, node: fx.Node, sources: Sequence[fx.Node], cuts: Any) -> Value:
    """The flat tensor that is sent, sorted by who gets each element."""
    _views(walk, node, len(sources))
    if len(sources) == 1 and is_in_order(sources[0].meta["val"].shape, *cuts[0]):
        return walk.dense(sources[0])
    for source, cut in zip(sources, cuts):
        if not (walk.read(source).tensor.is_contiguous() and is_in_order(source.meta["val"].shape, *cut)):
            walk.copy(source, source.meta["val"], BUFFERS)
    kind = BUFFERS if node.target is collectives.reduce_scatter_many else ACTIVATIONS
    return Value(_joined(walk, sources, kind), sources[0].meta["val"])


def _joined(walk: Walk, sources: Sequence[fx.Node], kind: int) -> Block:
    tensors = [walk.read(source).tensor for source in sources]
    walk.spend(Load(1, 2 * sum(tensor.nbytes for tensor in tensors)))
    return walk.allocate(sum(walk.rank.measure(source, source.meta["val"]) for source in sources), kind)


def _resized(val: Tensor, dim: int, size: int) -> Tensor:
    return tensor_type((*val.shape[:dim], size, *val.shape[dim + 1 :]), val.dtype)


def mark_gradient(value: Value) -> None:
    """Only its use tells a weight's gradient from backward's other values."""
    if value.block.first is not None and not value.block.stays:
        value.block.kind = GRADIENTS


@handles(take)
def _take(walk: Walk, node: Any) -> Value:
    value, val = walk.read(node.args[0]), node.meta["val"]
    if value.tensor.is_contiguous() and is_in_order(value.tensor.shape, *node.args[1:3]):
        walk.spend(Load(2))
        return Value(value.block, val)
    return walk.copy(node, val, kind_of([value]))


@handles(collectives.slot)
def _slot(walk: Walk, node: fx.Node) -> Value:
    walk.spend(Load(1))
    return Value(walk.read(node.args[0]).block, node.meta["val"])


@handles(collectives.send)
def _send(walk: Walk, node: Any) -> Flight:
    what = node.args[1]
    if isinstance(what, fx.Node):
        values = walk.read(what)
        values = values if isinstance(values, list) else values.opened(walk)
    else:
        values = [walk.dense(each) for each in what]
    size = sum(walk.rank.measure(node, val) for val in node.meta["val"])
    return _flight(walk, node, size, None, [value.block for value in values], peer=node.args[3])


@handles(collectives.recv)
def _recv(walk: Walk, node: Any) -> Flight:
    values = [walk.new(node, val, ACTIVATIONS) for val in node.meta["val"]]
    blocks = [value.block for value in values]
    return _flight(walk, node, sum(block.size for block in blocks), values, blocks, peer=node.args[3])


@handles(collectives.broadcast)
def _broadcast(walk: Walk, node: Any) -> Flight:
    if isinstance(node.args[1], fx.Node):
        out = walk.copy(node, node.meta["val"], kind_of([walk.read(node.args[1])]))
    else:
        out = walk.new(node, node.meta["val"], ACTIVATIONS)
    return _flight(walk, node, out.block.size, out, [out.block], peer=node.args[3])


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
    buffer = next((value for value in read if isinstance(value, Value)), None)
    host, leaders = replica_spreads(walk)
    if buffer is None or node.target is averaging.find_ranges:
        axes = walk.rank.graph.replica_axes if buffer else ()
        flight = Flight("all_reduce", axes, node.meta["collective"].bytes if axes else 0, occasional=True)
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
        flight.result = Value(flight.held[0], tensor_type((0,), buffer.tensor.dtype))
        walk.allocate(2 * size * (count > 1), BUFFERS)
    else:
        return None
    return _start(walk, flight)


@handles(averaging.overflow_together)
def _overflow(walk: Walk, node: fx.Node) -> Flight:
    value = walk.read(node.args[1])
    return _flight(walk, node, value.tensor.nbytes, value, [value.block])
