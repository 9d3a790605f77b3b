"""Runs a decentralized step: each replica its own plan on its own rows, and then all combine their results."""

from __future__ import annotations

import copy
import functools
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar.errors import PlanError
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.parts import combine, part_sizes
from autopar.ir.rank_program import Task
from autopar.ir.records import KEY, Input, input_of, type_of, val_of
from autopar.layout import DATA_AXIS, Cut
from autopar.layout.layout import apart
from autopar.rank import averaging, collectives
from autopar.rank.update.scaling import Scaling
from autopar.runtime.data.parts import Joined
from autopar.runtime.executors import Executor, Hosts, RankComm
from autopar.runtime.replicas.ring import open_ring
from autopar.runtime.runner import InputReader, Runner, upload
from autopar.runtime.state.sharded_state import Arrangement, place_of, sharded_state

Rows = list[range | None]
"""Which rows of each batch tensor a replica gets. None stands for all of a tensor that has no row for each sample."""


def deal_rows(values: Sequence[Tensor | Joined], count: int) -> list[Rows]:
    """For each replica. Parts that were loaded apart stay as they came."""
    tensors = [value.like if isinstance(value, Joined) else value for value in values]
    rows = next((len(tensor) for tensor in tensors if tensor.ndim), None)
    loaded = {
        index: [cut.owners.count(replica) for replica in range(count)]
        for index, value in enumerate(values)
        for cut in (value.held if isinstance(value, Joined) else ())
        if isinstance(cut, Cut)
    }
    usual = next((sizes for sizes in loaded.values() if sum(sizes) == rows), part_sizes(rows or 0, count))
    if rows is not None and 0 in usual:
        raise PlanError(
            f"replica {usual.index(0)} of {count} would get none of the batch's {rows} rows, and so has no loss",
            fix="at least one row for each replica; drop_last=True drops a short last batch",
        )
    by_tensor = [loaded.get(index, usual if t.shape[:1] == (rows,) else None) for index, t in enumerate(tensors)]
    return [
        [None if sizes is None else range(sum(sizes[:replica]), sum(sizes[: replica + 1])) for sizes in by_tensor]
        for replica in range(count)
    ]


class ReplicaRunner(Runner):
    """The plan of the replicas that have equally many rows. Each has its own weights, rows and draws."""

    def _also_changed(self) -> list[fx.Node]:
        return _exchanged(self.graph)

    def _place(self, value: fx.Node) -> Arrangement:
        layout = self.graph.stored(value)
        return place_of(self._executor, apart(layout, self.graph.mesh) if self.graph.replicas > 1 else layout)

    def _reader(self, node: fx.Node) -> InputReader:
        described, comms, layout = input_of(node), self._executor.comms, self.graph.stored(node)
        if described == KEY:
            filled = functools.partial(torch.full, (), dtype=type_of(node).dtype, device=self._executor.device)
            return lambda batch, numbers: [filled(numbers[KEY] ^ (comm.replica << 32)) for comm in comms]
        if described.role != "batch":
            return super()._reader(node)
        index, name, runner = self._batch[described], described.name, weakref.proxy(self)

        def read(batch: Sequence[Sequence[Tensor | None]], numbers: object) -> list[Any]:
            """The batch has each rank's rows of a tensor, or None for a rank that runs another plan."""
            resized = runner.resized(layout)
            return [None if rows is None else upload(name, rows, resized, c) for rows, c in zip(batch[index], comms)]

        return read


class ReplicaStep:
    """Replicas with equally many rows share a runner. Every process has them all, so that all prepare alike."""

    def __init__(self, runners: Sequence[Runner], executor: Executor, tensors: Mapping[Input, Tensor]) -> None:
        self._runners, self._executor, self._tensors = runners, executor, tensors
        self._distinct = list(dict.fromkeys(runners))
        self._graph = graph = runners[0].graph
        assert graph.strategy.sync is not None
        if len({_effects(runner.graph) for runner in self._distinct}) > 1:
            raise PlanError(
                "replicas with different rows would update or return different tensors",
                fix="a batch that divides, or a loss that does not branch on its size or values",
            )
        self._hosts = _open_hosts(executor, graph.strategy.sync.hierarchical)
        graph.strategy.sync.check_pairs(len(self._hosts))
        self._exchanged = _exchanged(graph)
        self._has_ring = graph.strategy.sync.precision == "uint8" and len(self._hosts) > 1

    def __call__(
        self,
        batch: Sequence[Tensor | Joined],
        dealt: Sequence[Rows],
        derived: Sequence[Sequence[Tensor]],
        step: int,
        key: int,
        scaling: Scaling,
    ) -> list[Tensor]:
        """`derived` has the further inputs that each replica's prologue has computed."""
        executor, first = self._executor, self._runners[0]
        own = [self._runners[comm.replica] for comm in executor.comms]
        with first.running(batch):
            rings, inputs = self._rings(), {}
            for runner in self._distinct:
                rows = [dealt[comm.replica] if each is runner else None for comm, each in zip(executor.comms, own)]
                parts = [[_part(value, index, each) for each in rows] for index, value in enumerate(batch)]
                for index in range(len(derived[self._runners.index(runner)])):
                    parts.append(
                        [
                            None if each is None else derived[comm.replica][index]
                            for comm, each in zip(executor.comms, rows)
                        ]
                    )
                inputs[runner] = runner.read(parts, key, scaling)
            with first.stepping(key, scaling) as optimizers:
                for optimizer in optimizers:
                    optimizer.scaling = copy.copy(scaling)  # Each replica clips by its own norm.
                tasks = [
                    runner.task(index, inputs[runner][index], optimizer, step, ring)
                    for index, (runner, optimizer, ring) in enumerate(zip(own, optimizers, rings))
                ]
                returned = executor.run(tasks)
                norms = [[] if (norm := opt.scaling.grad_norm) is None else [norm] for opt in optimizers]
                values = self._combined([[*each[0], *each[2], *norm] for each, norm in zip(returned, norms)])
                scaling.grad_norm = values.pop() if norms[0] else None
            count = len(self._graph.outputs[0])
            first.write_back(batch, values[count:])
        return values[:count]

    def _rings(self) -> list[averaging.Ring]:
        executor = self._executor
        rings: list[dict[str, tuple[Tensor, Tensor, Tensor]]] = [{} for _ in executor.comms]
        for node in self._exchanged:
            weight, layout = self._tensors[input_of(node)], apart(self._graph.stored(node), executor.mesh)
            if not self._has_ring:  # This step would outdate one that a checkpoint or another program has left.
                sharded_state(weight).attach(None)
                continue
            sides = open_ring(weight, layout, averaging.wide(val_of(node)), self._hosts, executor)
            for each, shards in zip(rings, zip(*sides)):
                each[input_of(node).name] = shards
        return list(rings)

    def _combined(self, by_rank: list[list[Tensor]]) -> list[Tensor]:
        executor, count = self._executor, len(self._runners)
        known = {comm.replica: values for comm, values in zip(executor.comms, by_rank)}
        if len(known) < count:
            known = executor.run([self._gather(executor.comms[0], by_rank[0])])[0]
        by_value = enumerate(zip(*(known[replica] for replica in range(count))))
        return [combine(values, None, index == self._graph.loss_index) for index, values in by_value]

    def _gather(self, comm: RankComm, own: list[Tensor]) -> Task:
        """All values travel as the bytes of one message, as a slow link takes long for each."""
        planned = [
            [runner.resized(val_of(node)) for node in (*runner.graph.outputs[0], *runner.graph.outputs[2])]
            for runner in self._runners
        ]
        types = [[*each, *own[len(each) :]] for each in planned]
        sizes = [[val.nbytes for val in each] for each in types]
        flat = (value.resolve_conj().resolve_neg().reshape(-1).contiguous() for value in own)
        part = torch.cat([value.as_strided(value.shape, (1,)).view(torch.uint8) for value in flat])
        out, totals = part.new_empty(sum(map(sum, sizes))), list(map(sum, sizes))
        work = comm.transport.all_gather(comm.group((DATA_AXIS,))[0], out, part, totals)
        yield collectives.Started(work, lambda: None)
        return [
            [data.clone().view(val.dtype).view(val.shape) for data, val in zip(message.split(lengths), vals)]
            for message, lengths, vals in zip(out.split(totals), sizes, types)
        ]


def _exchanged(graph: ShardedGraph) -> list[fx.Node]:
    exchanges = (node for node in graph.fx.nodes if node.target in (ops.start_averaging, ops.gossip))
    return [node for exchange in exchanges for node in exchange.all_input_nodes]


def _open_hosts(executor: Executor, hierarchical: bool) -> Hosts:
    """Prepare the exchanges. Without a hierarchy, each replica counts as a host of its own."""
    groups = executor.mesh.groups([DATA_AXIS])
    if not hierarchical:
        return tuple((replica,) for replica in range(len(groups[0])))
    by_place = defaultdict(list)
    for replica, ranks in enumerate(zip(*groups)):  # One that spans hosts is near those that span the same.
        by_place[tuple(map(executor.host_of, ranks))].append(replica)
    hosts = tuple(map(tuple, by_place.values()))
    members = [*hosts, [host[0] for host in hosts]]
    executor.open_groups([tuple(group[replica] for replica in each) for group in groups for each in members])
    for comm in executor.comms:
        comm.hosts = hosts
    return hosts


def _part(value: Tensor | Joined, index: int, dealt: Rows | None) -> Tensor | None:
    if dealt is None:
        return None
    if isinstance(value, Joined):
        return value.rows
    return value if (rows := dealt[index]) is None else value[rows.start : rows.stop]


def _effects(graph: ShardedGraph) -> object:
    (update,) = graph.fx.find_nodes(op="call_function", target=ops.update)
    written = (input_of(node.all_input_nodes[0]) for node in graph.fx.find_nodes(op="call_function", target=ops.write))
    return tuple(update.args[0]), frozenset(written), tuple(graph.written), len(graph.outputs[0])
