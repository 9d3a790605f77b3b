"""What one step leaves for the next, in the tensors that it stores in the user's objects.

Each is one of three things:

- the next value of an input, which the program copies there
- a cache, made from constants alone, which each trace makes again
- lost, which is harmless until a step reads it
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection

import torch
from torch import Tensor, fx

from autopar.errors import TraceError
from autopar.ir.graph import ShardedGraph, same_type
from autopar.ir.text import as_text
from autopar.trace import constants
from autopar.trace.python import Losses, TensorWrite, Watcher
from autopar.trace.tracer import Tracer

_KEEP_IT = "start it as a buffer of its final shape and dtype, or return the tensor and pass it to the next call"


class Carried:
    """Sorts one trace's writes."""

    def __init__(self, tracer: Tracer, watcher: Watcher, source: str) -> None:
        self.graph, self.watcher, self.source = tracer.graph, watcher, source
        self._assigned: dict[TensorWrite, fx.Node] = {}
        self._caches: list[TensorWrite] = []
        self._made_caches: list[TensorWrite] = []
        """Those that are not another name for one of the user's tensors."""
        self._lost: list[TensorWrite] = []
        self.doubtful: list[TensorWrite] = []
        """The lost ones that the next step may read."""
        self.next_values = {node: tracer.alias(tensor).root.value for node, tensor in tracer.stand_ins.items()}
        """What each input holds after the step, for those written in place or replaced by assignment."""
        placeholders = {id(tensor): node for node, tensor in tracer.real.items()}
        for write in watcher.tensor_writes:
            self._sort(write, placeholders.get(id(write.old)), tracer.read(tracer.swap(write.new)), tracer)
        self.next_values = {node: value for node, value in self.next_values.items() if value is not node}
        for write in (write for write in self._assigned if placeholders[id(write.old)] in self.next_values):
            self._check_alone(write)
        self.touched = {id(tensor) for tensor in tracer.real.values()}
        self.changed = {id(tracer.real[node]) for node in self.next_values if node in tracer.real}
        self.losses = self._keep_plain_values(tracer)

    def _sort(self, write: TensorWrite, old: fx.Node | None, value: fx.Node, tracer: Tracer) -> None:
        # An old tensor that the step never touched cannot matter to the next step.
        matters = write.is_buffer or (write.was_read and (old or not isinstance(write.old, Tensor)))
        is_other_name = value in tracer.real and (value is old or not isinstance(write.old, Tensor))
        if matters and old and same_type(old, value):
            self.next_values[old] = self._assigned[write] = value
        elif is_other_name or (constants.is_constant(value) and (matters or write.was_read or write.read_back)):
            self._caches.append(write)
            self._made_caches += [] if is_other_name else [write]
        else:
            self._lost.append(write)
            self.doubtful += [write] if matters else []

    def _keep_plain_values(self, tracer: Tracer) -> Losses:
        """Only beside a cache are they dropped. In a sequence they cannot stay, and are lost."""
        writes, cached = self.watcher.writes, {id(write.place.home) for write in self._caches}
        no_caches = [*self._assigned, *(write for write in self._lost if id(write.place.home) not in cached)]
        for write in no_caches:
            writes.keep_companions(write)
        shifted = [(write.place, key) for write in no_caches for key in writes.shifted_by(write)]
        return Losses(self.watcher.places, tracer.real.values(), self._lost, shifted)

    def _check_alone(self, write: TensorWrite) -> None:
        """An assignment is carried out as a copy into the old tensor, so no other name may go on using that."""
        own = self._assigned[write]
        differing = [each.path for each, value in self._assigned.items() if each.old is write.old and value is not own]
        for other in [*differing, *self.watcher.writes.other_names(write)]:
            raise TraceError(
                f"the step assigns to {write.path}, which is the same tensor as {other}",
                at=self.source,
                why="the program keeps the new value in the old tensor's memory",
                fix="start one of them as a clone()",
            )

    def check(self, trace_again: Callable[[Collection[Tensor]], Carried]) -> None:
        """Raise if the next step would differ for what this one stores. To see that, it is traced with all in place.

        It may not touch a lost tensor, nor have another graph. That admits the features which a hook catches, and
        overwrites in each step. It may read a cache, but not change one: `self.count += 1` is no cache.
        """
        # A step that draws from Python's generator, or advances an iterator, must not run twice for one call.
        can_repeat = self.watcher.volatile is None
        if not (self.doubtful or (self._made_caches and can_repeat)):
            return
        if can_repeat and not any(write.is_buffer for write in self.doubtful):
            with contextlib.suppress(TraceError), self.watcher.writes.redone(but=self._assigned):
                if self._is_repeated_by(trace_again([write.new for write in self.watcher.tensor_writes])):
                    return
        write = [*self.doubtful, *self._made_caches][0]
        held = "a tensor of another shape or dtype" if isinstance(write.old, Tensor) else "no tensor"
        raise TraceError(
            f"the step keeps a tensor in {write.path} for the next step, but that holds {held} now",
            at=self.source,
            fix=f"{_KEEP_IT}; if no later step needs it, clear its container at the start of the loss",
        )

    def _is_repeated_by(self, second: Carried) -> bool:
        lost, caches = ({id(write.new) for write in each} for each in (self.doubtful, self._made_caches))
        if second.doubtful or lost & second.touched or caches & second.changed:
            return False
        if self.watcher.writes.companions & second.watcher.writes.changed:
            return False  # That value does not describe the cache.
        return bool(self._made_caches) or _is_same(self.graph, second.graph)


def needs_lost(path: str, source: str) -> TraceError:
    return TraceError(
        f"the step reads {path}, but the tensor that an earlier step stored there was not kept",
        at=source,
        why="a program keeps only buffers, and tensors that the same step both reads and replaces",
        fix=_KEEP_IT,
    )


def _is_same(first: ShardedGraph, second: ShardedGraph) -> bool:
    return as_text(first) == as_text(second) and all(
        torch.equal(_as_bytes(value), _as_bytes(second.constants[name])) for name, value in first.constants.items()
    )


def _as_bytes(tensor: Tensor) -> Tensor:
    """NaN is not equal to itself."""
    return tensor.flatten().contiguous().view(torch.uint8)
