"""What one step leaves for the next, in the tensors that it stores in the user's objects.

Each is one of three things:

- the next value of an input, which the program copies there
- a cache, made from constants and fixed buffers, which each trace makes again
- lost, which is harmless until a step reads it
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection

import torch
from torch import Tensor, fx

from autopar.errors import TraceError
from autopar.ir.graph import ShardedGraph, ancestors, same_type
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
        self._unmoved: list[TensorWrite] = []
        """The writes that only give one of the user's tensors a name, often the one that it had."""
        self._lost: list[TensorWrite] = []
        self.doubtful: list[TensorWrite] = []
        """The lost ones that the next step may read."""
        self.next_values = {node: tracer.alias(tensor).root.value for node, tensor in tracer.stand_ins.items()}
        """What each input holds after the step, for those written in place or replaced by assignment."""
        self._placeholders = placeholders = {id(tensor): node for node, tensor in tracer.real.items()}
        replaced = {id(write.old) for write in watcher.tensor_writes}
        self._fixed = {
            node
            for key, node in placeholders.items()
            if self.next_values[node] is node and key not in replaced and not tracer.stand_ins[node].requires_grad
        }
        """The inputs that are the same in the next step, such as a rotary embedding's frequencies."""
        for write in watcher.tensor_writes:
            self._sort(write, placeholders.get(id(write.old)), tracer.read(tracer.swap(write.new)), tracer)
        self.next_values = {node: value for node, value in self.next_values.items() if value is not node}
        for write in (write for write in self._assigned if write not in self._unmoved):
            self._check_alone(write)
        self.touched = {id(tensor) for tensor in tracer.real.values()}
        self.losses = self._keep_plain_values(tracer)

    def _sort(self, write: TensorWrite, old: fx.Node | None, value: fx.Node, tracer: Tracer) -> None:
        # An old tensor that the step never touched cannot matter to the next step.
        matters = write.is_buffer or (write.was_read and (old or not isinstance(write.old, Tensor)))
        is_same = old is not None and (value is old or tracer.swap(write.new) is tracer.stand_ins[old])
        is_other_name = is_same or (value in tracer.real and not isinstance(write.old, Tensor))
        if matters and old and same_type(old, value):
            self.next_values[old] = self._assigned[write] = value
            self._unmoved += [write] if is_same else []
        elif is_other_name or self._is_cache(write, value, bool(matters)):
            (self._unmoved if is_other_name else self._caches).append(write)
        else:
            self._lost.append(write)
            self.doubtful += [write] if matters else []

    def _is_cache(self, write: TensorWrite, value: fx.Node, matters: bool) -> bool:
        if matters or value.op == "placeholder":
            return constants.is_constant(value)
        return (write.was_read or write.read_back) and constants.is_constant(value, self._fixed)

    def _keep_plain_values(self, tracer: Tracer) -> Losses:
        """Only beside a cache are they dropped. In a sequence they cannot stay, and are lost."""
        writes, cached = self.watcher.writes, {id(write.place.home) for write in self._caches}
        cached |= {id(write.place.home) for write in self._unmoved if write not in self._assigned}
        no_caches = [*self._assigned, *(write for write in self._lost if id(write.place.home) not in cached)]
        for write in no_caches:
            writes.keep_companions(write)
        shifted = [(write.place, key) for write in no_caches for key in writes.shifted_by(write)]
        unmoved = [write.old for write in self._unmoved]
        return Losses(self.watcher.places, tracer.real.values(), self._lost, shifted, unmoved)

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

    def check(self, trace_again: Callable[[Collection[Tensor]], Carried] | None) -> None:
        """Raise if the next step would differ for what this one stores. To see that, it is traced with all in place."""
        if not (self.doubtful or self._caches):
            return
        second = None
        if trace_again and not any(write.is_buffer for write in self.doubtful):
            with contextlib.suppress(TraceError), self.watcher.writes.redone(but=self._assigned):
                second = trace_again([write.new for write in self.watcher.tensor_writes])
        if self.doubtful and not (second and self._ignores_what_is_lost(second)):
            raise self._kept(self.doubtful[0])
        for write in self._caches:
            if self._is_state(write, second):
                raise self._kept(write)

    def _ignores_what_is_lost(self, second: Carried) -> bool:
        """As a step does with the features that a hook catches, and overwrites each time."""
        touches = any(id(write.new) in second.touched for write in self.doubtful)
        grows = any(not write.is_buffer for write in second.doubtful)
        return not (touches or grows) and (bool(self._caches) or _is_same(self.graph, second.graph))

    def _is_state(self, cache: TensorWrite, second: Carried | None) -> bool:
        """Whether this is no cache after all, as `self.count += 1` shows."""
        if second is None:  # Python may read a constant's value, but not an input's. Then only its company tells.
            beside = (value for write, value in self._assigned.items() if write.place.home is cache.place.home)
            return any(map(constants.is_constant, beside))
        grows = any(write.old is cache.new for write in second.doubtful)
        counts = self.watcher.writes.companions & second.watcher.writes.advanced
        return grows or bool(counts) or second.advances(cache.new)

    def advances(self, tensor: Tensor) -> bool:
        """Whether the step makes a tensor's next value from its present one."""
        node = self._placeholders.get(id(tensor))
        return node in self.next_values and node in ancestors([self.next_values[node]])

    def _kept(self, write: TensorWrite) -> TraceError:
        held = "a tensor of another shape or dtype" if isinstance(write.old, Tensor) else "no tensor"
        return TraceError(
            f"the step keeps a tensor in {write.path} for the next step, but that holds {held} now",
            at=self.source,
            fix=f"{_KEEP_IT}; if no later step needs it, clear its container at the start of the loss",
        )


def needs_lost(path: str, source: str) -> TraceError:
    return TraceError(
        f"the step reads {path}, but the tensor that an earlier step stored there was not kept",
        at=source,
        why="a program keeps only buffers, and tensors that the same step both reads and replaces",
        fix=f"{_KEEP_IT}; if you reset it between steps, do so at the start of the loss instead",
    )


def _is_same(first: ShardedGraph, second: ShardedGraph) -> bool:
    return as_text(first) == as_text(second) and all(
        torch.equal(_as_bytes(value), _as_bytes(second.constants[name])) for name, value in first.constants.items()
    )


def _as_bytes(tensor: Tensor) -> Tensor:
    """NaN is not equal to itself."""
    return tensor.flatten().contiguous().view(torch.uint8)
