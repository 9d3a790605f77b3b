"""What a program's calls write outside `params`, for its checkpoints: tensors, and plain values in Python."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from autopar.errors import CheckpointError, some
from autopar.runtime.state.sharded_state import sharded_state

LOSS = "loss"

Name = tuple[Any, ...]
Values = list[tuple[list[Name], Any]]
"""Each with its keys: a function's label, and then its name for the entry."""


class Kept(Protocol):
    """Where the user's code keeps a value."""

    @property
    def identity(self) -> object: ...

    def get(self) -> list[Any]: ...

    def put(self, value: Any) -> None: ...


class OutsideState:
    """A tensor has a key for each function that reads it: "loss:centre" is what the loss calls `centre`.

    Only a trace shows all that a function reads, so a loaded value may have to wait for the first call that does.
    """

    def __init__(self, loss: Callable[..., Any], finder: Callable[[Any], Callable[[Any], Kept | None]]) -> None:
        """`finder` gives what looks up a function's entries by name."""
        self._loss, self._finder = loss, finder
        self._known: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        self._written = WeakIdKeyDictionary()
        self._waiting: list[tuple[list[str], Tensor]] = []
        self._labels: dict[object, str] = {}
        self._entries: dict[Name, Kept] = {}
        self._waiting_values: Values = []
        self._searched: set[str] = set()

    @property
    def waiting(self) -> int:
        """How many loaded tensors no function has read yet."""
        return len(self._waiting)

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

    def meet_entries(self, function: Callable[..., Any], written: Mapping[Name, Kept]) -> bool:
        """Returns whether that has set one of them, so that the trace which found them is out of date."""
        label = self._label(function)
        self._entries |= {(label, *name): kept for name, kept in written.items()}
        return bool(self._waiting_values) and self._set_values(self._entries.get)

    def set_reached(self, function: Callable[..., Any]) -> None:
        """Give the loaded values to what this function can be seen to reach. One may hold the place of another."""
        label = self._label(function)
        while self._waiting_values and label not in self._searched:
            if not self._set_values(functools.partial(_find_own, label, self._finder(function))):
                self._searched.add(label)

    def saved_values(self) -> Values:
        by_entry: dict[object, tuple[list[Name], Any]] = {}
        for key, kept in self._entries.items():
            for value in kept.get():
                by_entry.setdefault(kept.identity, ([], value))[0].append(key)
        return [*by_entry.values(), *self._waiting_values]

    def load_values(self, values: Values) -> None:
        self._waiting_values, self._searched = values, set()
        self._set_values(self._entries.get)
        self.set_reached(self._loss)

    def _set_values(self, find: Callable[[Name], Kept | None]) -> bool:
        waiting, self._waiting_values = self._waiting_values, []
        for keys, value in waiting:
            if kept := next(filter(None, map(find, keys)), None):
                kept.put(value)
                self._entries |= dict.fromkeys(keys, kept)
            else:
                self._waiting_values.append((keys, value))
        return len(self._waiting_values) < len(waiting)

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
            sharded_state(tensor).assign(value)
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


def _find_own(label: str, find: Callable[[Name], Kept | None], key: Name) -> Kept | None:
    return find(key[1:]) if key[0] == label else None


def are_values(values: Any) -> bool:
    """Whether what a checkpoint holds has the form of `Values`."""
    try:
        keys = [key for keys, _ in values for key in keys]
        return all(type(label) is type(path) is str and index >= 0 for label, path, _, index in set(keys))
    except (TypeError, ValueError):
        return False
