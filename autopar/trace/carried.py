"""What one step leaves for the next, in the tensors that it stores in the user's objects.

Each is one of three things:

- the next value of an input, which the program copies there
- a cache, made from constants and fixed buffers, which is computed beside the graph and is an input of later steps
- anything else, which is a further result if it is small or a wrapped module's activation, and else raises when used
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.errors import TraceError
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, same_type
from autopar.ir.records import Input, find, input_of, type_of
from autopar.ir.text import as_text
from autopar.layout.substitution import has_symbols
from autopar.trace import constants
from autopar.trace.python import Changes, TensorWrite, Watcher
from autopar.trace.python.places import Place
from autopar.trace.python.stored import DELIVERED, MAX_ELEMENTS, outline
from autopar.trace.tracer import Tracer

_KEEP_IT = "start it as a buffer of its final shape and dtype, or return the tensor and pass it to the next call"


def differentiable_stores(watcher: Watcher, tracer: Tracer) -> list[Tensor]:
    """What forward has stored that the user may go on from, such as an auxiliary loss or a hook's features."""
    stored = [(each, tracer.read(each)) for each in watcher.stored_tensors() if each.grad_fn is not None]
    with torch_private.no_modes():
        return [each for each, value in stored if _is_handed_over(value, tracer.graph)]


def is_small(value: fx.Node) -> bool:
    return bool(type_of(value).numel() <= MAX_ELEMENTS)


def _is_handed_over(value: fx.Node, graph: ShardedGraph) -> bool:
    """A wrapped module's activations cost no message until they are used. A normalized weight would undo ZeRO."""
    inputs = (find(node, Input) for node in ancestors([value])) if graph.own_batch else ()
    return any(each is not None and each.role in ("batch", "incoming") for each in inputs) or is_small(value)


class Stores:
    """Does to the user's objects, after a run, what the traced code did."""

    def __init__(
        self, changes: Changes, small: dict[int, str], caches: dict[int, tuple[constants.Recipe, bool]]
    ) -> None:
        self.changes, self.count = changes, len(small)
        """So many of the graph's results, the last ones, are stored tensors."""
        self._small, self._caches = small, caches
        self._made: dict[int, Tensor] = {}

    def make(self, results: Sequence[Tensor], whole: Callable[[Tensor], Tensor], numbers: Mapping[int, Any]) -> None:
        """`whole` gives the value of one of the user's tensors, and `numbers` that of a symbolic one, by its id."""
        tensors = dict(zip(self._small, results[len(results) - self.count :]))
        for key, kind in self._small.items():
            DELIVERED[tensors[key]] = kind
        for key, (recipe, is_buffer) in self._caches.items():
            with torch.inference_mode(False), torch.no_grad():
                value = recipe(whole)
                # In the same tensor as the last time, for which later steps have been compiled.
                is_new = is_buffer or key not in self._made
                tensors[key] = self._made[key] = value.clone() if is_new else self._made[key].copy_(value)
            DELIVERED[tensors[key]] = "cache"
        self.changes.make({**tensors, **numbers} if numbers else tensors)


class CarriedTensors:
    """Sorts one trace's writes."""

    def __init__(self, tracer: Tracer, watcher: Watcher, source: str) -> None:
        self.graph, self.watcher, self.source = tracer.graph, watcher, source
        self._real = tracer.real
        self._assigned: dict[TensorWrite, fx.Node] = {}
        self._own: dict[int, Tensor] = {}
        """By the id of a stored tensor: the user's tensor that it is, or that takes its value."""
        self._caches: dict[TensorWrite, fx.Node] = {}
        self._others: dict[TensorWrite, fx.Node] = {}
        self.doubtful: list[TensorWrite] = []
        """Those of the others that the next step may read."""
        self.next_values = {node: tracer.alias(tensor).root.value for node, tensor in tracer.stand_ins.items()}
        """What each input holds after the step, for those written in place or replaced by assignment."""
        placeholders = {id(tensor): node for node, tensor in tracer.real.items()}
        self._users = {id(tracer.stand_ins[node]): tensor for node, tensor in tracer.real.items()}
        replaced = {id(write.old) for write in watcher.tensor_writes if not self._is_unmoved(write)}
        self._fixed = {
            node: tracer.real[node]
            for key, node in placeholders.items()
            if self.next_values[node] is node and key not in replaced and not tracer.stand_ins[node].requires_grad
        }
        """The inputs that are the same in the next step, such as a rotary embedding's frequencies."""
        for write in watcher.tensor_writes:
            self._sort(write, placeholders.get(id(write.old)), tracer.read(tracer.swap(write.new)), tracer)
        self.next_values = {node: value for node, value in self.next_values.items() if value is not node}
        for write in (write for write in self._assigned if not self._is_unmoved(write)):
            self._check_alone(write)
        self.touched = {id(tensor) for tensor in tracer.real.values()}
        is_one_run = self.graph.strategy.sync is None and not (
            self.graph.strategy.independent_microbatches and self.graph.microbatches > 1
        )
        self.small = {
            id(write.new): value
            for write, value in self._others.items()
            if is_one_run and _is_handed_over(value, self.graph) and watcher.writes.may_store(write.place)
        }
        """The values that the graph has to return."""
        tracer.stored_at = {id(write.new): write.path for write in watcher.tensor_writes}

    @property
    def caches_are_fixed(self) -> bool:
        """Whether no cache is made from a symbolic size."""
        return not any(has_symbols(node.args) for node in ancestors(self._caches.values()))

    @property
    def cached(self) -> list[Place]:
        return [write.place for write in self._caches]

    def stores(self) -> Stores:
        """Takes back the step's plain changes."""
        varying = {id(write.new) for write in (*self._caches, *self._others)}
        for write in self._others:
            self._accept_next(write)
        caches = {
            id(write.new): (constants.recipe(value, self.graph, self._fixed), write.is_buffer)
            for write, value in self._caches.items()
        }
        attached = {id(write.new) for write in self._others if write.new.requires_grad}
        small = {key: "attached" if key in attached else "plain" for key in self.small}
        return Stores(Changes(self.watcher, self._own, varying, self.graph.microbatches), small, caches)

    def refuse_history(self, stand_ins: Mapping[fx.Node, Tensor]) -> None:
        """Where the user starts backward, their loss may use any state, and state has only its values."""
        paths = [write.path for write in self._assigned if write.new.requires_grad and not self._is_unmoved(write)]
        paths += [input_of(node).name for node in self._real if stand_ins[node].grad_fn is not None]
        if paths:
            raise TraceError(
                f"the step keeps a tensor in {paths[0]} for its next call, which would lose its history",
                at=self.source,
                why="on one device, backward could go on from it",
                fix="store it with detach(); or return it, if the loss needs it",
            )

    def refuse_attached(self, tensors: Collection[Tensor]) -> None:
        """On one device, backward would go on into the call that stored them."""
        for tensor in (tensor for tensor in tensors if DELIVERED.get(tensor) == "attached"):
            raise TraceError(
                f"the step reads {self.watcher.name_of(tensor) or 'a tensor'}, whose history was not kept",
                at=self.source,
                why="an earlier call stored it, and on one device backward would go on into that call",
                fix="store it with detach(), or compute it again; if it is left over, reset it first",
            )

    def _is_unmoved(self, write: TensorWrite) -> bool:
        return self._users.get(id(write.new), write.new) is write.old

    def _sort(self, write: TensorWrite, old: fx.Node | None, value: fx.Node, tracer: Tracer) -> None:
        # An old tensor that the step never touched cannot matter to the next step.
        matters = write.is_buffer or (write.was_read and (old or not isinstance(write.old, Tensor)))
        own = tracer.real.get(value, self._users.get(id(tracer.swap(write.new))))
        if matters and old and same_type(old, value):
            self.next_values[old] = self._assigned[write] = value
            self._own[id(write.new)] = tracer.real[old]
        elif own is not None and tracer.swap(write.new) is tracer.swap(own):
            self._own.setdefault(id(write.new), own)
        elif (matters or self.watcher.writes.is_gated(write)) and constants.is_constant(value, self._fixed):
            self._caches[write] = value
        else:
            self._others[write] = value
            self.doubtful += [write] if matters else []

    def _accept_next(self, write: TensorWrite) -> None:
        """The trace also holds once the entry has this step's tensors, which the next overwrites unread."""
        place, key = write.place, write.key
        if write not in self.doubtful:
            place.rewritten.setdefault(key, outline(place.before.get(key), lambda each: id(each) not in self.touched))
        elif isinstance(self.watcher.writes.changed[place][0][key], Tensor):
            place.rewritten[key] = Tensor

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

    def check(self, trace_again: Callable[[Collection[Tensor]], CarriedTensors] | None) -> None:
        """Raise if the next step would differ for what this one stores. To see that, it is traced with all in place."""
        if not self.doubtful:
            return
        second = None
        if trace_again and not any(write.is_buffer for write in self.doubtful):
            with contextlib.suppress(TraceError), self.watcher.writes.redone(but=[*self._assigned, *self._caches]):
                second = trace_again([write.new for write in self.watcher.tensor_writes])
        if not (second and self._ignores_what_is_stored(second)):
            raise self._kept(self.doubtful[0])

    def _ignores_what_is_stored(self, second: CarriedTensors) -> bool:
        """As a step does with the features that a hook catches, and overwrites each time."""
        touches = any(id(write.new) in second.touched for write in self.doubtful)
        grows = any(not write.is_buffer for write in second.doubtful)
        return not (touches or grows) and _is_same(self.graph, second.graph)

    def _kept(self, write: TensorWrite) -> TraceError:
        held = "a tensor of another shape or dtype" if isinstance(write.old, Tensor) else "no tensor"
        return TraceError(
            f"the step keeps a tensor in {write.path} for the next step, but that holds {held} now",
            at=self.source,
            fix=f"{_KEEP_IT}; if no later step needs it, clear its container at the start of the loss",
        )


def _is_same(first: ShardedGraph, second: ShardedGraph) -> bool:
    return as_text(first) == as_text(second) and all(
        torch.equal(_as_bytes(value), _as_bytes(second.constants[name])) for name, value in first.constants.items()
    )


def _as_bytes(tensor: Tensor) -> Tensor:
    """NaN is not equal to itself."""
    return tensor.flatten().contiguous().view(torch.uint8)
