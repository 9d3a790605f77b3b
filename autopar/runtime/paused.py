"""Runs a plan of the ordinary loop: as far as its results, and on from the gradients that come back for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, optim

from autopar import torch_private
from autopar.errors import PlanError
from autopar.ir import ops
from autopar.ir.nodes import ancestors
from autopar.ir.rank_program import RankProgram, Task
from autopar.ir.records import Input, input_of, resharded, timing_of
from autopar.ir.traits import is_view, traits
from autopar.layout import Layout
from autopar.layout.sizes import Values
from autopar.rank.collectives import Paused
from autopar.rank.update.scaling import Scaling
from autopar.runtime.executors import address_of
from autopar.runtime.runner import Runner, upload
from autopar.runtime.state.sharded_state import Arrangement, Sharded, ShardedState, place_of, sharded_state

_UNSCALED = Scaling(None, None)
_Watched = tuple[Input, Tensor, ShardedState | None]


@dataclass
class Start:
    """What a call's forward has started from, so that it can run again for another backward."""

    batch: Sequence[Any]
    key: int
    old: dict[Input, Sharded] = field(default_factory=dict)
    """Copies of the inputs that it has overwritten."""
    others: Sequence[_Watched] = ()
    versions: Sequence[int] = ()
    """Of the other inputs, afterwards."""


@dataclass
class Halfway:
    """A run whose results are out."""

    results: list[Any]
    tasks: Sequence[Task] = ()
    sizes: tuple[Sequence[RankProgram], Values, Callable[[Any], Any]] | None = None
    gradients: list[Sharded] | None = None
    """If the plan cannot pause, and so has run to its end."""


class PausingRunner(Runner):
    def forward(
        self, start: Start, scaling: Scaling, guessed: Mapping[Input, Tensor], is_repeat: bool = False
    ) -> Halfway:
        """A plan that cannot pause takes the `guessed` gradients. One that `is_repeat` changes no state."""
        executor = self._executor
        with self.running(start.batch):
            executor.loans.recall(self._early_memory)
            if is_repeat:
                _check_unchanged(start, None)
            inputs = self.read(start.batch, start.key, scaling, guessed)
            inputs = self._with_old_values(start, inputs) if is_repeat else self._keep_old_values(start, inputs)
            if self.graph.pauses:
                tasks = [self.task(index, each, None) for index, each in enumerate(inputs)]
                handed = executor.run(self._watched([_until_pause(task, None) for task in tasks]))
                # The paused tasks hold these lists.
                by_rank, written = [_taken(each.results) for each in handed], _taken(handed[0].written)
                run = Halfway(self._results(by_rank), tasks, (self._programs, self._values, self.resized))
            else:
                returned = self._returned(inputs, [None] * len(inputs))
                run = Halfway(self._results([each[0] for each in returned]), gradients=self._sharded(returned))
                written = returned[0][2]
            if not is_repeat:
                self.write_back(start.batch, written)
                self._note_versions(start)
        return run

    def backward(self, start: Start, run: Halfway, incoming: Mapping[Input, Tensor]) -> tuple[list[Any], list[Sharded]]:
        """The results, of which forward's are None, and the gradients."""
        assert run.sizes is not None
        executor, (programs, values, resized) = self._executor, run.sizes
        with self.running(()):
            _check_unchanged(start, self._read_later)
            executor.loans.recall(self._memory)
            for held, place in self._changed_later:
                held.written(place)
            for program in programs if values else ():
                program.sizes[:] = values
            given = [
                [upload(each.name, incoming[each], resized(layout), comm) for each, layout in self._incoming.items()]
                for comm in executor.comms
            ]
            returned = executor.run(self._watched([_until_pause(*each) for each in zip(run.tasks, given)]))
            self.write_back(start.batch, returned[0][2])
            return returned[0][0], self._sharded(returned)

    def run_tail(
        self, gradients: Sequence[list[Tensor]], optimizer: optim.Optimizer | None = None
    ) -> tuple[list[Tensor], list[Sharded]]:
        """For a plan that is given gradients, and measures, steps or reduces them. Returns results and gradients."""
        with self.running(()):
            self._executor.loans.recall(self._memory)
            inputs = self.read(gradients, 0, _UNSCALED)
            with self.stepping(0, _UNSCALED, optimizer) as optimizers:
                returned = self._returned(inputs, optimizers)
                return returned[0][0], self._sharded(returned)

    @functools.cached_property
    def gradient_places(self) -> list[tuple[str, Tensor, Arrangement, Arrangement, bool]]:
        """For each gradient: its name and weight, where it belongs, where the weight is, and whether it is a term."""
        graph, found = self.graph, []
        states = {input_of(node).name: node for node in graph.inputs("state")}
        for name, like in zip(graph.gradient_names, graph.outputs[1]):
            state, layout = states[name], graph.deferred.get(name, graph.stored(like))
            places = place_of(self._executor, layout), self._place(state)
            found.append((name, self._tensors[input_of(state)], *places, name in graph.deferred))
        return found

    def _sharded(self, returned: Sequence[Any]) -> list[Sharded]:
        by_gradient = zip(self._gradients.values(), zip(*(gradients for _, gradients, _ in returned)))
        # The next replay of a CUDA graph overwrites what it has returned.
        own = Tensor.contiguous if self._replayers is None else Tensor.clone
        made = [Sharded(self._executor, layout, list(map(own, shards))) for layout, shards in by_gradient]
        self._executor.loans.lend(self._memory, made)
        return made

    # What forward has read

    def _keep_old_values(self, start: Start, inputs: list[tuple[Tensor, ...]]) -> list[tuple[Tensor, ...]]:
        by_rank = list(map(list, inputs))
        for index, layout in self._written_inputs.items():
            copies = [each[index].clone() for each in inputs]
            if self.graph.pauses and self._inputs[index] in self.graph.written:
                for own, copy in zip(by_rank, copies):  # Backward may recompute from it, after `write_back`.
                    own[index] = copy
            start.old[self._inputs[index]] = Sharded(self._executor, self.resized(layout), copies)
        for held, place in self._changed:
            held.written(place)
        return list(map(tuple, by_rank))

    def _with_old_values(self, start: Start, inputs: list[tuple[Tensor, ...]]) -> list[tuple[Tensor, ...]]:
        by_rank = list(map(list, inputs))
        for index, layout in self._written_inputs.items():
            if (old := start.old.get(self._inputs[index])) is not None:
                for own, shard in zip(
                    by_rank, old.laid_out(place_of(self._executor, self.resized(layout)), old.executor)
                ):
                    own[index] = shard.clone()
        return list(map(tuple, by_rank))

    def _note_versions(self, start: Start) -> None:
        given = [(each, start.batch[index]) for each, index in self._batch_not_written]
        start.others = [*self._state_not_written, *((each, getattr(x, "rows", x), None) for each, x in given)]
        start.versions = _versions(start.others)

    # What is looked up once

    @functools.cached_property
    def _held(self) -> dict[Input, ShardedState]:
        return {described: sharded_state(tensor) for described, tensor in self._tensors.items()}

    @functools.cached_property
    def _incoming(self) -> dict[Input, Layout]:
        return {input_of(node): self.graph.stored(node) for node in self.graph.inputs("incoming")}

    @functools.cached_property
    def _written_inputs(self) -> dict[int, Layout]:
        indices = [*self._overwritten, *map(self._inputs.index, self.graph.written)]
        return {index: self.graph.stored(self.graph.placeholders[index]) for index in indices}

    @functools.cached_property
    def _state_not_written(self) -> list[_Watched]:
        written = {self._inputs[index] for index in self._written_inputs}
        return [(each, tensor, self._held[each]) for each, tensor in self._tensors.items() if each not in written]

    @functools.cached_property
    def _batch_not_written(self) -> list[tuple[Input, int]]:
        written = {self._inputs[index] for index in self._written_inputs}
        return [(each, index) for each, index in self._batch.items() if each not in written]

    @functools.cached_property
    def _read_later(self) -> set[Input]:
        """The inputs whose own memory backward reads."""
        later = [node for node in self.graph.fx.nodes if timing_of(node).part == "after"]
        read = [value for node in later for value in node.all_input_nodes[: 1 if node.target is ops.like else None]]
        shared = ancestors(read, lambda node: node.all_input_nodes[:1] if _may_share(node) else ())
        return {input_of(node) for node in shared if node.op == "placeholder"}

    @functools.cached_property
    def _changed_later(self) -> list[tuple[ShardedState, Arrangement]]:
        states = [node.args[0] for node in self.graph.calls(ops.write) if timing_of(node).part == "after"]
        return [(self._held[input_of(node)], self._place(node)) for node in states]

    @functools.cached_property
    def _early_memory(self) -> set[int]:
        """The buckets that are written before the pause, which are the first ones."""
        if not self.graph.pauses:
            return self._memory
        buckets = [node for node in self.graph.calls(ops.bucket) if resharded(node).step.kind == "all_reduce"]
        count = sum(timing_of(node).part != "after" for node in buckets)
        return {address_of(memory) for each in self._buckets for memory in each[:count]}


def _versions(inputs: Sequence[_Watched]) -> list[int]:
    version = torch_private.version
    with torch_private.no_torch_function():
        return [version(tensor) + (held.writes if held else 0) for _, tensor, held in inputs]


def _check_unchanged(start: Start, needed: set[Input] | None) -> None:
    """None stands for all inputs."""
    if (versions := _versions(start.others)) == start.versions:
        return
    for (described, *_), now, before in zip(start.others, versions, start.versions):
        if now != before and (needed is None or described in needed):
            raise PlanError(
                f'backward needs "{described.name}" as forward has read it, but it has been changed in place',
                fix="call backward before the optimizer's step or that change; or run forward again after it",
            )


def _may_share(node: Any) -> bool:
    return (
        is_view(node) or traits(node).aliases or (node.target is ops.reshard and resharded(node).step.kind == "slice")
    )


def _until_pause(task: Task, sent: Any) -> Task:
    """Returns what the task hands over at its pause, or else what it returns."""
    try:
        started = task.send(sent)
        del sent
        while not isinstance(started, Paused):
            started = task.send((yield started))
    except StopIteration as stop:
        return stop.value
    return started


def _taken(values: list[Any]) -> list[Any]:
    taken = values[:]
    values.clear()
    return taken
