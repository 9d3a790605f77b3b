"""Memory and semaphores that the ranks of one host share.

A segment is an anonymous file. It has no name in any file system, so it goes with its last mapping however the
processes end, and a small /dev/shm, as containers have, does not limit it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import time

import torch
from torch import Tensor

from autopar.runtime.peers import Peers
from autopar.runtime.transports.base import Group

SUPPORTED = sys.platform == "linux" and hasattr(os, "memfd_create")
SEMAPHORE_BYTES = 128
"""A cache line on any processor, and more than any `sem_t`."""


class Unavailable(Exception):
    """Raised on every member when any of them cannot map a segment."""


def share(peers: Peers, group: Group, nbytes: int) -> Tensor:
    """Map the same zeroed bytes on every member. They are unmapped with the tensor's storage."""
    memory, path, problem = None, None, None
    with contextlib.ExitStack() as cleanup:
        if peers.rank == group[0]:
            try:
                descriptor = os.memfd_create("autopar")
                cleanup.callback(os.close, descriptor)
                os.fchmod(descriptor, 0o600)
                # Take the pages now: a shortage found on first touch would be a SIGBUS.
                os.posix_fallocate(descriptor, 0, nbytes)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            except OSError as error:
                problem = f"rank {peers.rank} could not reserve {nbytes} bytes: {error.strerror}"
        offers = peers.exchange_objects([path, nbytes], group)
        assert all(size == nbytes for _, size in offers), f"the members ask for different sizes: {offers}"
        if path := offers[0][0]:
            try:
                # Unlike `mmap.mmap`, this keeps no file open, which matters with a thousand buckets.
                memory = torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
            except RuntimeError as error:
                problem = f"rank {peers.rank} could not map it: {error}"
        for reported in peers.exchange_objects(problem, group):
            if reported:
                raise Unavailable(reported)
    assert memory is not None
    return memory


class _Timespec(ctypes.Structure):
    _fields_ = [("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long)]


class Semaphores:
    """POSIX semaphores in a segment, by address. The calls return 0 on success.

    Posting and taking are memory barriers on every processor: who takes sees all that the poster wrote before.
    """

    def __init__(self) -> None:
        brief = ctypes.PyDLL(None)  # These return at once, so giving up the GIL would only cost time.
        self.post = brief.sem_post
        self.try_take = brief.sem_trywait
        self._init = brief.sem_init
        self._timed_take = ctypes.CDLL(None).sem_timedwait

    def create(self, semaphore: ctypes.c_void_p) -> int:
        between_processes = 1
        return self._init(semaphore, between_processes, 0)

    def take(self, semaphore: ctypes.c_void_p, seconds: float) -> int:
        """Sleep until the semaphore is posted, a signal arrives or the time is up."""
        deadline = _Timespec(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return self._timed_take(semaphore, ctypes.byref(deadline))
