"""Runs the shared-memory collectives of one group, in the order of their starts.

A collective is a generator, and each `yield` is one round: this member signals that it has written, and goes on once
every other member has signalled too. No thread is involved; the queue moves whenever this rank starts or waits.
"""

from __future__ import annotations

import ctypes
import os
import time
from collections import deque
from collections.abc import Iterator

from torch import Tensor

from autopar.rank.transports.base import Group, Work
from autopar.runtime.control.peers import Peers
from autopar.runtime.transports.segments import SEMAPHORE_BYTES, Semaphores

Steps = Iterator[None]

# Waking from sleep takes longer than most collectives, so a rank with a core of its own spins first.
SPIN_SECONDS = 0.002
_TRIES_PER_YIELD = range(100)


def is_crowded(peers: Peers) -> bool:
    """Whether the ranks on this machine outnumber its cores, so that spinning would hold up a peer."""
    neighbours = [place for place in peers.places if place.network == peers.places[peers.rank].network]
    return len(neighbours) > len({core for place in neighbours for core in place.cores})


class _Queued:
    __slots__ = ("rounds", "steps")

    def __init__(self, rounds: Rounds, steps: Steps) -> None:
        self.rounds = rounds
        self.steps: Steps | None = steps

    def wait(self) -> None:
        rounds = self.rounds
        rounds.peers.confirm()
        while self.steps is not None:
            rounds.await_member()
            rounds.advance()


class Rounds:
    @staticmethod
    def bytes_needed(members: int) -> int:
        return members * members * SEMAPHORE_BYTES

    def __init__(self, peers: Peers, group: Group, memory: Tensor) -> None:
        self.peers = peers
        self.turn = 0
        """Alternates with each round. What a member wrote two rounds ago has been read by all, as they have signalled
        the round between. So two slots per member need no further handshake."""
        self._memory = memory  # Keeps the semaphores mapped.
        self._semaphores = Semaphores()
        self._post, self._try_take = self._semaphores.post, self._semaphores.try_take

        def semaphore(sender: int, receiver: int) -> ctypes.c_void_p:
            number = group.index(sender) * len(group) + group.index(receiver)
            return ctypes.c_void_p(memory.data_ptr() + number * SEMAPHORE_BYTES)

        others = [rank for rank in group if rank != peers.rank]
        self._outgoing = [semaphore(peers.rank, rank) for rank in others]
        self._incoming = [(semaphore(rank, peers.rank), rank) for rank in others]
        self._unheard: list[tuple[ctypes.c_void_p, int]] = []
        self._queue: deque[_Queued] = deque()
        self._crowded = is_crowded(peers)
        self._semaphores.create_all(peers, group, self._outgoing)
        peers.chores.append(self.advance)
        peers.on_failure.append(self._queue.clear)

    def start(self, steps: Steps) -> Work:
        work = _Queued(self, steps)
        self._queue.append(work)
        self.advance()
        return work

    def advance(self) -> bool:
        """Do all that needs no waiting. Returns whether anything is left."""
        queue, unheard = self._queue, self._unheard
        while queue:
            while unheard:
                if self._try_take(unheard[-1][0]):
                    return True
                unheard.pop()
            if next(queue[0].steps, True):  # type: ignore[arg-type]
                queue.popleft().steps = None
            else:
                for semaphore in self._outgoing:
                    self._post(semaphore)
                unheard += self._incoming
                self.turn ^= 1
        return False

    def await_member(self) -> None:
        """Return when one more member has signalled the present round."""
        semaphore, rank = self._unheard[-1]
        if self._crowded or not self._spin(semaphore):
            self._semaphores.await_rank(semaphore, self.peers, rank, skip=self.advance)
        self._unheard.pop()

    def _spin(self, semaphore: ctypes.c_void_p) -> bool:
        try_take = self._try_take
        deadline = time.monotonic() + SPIN_SECONDS
        while True:
            for _ in _TRIES_PER_YIELD:
                if not try_take(semaphore):
                    return True
            if time.monotonic() > deadline:
                return False
            os.sched_yield()  # The peer may have been put on this very core.
