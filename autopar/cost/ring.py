"""What attention costs when its keys are cut: in a ring, with heads exchanged, or with the keys gathered."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from autopar.cost.attention import Shaped, mask_of, work_of
from autopar.cost.compute import Load
from autopar.cost.links import collective_cost, spread_of
from autopar.cost.tape import ACTIVATIONS, Block, Flight, TapeEvent, TapeValue
from autopar.cost.walk import Walk, handles
from autopar.ir.cluster import Cluster
from autopar.ir.kernels import own
from autopar.ir.records import NodeRecord, type_of, val_of
from autopar.layout import Mesh
from autopar.rank.kernels.blockwise import MaskFunction
from autopar.rank.kernels.crops import mask_of_block, positions_of
from autopar.rank.ring import (
    RINGS,
    KeyRing,
    mask_relative_to,
    ring_attention,
    ring_attention_backward,
    turns_of,
)

Way = Literal["ring", "heads", "gather"]

_CALLS_OF_A_TURN, _CALLS_OF_A_RESHARD = 16, 12


@dataclass(frozen=True)
class CutKeys(NodeRecord):
    """Of an attention whose queries and keys were both cut on `cp`."""

    way: Way
    seconds: Mapping[Way, float]
    """What was predicted for each way that it could have taken."""


class LocalAttention(NamedTuple):
    """One rank's shapes. `k` has all keys, and so do the operands."""

    q: Shaped
    k: Shaped
    operands: tuple[Shaped, ...]
    mask: MaskFunction
    dtype: torch.dtype

    def load(self, is_backward: bool, cluster: Cluster) -> tuple[Load, int]:
        """Of one call, and its working memory."""
        if not _nbytes(self.q) or not _nbytes(self.k):
            return Load(), 0
        work = work_of(self.mask, (self.q, self.k, *self.operands), is_backward, cluster.asynchronous)
        flops = (5 if is_backward else 2) * 2 * math.prod(self.q.shape) * self.k.shape[2] * work.share
        moved = (_nbytes(self.q) + _nbytes(self.k)) * (4 if is_backward else 2) + work.moved
        return Load(1 + work.calls, moved, dtype=self.dtype, attention_flops=flops), work.working_bytes


class Turn(NamedTuple):
    load: Load
    working_bytes: int
    keys: int
    """How many keys arrive for this turn, on the rank that sends most in a step."""
    sent: int
    """How many of its own that rank sends for it."""


class Lap(NamedTuple):
    turns: list[Turn]
    returns: bool
    """Whether gradients go back to each block's owner."""


def laps_of(call: LocalAttention, ring: KeyRing, count: int, me: int, function: Any, cluster: Cluster) -> list[Lap]:
    """A GPU always takes the lap for faint rows, where a mask can have any. A CPU seldom does."""
    is_backward = function is not ring_attention
    laps = [Lap(_turns(call, ring, count, me, is_backward, cluster), function is ring_attention_backward)]
    if cluster.asynchronous and call.mask.may_be_faint and (call.mask.has_scores or not is_backward):
        operands = (*call.operands, Shaped((*call.q.shape[:3], 1), 4))
        again = call._replace(operands=operands, mask=mask_relative_to(call.mask, len(call.operands)))
        laps.append(Lap(_turns(again, ring, count, me, False, cluster), False))
    return laps


@functools.lru_cache(maxsize=64)
def _turns(call: LocalAttention, ring: KeyRing, count: int, me: int, is_backward: bool, cluster: Cluster) -> list[Turn]:
    (needed, distances), turns = turns_of(ring, count, call.mask.lowest, call.mask.highest), []

    def length(rank: int, owner: int) -> int:
        return crop.length if (crop := needed.get((rank % count, owner % count))) else 0

    busiest = max(range(count), key=lambda at: sum(2 * length(at + d, at) + length(at, at - d) for d in distances))
    for distance in (0, *distances):
        load, working, keys = Load(0), 0, needed.get((me, (me - distance) % count))
        queries, mask = mask_of_block(call.mask, call.q.shape[2], keys) if keys else (None, call.mask)
        if queries and keys:
            q, k = _resized(call.q, 2, queries.length), _resized(call.k, 2, keys.length)
            operands = tuple(_within(x, queries.length, keys.length) for x in call.operands)
            load, working = LocalAttention(q, k, operands, mask, call.dtype).load(is_backward, cluster)
            terms = (_nbytes(q) + 2 * _nbytes(k) * is_backward) * (1 + 2 * max(1, 4 // q.itemsize))
            load = load._replace(moved=load.moved + terms * bool(distance))
        load = load._replace(calls=load.calls + _CALLS_OF_A_TURN)
        turns.append(Turn(load, working, length(busiest, busiest - distance), length(busiest + distance, busiest)))
    return turns


def seconds_of(
    way: Way, call: LocalAttention, ring: KeyRing, mesh: Mesh, cluster: Cluster, has_backward: bool
) -> float:
    """For the first rank. `call` has its queries."""
    count, directions = mesh.shape[mesh.names.index(ring.axes[0])], (False, True)[: 1 + has_backward]

    def took(load: Load) -> float:
        return max(load.seconds(cluster), load.calls * cluster.op_seconds)

    def message(kind: str, size: float, copies: int = 0) -> float:
        latency, per_byte = collective_cost(kind, ring.axes, mesh, cluster)
        return latency + per_byte * size + (took(Load(_CALLS_OF_A_RESHARD, 2 * copies * size)) if copies else 0)

    if way == "heads":
        heads = -(-call.k.shape[1] // count)
        q = _resized(_resized(call.q, 1, heads * call.q.shape[1] // call.k.shape[1]), 2, ring.queries.size)
        operands = tuple(_within(x, q.shape[2], call.k.shape[2]) for x in call.operands)
        call = call._replace(q=q, k=_resized(call.k, 1, heads), operands=operands)
        moving = 2 * sum(message("all_to_all", _nbytes(x), 3) for x in (call.q, call.k))
        return sum(moving + took(call.load(each, cluster)[0]) for each in directions)
    if call.mask.lowest is not None or call.mask.highest is not None:
        call = call._replace(mask=call.mask._replace(queries=positions_of(ring.queries, 0)))
    if way == "gather":
        moving = 2 * message("all_gather", _nbytes(call.k), 1)
        return sum(moving + took(call.load(each, cluster)[0]) for each in directions)
    seconds, per_key = 0.0, 2 * _nbytes(_resized(call.k, 2, 1))
    for function in RINGS[: 1 + has_backward]:
        for turns, returns in laps_of(call, ring, count, 0, function, cluster):
            ways = [0.0, *(message("ring", per_key * max(turn.keys, turn.sent)) for turn in turns[1:]), 0.0]
            for at, turn in enumerate(turns):
                moving = ways[at + 1] + (ways[at - 1] if returns and at else 0)
                seconds += max(took(turn.load), cluster.overlap * moving) + (1 - cluster.overlap) * moving
            seconds += ways[-2] if returns else 0
    return seconds


@handles(*RINGS)
def _ring(walk: Walk, node: Any) -> list[TapeValue]:
    """Each turn is a line of the tape."""
    ring, mesh, cluster = KeyRing(*node.args[1]), walk.rank.graph.mesh, walk.rank.cluster
    axis, is_backward = mesh.names.index(ring.axes[0]), node.target is not ring_attention
    q, k = node.args[2 + is_backward : 4 + is_backward]
    shaped = [Shaped(tuple(type_of(x).shape), type_of(x).itemsize) for x in (q, k, *node.args[-1])]
    call = LocalAttention(shaped[0], shaped[1], tuple(shaped[2:]), mask_of(node), type_of(q).dtype)
    inputs, wide = [each for each in node.all_input_nodes if each is not node.args[0]], max(1, 4 // type_of(q).itemsize)
    for each in inputs:
        walk.read(each)
    own_keys, own_bytes = max(1, type_of(k).shape[2]), 2 * walk.rank.measure(k, type_of(k))
    spread, origin = spread_of(ring.axes, mesh, cluster.devices_per_host), walk.tape.origins[-1]

    def start(sent: int, arriving: int) -> Flight:
        held = [walk.allocate(own_bytes * keys // own_keys, ACTIVATIONS) for keys in (arriving, sent)]
        walk.spend(Load(2, 2 * int(held[1].size)))
        flight = Flight("ring", ring.axes, own_bytes * sent // own_keys, held=held, spread=spread)
        walk.tape.events.append(TapeEvent(walk.line, start=flight))
        return flight

    def wait(flight: Flight | None) -> Sequence[Block]:
        if flight:
            walk.tape.events.append(TapeEvent(walk.line, wait=flight))
            walk.hold(flight.held)
        return flight.held if flight else []

    sizes = [walk.rank.measure(node, val) for val in val_of(node)]
    totals: list[Block] = []
    for turns, returns in laps_of(call, ring, mesh.shape[axis], walk.rank.coordinates[axis], node.target, cluster):
        present: Sequence[Block] = []
        returning = None
        for at, turn in enumerate(turns):
            arriving = start(turns[at + 1].sent, turns[at + 1].keys) if at + 1 < len(turns) else None
            walk.begin_line(origin)
            walk.spend(turn.load)
            if at:  # The block's own results, on their way into the totals.
                terms = sizes[0] * (1 if is_backward or wide == 1 else 1 + wide)
                walk.allocate(terms + own_bytes * (turn.keys * returns) // own_keys, ACTIVATIONS)
            totals = totals or [walk.allocate(size * wide, ACTIVATIONS) for size in sizes]
            walk.allocate(turn.working_bytes, ACTIVATIONS)
            walk.hold([*present, *totals])
            wait(returning)
            walk.begin_line(origin)
            returning = start(turn.keys, turn.sent) if returns and at else None
            present = wait(arriving)
        wait(returning)
        walk.hold(totals)
    for each in inputs:
        walk.read(each)
    made = totals if wide == 1 else [walk.allocate(size, ACTIVATIONS) for size in sizes]
    strided = (walk.rank.strides.computed(own.attention.default, val, []) for val in val_of(node))
    return list(map(TapeValue, made, strided))


def _nbytes(x: Shaped) -> int:
    return math.prod(x.shape) * x.itemsize


def _within(operand: Shaped, queries: int, keys: int) -> Shaped:
    """A mask's operand for so many queries and keys."""
    if len(operand.shape) != 4:
        return operand
    batch, heads, rows, columns = operand.shape
    return operand._replace(shape=(batch, heads, queries if rows > 1 else 1, keys if columns > 1 else 1))


def _resized(x: Shaped, dim: int, size: int) -> Shaped:
    return x._replace(shape=(*x.shape[:dim], size, *x.shape[dim + 1 :]))
