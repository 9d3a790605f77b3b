"""`save_on_signal`: a signal to any rank makes all of them save after the same step, and exit."""

from __future__ import annotations

import gc
import itertools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, Protocol, TypeVar

from autopar.errors import SpecError
from autopar.runtime.control import job
from autopar.runtime.control.interruptions import CallGuard, PromptHandler
from autopar.runtime.executors import Executor

DEFAULT_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))
_NEVER_STOP = ("load", "backward", "optimizer.step")
_UPDATES = itertools.count(1)
_T = TypeVar("_T")


class Saver(Protocol):
    def connected(self) -> Executor: ...

    def save(self, path: Any, extra: Any) -> None: ...


class Listener(PromptHandler):
    """The process's handler. It only takes note."""

    def __init__(self) -> None:
        self.received, self.is_saving = 0, False
        self.exit: SystemExit | None = None
        """What was raised after the save."""
        self.on_listen: list[Callable[[list[int]], None]] = []
        self.programs: weakref.WeakValueDictionary[str, Calls] = weakref.WeakValueDictionary()
        """By the path that each saves to."""
        self._replaced: dict[int, Any] = {}
        self._pid = os.getpid()

    def listen(self, numbers: list[int]) -> None:
        if not self.programs:
            self.received = 0
        self._pid = os.getpid()
        for number in numbers:
            if (before := signal.signal(number, self)) is not self:
                self._replaced[number] = signal.SIG_DFL if before is None else before
        for tell in self.on_listen:
            tell(list(self._replaced))

    def close(self) -> None:
        self.received, self.is_saving = 0, False
        self.programs.clear()
        while self._replaced and threading.current_thread() is threading.main_thread():
            number, before = self._replaced.popitem()
            if signal.getsignal(number) is self:
                signal.signal(number, before)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid or not self.programs:  # In a forked child, or with nothing left to save.
            signal.signal(number, self._replaced.pop(number, signal.SIG_DFL))
            signal.raise_signal(number)
            return
        self.received = self.received or number
        # Slurm and torchrun signal a DataLoader's workers too, and torch would raise in mid-step when they end.
        child_ended = getattr(signal, "SIGCHLD", None)
        if child_ended and getattr(signal.getsignal(child_ended), "__module__", "").startswith("torch.utils.data"):
            signal.signal(child_ended, signal.SIG_DFL)


listener = Listener()


class Calls:
    """The way into one program: each call is guarded, and first asks whether the job is to stop."""

    def __init__(self) -> None:
        self.guard = CallGuard()
        self._request: tuple[Saver, Any, Any] | None = None
        self._is_new = True
        """Whether it has yet to train, load or save."""
        self._unstepped: dict[object, bool] = {}
        """The loaders whose latest batch still awaits its step, and whether any call has followed it."""
        self._is_in_update = False
        """In the ordinary loop: from a forward until the optimizer's step. A checkpoint holds no gradients."""
        self._updated_at = 0

    def save_on_signal(self, saver: Saver, path: Any, extra: Any, signals: Any) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise SpecError(f"save_on_signal takes a path, not {path!r:.60}", fix='save_on_signal("checkpoint")')
        if threading.current_thread() is not threading.main_thread():
            raise SpecError("only the main thread can listen for signals", fix="call save_on_signal there")
        listener.listen(_checked(signals))
        for earlier in [key for key, calls in listener.programs.items() if calls is self]:
            del listener.programs[earlier]
        self._request = weakref.proxy(saver), path, extra
        listener.programs[os.path.abspath(os.path.expanduser(os.fsdecode(path)))] = self

    def run(self, method: str, work: Callable[[], _T], may_stop: bool = True) -> _T:
        # A save before `load` would replace the very checkpoint that is to be resumed.
        if self._request is not None and may_stop and method not in _NEVER_STOP:
            sharing = listener.programs.values() if method == "forward" else [self]  # One loader may feed them all.
            if not any(calls._unstepped for calls in sharing):
                self._stop_if_asked()
        if self._unstepped:
            self._unstepped = {} if method == "step" else dict.fromkeys(self._unstepped, True)
        self._is_new = self._is_new and method not in ("step", "value_and_grad", "optimizer.step", "load", "save")
        self._is_in_update = self._is_in_update and method not in ("step", "load")
        return self.guard.run(method, work)

    def begin_update(self) -> None:
        self._is_in_update = True

    def end_update(self) -> None:
        """A loader's batch stays open until the next is drawn, as another optimizer may yet train on it."""
        # A GAN's critic has had its update when the generator's runs it again. Those gradients are thrown away.
        for calls in listener.programs.values():
            calls._is_in_update &= 0 < calls._updated_at <= self._updated_at
        self._is_in_update, self._updated_at = False, next(_UPDATES)

    def fetching(self, batches: Iterator[_T]) -> Iterator[_T]:
        """Stops before a batch is drawn, not before its step: by then the loader's saved position would be past it."""
        key = object()
        try:
            while True:
                is_watched = self._request is not None and threading.current_thread() is threading.main_thread()
                if is_watched and self._unstepped in ({}, {key: True}):
                    self._stop_if_asked()
                try:
                    batch = next(batches)
                except StopIteration:
                    return
                if is_watched:
                    self._unstepped[key] = False
                yield batch
        finally:
            self._unstepped.pop(key, None)

    def _stop_if_asked(self) -> None:
        assert self._request is not None
        if listener.is_saving or self.guard.is_in_call or self not in listener.programs.values():
            return
        if any(calls._is_in_update for calls in listener.programs.values()):
            return
        saver = self._request[0]

        def vote() -> int:
            return max(saver.connected().every_rank(listener.received))

        if number := self.guard.run("save_on_signal", vote) if job.launched() else listener.received:
            _save_and_exit(number)

    def _save(self) -> None:
        assert self._request is not None
        saver, path, extra = self._request
        if self._is_new and saver.connected().every_rank(Path(os.fsdecode(path)).expanduser().exists())[0]:
            return  # It holds an earlier run's work, and this one has done none.
        value = extra() if callable(extra) else extra
        self.guard.run("save", lambda: saver.save(path, value))


def _save_and_exit(number: int) -> NoReturn:
    gc.collect()  # So that all ranks have the same programs left.
    programs = list(listener.programs.values())
    listener.is_saving = True  # `extra` may call the program.
    try:
        for calls in programs:
            calls._save()
    finally:
        for calls in programs:
            calls._request = None
        listener.close()
    listener.exit = SystemExit(128 + number)
    raise listener.exit


def _checked(signals: Any) -> list[int]:
    numbers = list(signals) if isinstance(signals, Iterable) and not isinstance(signals, str) else [signals]
    catchable = signal.valid_signals() - {getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP")}
    if not numbers or not all(type(each) in (int, signal.Signals) and each in catchable for each in numbers):
        raise SpecError(
            f"signals must be some that a process can catch, not {signals!r:.60}", fix="signals=[signal.SIGTERM]"
        )
    return list(map(int, numbers))
