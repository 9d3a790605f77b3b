"""A trace with its plans, and what decides whether it serves another call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.instances import instance
from autopar.layout.sizes import Values
from autopar.layout.substitution import Substitution
from autopar.passes.driver import CompiledStep
from autopar.planner.recompute import Unit
from autopar.program.fit import MemoryFit
from autopar.runtime.runner import Runner
from autopar.runtime.state.sharded_state import ShardedState, sharded_state
from autopar.trace.batch import Batch, Template
from autopar.trace.params import is_claimed
from autopar.trace.prologue import Difference
from autopar.trace.traced import Traced, Use

_PROPERTIES = ("requires_grad", "dtype", "shape", "hooks")
_MOST_SIZES = 256
"""Of one trace with symbols: so many are remembered. Another costs only the check of the guards."""


class Key(NamedTuple):
    """What a trace depends on that is known before it is made."""

    use: Use
    is_whole_batch: bool
    evaluates_with_grad: bool
    awaits_backward: bool
    autocast: torch.dtype | bool
    default_dtype: torch.dtype
    signature: tuple[tuple[tuple[Any, ...], Hashable], ...]
    firsts: tuple[int, ...]
    """Which tensors of the batch are one object."""

    @property
    def family(self) -> Key:
        """Equal for calls that differ only in the sizes of their tensors."""
        return self._replace(signature=tuple((path, _without_sizes(described)) for path, described in self.signature))


def _without_sizes(described: Any) -> Hashable:
    is_tensor = isinstance(described, tuple) and isinstance(described[0], torch.dtype)
    return (described[0], len(described[1]), *described[2:]) if is_tensor else described


@dataclass(eq=False)
class Compiled:
    """One signature's trace, and its plans by the ids of the parameters that they update (None: they update none)."""

    function: Callable[..., Any]
    use: Use
    key: Key
    traced: Traced
    properties: list[tuple[object, ...]]
    keeps_alive: list[object]
    """The arguments that `key` knows by their id."""
    plans: dict[Hashable, CompiledStep] = field(default_factory=dict)
    runners: dict[Hashable, Runner] = field(default_factory=dict)
    recomputed: Sequence[Unit] = ()
    """The layers that the planner has recomputed."""
    fit: MemoryFit | None = None
    """If the trace has symbols, and the planner has had a limit to keep."""
    template: Template | None = None
    """If the trace has symbols. It then serves calls only through `sized`, and its `key` is a family."""
    by_sizes: dict[tuple[Key, Values], Compiled] = field(default_factory=dict)
    general: Compiled | None = None
    """If this is a trace with symbols at one call's sizes: that trace, whose runners it shares."""
    values: Values = ()
    to_run: dict[Hashable, CompiledStep] = field(default_factory=dict)
    """The plans of `general` that hold for those values, and else its own `plans`."""
    inspected_at: Key | None = None
    """If the job's other processes may lack this trace, as only inspecting has asked for it: the key of that call."""

    @functools.cached_property
    def substitution(self) -> Substitution:
        return Substitution.at(self.values)

    @functools.cached_property
    def numbers(self) -> dict[int, Any]:
        """This call's value for each symbolic number that the step returns or stores, by its id."""
        return {key: self.substitution(size) for key, (_, size) in self.traced.numbers.items()}

    @property
    def graph(self) -> ShardedGraph:
        """The traced graph, with no symbols."""
        return self.traced.graph if self.traced.graph.sizes is None else instance(self.traced.graph, self.values)

    def reading(self, key: Key, batch: Batch) -> Compiled | Difference:
        """This trace for a batch of its family, if its prologue finds what Python read. The batch gets what it derives.

        The prologue comes last, since only ranks that would read the same may start to gather it.
        """
        values = self.template.values_of(batch) if self.template else ()
        if values is None:
            return Difference("the sizes of the batch changed")
        if change := self._changed(batch):
            return Difference(change)
        if isinstance(found := self.traced.prologue.run(batch, values), Difference):
            return found
        compiled = self.sized(key, batch, found.values) if self.template else self
        if isinstance(compiled, str):
            return Difference(compiled)
        batch.derived = found.derived
        return Difference(change) if (change := compiled._other_strides(batch)) else compiled

    def sized(self, key: Key, batch: Batch, read: Values = ()) -> Compiled | str:
        """This trace for a batch of its family, or else why it does not hold for those sizes.

        `read` has the values of all symbols, if it has a prologue.
        """
        if (key, read) not in self.by_sizes:
            assert self.template is not None
            sizes, use = self.template.sizes, self.traced.memory_use
            values = read or self.template.values_of(batch)
            if values is None or self.template.is_spent or (use == "strides" and not batch.is_fresh()):
                return "the sizes of the batch changed"
            if (broken := sizes.guards.broken_by(values)) is not None:
                return f"the sizes of the batch no longer meet {sizes.in_words(broken)}"
            if self.fit and not self.fit.holds(values):
                return "the plan would pass the memory limit at these sizes"
            self.add_sizes(key, batch, values)
        self.by_sizes[key, read] = self.by_sizes.pop((key, read))
        return self.by_sizes[key, read]

    def add_sizes(self, key: Key, batch: Batch, values: Values) -> Compiled:
        traced = self.traced
        if traced.memory_use == "strides":
            traced = replace(traced, memory_orders=batch.memory_orders("strides"))
        own: Any = {"plans": {}, "to_run": {}, "by_sizes": {}, "template": None}
        made = replace(self, key=key, traced=traced, general=self, values=values, **own)
        self.by_sizes[key, values if traced.prologue else ()] = made
        if len(self.by_sizes) > _MOST_SIZES:
            for plan in self.by_sizes.pop(next(iter(self.by_sizes))).plans.values():
                self.runners.pop(plan, None)
        return made

    @functools.cached_property
    def borrowed(self) -> list[ShardedState]:
        return [
            sharded_state(tensor) for described, tensor in self.traced.tensors.items() if described.role == "borrowed"
        ]

    def stale(self, batch: Batch) -> str | None:
        """Unless it has a prologue: then `reading` has checked all this."""
        return None if self.traced.prologue else self._other_strides(batch) or self._changed(batch)

    def _other_strides(self, batch: Batch) -> str | None:
        is_same = self.traced.memory_orders == batch.memory_orders(self.traced.memory_use)
        return None if is_same else "the strides of the batch changed"

    def _changed(self, batch: Batch) -> str | None:
        if self.traced.changes.are_spent:
            return self.traced.changes.reason
        for described in self.traced.receivers:
            if described.role == "borrowed" and is_claimed(self.traced.tensors[described]):
                return f'another program has taken "{described.name}"'
        if (now := properties_of(self.traced)) != self.properties:
            for described, old, new in zip(self.traced.tensors, self.properties, now):
                for what, before, after in zip(_PROPERTIES, old, new):
                    if before != after:
                        return f'the {what} of "{described.name}" changed'
        return self.traced.hidden.changed(batch.tree) or self.traced.guards.changed()


def properties_of(traced: Traced) -> list[tuple[object, ...]]:
    """What the trace depends on in each of the user's tensors, which can change while it stays the same object."""
    with torch_private.no_torch_function():
        return [(t.requires_grad, t.dtype, t.shape, torch_private.gradient_hooks(t)) for t in traced.tensors.values()]
