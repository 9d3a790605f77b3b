"""Finds what one step leaves for the next: the inputs' next values, and tensors that no input has room for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, fx

from autopar.errors import TraceError
from autopar.ir.graph import ShardedGraph, same_type
from autopar.ir.text import as_text
from autopar.trace import constants
from autopar.trace.python import TensorWrite, Watcher
from autopar.trace.tracer import Tracer


class Attempt(NamedTuple):
    """One trace, and the leftovers that `next_values` found."""

    graph: ShardedGraph
    watcher: Watcher
    leftovers: list[TensorWrite]


def next_values(tracer: Tracer, watcher: Watcher) -> tuple[dict[fx.Node, fx.Node], list[TensorWrite]]:
    """What each input holds after the step, for those written in place or replaced by assignment.

    Also returns the leftovers: tensors that the step stored where the next one may read them, in place of no input.
    """
    values = {node: tracer.alias(tensor).root.value for node, tensor in tracer.stand_ins.items()}
    placeholders, leftovers = {id(tensor): node for node, tensor in tracer.real.items()}, []
    for write in watcher.tensor_writes:
        node, value = placeholders.get(id(write.old)), tracer.read(tracer.swap(write.new))
        # An old tensor that the step never touched cannot matter to the next step.
        carried = write.is_buffer or (write.was_read and (node or not isinstance(write.old, Tensor)))
        if carried and node and same_type(node, value):
            values[node] = value
            watcher.keep_companions(write)
        elif carried and not (constants.is_constant(value) or value in tracer.real):
            leftovers.append(write)
    return {node: value for node, value in values.items() if value is not node}, leftovers


def check_leftovers(first: Attempt, trace_again: Callable[[], Attempt]) -> None:
    """Raise unless each step overwrites them before it reads them, as with the features that a forward hook catches.

    To see that, the next step is traced with the leftovers in place. Any use of one then fails, as it is another
    trace's. The graph must be the same, and leave nothing in a new place.
    """
    if not first.leftovers:
        return
    write = next((each for each in first.leftovers if each.is_buffer), first.leftovers[0])
    # A step that changes what it reads, such as a counter, must not run twice for one call.
    if not write.is_buffer and first.watcher.guards().changed() is None:
        with contextlib.suppress(TraceError), first.watcher.left_behind():
            second = trace_again()
            if not second.leftovers and second.watcher.is_steady() and _is_same(first.graph, second.graph):
                return
    held = "a tensor of another shape or dtype" if isinstance(write.old, Tensor) else "no tensor"
    raise TraceError(
        f"the step keeps a tensor in {write.path} for the next step, but that holds {held} now",
        fix="start it as a buffer of its final shape and dtype, or return the tensor and pass it to the next call",
    )


def _is_same(first: ShardedGraph, second: ShardedGraph) -> bool:
    return as_text(first) == as_text(second) and all(
        torch.equal(_as_bytes(value), _as_bytes(second.constants[name])) for name, value in first.constants.items()
    )


def _as_bytes(tensor: Tensor) -> Tensor:
    """NaN is not equal to itself."""
    return tensor.flatten().contiguous().view(torch.uint8)
