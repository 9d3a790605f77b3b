"""The prologue: the ops behind the values that a step's Python read. It runs before each call, and says if they hold.

It runs on whole tensors, and on the host wherever its operands are there, so that it need not wait for a GPU. A result
whose shape depends on values, such as that of `nonzero`, is computed here alone, and the graph takes it as an input.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from autopar.errors import AutoparError
from autopar.layout.sizes import Size, Values, example
from autopar.rank.reading import could_be_symbol, is_same_number, numbers_in
from autopar.trace.batch import Batch, Readable, ReadSite

_HOST = torch.device("cpu")


class AwaitsStartup(BaseException):
    """A value is asked for that has not been loaded. The step's own `except Exception` must not catch this."""


@dataclass(frozen=True)
class Slot:
    """The result of an earlier step."""

    number: int


class Fetching(NamedTuple):
    source: Readable


class Constant(NamedTuple):
    tensor: Tensor


class Computing(NamedTuple):
    op: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


Step = Fetching | Constant | Computing


class Expected(NamedTuple):
    """What Python saw of a step's result."""

    line: str
    numbers: list[Any]
    """A `Size` is a new symbol, which takes the call's number."""
    sites: list[ReadSite]
    """Of those numbers, unless there are too many to become symbols."""


class Found(NamedTuple):
    values: Values
    """Of the batch's symbols, and then of those that come from data."""
    derived: list[Tensor]


class Difference(NamedTuple):
    """Why a trace does not hold for a call."""

    words: str
    numbers: Mapping[ReadSite, Any] = {}
    """Those that differ, as the call has them."""


@dataclass
class Prologue:
    steps: dict[Slot, Step] = field(default_factory=dict)
    expected: dict[Slot, Expected] = field(default_factory=dict)
    derived: list[Slot] = field(default_factory=list)
    """The results that are inputs of the graph."""
    guards: dict[int, list[tuple[Callable[[Values], bool], str]]] = field(default_factory=dict)
    """By how many symbols must be known for them: those of the trace, without which later steps may make no sense."""
    numbers: dict[ReadSite, Any] = field(default_factory=dict)
    """Those that the traced call read, and that a later trace may make symbols."""
    constants: dict[ReadSite, Any] = field(default_factory=dict)
    """As those, but they follow from constants, unless a size that varies later is one."""
    failure: str | None = None
    """If a read raised and the step went on: that trace serves no other call."""

    def __bool__(self) -> bool:
        return bool(self.expected or self.failure)

    @property
    def first_line(self) -> str:
        return next((each.line for each in self.expected.values()), "")

    def run(self, batch: Batch, values: Values) -> Found | Difference:
        if self.failure:
            return Difference(self.failure)
        try:
            with outside_autograd():
                return self._run(batch, values)
        except AutoparError:
            raise
        except Exception as error:  # If the batch is at fault, the next trace says so, at the user's line.
            return Difference(f"what Python reads from {self.first_line} on failed with {type(error).__name__}")

    def _run(self, batch: Batch, values: Values) -> Found | Difference:
        results: dict[Slot, Any] = {}
        for count in range(len(values) + 1):
            if broken := self._broken(values[:count]):
                return broken
        for slot, step in self.steps.items():
            results[slot] = evaluate(step, results, batch, values)
            if (expected := self.expected.get(slot)) is None:
                continue
            numbers = numbers_in(results[slot])
            if difference := _compare(expected, numbers):
                return difference
            for wanted, number in zip(expected.numbers, numbers):
                if isinstance(wanted, Size) and (broken := self._broken(values := (*values, number))):
                    return broken
        return Found(values, [results[slot] for slot in self.derived])

    def _broken(self, values: Values) -> Difference | None:
        return next((Difference(words) for holds, words in self.guards.get(len(values), ()) if not holds(values)), None)


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    """The graph has autocast's casts already."""
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        with torch.inference_mode(False), torch.no_grad():
            yield


def evaluate(step: Step, results: Mapping[Slot, Any], batch: Batch, values: Values) -> Any:
    if isinstance(step, Fetching):
        return batch.whole(step.source)
    if isinstance(step, Constant):
        return step.tensor
    devices = []

    def resolved(item: Any) -> Any:
        item = results[item] if isinstance(item, Slot) else item.at(values) if isinstance(item, Size) else item
        if isinstance(item, Tensor) and not item.is_cpu:
            devices.append(item.device)
        return _HOST if isinstance(item, torch.device) else item

    def moved(item: Any) -> Any:
        return item.to(devices[0]) if isinstance(item, Tensor) else devices[0] if item is _HOST else item

    given: Any = map_aggregate((step.args, step.kwargs), resolved)
    args, kwargs = map_aggregate(given, moved) if devices else given
    return step.op(*args, **kwargs)


def _compare(expected: Expected, numbers: list[Any]) -> Difference | None:
    if len(numbers) != len(expected.numbers):
        return Difference(f"Python reads another number of values at {expected.line}")
    differing = [at for at, pair in enumerate(zip(expected.numbers, numbers)) if not _holds(*pair)]
    if not differing:
        return None
    old, new = example(expected.numbers[differing[0]]), numbers[differing[0]]
    words = f"the value that Python reads at {expected.line} changed from {old} to {new}"
    return Difference(words, {expected.sites[at]: numbers[at] for at in differing if expected.sites})


def _holds(wanted: Any, number: Any) -> bool:
    return could_be_symbol(number) if isinstance(wanted, Size) else is_same_number(wanted, number)
