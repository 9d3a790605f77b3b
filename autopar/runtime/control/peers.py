"""Keeps the ranks in step, and turns every way in which a peer can fail into one RankError that names it.

A rank listens whenever it waits, and only then, so one that does not answer is the one that stalls. While it waits for
its GPU, `watchdog.py` listens for it. In a large job only a rank's neighbours see that it fails, and the news spreads.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from types import TracebackType
from typing import Any, NoReturn

import torch.distributed as dist

from autopar.errors import RankError
from autopar.runtime.control import job
from autopar.runtime.control.call_table import CallTable
from autopar.runtime.control.fingerprint import IN_STEP_FIX, CallRecord, advice, can_be_amended
from autopar.runtime.control.link import ControlLink, Rendezvous, name_ranks, reachable_name
from autopar.runtime.control.routes import Routes

CHECK_SECONDS = 0.05
"""How long a waiting rank may go without calling `Peers.check`."""
_ROLL_CALL_SECONDS = 1.5
_LAST_WORDS_SECONDS = 2.0


class _MessageKind(IntEnum):
    CALL = 0  # the record of the call that the sender has entered
    DATA = 1
    FAILURE = 2  # the first cause, as the sender knows it
    ROLL_CALL = 3
    PRESENT = 4
    GOODBYE = 5


class Peers:
    """This process's view of the others. All programs share one, so that their calls are compared too."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = job.rank(), job.world_size()
        self.timeout = timeout
        self._unconfirmed: bytes | None = None
        """The record of the current call, until every peer is known to have made the same."""
        self.what: CallRecord | None = None
        self.must_amend = False
        """Whether the current call's record is tentative, and the peers have other plans. They wait for `amend`."""
        self.call_table: CallTable | None = None
        """Where calls are compared if all ranks share memory. Their records then travel only when they differ."""
        self.on_failure: list[Callable[[], None]] = []
        self.on_enter: list[Callable[[], None]] = []
        self.on_leave: list[Callable[[], None]] = []
        """Run at the end of each outermost call that went well."""
        self.listening = threading.RLock()
        """Held by the thread that uses the sockets, where there is a watchdog's too."""
        self._has_left = False
        self.chores: list[Callable[[], bool]] = []
        """Run during any wait, as a peer may depend on them. Each tells whether it has more to do."""
        self._others = [peer for peer in range(self.size) if peer != self.rank]
        self._routes = Routes(self.rank, self.size)
        self._neighbours = self._routes.neighbours
        self._exchanges: Counter[tuple[int, ...]] = Counter()
        self._roll_call: str | None = None
        """Who has waited too long, once that rank has begun to ask who is there."""
        self._inbox: dict[int, deque[tuple[int, bytes]]] = {peer: deque() for peer in self._others}
        self._present: set[int] = set()
        self._exited: set[int] = set()
        self._reported: str | None = None
        self._failure: str | None = None
        job.allow_sockets(self.size)
        try:
            meeting = Rendezvous(job.open_store(timeout), self.rank, self.size, timeout)
            self._link = ControlLink(self.rank, self._routes, meeting.open_sockets(self._neighbours), self._deliver)
        except dist.DistError as error:
            why = f"the process that keeps the job's store, rank 0 or the launcher, is gone: {error}".partition("\n")[0]
            raise RankError(f"rank {self.rank} lost the others while joining", why=why) from error
        self.store, self.places = meeting.store, meeting.places
        atexit.register(self.leave)
        if hasattr(os, "register_at_fork"):
            # A forked data loader would hold the sockets open, and so hide this rank's death.
            os.register_at_fork(after_in_child=self._forget)

    def enter(self, what: CallRecord) -> None:
        """Tell the peers of a call, without waiting for theirs, unless they need this rank to pass those on."""
        self.confirm()
        self._announce(what)
        for hook in self.on_enter:
            hook()

    def enter_among(self, what: CallRecord, group: Sequence[int]) -> None:
        """Enter a call that concerns no rank outside the group, and wait for its members."""
        self.what = what
        calls = list(map(CallRecord.decode, self.exchange(what.encode(), group)))
        if len(set(calls)) > 1:
            deeds = {name_ranks(r for r, own in zip(group, calls) if own == each): str(each) for each in calls}
            self.fail(RankError("the ranks are out of step", **deeds, fix=IN_STEP_FIX))

    def amend(self, plan: str) -> None:
        """Go on with the current call, with another plan and for good."""
        assert self.what is not None
        self._announce(self.what._replace(plan=plan, is_tentative=False))

    def _announce(self, what: CallRecord) -> None:
        self.what, self.must_amend = what, False
        self._unconfirmed = what.encode()
        self._post(self._unconfirmed)
        if self.call_table is None and self._routes.has_relays:
            self.confirm()

    def _post(self, record: bytes) -> None:
        if self.call_table is not None:
            self.call_table.post(record)
        else:
            with self.listening:
                self._link.broadcast(_MessageKind.CALL, record)

    def confirm(self) -> None:
        """Return once every peer has entered the same call."""
        if self._failure is not None:
            raise RankError(
                "the ranks cannot go on together after an earlier failure",
                cause=self._failure.replace("\n", "\n      "),
                fix="start the job again",
            )
        if self._unconfirmed is not None:
            if self.call_table is None or not self.call_table.agreed():
                with self.listening:
                    self._compare(self._unconfirmed)
            self._unconfirmed = None

    def exchange(self, body: bytes, group: Sequence[int]) -> list[bytes]:
        """Every member's `body`, in the group's order."""
        self.confirm()
        others = [peer for peer in group if peer != self.rank]
        with self.listening:
            if len(group) == self.size:
                self._link.broadcast(_MessageKind.DATA, body)
            elif self._routes.has_relays:
                return self._exchange_in_store(body, tuple(group))
            else:
                self._link.send(others, _MessageKind.DATA, body)
            heard = self._receive(others)
            if any(kind != _MessageKind.DATA for kind, _ in heard):
                self._fail_out_of_step((_MessageKind.DATA, body), others, heard)
        bodies = [body for _, body in heard]
        bodies.insert(group.index(self.rank), body)
        return bodies

    def exchange_objects(self, value: object, group: Sequence[int]) -> list[Any]:
        return [json.loads(body) for body in self.exchange(json.dumps(value).encode(), group)]

    def do_chores(self, skip: Callable[[], bool] | None = None) -> float:
        """Returns how long the caller may sleep before calling this again."""
        unfinished = [chore() for chore in self.chores if chore != skip]
        return 0.001 if any(unfinished) else CHECK_SECONDS

    def own_address(self) -> str | None:
        """The address by which another host has reached this rank."""
        network = self.places[self.rank].network
        for peer in self._neighbours:
            if self.places[peer].network != network:
                return self._link.own_address(peer)
        return reachable_name() if any(place.network != network for place in self.places) else None

    def has_left(self, peer: int) -> bool:
        return peer in self._link.closed

    def check(self, since: float) -> None:
        """Raise if a wait that began at the monotonic time `since` is in vain."""
        if self._reported is not None:
            self.fail(RankError(self._reported))
        now = time.monotonic()
        # The delay lets a wait end well if its last peer merely skipped the exit handlers.
        ended = [peer for peer, when in self._link.closed.items() if now - max(when, since) > _LAST_WORDS_SECONDS]
        if dead := set(ended) - self._exited:
            self.fail_for_absence(dead)
        if now - since > self.timeout or self._roll_call is not None:
            self._fail_for_stall()
        # Listening comes last, so that a wait whose end arrives together with news of a later failure ends well.
        self._link.poll(0)

    def fail(self, error: RankError) -> NoReturn:
        self.give_up(str(error))
        raise error

    def give_up(self, cause: str) -> None:
        """Tell the peers why this rank cannot go on. Only the first cause counts."""
        with self.listening:
            if self._failure is None and self._others:
                self._failure = cause
                self._link.send(self._neighbours, _MessageKind.FAILURE, cause.encode(errors="replace"))
                for release in self.on_failure:
                    release()

    def leave(self) -> None:
        """Tell the peers that this rank has ended as it meant to."""
        with self.listening:
            if not self._has_left:
                self._has_left = True
                self._link.send(self._neighbours, _MessageKind.GOODBYE)
                self._link.close()

    def fail_for_absence(self, absent: Collection[int]) -> NoReturn:
        if self._reported is not None:
            self.fail(RankError(self._reported))
        if dead := set(absent) - self._exited:
            why = "the process was killed or crashed; running out of memory is a common cause"
            self.fail(RankError(f"{name_ranks(dead)} died while {self._doing()}", why=why))
        self.fail(RankError(f"{name_ranks(absent)} exited while {self._doing()}", fix=IN_STEP_FIX))

    def fail_for_lost_connection(self, error: Exception) -> NoReturn:
        """Find out who is behind an error of torch.distributed, which names no rank."""
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while self._reported is None and self._link.closed.keys() <= self._exited and time.monotonic() < deadline:
            with self.listening:
                self._link.poll(CHECK_SECONDS)
        if self._reported is not None or self._link.closed:
            self.fail_for_absence(self._link.closed)
        self.fail(RankError(f"a collective failed while {self._doing()}", why=str(error).partition("\n")[0]))

    def _forget(self) -> None:
        self._has_left, self.listening = True, threading.RLock()  # The thread that held it is not in the child.
        self._link.close()

    def _compare(self, record: bytes) -> None:
        if self.call_table is not None:
            self._await_posts(self.call_table)
            if self.call_table.agreed():
                return
            self._link.broadcast(_MessageKind.CALL, record)
        own = (_MessageKind.CALL, record)
        heard = self._receive(self._others)
        if heard.count(own) == len(heard):
            return
        calls = [CallRecord.decode(body) for kind, body in (own, *heard) if kind == _MessageKind.CALL]
        if len(calls) < self.size or not can_be_amended(calls):
            self._fail_out_of_step(own, self._others, heard)
        self.must_amend = calls[0].is_tentative
        if not self.must_amend:  # This rank may have started, so the others come round to its plan.
            self._post(record)
            self._compare(record)

    def _await_posts(self, call_table: CallTable) -> None:
        """Return when every rank has posted, or one speaks without having done so, and so is out of step."""
        since = time.monotonic()
        while True:
            # Taken before the look at the table, as a peer may post and then at once speak or exit.
            gone, speaking = set(self._link.closed), {peer for peer in self._others if self._inbox[peer]}
            behind = call_table.behind()
            if not behind or speaking.intersection(behind):
                return
            if absent := gone.intersection(behind):
                self.fail_for_absence(absent)
            self.check(since)
            self.do_chores()
            # Nothing wakes this rank, so it naps for a small part of the time that it has waited so far.
            time.sleep(min((time.monotonic() - since) / 20, 0.005))

    def _receive(self, peers: Sequence[int]) -> list[tuple[int, bytes]]:
        """The next message of each peer."""
        inbox, link, direct = self._inbox, self._link, self._routes.onward
        since = None
        for peer in peers:
            if not inbox[peer]:
                link.read(peer)
            while not inbox[peer] or link.unsent:
                if since is None:
                    since = time.monotonic()
                # The last message of a neighbour that is not `direct` may still be on its way.
                if gone := [other for other in link.closed if other in direct and other in peers and not inbox[other]]:
                    link.poll(0)
                    self.fail_for_absence(gone)
                self.check(since)
                if not inbox[peer] or link.unsent:
                    link.poll(self.do_chores())
        return [inbox[peer].popleft() for peer in peers]

    def _exchange_in_store(self, body: bytes, group: tuple[int, ...]) -> list[bytes]:
        """Ranks outside the group do not listen, and so pass nothing on. Groups speak only while they are set up."""
        self._exchanges[group] += 1
        name = f"exchange/{hashlib.sha256(repr(group).encode()).hexdigest()[:16]}/{self._exchanges[group]}"
        keys, since = [f"{name}/{member}" for member in group], time.monotonic()
        try:
            self.store.set(f"{name}/{self.rank}", body.hex() + " ")
            while not self.store.check(keys):
                self.check(since)
                self._link.poll(min(self.do_chores(), 0.001 + (time.monotonic() - since) / 10))
            return [bytes.fromhex(text.decode()) for text in self.store.multi_get(keys)]
        except dist.DistError as error:
            self.fail_for_lost_connection(error)

    def _deliver(self, peer: int, kind: int, body: bytes) -> None:
        if kind <= _MessageKind.DATA:
            self._inbox[peer].append((kind, body))
        elif kind == _MessageKind.FAILURE:
            if self._reported is None and self._routes.has_relays:
                self._link.send(self._neighbours, kind, body)
            self._reported = self._reported or body.decode()
        elif kind == _MessageKind.ROLL_CALL:
            self._link.send([peer], _MessageKind.PRESENT)
            if self._routes.has_relays:
                self._call_roll(body.decode())
        elif kind == _MessageKind.PRESENT:
            self._present.add(peer)
        else:
            self._exited.add(peer)

    def _call_roll(self, waited: str) -> None:
        if self._roll_call is None:
            self._roll_call = waited
            self._link.send(self._neighbours, _MessageKind.ROLL_CALL, waited.encode(errors="replace"))

    def _fail_out_of_step(
        self, own: tuple[int, bytes], peers: Sequence[int], heard: list[tuple[int, bytes]]
    ) -> NoReturn:
        ranks_by_call, behind = defaultdict(list), CallRecord("still in the call before")
        for rank, (kind, body) in sorted([(self.rank, own), *zip(peers, heard)]):
            ranks_by_call[CallRecord.decode(body) if kind == _MessageKind.CALL else behind].append(rank)
        deeds = {name_ranks(ranks): str(call) for call, ranks in ranks_by_call.items()}
        self.fail(RankError("the ranks are out of step", **deeds, fix=advice(ranks_by_call)))

    def _fail_for_stall(self) -> NoReturn:
        """The peer that this rank waits for may itself be waiting for another, so ask everybody."""
        self._call_roll(f"{self._doing()}, and waited {self.timeout:g} s")
        self._await_report(_ROLL_CALL_SECONDS)
        if silent := set(self._neighbours) - self._present - self._link.closed.keys():
            fix = "find what holds it up; if it is only slow, pass a larger timeout="
            self.fail(RankError(f"{name_ranks(silent)} stalled: {self._roll_call}", fix=fix))
        if self._link.closed:
            self.fail_for_absence(self._link.closed)
        if self._routes.has_relays:  # The neighbours of the one that stalls were asked later.
            self._await_report(2 * _ROLL_CALL_SECONDS)
        self.fail(RankError(f"the ranks are waiting for each other: {self._roll_call}", fix=IN_STEP_FIX))

    def _await_report(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._reported is None and time.monotonic() < deadline:
            self._link.poll(CHECK_SECONDS)
        if self._reported is not None:
            self.fail(RankError(self._reported))

    def _doing(self) -> str:
        return f"rank {self.rank} was in {self.what or 'a collective'}"


class JointCall:
    """The span of one method that every rank must run alike, or every one of a `group`. Calls may nest."""

    __slots__ = ("_group", "_outer", "_peers", "_timeout", "_what")

    def __init__(self, peers: Peers, what: str | CallRecord, timeout: float, group: Sequence[int] = ()) -> None:
        self._peers, self._timeout, self._group = peers, timeout, group
        self._what = CallRecord(what) if isinstance(what, str) else what

    def __enter__(self) -> None:
        peers = self._peers
        self._outer = peers.what
        peers.timeout = self._timeout
        try:
            if 0 < len(self._group) < peers.size:
                peers.enter_among(self._what, self._group)
            else:
                peers.enter(self._what)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        peers = self._peers
        try:
            if error is not None:
                self._report(error)
            else:
                peers.confirm()
                for hook in peers.on_leave if self._outer is None else ():
                    hook()
        except BaseException as interruption:
            self._report(interruption)
            raise
        finally:
            peers.what = self._outer

    def _report(self, error: BaseException) -> None:
        summary = f"{type(error).__name__}: {str(error)[:2000]}".removesuffix(": ")
        self._peers.give_up(f"rank {self._peers.rank} failed in {self._what} with {summary}")


_joined: dict[tuple[int, int], Peers] = {}


def join(timeout: float) -> Peers:
    """The peers of this process, met on first use."""
    identity = (job.rank(), job.world_size())
    if identity not in _joined:
        _joined[identity] = Peers(timeout)
    return _joined[identity]
