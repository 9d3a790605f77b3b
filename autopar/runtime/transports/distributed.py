"""Collectives and messages of one group through torch.distributed: gloo on the CPU, NCCL on CUDA.

The backend object is made directly and not by `new_group`. That keeps the members in the group's own order, involves
no other rank, and leaves the default process group to the user.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from autopar.runtime.job import interface_with, loopback_interface
from autopar.runtime.peers import Peers
from autopar.runtime.shutdown import run_callbacks
from autopar.runtime.transports.base import Group, Work
from autopar.runtime.transports.channels import BackendChannel, Message, Once

# Our own waits keep the time, as gloo's timeout names nobody, and runs from the start and not from the wait.
_NEVER = timedelta(days=20)
# The receive that severs a group must not match a message: gloo aborts the process when one does not fit.
_SEVER_TAG = 0


class _Started:
    """A collective of torch.distributed."""

    def __init__(self, peers: Peers, work: Any, on_cpu: bool) -> None:
        self._peers, self._work, self._on_cpu = peers, work, on_cpu

    def wait(self) -> None:
        work, since = self._work, time.monotonic()
        while self._on_cpu and not work.is_completed():
            try:
                work.wait(timedelta(seconds=self._peers.do_chores()))
            except RuntimeError:
                if not work.is_completed():
                    self._peers.check(since)
        try:
            work.wait()  # On CUDA this only orders the streams.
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


class DistributedChannel(BackendChannel):
    def __init__(self, peers: Peers, group: Group, device: torch.device, name: str) -> None:
        self._peers = peers
        self._index, self._count = group.index(peers.rank), len(group)
        self._on_cpu = device.type == "cpu"
        store = dist.PrefixStore(f"{name}/{group[0]}", peers.store)
        # Making a backend blocks where no failure can be heard, so see first that everybody is about to.
        peers.exchange(b"", group)
        self._waiter: _Waiter | None = None
        if self._on_cpu:
            nearby = len({peers.places[rank].network for rank in group}) == 1
            with _listening_on(loopback_interface() if nearby else interface_with(peers.own_address())):
                patience = timedelta(seconds=max(peers.timeout, 30))
                self._backend = dist.ProcessGroupGloo(store, self._index, self._count, patience)
        else:
            nccl = dist.ProcessGroupNCCL
            self._backend = nccl(store, self._index, self._count, nccl.Options())
        # The store may live in a member's process, which must not end while the others still read from it.
        peers.exchange(b"", group)
        peers.on_failure.append(self._sever)

    def _start_messages(self, messages: Sequence[Message], tag: int) -> Work:
        self._peers.confirm()  # As for a collective, sizes that do not match would abort the process.
        try:
            works = [start([tensor], member, tag) for start, tensor, member in messages]
        except RuntimeError as error:
            self._peers.fail_for_lost_connection(error)
        if not self._on_cpu:
            return Once(*(_Started(self._peers, work, on_cpu=False) for work in works))
        self._waiter = self._waiter or _Waiter(self._peers)
        return Once(_Messages(self._peers, self._waiter, works))

    def _start(self, collective: Callable[..., Any], *args: object, options: Any) -> Work:
        # Collectives that do not match abort the process or hang, so none starts before the calls are compared.
        self._peers.confirm()
        if options is not None:
            options.timeout = _NEVER if self._on_cpu else timedelta(seconds=self._peers.timeout)
            args = (*args, options)
        return Once(_Started(self._peers, collective(*args), self._on_cpu))

    def _sever(self) -> None:
        """End the collectives in flight, which would keep this process and its peers from exiting."""
        if not self._on_cpu:
            run_callbacks()
            self._backend.abort()
            return
        # gloo has no working abort, but a receive that times out closes every connection of its group.
        for member in set(range(self._count)) - {self._index}:
            with contextlib.suppress(RuntimeError):
                self._backend.recv([torch.empty(1)], member, _SEVER_TAG).wait(timedelta(milliseconds=1))


@contextlib.contextmanager
def _listening_on(interface: str | None) -> Iterator[None]:
    """Unless a variable names an interface, gloo listens where the host's name leads, which is often loopback."""
    interface = None if "GLOO_SOCKET_IFNAME" in os.environ else interface
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ["GLOO_SOCKET_IFNAME"]
