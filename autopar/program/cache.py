"""A program's traces: the latest few, without those that would keep alive what the script has left behind.

Whatever comes round again, as a GAN's weights or the tables of several tasks do, is kept from then on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.runtime.runner import Runner

if TYPE_CHECKING:
    from autopar.program.compiled import Compiled

MOST_SIGNATURES = 64
_IDLE_SETS_KEPT = 2
"""So many sets of weights that are no longer trained keep their graphs, though not their gradients' memory."""


class Cache:
    def __init__(self) -> None:
        self.entries: list[Compiled] = []
        """The latest used first."""
        self._retired: list[list[str]] = []
        self._has_returned = WeakIdKeyDictionary()
        """For each function and borrowed tensor whose traces were dropped: whether it has been used since."""

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, new: Compiled) -> bool:
        """Returns whether it may only repeat a trace that was dropped."""
        used, code = _held(new), _code(new.function)
        returned = [each for each in used.values() if self._state(each) is False]
        for each in returned:
            self._has_returned[each] = True
        earlier = (old for old in self.entries if old.key == new.key and _code(old.function) is code)
        left = {key: each for old in earlier for key, each in _held(old).items() if key not in used}
        for each in left.values():
            with contextlib.suppress(TypeError):  # Some callables take no weak reference, and so stay.
                self._has_returned.setdefault(each, False)
        gone = {key for key, each in left.items() if self._state(each) is False}
        if gone or len(self) == MOST_SIGNATURES:
            torch_private.trim_fake_cache()
        is_repeat = bool(returned) or (
            new.traced.trained in self._retired
            and all(old.traced.trained != new.traced.trained for old in self.entries)
        )
        self.entries = [new, *(old for old in self.entries if gone.isdisjoint(_held(old)))][:MOST_SIGNATURES]
        return is_repeat

    def retire_runners(self, compiled: Compiled) -> list[Runner] | None:
        """Drop the runners that train other weights, and return the rest; None if there were none to drop."""
        steps = [each for each in self.entries if each.use == "train" and each.runners]
        others = [each for each in steps if each.traced.trained not in (*self._retired, compiled.traced.trained)]
        if compiled.use != "train" or not others:
            return None
        for each in others:
            self._retired += [] if each.traced.trained in self._retired else [each.traced.trained]
            each.runners.clear()
        active = [compiled.traced.trained, *(each.traced.trained for each in steps if each.runners)]
        idle = [trained for trained in self._retired if trained not in active][:-_IDLE_SETS_KEPT]
        self.entries = [each for each in self.entries if each.traced.trained not in idle]
        return [runner for each in self.entries for runner in each.runners.values()]

    def _state(self, held: object) -> bool | None:
        with contextlib.suppress(TypeError):
            return self._has_returned.get(held)
        return None


def _held(compiled: Compiled) -> dict[int, object]:
    borrowed = (tensor for described, tensor in compiled.traced.tensors.items() if described.role == "borrowed")
    return {id(each): each for each in (compiled.function, *borrowed)}


def _code(function: Callable[..., Any]) -> object:
    """What a function shares with the one that the script makes in its place."""
    return getattr(function, "__code__", type(function))
