"""What a trace is asked for, and what it gives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.records import Input
from autopar.ir.state import State
from autopar.ir.strategy import Strategy
from autopar.torch_private.autocast import casting_as_cuda
from autopar.trace.batch import MemoryUse
from autopar.trace.carried import Stores
from autopar.trace.counters import Entry, Name
from autopar.trace.hidden import HiddenReads
from autopar.trace.marks import Mark
from autopar.trace.prologue import Prologue
from autopar.trace.python import Changes, Guards
from autopar.tree import Tree

Use = Literal["train", "evaluate", "function"]
"""The loss with its backward, the loss alone, or another function, which records gradients only if it takes one."""


@dataclass(frozen=True)
class Options:
    """How a program traces."""

    device: torch.device
    strategy: Strategy = field(default_factory=Strategy)
    precision: torch.dtype | None = None
    planned_device: torch.device | None = None
    """Where the step is meant to run. If this machine lacks that device, the CPU stands in for it."""
    own_batch: bool = False
    """Whether each data rank gives a batch of its own."""

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.precision is not None:
                # With its cache, a weight's uses would share one cast, and their gradients be added in low precision.
                stack.enter_context(torch.autocast(self.device.type, self.precision, cache_enabled=False))
                if (self.device.type, (self.planned_device or self.device).type) == ("cpu", "cuda"):
                    stack.enter_context(casting_as_cuda())
            yield


@dataclass
class Traced:
    """One signature's graph, and what ties it to the user's Python."""

    graph: ShardedGraph
    states: list[State]
    tensors: dict[Input, Tensor]
    """The user's tensor behind each placeholder of state, owned or borrowed."""
    batch: list[Input]
    names: dict[fx.Node, Sequence[str]]
    """All that each placeholder answers to."""
    marks: list[tuple[fx.Node, Mark]]
    result: Tree
    trained: list[str]
    written: list[Input]
    """The batch and borrowed tensors that the step changes, in the order of the graph's output."""
    entries: dict[Name, Entry]
    """Where it leaves plain values in Python."""
    receivers: list[Input]
    """The batch and borrowed tensors that get a gradient. Those follow the function's own results."""
    rebased: dict[int, int]
    """For each tensor of the batch to which an op in place gives a history: its position among the graph's results."""
    late_stores: list[int]
    """The positions among the graph's results of what a hook stores in a backward that the user starts."""
    late_writes: list[Input]
    """The inputs that such a hook changes."""
    sparse: list[str]
    """The trained weights whose gradient is sparse on one device."""
    guards: Guards
    hidden: HiddenReads
    changes: Changes
    stores: Stores
    memory_use: MemoryUse | None
    memory_orders: list[tuple[object, ...]]
    """What of the batch's strides the graph holds for."""
    options: Options
    roots: list[object]
    """What the function may read, beyond what it can reach itself."""
    numbers: dict[int, tuple[object, Any]]
    """By id: each symbolic number that the step returns or stores, and its `Size`."""
    prologue: Prologue
    derived: list[Input]
    """The inputs that the prologue computes. They follow those of the batch."""
    reads_each_part: bool
    """Whether Python reads what differs between independent microbatches."""
    is_linear: bool
    """Whether backward is known to scale with its incoming gradient, as torch's own formulas do."""
