"""Writes a replica's exchange of weights, for the part of each bucket that the rank holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx

from autopar.ir import ops
from autopar.ir.emitted import Collective
from autopar.ir.rank_program import Bucket, RankProgram
from autopar.ir.reasons import Exchange
from autopar.ir.records import attach, input_of, origin_of, set_val, type_of, val_of
from autopar.ir.types import tensor_type
from autopar.layout import DATA_AXIS
from autopar.passes.emit.emitter import Emitter, emits
from autopar.rank import averaging, collectives


@dataclass
class _SideBuffer:
    index: int
    buffer: fx.Node
    names: list[str]
    weights: list[fx.Node]
    started: fx.Node | None = None

    @property
    def val(self) -> Tensor:
        return val_of(self.buffer)


class ReplicaEmitter(Emitter):
    """A replica's step also takes its number and the ring, after the optimizer."""

    def take_more_arguments(self) -> None:
        self.exchange = _ExchangeWriter(self)

    def finish(self) -> RankProgram:
        """The runtime gathers the replicas' results, as only it knows their shapes."""
        graph = self.graph
        if graph.replicas > 1:
            size = sum(type_of(value).nbytes for value in graph.outputs[0]) * graph.replicas
            reason = Exchange("combines the replicas' results")
            self.program.collectives.append(
                Collective.of("all_gather", (DATA_AXIS,), size, origin_of(graph.output), reason)
            )
        return super().finish()


@emits(ops.overflow)
def _overflow(step: ReplicaEmitter, node: fx.Node, norm: fx.Node) -> fx.Node:
    return step.exchange.at(node).share_overflow(norm)


@emits(ops.start_averaging)
def _start(step: ReplicaEmitter, node: fx.Node, _: Any) -> None:
    step.exchange.at(node).start()


@emits(ops.finish_averaging)
def _finish(step: ReplicaEmitter, node: fx.Node, _: Any) -> None:
    step.exchange.at(node).finish()


@emits(ops.gossip)
def _gossip(step: ReplicaEmitter, node: fx.Node, _: Any) -> None:
    step.exchange.at(node).gossip()


class _ExchangeWriter:
    def __init__(self, step: Emitter) -> None:
        assert step.graph.strategy.sync is not None
        self._graph, self._step, self._sync = step.graph, step, step.graph.strategy.sync
        self._number, self._ring = (step.out.placeholder(name) for name in ("step_number", "ring"))
        self._held: list[_SideBuffer] = []
        self._node, self._turn = step.graph.output, self._number

    def at(self, node: fx.Node) -> _ExchangeWriter:
        """What it writes next is on behalf of this shared node."""
        self._node = node
        return self

    def share_overflow(self, norm: fx.Node) -> fx.Node:
        started = self._call(averaging.overflow_together, self._step.comm, norm, val=val_of(norm))
        reason = Exchange("if one replica overflows, all skip the step")
        self._record(started, "all_reduce", type_of(norm).nbytes, reason)
        return self._wait(started, val_of(norm))

    def start(self) -> None:
        self._fill()
        for held in self._held:
            to_all = self._sync.peers == "all"
            function = averaging.average_with_all if to_all else averaging.average_with_one
            held.started = self._call(function, self._step.comm, self._turn, held.buffer, val=held.val)
            for kind in ["all_reduce"] if to_all else ["send", "recv"]:
                what = f"averages weights with {'all peers' if to_all else 'one peer'}"
                self._record(held.started, kind, held.val.nbytes, self._when(what, between_hosts=True))

    def finish(self) -> None:
        for held in self._held:
            self._wait(held.started)
            self._share(held.buffer, held.val.nbytes)
            self._call(averaging.take_average, self._turn, held.buffer, held.weights)

    def gossip(self) -> None:
        comm, axes = self._step.comm, self._graph.replica_axes
        buffers: list[fx.Node | None] = [None] * self._fill()
        for held in self._held:
            buffers[held.index] = held.buffer
            self._call(averaging.to_difference, self._turn, held.buffer, self._ring, held.names)
        started = self._call(averaging.find_ranges, comm, self._turn, buffers, axes)
        if axes:
            self._record(started, "all_reduce", 16 * len(buffers), self._when("finds each bucket's range"), axes)
        ranges = self._wait(started, name="ranges")
        sizes = [averaging.HEADER_BYTES + held.val.numel() * (1 + held.val.is_complex()) for held in self._held]
        for held, size in zip(self._held, sizes):
            held.started = self._call(averaging.send_round_ring, comm, self._turn, held.buffer, ranges, held.index)
            for kind in ["send", "recv"] * min(2, self._graph.replicas - 1):
                what = "swaps differences in 8 bits with a neighbour"
                self._record(held.started, kind, size, self._when(what, between_hosts=True))
        for held, size in zip(self._held, sizes):
            messages = self._wait(held.started, name="messages")
            self._share(messages, 3 * size)
            self._call(
                averaging.add_differences, self._turn, held.buffer, messages, self._ring, held.names, held.weights
            )

    def _fill(self) -> int:
        """Copy the weights into side buffers, and average those on the host. Returns the number of buckets."""
        step, sync = self._step, self._sync
        buckets: Any = self._node.args[0]
        self._turn = self._call(averaging.round_at, step.comm, self._number, sync.interval, sync.hierarchical)
        for index, bucket in enumerate(buckets):
            own = [node for node in bucket if node in step.values and type_of(step.values[node]).numel()]
            if own:
                weights = [step.values[node] for node in own]
                numel, dtype = sum(type_of(each).numel() for each in weights), averaging.wide(val_of(own[0]))
                step.program.buckets.append(Bucket(index, (DATA_AXIS,), numel, dtype))
                with step.out.inserting_after(step.out.find_nodes(op="placeholder")[-1]):
                    buffer = step.out.placeholder(f"side_buffer_{index}")
                set_val(buffer, tensor_type((numel,), dtype))
                self._held.append(_SideBuffer(index, buffer, [input_of(node).name for node in own], weights))
                self._call(averaging.fill_bucket, self._turn, buffer, weights)
        for held in self._held if sync.hierarchical else ():
            started = self._call(averaging.average_on_host, step.comm, self._turn, held.buffer)
            self._record(started, "all_reduce", held.val.nbytes, self._when("averages weights within the host"))
            self._wait(started)
        return len(buckets)

    def _share(self, values: fx.Node, size: int) -> None:
        if self._sync.hierarchical:
            started = self._call(averaging.share_on_host, self._step.comm, self._turn, values)
            self._record(started, "broadcast", size, self._when("shares the exchange within the host"))
            self._wait(started)

    def _when(self, what: str, between_hosts: bool = False) -> Exchange:
        return Exchange(what, self._sync.interval, leader_only=between_hosts and self._sync.hierarchical)

    def _wait(self, started: fx.Node | None, val: Any = None, name: str | None = None) -> fx.Node:
        return self._call(collectives.wait, started, val=val, name=name)

    def _call(self, target: Any, *args: Any, val: Any = None, name: str | None = None) -> fx.Node:
        name = name or ("turn" if target is averaging.round_at else "started")
        made = self._step.out.create_node("call_function", target, args, name=name)
        return attach(set_val(made, val), origin_of(self._node))

    def _record(
        self, started: fx.Node, kind: str, size: int, reason: Exchange, axes: tuple[str, ...] = (DATA_AXIS,)
    ) -> None:
        self._step.record(started, Collective.of(kind, axes, size, replace(origin_of(self._node), module=""), reason))
