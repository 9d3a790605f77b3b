"""Listens for a rank whose device is stuck in a collective.

Its host then blocks inside the driver, at the next `.item()`, where it cannot hear that a peer has failed. torch's
watchdog names no rank, waits for the whole timeout, and does not see the collectives that a CUDA graph replays.
"""

from __future__ import annotations

import os
import sys
import threading
import time

import torch

from autopar.errors import RankError
from autopar.runtime.control.peers import Peers

_LOOK_SECONDS = 0.5
_LATE_SECONDS = 2.0


class DeviceCounter:
    """How many calls the device has finished. It writes that into the host's memory, so reading calls no driver.

    A call of the driver from another thread would spoil the capture of a CUDA graph.
    """

    @torch.inference_mode(False)
    def __init__(self, device: torch.device) -> None:
        self.queued = 0
        self._on_device = torch.zeros((), dtype=torch.int64, device=device)
        self._on_host = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")

    def mark(self) -> None:
        """Count a call as finished once the device has done all that is queued now."""
        self._on_host.copy_(self._on_device.add_(1), non_blocking=True)
        self.queued += 1

    def finished(self) -> int:
        return int(self._on_host)


class Watchdog:
    def __init__(self, peers: Peers, device: torch.device) -> None:
        self._peers, self._progress = peers, DeviceCounter(device)
        self._stopped = threading.Event()
        peers.on_leave.append(self._progress.mark)
        threading.Thread(target=self._watch, name="autopar-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def await_device(self) -> None:
        """Return when the device has finished every call, or raise a RankError if it never will."""
        since, finished = time.monotonic(), self._progress.finished()
        while finished < self._progress.queued:
            with self._peers.listening:
                self._peers.check(since)
            time.sleep(0.001)
            if finished != (finished := self._progress.finished()):
                since = time.monotonic()

    def _watch(self) -> None:
        since, finished = time.monotonic(), 0
        while not self._stopped.wait(_LOOK_SECONDS):
            if finished != (finished := self._progress.finished()) or finished >= self._progress.queued:
                since = time.monotonic()
            elif time.monotonic() - since > _LATE_SECONDS and self._peers.listening.acquire(blocking=False):
                try:
                    self._listen(since)
                finally:
                    self._peers.listening.release()

    def _listen(self, since: float) -> None:
        """A failure ends the process. An abort would free the host, but hand it results that were never computed."""
        peers = self._peers
        if self._stopped.is_set():
            return
        releases, peers.on_failure = peers.on_failure, []
        try:
            peers.check(since)
        except RankError as error:
            print(f"RankError: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        finally:
            peers.on_failure = releases
