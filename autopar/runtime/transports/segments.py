"""Memory and semaphores that the ranks of one host share.

A segment is an anonymous file. It has no name in any file system, so it goes with its last mapping however the
processes end, and a small /dev/shm, as containers have, does not limit it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autopar.rank.transports.base import Group
from autopar.runtime.control.peers import Peers

SUPPORTED = sys.platform == "linux" and hasattr(os, "memfd_create")
SEMAPHORE_BYTES = 128
"""A cache line on any processor, and more than any `sem_t`."""


class Unavailable(Exception):
    """Raised on every member when any of them cannot map a segment."""


class Segment:
    """The same zeroed bytes on every member, at the start of a file that any of them may extend alone."""

    def __init__(self, peers: Peers, group: Group, nbytes: int) -> None:
        path, problem = None, None
        if peers.rank == group[0]:
            try:
                self._hold(os.memfd_create("autopar"))
                os.fchmod(self._descriptor, 0o600)
                self.reserve(0, nbytes)
                path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
            except OSError as error:
                problem = f"rank {peers.rank} could not reserve {nbytes} bytes: {error.strerror}"
        offers = peers.exchange_objects([path, nbytes], group)
        assert all(size == nbytes for _, size in offers), f"the members ask for different sizes: {offers}"
        if path := offers[0][0]:
            try:
                if peers.rank != group[0]:
                    self._hold(os.open(path, os.O_RDWR))
                # Unlike `mmap.mmap`, this keeps no file open, which matters with a thousand buckets.
                self.memory = torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
            except (OSError, RuntimeError) as error:
                problem = f"rank {peers.rank} could not map it: {error}"
        for reported in peers.exchange_objects(problem, group):
            if reported:
                raise Unavailable(reported)

    def reserve(self, offset: int, nbytes: int) -> None:
        """Take the pages before they are used: a shortage found on first touch would be a SIGBUS."""
        os.posix_fallocate(self._descriptor, offset, nbytes)

    def map(self, offset: int, nbytes: int) -> int:
        """The address of a range, for as long as this object lives. Only its reserved pages may be touched."""
        # `mmap.mmap` refuses a range beyond the end of the file.
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        size, access = ctypes.c_size_t(nbytes), mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(None, size, access, mmap.MAP_SHARED, self._descriptor, ctypes.c_long(offset))
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(address), size).atexit = False
        return address

    def _hold(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False


def share(peers: Peers, group: Group, nbytes: int) -> Tensor:
    """Map the same zeroed bytes on every member. They are unmapped with the tensor's storage."""
    return Segment(peers, group, nbytes).memory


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

    def create_all(self, peers: Peers, group: Group, own: Sequence[ctypes.c_void_p]) -> None:
        """Every member sets up its `own`, and may use anybody's afterwards."""
        between_processes = 1
        failed = any(self._init(semaphore, between_processes, 0) for semaphore in own)
        if any(peers.exchange_objects(failed, group)):
            raise Unavailable("this system has no semaphores between processes")

    def await_rank(self, semaphore: ctypes.c_void_p, peers: Peers, rank: int, skip: Callable[[], bool]) -> None:
        """Sleep until `rank` posts. Meanwhile do every chore but `skip`, and raise if the wait is in vain."""
        since = time.monotonic()
        while True:
            # Read before the last look at the semaphore: a peer may signal and then exit.
            left = peers.has_left(rank)
            if not self._take(semaphore, peers.do_chores(skip)):
                return
            if left:
                peers.fail_for_absence([rank])
            peers.check(since)

    def _take(self, semaphore: ctypes.c_void_p, seconds: float) -> int:
        """Sleep until the semaphore is posted, a signal arrives or the time is up."""
        deadline = _Timespec(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return self._timed_take(semaphore, ctypes.byref(deadline))
