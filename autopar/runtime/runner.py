"""Calls one compiled plan: hands each rank its inputs, and collects what comes back."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, optim

from autopar.errors import CheckpointError
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.overlaps import refuse_overlaps
from autopar.ir.rank_program import RankProgram, Task
from autopar.ir.records import KEY, LOSS_SCALE, Input, input_of, type_of
from autopar.layout import Layout
from autopar.layout.sizes import Values
from autopar.layout.substitution import Substitution
from autopar.rank.shards import shard_of
from autopar.rank.update.kinds import is_elementwise, members_of, parameters_of
from autopar.rank.update.scaling import RETRY_DIVISOR, Scaling
from autopar.runtime.allocator import SLACK_BYTES, Trimmer, keep_freed_memory
from autopar.runtime.control.interruptions import HALFWAY
from autopar.runtime.data.parts import Joined
from autopar.runtime.executors import Executor, RankComm, address_of
from autopar.runtime.graphs import replayers_for
from autopar.runtime.inductor import as_it_runs
from autopar.runtime.optimizer import sharded_optimizer
from autopar.runtime.optimizer.several import RankOptimizers
from autopar.runtime.state.on_demand import OnDemand
from autopar.runtime.state.release import refuse_own_gradients
from autopar.runtime.state.sharded_state import Arrangement, Sharded, place_of, sharded_state
from autopar.runtime.upload import upload_shard

InputReader = Callable[[Sequence[Any], Mapping[Input, Any]], Sequence[Tensor]]
"""From the batch and the numbers of a call to one input of each rank."""


@dataclass
class Outcome:
    results: list[Tensor]
    gradients: dict[str, Tensor]


class Runner:
    """Everything is looked up here, once, so that a step only calls."""

    def __init__(
        self,
        graph: ShardedGraph,
        programs: Sequence[RankProgram],
        executor: Executor,
        tensors: Mapping[Input, Tensor],
        batch: Sequence[Input],
        optimizer: optim.Optimizer | None,
        only_looks: bool = False,
    ) -> None:
        """One that `only_looks` leaves the state as it was."""
        self.graph, self._executor, self._tensors, self._optimizer = graph, executor, tensors, optimizer
        self._batch = {described: index for index, described in enumerate(batch)}
        self._borrowed = {described: t for described, t in tensors.items() if described.role == "borrowed"}
        executor.open(graph.collective_axes())
        self._known_tasks = weakref.WeakKeyDictionary[RankProgram, Callable[..., Task]]()
        self._tasks = list(map(self._task_of, programs))
        self._replayers = replayers_for(graph, programs, executor, optimizer is not None or bool(graph.gradient_names))
        self._programs = programs
        self._values: Values = ()
        self.resized: Callable[[Any], Any] = lambda item: item
        """Gives a layout or a type of the graph the sizes of the present call."""
        self._taken = [program.inputs for program in programs]
        self._buckets = [list(map(comm.bucket, program.buckets)) for comm, program in zip(executor.comms, programs)]
        self._memory = {address_of(memory) for each in self._buckets for memory in each if memory.numel()}
        self._kept_results = {
            at: graph.stored(each)
            for at, each in enumerate(graph.outputs[0])
            if any(graph.stored(each)) or any(value.target is ops.recipe for value in each.all_input_nodes)
        }
        self.draws = any(input_of(node) == KEY and node.users for node in graph.placeholders)
        self.draws |= optimizer is not None and not all(map(is_elementwise, members_of(optimizer)))
        self._gradients = {name: graph.stored(grad) for name, grad in zip(graph.gradient_names, graph.outputs[1])}
        self._stepped: dict[str, tuple[Tensor, Arrangement]] = {}
        states = {input_of(n).name: n for n in graph.placeholders if input_of(n).role == "state"}
        is_large = sum(tensors[input_of(node)].nbytes for node in states.values()) > 2 * SLACK_BYTES
        self._trimmer = Trimmer() if graph.strategy.zero and is_large and executor.device.type == "cpu" else None
        if (optimizer is not None or graph.ending) and executor.device.type == "cpu" and self._trimmer is None:
            keep_freed_memory()
        self._inputs = [input_of(node) for node in graph.placeholders]
        changed = [node.args[0] for node in graph.fx.find_nodes(op="call_function", target=ops.write)]
        self._overwritten = [self._inputs.index(input_of(node)) for node in changed]
        for node in graph.fx.find_nodes(op="call_function", target=ops.update):
            for name, stepped in zip(*node.args[:2]):
                self._stepped[name] = tensors[input_of(states[name])], self._place(stepped)
                changed.append(states[name])
        self._by_member = [self._stepped] if optimizer is None else list(map(self._stepped_by, members_of(optimizer)))
        kept = dict.fromkeys([*changed, *self._also_changed()])
        self._changed = [] if only_looks else [(sharded_state(tensors[input_of(n)]), self._place(n)) for n in kept]
        self._readers = [
            self._state_reader(node, node in kept, only_looks) if input_of(node).role == "state" else self._reader(node)
            for node in graph.placeholders
        ]

    def resize(self, programs: Sequence[RankProgram], substitution: Substitution, values: Values) -> None:
        """Before each call of a plan with symbols. It must not communicate, as only some ranks may have new code."""
        self._tasks, self.resized, self._values = list(map(self._task_of, programs)), substitution, values
        self._programs = programs

    def __call__(self, batch: Sequence[Tensor | Joined], key: int, scaling: Scaling) -> Outcome:
        with self.running(batch):
            self._executor.loans.recall(self._memory)
            inputs = self.read(batch, key, scaling)
            with self.stepping(key, scaling) as optimizers:
                if self._gradients and (scale := scaling.loss_scale) is not None:
                    outcome, written = self._run_until_finite(inputs, scale)
                else:
                    outcome, written = self._run(inputs, optimizers)
            self.write_back(batch, written)
        return outcome

    @contextlib.contextmanager
    def running(self, batch: Sequence[Tensor | Joined]) -> Iterator[None]:
        if self.graph.written:
            given = {name: each.rows if isinstance(each, Joined) else each for name, each in zip(self._batch, batch)}
            refuse_overlaps(given | self._borrowed, self.graph.written)
        kind = self._executor.device.type
        plain = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()
        with torch.inference_mode(False), torch.no_grad(), plain:
            yield

    def read(
        self, batch: Sequence[Any], key: int, scaling: Scaling, incoming: Mapping[Input, Tensor] | None = None
    ) -> list[tuple[Tensor, ...]]:
        """Each rank's inputs."""
        numbers = {KEY: key, LOSS_SCALE: scaling, **(incoming or {})}
        return list(zip(*[read(batch, numbers) for read in self._readers])) or [()] * len(self._executor.comms)

    @contextlib.contextmanager
    def stepping(self, key: int, scaling: Scaling, user: optim.Optimizer | None = None) -> Iterator[Sequence[Any]]:
        """Wraps the run of the ranks' tasks, and gives their optimizers. `user` is for a plan that serves any."""
        members = [user] if user is not None else [] if self._optimizer is None else members_of(self._optimizer)
        optimizers, taken = list[Any]([None] * len(self._executor.comms)), list(map(sharded_optimizer, members))
        if members:
            if user is None:
                refuse_own_gradients(tensor for tensor, _ in self._stepped.values())
            for index, (member, sharded, stepped) in enumerate(zip(members, taken, self._by_member)):
                sharded.arrange(member, self._executor, stepped, user is not None or is_elementwise(member))
                sharded.before_step(member, scaling, key ^ index)
            by_rank = zip(*(sharded.ranks for sharded in taken))
            optimizers = [RankOptimizers(each, scaling) if len(each) > 1 else each[0] for each in by_rank]
        for held, place in self._changed:
            held.written(place)
        try:
            yield optimizers
        except Exception as error:
            if members and len(optimizers) > 1 and any(each.has_stepped for each in optimizers):
                error.add_note(HALFWAY)
            raise
        for member, sharded in zip(members, taken):
            sharded.after_step(member)
        if members:
            scaling.after_step()

    @property
    def writes_state(self) -> bool:
        return bool(self._changed)

    @property
    def bucket_ids(self) -> set[int]:
        return {id(memory) for each in self._buckets for memory in each}

    def task(self, index: int, inputs: Sequence[Tensor], *leading: object) -> Task:
        """The step of the executor's rank with this index."""
        if self._values:  # Only now, as another runner may have the same code with other sizes, for other ranks.
            self._programs[index].sizes[:] = self._values
        taken = map(inputs.__getitem__, self._taken[index])
        return self._tasks[index](self._executor.comms[index], *leading, *taken, *self._buckets[index])

    def write_back(self, batch: Sequence[Tensor | Joined], values: Sequence[Tensor]) -> None:
        """Store the next values of the batch and borrowed tensors that the step writes."""
        for described, value in (each for each in zip(self.graph.written, values) if each[1] is not None):
            tensor = batch[self._batch[described]] if described.role == "batch" else self._tensors[described]
            if isinstance(tensor, Joined):
                value = shard_of(value, tensor.held, self._executor.comms[0].coordinates)
                tensor = tensor.rows
            sharded_state(tensor).assign(value)

    def _stepped_by(self, member: optim.Optimizer) -> dict[str, tuple[Tensor, Arrangement]]:
        own = set(map(id, parameters_of(member)))
        return {name: each for name, each in self._stepped.items() if id(each[0]) in own}

    def _task_of(self, program: RankProgram) -> Callable[..., Task]:
        if program not in self._known_tasks:
            self._known_tasks[program] = as_it_runs(program, self.graph).task
        return self._known_tasks[program]

    def _run(self, inputs: Sequence[Sequence[Tensor]], optimizers: Sequence[object]) -> tuple[Outcome, list[Tensor]]:
        """Also returns the next values of the batch and borrowed tensors that the step writes."""
        executor, returned = self._executor, self._returned(inputs, optimizers)
        shards = zip(*(gradients for _, gradients, _ in returned))
        wholes = {name: executor.whole(each, layout) for (name, layout), each in zip(self._gradients.items(), shards)}
        return Outcome(self._results([each[0] for each in returned]), wholes), returned[0][2]

    def _returned(self, inputs: Sequence[Sequence[Tensor]], optimizers: Sequence[object]) -> list[Any]:
        if self._replayers is None:
            return self._run_ranks(inputs, optimizers)
        return self._replayers.at(self._values)(self._run_ranks, inputs, optimizers)

    def _results(self, by_rank: Sequence[list[Any]]) -> list[Any]:
        """A wrapped module leaves some of them cut, or uncomputed."""
        results = by_rank[0]
        for at, layout in self._kept_results.items():
            if results[at] is not None:
                parts = Sharded(self._executor, self.resized(layout), [each[at] for each in by_rank])
                results[at] = OnDemand.of(parts, f"result {at} of the module")
        return results

    def _run_ranks(self, inputs: Sequence[Sequence[Tensor]], optimizers: Sequence[object]) -> list[Any]:
        tasks = [self.task(index, *each) for index, each in enumerate(zip(inputs, optimizers))]
        return self._executor.run(self._watched(tasks))

    def _watched(self, tasks: list[Task]) -> list[Task]:
        return list(map(self._trimmer.watched, tasks)) if self._trimmer else tasks

    def _run_until_finite(self, inputs: Sequence[Sequence[Tensor]], scale: float) -> tuple[Outcome, list[Tensor]]:
        """Gradients that were asked for cannot be skipped like a step, so an overflow means a run at a lower scale."""
        before = [(values[index], values[index].clone()) for values in inputs for index in self._overwritten]
        while True:
            outcome, written = self._run(inputs, [None] * len(inputs))
            if scale <= 1 or all(grad.isfinite().all() for grad in outcome.gradients.values()):
                outcome.gradients = {name: grad.div_(scale) for name, grad in outcome.gradients.items()}
                return outcome, written
            scale = max(scale / RETRY_DIVISOR, 1.0)
            inputs[0][self._inputs.index(LOSS_SCALE)].fill_(scale)  # The ranks of a process share this tensor.
            for shard, value in before:
                shard.copy_(value)

    def _also_changed(self) -> list[fx.Node]:
        """The state that the step changes besides what it writes and updates."""
        return []

    def _place(self, value: fx.Node) -> Arrangement:
        """Where the step keeps what it changes."""
        return place_of(self._executor, self.graph.stored(value))

    def _state_reader(self, node: fx.Node, changes: bool, only_looks: bool) -> InputReader:
        executor, name = self._executor, input_of(node).name
        held, place = sharded_state(self._tensors[input_of(node)]), self._place(node)
        plain = place_of(executor, self.graph.stored(node))
        if not node.users:  # It may stay however another function has laid it out.
            return lambda batch, numbers: held.shards(held.place_for(plain), executor, name)
        if changes and only_looks:
            return lambda batch, numbers: [shard.clone() for shard in held.shards(place, executor, name)]
        if changes or place is plain:
            return lambda batch, numbers: held.shards(place, executor, name)
        return lambda batch, numbers: held.shards(place if held.apart(executor) else plain, executor, name)

    def _reader(self, node: fx.Node) -> InputReader:
        described, executor, layout = input_of(node), self._executor, self.graph.stored(node)
        name, dtype, count = described.name, type_of(node).dtype, len(executor.comms)
        runner = weakref.proxy(self)  # In a cycle, the weights would live until a full collection.

        def sliced(given: Tensor | Joined) -> list[Tensor]:
            resized = runner.resized(layout)
            if isinstance(given, Joined):
                return [given.shard(resized, executor)]
            return [upload(name, given, resized, comm) for comm in executor.comms]

        if described == LOSS_SCALE:
            return lambda batch, numbers: [numbers[described].scale_on(executor.device).to(dtype, copy=True)] * count
        if described == KEY:  # Filled on the device, since a copy from the host would wait for it.
            return lambda batch, numbers: [torch.full((), numbers[KEY], dtype=dtype, device=executor.device)] * count
        if described.role == "incoming":  # A plan that pauses gets it only then.
            return lambda batch, numbers: sliced(numbers[described]) if described in numbers else [None] * count  # type: ignore[list-item]
        if described.role == "gradient":
            index = self._batch[described]
            return lambda batch, numbers: batch[index]
        if described.role == "batch":
            index = self._batch[described]
            return lambda batch, numbers: sliced(batch[index])
        tensor = self._tensors[described]
        held, place = sharded_state(tensor), place_of(executor, layout)
        held.agree(executor)
        return lambda batch, numbers: held.shards(place, executor, name) if held.is_taken else sliced(tensor)


def upload(name: str, tensor: Tensor, layout: Layout, comm: RankComm) -> Tensor:
    if tensor.is_meta:
        raise CheckpointError(f'"{name}" is on the meta device, so it has no values', fix="a real tensor")
    return upload_shard(tensor, layout, comm.coordinates, comm.device)
