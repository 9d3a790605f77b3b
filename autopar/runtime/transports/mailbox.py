"""Messages between two members of a group, through shared memory.

Each directed pair has a mailbox of cells. The sender copies a message into free cells and posts their numbers, and the
receiver copies it out and hands them back. A cell takes memory only from its first use, and the latest freed is used
next, so a mailbox is as large as its pair's worst backlog. The cells lie in one file that all members hold open, so a
message outlives its sender. No thread is involved; a mailbox moves whenever this rank starts on it or waits at all.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
import warnings
from collections import deque

from torch import Tensor

from autopar.errors import AutoparWarning, RankError, with_details
from autopar.rank.transports.base import Group, Work
from autopar.runtime.control.fingerprint import IN_STEP_FIX
from autopar.runtime.control.peers import Peers
from autopar.runtime.transports import segments
from autopar.runtime.transports.rounds import SPIN_SECONDS, is_crowded
from autopar.runtime.transports.segments import SEMAPHORE_BYTES, Semaphores

MAILBOX_BYTES = 1 << 24
"""How much a sender may be ahead of its receiver, in at most `CELLS` - 1 cells."""
CELLS = 256
"""A cell's number fits in a byte. Number 0 is the small spare cell, for a pair that can get no other."""
CELL_BYTES = 1 << 17
_HEADER_BYTES = 64  # holds how many bytes of the message were left before this cell
_CELL_STRIDE = CELL_BYTES + mmap.PAGESIZE
_CONTROL_BYTES = 2 * SEMAPHORE_BYTES + CELLS
_TRIES_PER_CHORES = range(50)


class Mailboxes:
    """One member's ends of the mailboxes of a group."""

    def __init__(self, peers: Peers, group: Group) -> None:
        """Raises `segments.Unavailable` on every member, or on none."""
        self.peers, self.semaphores, self.crowded = peers, Semaphores(), is_crowded(peers)
        self._group = group
        # A member's spare cells share the room of one full cell, so that they do not grow as the members squared.
        self.spare_bytes = max(CELL_BYTES // len(group) // SEMAPHORE_BYTES, 4) * SEMAPHORE_BYTES - _HEADER_BYTES
        self._stride = _CONTROL_BYTES + _HEADER_BYTES + self.spare_bytes
        self.segment = segments.Segment(peers, group, len(group) ** 2 * self._stride)
        self._outboxes: dict[int, _Outbox] = {}
        self._inboxes: dict[int, _Inbox] = {}
        controls = [self.place(peers.rank, rank)[0] for rank in group]
        self.semaphores.create_all(peers, group, [each for control in controls for each in _semaphores_at(control)])

    def send(self, tensor: Tensor, peer: int) -> Work:
        if peer not in self._outboxes:
            self._outboxes[peer] = _Outbox(self, peer)
        return self._outboxes[peer].start(tensor)

    def recv(self, tensor: Tensor, peer: int) -> Work:
        if peer not in self._inboxes:
            self._inboxes[peer] = _Inbox(self, peer)
        return self._inboxes[peer].start(tensor)

    def place(self, sender: int, receiver: int) -> tuple[int, int]:
        """The address of a pair's semaphores, numbers and spare cell, and the offset of its cells in the file."""
        memory = self.segment.memory
        pair = self._group.index(sender) * len(self._group) + self._group.index(receiver)
        first = -(-memory.numel() // mmap.PAGESIZE) * mmap.PAGESIZE
        return memory.data_ptr() + pair * self._stride, first + pair * CELLS * _CELL_STRIDE


def _semaphores_at(control: int) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    """They count the cells that were filled, and those that were emptied."""
    return ctypes.c_void_p(control), ctypes.c_void_p(control + SEMAPHORE_BYTES)


class _Letter:
    __slots__ = ("address", "end", "left", "tensor")

    def __init__(self, end: _End, tensor: Tensor) -> None:
        assert tensor.is_cpu, "shared memory moves CPU tensors"
        self.end = end
        self.tensor: Tensor | None = tensor
        """Keeps `address` valid, and is None once the message is through."""
        self.address, self.left = tensor.data_ptr(), tensor.nbytes

    def wait(self) -> None:
        end = self.end
        end.peers.confirm()
        while self.tensor is not None:
            end.await_peer()
            end.advance()


class _End:
    """One side of one mailbox, with the messages that have been started on it."""

    def __init__(self, mailboxes: Mailboxes, peer: int, sends: bool) -> None:
        self.peers = peers = mailboxes.peers
        self._mailboxes, self._peer = mailboxes, peer
        control, self._offset = mailboxes.place(peers.rank, peer) if sends else mailboxes.place(peer, peers.rank)
        filled, emptied = _semaphores_at(control)
        self._outgoing, self._incoming = (filled, emptied) if sends else (emptied, filled)
        self._post, self._try_take = mailboxes.semaphores.post, mailboxes.semaphores.try_take
        self._numbers = (ctypes.c_uint8 * CELLS).from_address(control + 2 * SEMAPHORE_BYTES)
        self._turn = 0
        """The place in the ring `_numbers` of the next cell to be filled or emptied."""
        self._spare = control + _CONTROL_BYTES
        self._cells = 0
        """The address of the cells, once they are mapped."""
        self._queue: deque[_Letter] = deque()
        peers.chores.append(self.advance)
        peers.on_failure.append(self._queue.clear)

    def start(self, tensor: Tensor) -> Work:
        message = _Letter(self, tensor)
        self._queue.append(message)
        self.advance()
        return message

    def advance(self) -> bool:
        """Do all that needs no waiting. Returns whether anything is left."""
        raise NotImplementedError

    def await_peer(self) -> None:
        """Return when `advance` has something to do."""
        if self._mailboxes.crowded or not self._spin():
            self._mailboxes.semaphores.await_rank(self._incoming, self.peers, self._peer, skip=self.advance)
        self._post(self._incoming)  # `advance` does the counting, so it gets the signal back.

    def _spin(self) -> bool:
        try_take, semaphore = self._try_take, self._incoming
        deadline = time.monotonic() + SPIN_SECONDS
        while time.monotonic() < deadline:
            for _ in _TRIES_PER_CHORES:
                if not try_take(semaphore):
                    return True
            self.peers.do_chores(skip=self.advance)
            os.sched_yield()  # The peer may have been put on this very core.
        return False

    def _map(self) -> None:
        self._cells = self._cells or self._mailboxes.segment.map(self._offset, CELLS * _CELL_STRIDE)

    def _cell(self, number: int) -> tuple[int, int]:
        """The address of a cell's header, and the room behind it."""
        if number == 0:
            return self._spare, self._mailboxes.spare_bytes
        if not self._cells:
            self._map()
        return self._cells + number * _CELL_STRIDE, CELL_BYTES

    def _pass_on(self, message: _Letter, nbytes: int) -> None:
        """Give the cell of this turn to the peer, now that `nbytes` of the first message have been copied."""
        self._post(self._outgoing)
        self._turn = (self._turn + 1) % CELLS
        message.address += nbytes
        message.left -= nbytes
        if not message.left:
            self._queue.popleft().tensor = None


class _Outbox(_End):
    def __init__(self, mailboxes: Mailboxes, peer: int) -> None:
        super().__init__(mailboxes, peer, sends=True)
        self._free: list[int] = []
        self._unreserved = list(range(CELLS - 1, 0, -1))
        self._posted: deque[tuple[int, int]] = deque()  # a cell's number, and the bytes in it
        self._posted_bytes = 0

    def advance(self) -> bool:
        queue, posted, free = self._queue, self._posted, self._free
        while queue:
            while posted and not self._try_take(self._incoming):
                number, nbytes = posted.popleft()
                free.append(number)
                self._posted_bytes -= nbytes
            if self._posted_bytes >= MAILBOX_BYTES or not (free or self._grow()):
                return True
            message, number = queue[0], free.pop()
            cell, room = self._cell(number)
            nbytes = min(message.left, room)
            ctypes.c_int64.from_address(cell).value = message.left
            ctypes.memmove(cell + _HEADER_BYTES, message.address, nbytes)
            self._numbers[self._turn] = number
            posted.append((number, nbytes))
            self._posted_bytes += nbytes
            self._pass_on(message, nbytes)
        return False

    def _grow(self) -> bool:
        """Returns whether there is a free cell now."""
        if not self._unreserved:
            return False
        number = self._unreserved.pop()
        try:
            self._map()
            self._mailboxes.segment.reserve(self._offset + number * _CELL_STRIDE, _CELL_STRIDE)
            self._free.append(number)
        except OSError as error:
            self._unreserved.clear()
            if not self._posted:
                self._free.append(0)
            message = f"shared memory is short, so rank {self.peers.rank} sends to rank {self._peer} in small pieces"
            warnings.warn(with_details(message, why=error.strerror), AutoparWarning, stacklevel=2)
        return bool(self._free)


class _Inbox(_End):
    def __init__(self, mailboxes: Mailboxes, peer: int) -> None:
        super().__init__(mailboxes, peer, sends=False)
        self._misfit: str | None = None
        """Raised only by a wait, which first compares the calls, as they tell more."""

    def advance(self) -> bool:
        queue = self._queue
        while queue:
            if self._misfit or self._try_take(self._incoming):
                return True
            message = queue[0]
            cell, room = self._cell(self._numbers[self._turn])
            left = ctypes.c_int64.from_address(cell).value
            if left != message.left:
                self._misfit = f"rank {self._peer} sent {left} bytes where rank {self.peers.rank} takes {message.left}"
                return True
            nbytes = min(left, room)
            ctypes.memmove(message.address, cell + _HEADER_BYTES, nbytes)
            self._pass_on(message, nbytes)
        return False

    def await_peer(self) -> None:
        if self._misfit:
            self.peers.fail(RankError("the ranks are out of step", why=self._misfit, fix=IN_STEP_FIX))
        super().await_peer()
