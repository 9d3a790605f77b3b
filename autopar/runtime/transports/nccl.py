"""A group's collectives over NCCL, and how the communicators of a process end."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from autopar.errors import LaunchError, RankError
from autopar.rank.torch_private import set_nccl_timeout
from autopar.rank.transports.backends import Message, NcclCollectives, connect_nccl
from autopar.rank.transports.base import Group, Work
from autopar.runtime.control.peers import Peers
from autopar.runtime.control.shutdown import run_callbacks
from autopar.runtime.control.watchdog import Watchdog

GRACE_SECONDS = 5.0
"""torch's watchdog names no rank, so it lets ours speak first."""
_ABORT_SECONDS = 10.0


class NcclChannel(NcclCollectives):
    def __init__(self, peers: Peers, group: Group, device: torch.device, name: str) -> None:
        self._peers = peers
        # Connecting blocks where no failure can be heard, so see first that everybody is about to.
        peers.exchange(b"", group)
        super().__init__(_communicators(peers, device).connect(group, f"{name}/{group[0]}"))
        # The store may live in a member's process, which must not end while the others still read from it.
        peers.exchange(b"", group)

    def _start(self, collective: Callable[..., Any], *args: object, options: Any = None) -> Work:
        self._peers.confirm()  # Collectives that do not match would hang.
        try:
            return super()._start(collective, *args, options=options)
        except torch.distributed.DistError as error:
            self._peers.fail_for_lost_connection(error)

    def _start_messages(self, messages: Sequence[Message], tag: int) -> Work:
        self._peers.confirm()
        try:
            return super()._start_messages(messages, tag)
        except torch.distributed.DistError as error:
            self._peers.fail_for_lost_connection(error)


class Communicators:
    """Those of this process on one GPU. They end together: in order at exit, or all at once after a failure."""

    def __init__(self, peers: Peers, device: torch.device) -> None:
        self._peers, self._device, self._pid = peers, device, os.getpid()
        self._backends: list[Any] = []
        self._is_open = True
        self._timeout = peers.timeout
        self._watchdog = Watchdog(peers, device)
        peers.on_enter.append(self._follow_timeout)
        peers.on_failure.append(self._abort)
        atexit.register(self._shut_down)

    def connect(self, group: Group, name: str) -> Any:
        peers = self._peers
        try:
            backend = connect_nccl(peers.store, name, group, peers.rank, self._device, self._timeout + GRACE_SECONDS)
        except torch.distributed.DistError as error:
            raise LaunchError(
                f"NCCL cannot connect the ranks {group}",
                why=" ".join(str(error).split()),
                fix='NCCL_DEBUG=WARN tells more; backend="shm" goes through the host instead, which is slower',
            ) from error
        self._backends.append(backend)
        return backend

    def _follow_timeout(self) -> None:
        """Programs share the communicators, and each has a timeout of its own."""
        if self._timeout != self._peers.timeout != float("inf"):
            self._timeout = self._peers.timeout
            for backend in self._backends:
                set_nccl_timeout(backend, timedelta(seconds=self._timeout + GRACE_SECONDS))

    def _abort(self) -> None:
        """An abort waits for the device, which may be stuck in another communicator's kernel: so each has a thread."""
        self._is_open = False
        self._watchdog.stop()
        try:
            run_callbacks()
        finally:
            threads = [_in_background(backend.abort) for backend in self._backends]
            deadline = time.monotonic() + _ABORT_SECONDS
            for thread in filter(None, threads):
                thread.join(max(0.0, deadline - time.monotonic()))

    def _shut_down(self) -> None:
        """The host may be steps ahead of the device, and the peers need what is still queued there."""
        if os.getpid() != self._pid or not self._is_open:
            return
        self._watchdog.stop()
        try:
            self._watchdog.await_device()
        except RankError:
            return  # The failure has aborted them, and the rank that caused it tells why.
        run_callbacks()
        self._peers.leave()  # Shutting down may wait for the peers, which must not wait for this rank meanwhile.
        for backend in reversed(self._backends):  # Every rank has connected its groups in one order.
            backend.shutdown()


@functools.cache
def _communicators(peers: Peers, device: torch.device) -> Communicators:
    return Communicators(peers, device)


def _in_background(abort: Callable[[], None]) -> threading.Thread | None:
    def quietly() -> None:
        with contextlib.suppress(RuntimeError):  # The failure that led here is the one to report.
            abort()

    thread = threading.Thread(target=quietly, name="autopar-nccl-abort", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread while it exits.
        quietly()
        return None
    return thread
