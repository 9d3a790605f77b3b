"""What a program's calls write outside `params`, for its checkpoints: tensors, and counters in Python."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from autopar.errors import CheckpointError, some
from autopar.runtime.holding import holding_of

LOSS = "loss"


class Kept(Protocol):
    """Where the user's code keeps a number."""

    def get(self) -> Any: ...

    def put(self, value: float) -> None: ...


class OutsideState:
    """A tensor has a key for each function that reads it: "loss:centre" is what the loss calls `centre`.

    Only a trace shows all that a function reads, so a loaded value may have to wait for the first call that does.
    """

    def __init__(self, loss: Callable[..., Any]) -> None:
        self._loss = loss
        self._known: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        self._written = WeakIdKeyDictionary()
        self._waiting: list[tuple[list[str], Tensor]] = []
        self._labels: dict[object, str] = {}
        self._numbers: dict[str, Kept] = {}
        self._waiting_numbers: dict[str, float] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def meet(self, function: Callable[..., Any], read: Mapping[str, Tensor], written: Collection[str]) -> None:
        """Call this before a function runs that reads these tensors, and writes some of them."""
        label = self._label(function)
        tensors = {f"{label}:{name}": tensor for name, tensor in read.items()}
        if self._waiting:
            self._hand_over(tensors)
            left = [key for keys, _ in self._waiting for key in keys if key.startswith(f"{label}:")]
            if left and (new := [name for name in written if read[name] not in self._written]):
                raise CheckpointError(
                    f"the step writes {some(new)}, but the checkpoint that was loaded has {some(left)} instead",
                    fix="the names that these had when it was saved, or make them buffers of the model",
                )
        self._known.update(tensors)
        self._written.update({read[name]: True for name in written})

    def meet_numbers(self, function: Callable[..., Any], numbers: Mapping[str, Kept]) -> bool:
        """Returns whether that has set one of them, so that the trace which found them is out of date."""
        label = self._label(function)
        self._numbers |= {f"{label}:{path}": kept for path, kept in numbers.items()}
        return bool(self._waiting_numbers) and self._set_numbers(self._numbers)

    def saved_numbers(self) -> dict[str, float]:
        now = {key: value for key, kept in self._numbers.items() if type(value := kept.get()) in (int, float)}
        return now | self._waiting_numbers

    def load_numbers(self, values: Mapping[str, float], reached: Mapping[str, Kept]) -> None:
        self._waiting_numbers = dict(values)
        self._set_numbers({f"{LOSS}:{path}": kept for path, kept in reached.items()} | self._numbers)

    def _set_numbers(self, numbers: Mapping[str, Kept]) -> bool:
        found = [key for key in self._waiting_numbers if key in numbers]
        for key in found:
            numbers[key].put(self._waiting_numbers.pop(key))
            self._numbers[key] = numbers[key]
        return bool(found)

    def saved(self) -> Iterator[tuple[list[str], Tensor]]:
        """Each tensor with its keys, in the same order on every rank."""
        waiting = {key for keys, _ in self._waiting for key in keys}
        by_tensor: dict[int, tuple[list[str], Tensor]] = {}
        for key, tensor in sorted(self._known.items()):
            if tensor in self._written and key not in waiting:
                by_tensor.setdefault(id(tensor), ([], tensor))[0].append(key)
        yield from by_tensor.values()
        yield from self._waiting

    def stage(self, values: list[tuple[list[str], Tensor]], reached: Mapping[str, Tensor]) -> Callable[[], None]:
        """Check a checkpoint's values. Returns what puts them in place."""
        tensors = {f"{LOSS}:{name}": tensor for name, tensor in reached.items()} | dict(self._known)
        _matched(values, tensors)

        def commit() -> None:
            self._waiting = values
            self._hand_over(tensors)

        return commit

    def _hand_over(self, tensors: Mapping[str, Tensor]) -> None:
        matched = _matched(self._waiting, tensors)
        for index, tensor in matched.items():
            keys, value = self._waiting[index]
            holding_of(tensor).assign(value)
            self._known.update(dict.fromkeys(keys, tensor))
            self._written[tensor] = True
        self._waiting = [each for index, each in enumerate(self._waiting) if index not in matched]

    def _label(self, function: Callable[..., Any]) -> str:
        """Functions of one name, such as lambdas, are numbered in the order of their first calls."""
        if function is self._loss:
            return LOSS
        code = type(function) if isinstance(function, nn.Module) else getattr(function, "__code__", type(function))
        if code not in self._labels:
            name = getattr(function, "__name__", type(function).__name__)
            earlier = sum(label.partition("#")[0] == name for label in self._labels.values())
            self._labels[code] = f"{name}#{earlier}"
        return self._labels[code]


def _matched(values: list[tuple[list[str], Tensor]], tensors: Mapping[str, Tensor]) -> dict[int, Tensor]:
    found = {}
    for index, (keys, value) in enumerate(values):
        if key := next((key for key in keys if key in tensors), None):
            found[index] = tensor = tensors[key]
            if tensor.shape != value.shape:
                shapes = f"{list(value.shape)} in the checkpoint, but {list(tensor.shape)} here"
                raise CheckpointError(f'"{key.partition(":")[2]}", which the step writes, is {shapes}')
    return found
