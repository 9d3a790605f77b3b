"""Watch the Python lines that run while the step is traced."""

from __future__ import annotations

import builtins
import concurrent.futures
import contextlib
import io
import os
import queue
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from autopar import torch_private
from autopar.layout.sizes import TooSpecific
from autopar.trace.python.accesses import accesses_by_line
from autopar.trace.python.authors import Author, is_watched, origin_of_file
from autopar.trace.python.guards import Guards
from autopar.trace.python.places import Place
from autopar.trace.python.probes import Probe, flag_probes
from autopar.trace.python.reach import Reach, cached, is_users_cache
from autopar.trace.python.reads import Reads
from autopar.trace.python.trails import Entry
from autopar.trace.python.volatile import Volatile
from autopar.trace.python.writes import TensorWrite, Writes, stored_so_far

TraceFunction = Callable[[FrameType, str, Any], Any]

_VARIABLE, _ENVIRONMENT = (getattr(type(os.environ), name).__code__ for name in ("__getitem__", "__iter__"))
_SET_VARIABLE = type(os.environ).__setitem__.__code__
_LOOKS = [os.path.exists, os.path.isfile, os.path.isdir, Path.exists, Path.is_file, Path.is_dir]
_LOOKING = {look.__code__ for look in _LOOKS if hasattr(look, "__code__")}
_WAITS = [threading.Thread.join, concurrent.futures.Future.result, queue.Queue.get]
_OUTSIDE = {
    id(code) for code in (_VARIABLE, _SET_VARIABLE, _ENVIRONMENT, *_LOOKING, *(wait.__code__ for wait in _WAITS))
}
"""The standard library's functions that fetch a value from where no line of the step can be followed."""
_FORWARDING = ("os", "collections.abc", "_collections_abc", "concurrent.futures._base")
_OPEN = io.open
_SYMBOL_WORDS = ("SymInt", "SymFloat", "symbolic size")


class Watcher:
    """A context manager around one traced call of `fn`, forward and backward.

    `roots` are further objects that the call may read. On exit, every tensor for which `is_traced` holds is taken
    out of the user's objects and listed in `tensor_writes`.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        roots: Sequence[object] = (),
        *,
        is_traced: Callable[[torch.Tensor], bool] = lambda tensor: False,
    ) -> None:
        self.tensor_writes: list[TensorWrite] = []
        self.drew_random: str | None = None
        self._caught: str | None = None
        self._fn, self._roots, self._is_traced = fn, roots, is_traced
        self._pause = _Pause()
        self._importing = False

    def __enter__(self) -> Watcher:
        hooks = torch_private.global_module_hooks()
        self._reach, self._volatile = Reach(self._fn, [*self._roots, *hooks.values()]), Volatile()
        self._reads = Reads(self._reach, self._volatile)
        for node in self._reach.nodes.values():
            self._volatile.note_generator(node.value, node.path)
        for tensor in self._reach.tensors().values():
            self._reach.tensor_attributes(tensor)
        for name, table in hooks.items():
            self._reach.find(table)
            self._reach.places[id(table)].path = f"torch's {name}"
        for value in (self._fn, *self._roots, *hooks.values()):
            self._reads.trails.escape(value)
        self._patches = contextlib.ExitStack()
        for home in (builtins, io):
            self._patches.enter_context(torch_private.overridden(home, "open", self._open))
        # A debugger or coverage tool goes on getting its events.
        self._outer: Any = sys.gettrace()
        self._tracer: TraceFunction = self._on_call if self._outer is None else self._on_call_chained
        self._pause.start(self._tracer, self._outer)
        sys.settrace(self._tracer)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if sys.gettrace() is self._tracer:
            sys.settrace(self._outer)
        else:
            self._volatile.reason = "a debugger took over while the step was traced"
        self._pause.start(None, None)
        self._patches.close()
        try:
            self._reads.finish()
        finally:
            self.writes = Writes(self._reach, self._is_traced, failed=error_type is not None)
        self.tensor_writes = self.writes.tensors
        self.drew_random = self._volatile.drawn()
        for node in (node for node in self._reads.trails.escaped.values() if is_users_cache(node.value)):
            self._reads.trails.probes.add_cache(cached(node.value)[0], node.path)

    def paused(self) -> _Pause:
        """A cheap, re-entrant context manager for code that reads none of the user's state."""
        return self._pause

    @property
    def modules(self) -> list[tuple[str, nn.Module]]:
        return self._reach.modules

    def stored_tensors(self) -> list[torch.Tensor]:
        """While the call runs: the traced tensors that it has stored so far."""
        return stored_so_far(self._reach, self._is_traced)

    def has_changed(self, place: Place, key: object) -> bool:
        """Whether a change during the trace is the step's, and not another thread's."""
        return threading.active_count() == 1 or self._reads.has_changed(place, key)

    def may_have_stored(self, place: Place) -> list[object]:
        return self._reads.may_have_stored(place)

    @property
    def tensor_names(self) -> set[object]:
        """The Python attributes that the step may have asked any tensor for. A `ComputedKey` stands for all."""
        loose = (steps[0].key for steps, _, _ in self._reads.trails.loose)
        return {*self._reads.trails.tensor_names, *loose}

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._reach.name_of(tensor)

    @property
    def places(self) -> Collection[Place]:
        return self._reach.places.values()

    @property
    def volatile(self) -> str | None:
        """Why the trace holds for no other call, if it took a value that cannot be had again."""
        return f"the step draws from {self.drew_random}" if self.drew_random else self._volatile.reason

    def rewind(self) -> str | None:
        """Put back what the step drew from Python's generators. Returns what else it did that cannot be undone."""
        if not hasattr(self, "writes"):  # The step has not begun.
            return None
        self._volatile.rewind()
        array = self._reads.trails.probes.changed_array()
        return self._volatile.advanced or (array and f"the step changes the array {array}")

    @property
    def noticed_symbol(self) -> str | None:
        """How the step could tell a symbolic number from a plain one, and so may have gone another way."""
        return self._caught or self._reads.type_of_symbol

    @property
    def probes(self) -> list[Probe]:
        return [*self._reads.trails.probes.found.values()]

    def guards(self, probes: Sequence[Probe] = ()) -> Guards:
        return Guards(self.places, [*probes, *self.probes, *flag_probes()], always=self.volatile)

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "r" in mode and not (isinstance(file, int) or self._importing or self._pause.depth):
            with self._pause:
                self._reads.trails.probes.add_file(os.fsdecode(file))
        return _OPEN(file, mode, *args, **kwargs)

    def _on_outside(self, frame: FrameType) -> None:
        caller = frame.f_back
        while caller and caller.f_globals.get("__name__") in _FORWARDING:
            caller = caller.f_back
        if caller is None or origin_of_file(caller.f_code.co_filename) is Author.CORE:
            return
        if frame.f_code is _ENVIRONMENT:
            self._reads.trails.probes.add_environment()
        elif frame.f_code in _LOOKING:
            if isinstance(path := frame.f_locals[frame.f_code.co_varnames[0]], str | Path):
                self._reads.trails.probes.add_existence(str(path))
        elif frame.f_code not in (_VARIABLE, _SET_VARIABLE):
            line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self._volatile.reason = self._volatile.reason or f"the step waits for another thread at {line}"
        elif type(name := frame.f_locals["key"]) is str:
            self._reads.trails.probes.add_variable(name)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        code = frame.f_code
        if self._importing or self._pause.depth:
            return None
        if code.co_name == "__hash__" and frame.f_back and frame.f_back.f_code is nn.Module.named_modules.__code__:
            return None  # It only asks whether it has met a module. A torchmetrics metric hashes all of its state.
        if is_watched(code.co_filename):
            self._reads.run_code(code)
            return self._line_tracer(frame)
        if id(code) in _OUTSIDE:
            self._on_outside(frame)
        if code.co_name == "_find_and_load":
            self._importing = True  # A lazy import runs a great deal of code that is not the step's.
            return self._on_import
        return None

    def _on_import(self, frame: FrameType, event: str, argument: object) -> TraceFunction:
        self._importing = event != "return"
        return self._on_import

    def _line_tracer(self, frame: FrameType) -> TraceFunction:
        lines, run_line = accesses_by_line(frame.f_code), self._reads.run_line
        stores: list[Entry] = []

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            # A line's stores count once it has finished: what it calls still sees the old values.
            nonlocal stores
            if event == "exception" and _is_about_a_symbol(argument[1]):
                self._caught = f"the step catches an error about a symbolic size in {frame.f_code.co_qualname}"
            for place, key in stores if event != "exception" else ():
                place.stored.add(key)
                place.assigned.add(key)
            accesses = lines.get(frame.f_lineno) if event == "line" else None
            stores = run_line(frame, accesses) if accesses else []

        return on_event

    def _on_call_chained(self, frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        theirs = self._outer(frame, event, argument)
        if sys.gettrace() is not self._tracer:
            sys.settrace(self._tracer)  # coverage.py installs itself again whenever it is called.
        ours = self._on_call(frame, event, argument)
        if ours is None or theirs is None:
            return ours or theirs

        def on_event(frame: FrameType, event: str, argument: object) -> TraceFunction:
            nonlocal theirs
            ours(frame, event, argument)
            theirs = theirs(frame, event, argument) or theirs
            return on_event

        return on_event


def _is_about_a_symbol(error: BaseException) -> bool:
    """Python and torch name the class that they cannot take, as in "Object of type SymInt is not serializable"."""
    texts = (each for each in getattr(error, "args", ()) if type(each) is str)
    return isinstance(error, TooSpecific) or any(word in text for text in texts for word in _SYMBOL_WORDS)


class _Pause:
    """Takes the trace function away, since under one every Python call is several times slower."""

    def __init__(self) -> None:
        self.depth = 0
        self.start(None, None)

    def start(self, tracer: TraceFunction | None, outer: Any) -> None:
        self._tracer, self._outer, self._thread = tracer, outer, threading.get_ident()
        self._took = False

    def __enter__(self) -> None:
        if threading.get_ident() == self._thread:
            self.depth += 1
            if self.depth == 1 and self._tracer is not None and sys.gettrace() is self._tracer:
                self._took = True
                sys.settrace(self._outer)

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() == self._thread:
            self.depth -= 1
            if self.depth == 0 and self._took:
                self._took = False
                sys.settrace(self._tracer)
