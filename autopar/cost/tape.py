"""A rank's program as the cost model sees it: lines that take time, hold memory, and start or await messages."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from autopar.cost.links import Spread
from autopar.ir.records import Origin

KINDS = ("weights", "gradients", "optimizer state", "activations", "buffers")
WEIGHTS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, BUFFERS = range(len(KINDS))

Bytes = Any
"""An int or, when formulas are wanted, a `SymbolicBytes`."""


@dataclass(eq=False, slots=True)
class Block:
    """One allocation, which views share."""

    size: Bytes
    kind: int
    first: int | None
    """The line that allocates it. None: it was there before the tape began."""
    last: int = 0
    stays: bool = False
    """Whether it outlives the tape, or is another tape's to free."""


class TapeValue(NamedTuple):
    block: Block
    tensor: Tensor
    """On the meta device, with the strides that the real one has."""


@dataclass(eq=False)
class Flight:
    """A collective or a message, from its start to its wait."""

    kind: str
    axes: tuple[str, ...]
    size: Bytes
    result: Any = None
    held: list[Block] = field(default_factory=list)
    """What it needs until it is awaited."""
    lingers: list[Block] = field(default_factory=list)
    """What the executor then still refers to, until the next wait."""
    merged: list[tuple[Tensor, Bytes]] | None = None
    """The results, if the wait has to put them together from what arrived."""
    peer: int | None = None
    """The other stage's coordinate, or that of a broadcast's source."""
    spread: Spread | None = None
    """If not all ranks along `axes` take part."""
    occasional: bool = False
    """Whether it is part of the replicas' exchange, which only some steps have."""


class TapeEvent(NamedTuple):
    """What follows the compute of a line: the start of a flight, the wait for one, or a piece of the loop."""

    line: int
    start: Flight | None = None
    wait: Flight | None = None
    call: Tape | None = None


@dataclass(eq=False)
class Tape:
    seconds: list[float] = field(default_factory=list)
    """The compute of each line."""
    origins: list[Origin | None] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    events: list[TapeEvent] = field(default_factory=list)
    occasional_seconds: float = 0.0
    """The part of the compute that is the replicas' exchange."""
    launch_seconds: float = 0.0
    """What the host takes for all lines, if the device runs beside it."""

    @functools.cached_property
    def elapsed(self) -> list[float]:
        """The compute before each line, and after the last. A device that is faster than its host waits for it."""
        busy = sum(self.seconds)
        if not busy:
            return [0.0, *[self.launch_seconds] * len(self.seconds)]
        stretch = max(1.0, self.launch_seconds / busy)
        return [0.0, *itertools.accumulate(each * stretch for each in self.seconds)]

    @functools.cached_property
    def levels(self) -> list[list[Bytes]]:
        """The bytes by kind during each line, and after the last, above those at the start."""
        changes: list[list[tuple[int, Bytes]]] = [[] for _ in range(len(self.seconds) + 1)]
        for block in self.blocks:
            if block.first is not None:
                changes[block.first].append((block.kind, block.size))
            if not block.stays:
                changes[block.last + 1].append((block.kind, -block.size))
        for event in self.events:
            if event.call:
                changes[event.line + 1] += enumerate(event.call.levels[-1])
        level, levels = [0] * len(KINDS), []
        for each in changes:
            level = level.copy() if each else level
            for kind, size in each:
                level[kind] += size
            levels.append(level)
        return levels

    @functools.cached_property
    def peak(self) -> list[Bytes]:
        """The bytes by kind when their sum is largest."""
        within = (added(self.levels[event.line], event.call.peak) for event in self.events if event.call)
        return max(itertools.chain(self.levels, within), key=sum)


def added(first: list[Bytes], second: list[Bytes]) -> list[Bytes]:
    return [a + b for a, b in zip(first, second)]
