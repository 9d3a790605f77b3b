"""A group's collectives over gloo, with waits during which the rank listens to its peers."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from autopar.rank.transports.backends import GlooCollectives, Message, default_variable
from autopar.rank.transports.base import Group, Work
from autopar.rank.transports.channels import Once
from autopar.runtime.control.job import interface_with, loopback_interface
from autopar.runtime.control.peers import Peers

# Our own waits keep the time, as gloo's timeout names nobody, and runs from the start and not from the wait.
_NEVER = timedelta(days=20)
# The receive that severs a group must not match a message: gloo aborts the process when one does not fit.
_SEVER_TAG = 0


class _GlooWork:
    """A collective of torch.distributed."""

    def __init__(self, peers: Peers, work: Any) -> None:
        self._peers, self._work = peers, work

    def wait(self) -> None:
        work, since = self._work, time.monotonic()
        while not work.is_completed():
            try:
                work.wait(timedelta(seconds=self._peers.do_chores()))
            except RuntimeError:
                if not work.is_completed():
                    self._peers.check(since)
        try:
            work.wait()
        except RuntimeError as error:
            self._peers.fail_for_lost_connection(error)


class _Waiter:
    """A thread that sits through the waits for gloo's sends and receives, so that this rank can listen meanwhile.

    gloo moves them in the background, but they cannot be polled: `is_completed` is false until `wait` has returned,
    and a `wait` that times out closes every connection of the group.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._works: queue.SimpleQueue[Sequence[Any]] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._owed = 0
        """Outcomes still to be read. An interrupted wait leaves one behind."""
        threading.Thread(target=self._serve, name="autopar-gloo-waiter", daemon=True).start()
        peers.on_failure.append(self._drain)

    def wait(self, works: Sequence[Any]) -> None:
        self._works.put(works)
        self._owed += 1
        since = time.monotonic()
        while self._owed:
            try:
                problem = self._outcomes.get(timeout=self._peers.do_chores())
            except queue.Empty:
                self._peers.check(since)
                continue
            self._owed -= 1
            if problem is not None:
                self._peers.fail_for_lost_connection(RuntimeError(problem))

    def _serve(self) -> None:
        while True:
            problem = None
            try:
                _wait_for_all(self._works.get())
            except RuntimeError as error:
                problem = str(error)
            self._outcomes.put(problem)

    def _drain(self) -> None:
        """Runs once the group is severed. A thread that came back from gloo while Python exits would abort it."""
        with contextlib.suppress(queue.Empty):
            while self._owed:
                self._outcomes.get(timeout=1)
                self._owed -= 1


def _wait_for_all(works: Sequence[Any]) -> None:
    """A function, so that the idle thread holds no work, and so no tensor."""
    for work in works:
        work.wait(_NEVER)


class _Messages:
    """Sends and receives of gloo. They go to the waiter together, as each trip there wakes two threads."""

    def __init__(self, peers: Peers, waiter: _Waiter, works: Sequence[Any]) -> None:
        self._peers, self._waiter, self._works = peers, waiter, works

    def wait(self) -> None:
        self._peers.confirm()
        self._waiter.wait(self._works)


class GlooChannel(GlooCollectives):
    def __init__(self, peers: Peers, group: Group, name: str) -> None:
        self._peers = peers
        store = dist.PrefixStore(f"{name}/{group[0]}", peers.store)
        # Making a backend blocks where no failure can be heard, so see first that everybody is about to.
        peers.exchange(b"", group)
        self._waiter: _Waiter | None = None
        nearby = len({peers.places[rank].network for rank in group}) == 1
        interface = loopback_interface() if nearby else interface_with(peers.own_address())
        # Unless this names an interface, gloo listens where the host's name leads, which is often loopback.
        with default_variable("GLOO_SOCKET_IFNAME", interface):
            patience = timedelta(seconds=max(peers.timeout, 30))
            super().__init__(dist.ProcessGroupGloo(store, group.index(peers.rank), len(group), patience))
        # The store may live in a member's process, which must not end while the others still read from it.
        peers.exchange(b"", group)
        peers.on_failure.append(self._sever)

    def _start_messages(self, messages: Sequence[Message], tag: int) -> Work:
        self._peers.confirm()  # As for a collective, sizes that do not match would abort the process.
        try:
            works = [start([tensor], member, tag) for start, tensor, member in messages]
        except RuntimeError as error:
            self._peers.fail_for_lost_connection(error)
        self._waiter = self._waiter or _Waiter(self._peers)
        return Once(_Messages(self._peers, self._waiter, works))

    def _start(self, collective: Callable[..., Any], *args: object, options: Any = None) -> Work:
        # Collectives that do not match abort the process or hang, so none starts before the calls are compared.
        self._peers.confirm()
        if options is not None:
            options.timeout = _NEVER
            args = (*args, options)
        return Once(_GlooWork(self._peers, collective(*args)))

    def _sever(self) -> None:
        """End the collectives in flight, which would keep this process and its peers from exiting."""
        # gloo has no working abort, but a receive that times out closes every connection of its group.
        for member in set(range(self._count)) - {self._index}:
            with contextlib.suppress(RuntimeError):
                self.backend.recv([torch.empty(1)], member, _SEVER_TAG).wait(timedelta(milliseconds=1))
