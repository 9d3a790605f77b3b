"""Sources whose next value differs whatever the guards see: generators of random numbers, clocks, iterators."""

from __future__ import annotations

import datetime
import io
import os
import pickle
import random
import sys
import time
import types
import uuid
import weakref
from typing import Any

from autopar.trace.python.authors import is_watched
from autopar.trace.python.sealed import is_unreadable
from autopar.trace.python.values import BOUND, is_a, mro, special

_CLOCKS = [
    *(getattr(time, name + unit) for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")),
    *(vars(datetime.datetime)[name] for name in ("now", "utcnow")),
    vars(datetime.date)["today"],
]
_UNREPEATABLE = {id(clock): "the clock" for clock in _CLOCKS} | {id(os.urandom): "entropy", id(uuid.uuid4): "entropy"}


class Volatile:
    """Notices when the traced code takes a value from such a source, which the graph then holds as a constant."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.advanced: str | None = None
        """The first iterator that the step advances, which cannot be put back."""
        self._generators: dict[int, tuple[Any, str, object]] = {}
        self._lines: dict[int, str] = {}
        self.note_generator(random.random.__self__, "Python's random")  # type: ignore[attr-defined]
        self._note_numpy()

    def note_generator(self, value: object, name: str) -> None:
        """Keep the state of `value`, if it is a generator of random numbers."""
        if id(value) not in self._generators and _is_generator(value):
            self._generators[id(value)] = (value, name, _state(value))

    def note_use(self, value: Any, path: str | None, line: str) -> bool:
        """The user's code at `line` loaded this value. It has a `path` if it existed before the trace.

        Returns whether it is such a source.
        """
        self._note_numpy()
        if type(value) in BOUND and id(value) not in _UNREPEATABLE:
            value = value.__self__
        if id(value) in _UNREPEATABLE or is_a(value, random.SystemRandom):
            self.reason = self.reason or f"the step reads {_UNREPEATABLE.get(id(value), 'entropy')} at {line}"
        elif _is_generator(value):
            if path is not None:
                self.note_generator(value, path)
            self._lines.setdefault(id(value), line)
        elif path is not None and _is_hidden_iterator(value):
            self.advanced = self.advanced or f"the step advances the iterator {path} at {line}"
            self.reason = self.reason or self.advanced
        elif path is not None and is_unreadable(value):
            self.reason = self.reason or f"the step uses {path} at {line}, whose state only compiled code can see"
        else:
            return False
        return True

    def drawn(self) -> str | None:
        """The first generator whose state has moved, and where it was used."""
        for key, (generator, name, state) in self._generators.items():
            if _state(generator) != state:
                return f"{name} at {self._lines[key]}" if key in self._lines else name
        return None

    def rewind(self) -> None:
        """Let the generators draw again what the step has drawn."""
        for generator, _, state in self._generators.values():
            _set_state(generator, state)

    def _note_numpy(self) -> None:
        # numpy imports its `random` on first use, which may be during the trace.
        if "numpy.random" in sys.modules:
            self.note_generator(sys.modules["numpy.random"].rand.__self__, "numpy's global generator")


def _is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    classes = (random.Random, numpy.Generator, numpy.RandomState) if numpy else random.Random
    return is_a(value, classes) and not is_a(value, random.SystemRandom)


def _state(generator: Any) -> object:
    if is_a(generator, random.Random):
        return random.Random.getstate(generator)
    is_legacy = is_a(generator, sys.modules["numpy.random"].RandomState)
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def _set_state(generator: Any, state: Any) -> None:
    if is_a(generator, random.Random):
        random.Random.setstate(generator, state)
    elif is_a(generator, sys.modules["numpy.random"].RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.bit_generator.state = pickle.loads(state)


def _is_hidden_iterator(value: Any) -> bool:
    """An iterator whose position is not in attributes that get guards. A file that can be written is a log."""
    advance = special(type(value), "__next__")
    if advance is None or type(value) in weakref.ProxyTypes:
        return False
    if io.IOBase.__base__ in mro(type(value)):
        return not (value.closed or value.writable())
    return not isinstance(advance, types.FunctionType) or not is_watched(advance.__code__.co_filename)
