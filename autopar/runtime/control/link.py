"""Sockets between neighbouring ranks, for short control messages. Tensors travel by the transports.

A message takes microseconds where a gloo collective takes a millisecond, it can be awaited together with news of a
failure, and the end of a socket tells exactly which rank is gone. The addresses come from torch's store.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from autopar.errors import LaunchError, RankError
from autopar.runtime.control import job
from autopar.runtime.control.routes import Routes

_HEADER = struct.Struct("<BiQ")  # the kind of message, its author if it is for all ranks or else -1, and its length
_GREETING = struct.Struct("<32sI")  # the listener's secret, and the caller's rank
_LATEST_ATTEMPT = "autopar/attempt"


@dataclass(frozen=True)
class RankLocation:
    """Where a rank runs."""

    network: str
    """Ranks with equal values reach each other on loopback."""
    host: str
    """Ranks with equal values can share memory. Each torchrun agent counts as a host of its own."""
    cores: list[int]


class ControlLink:
    """Ordered messages to a neighbour, or to all ranks. Only `poll` blocks, and only for as long as it is told.

    A rank passes on what is for all as it reads it. So once it has everybody's, nobody waits for it any more.
    """

    def __init__(
        self, rank: int, routes: Routes, sockets: dict[int, socket.socket], deliver: Callable[[int, int, bytes], None]
    ) -> None:
        self._rank, self._routes = rank, routes
        self.closed: dict[int, float] = {}
        """When each peer's socket was seen to end."""
        self.unsent: dict[int, bytearray] = {}
        self._sockets = sockets
        self._deliver = deliver
        self._unread = {peer: bytearray() for peer in sockets}
        self._selector = selectors.DefaultSelector()
        for peer, connection in sockets.items():
            connection.setblocking(False)
            if connection.family != getattr(socket, "AF_UNIX", None):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def send(self, neighbours: Iterable[int], kind: int, body: bytes = b"") -> None:
        self._queue(neighbours, _HEADER.pack(kind, -1, len(body)) + body)

    def broadcast(self, kind: int, body: bytes) -> None:
        self._queue(self._routes.contacts, _HEADER.pack(kind, self._rank, len(body)) + body)

    def _queue(self, peers: Iterable[int], message: bytes) -> None:
        for peer in peers:
            if peer in self.unsent:
                self.unsent[peer] += message
            elif (sent := self._write(peer, message)) < len(message):
                self.unsent[peer] = bytearray(memoryview(message)[sent:])
                self._selector.modify(self._sockets[peer], selectors.EVENT_READ | selectors.EVENT_WRITE, peer)

    def read(self, peer: int) -> None:
        """Deliver the messages that have arrived from `peer`, if that is a neighbour."""
        if peer in self.closed or peer not in self._sockets:
            return
        try:
            data = self._sockets[peer].recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.closed[peer] = time.monotonic()
            self.unsent.pop(peer, None)
            self._selector.unregister(self._sockets[peer])
            return
        unread = self._unread[peer]
        unread += data
        while len(unread) >= _HEADER.size:
            kind, author, length = _HEADER.unpack_from(unread)
            end = _HEADER.size + length
            if len(unread) < end:
                break
            body = bytes(unread[_HEADER.size : end])
            if author >= 0 and (onward := self._routes.onward[peer]):
                self._queue(onward, bytes(unread[:end]))
            del unread[:end]
            self._deliver(peer if author < 0 else author, kind, body)

    def poll(self, seconds: float) -> None:
        """Read and write what can be, waiting up to `seconds` for the first chance."""
        for key, events in self._selector.select(seconds):
            peer = key.data
            if events & selectors.EVENT_READ:
                self.read(peer)
            if events & selectors.EVENT_WRITE and (unsent := self.unsent.get(peer)):
                del unsent[: self._write(peer, unsent)]
                if not unsent:
                    del self.unsent[peer]
                    self._selector.modify(key.fileobj, selectors.EVENT_READ, peer)

    def own_address(self, peer: int) -> str:
        return self._sockets[peer].getsockname()[0].removeprefix("::ffff:")

    def close(self) -> None:
        for connection in self._sockets.values():
            connection.close()
        self._selector.close()

    def _write(self, peer: int, data: bytes | bytearray) -> int:
        if peer in self.closed:
            return len(data)
        try:
            return self._sockets[peer].send(data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # The peer is gone. Reading finds that out, after its last words.


class Rendezvous:
    """The first contact between the ranks, through the store."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._root, self._rank, self._size, self._timeout = store, rank, size, timeout
        card = {"token": secrets.token_hex(8), "place": vars(_this_place())}
        cards = self._call_together(card) if rank == 0 else self._answer(card)
        self.places = [RankLocation(**each["place"]) for each in cards]

    def _call_together(self, card: dict[str, Any]) -> list[Any]:
        """Rank 0 names this attempt, and lists those who answer under that name.

        A launcher keeps one store for a restarted job, with whatever the dead had written by then. No count tells
        the attempts apart: a rank may die before it counts, and torchrun's agents each count for themselves.
        """
        self.store = self._attempt(card["token"])
        self._root.set(_LATEST_ATTEMPT, card["token"])
        cards = self._share("card", card)
        self.store.set("cards", json.dumps(cards))
        return cards

    def _answer(self, card: dict[str, Any]) -> list[Any]:
        """Answer each attempt that the store names, until one lists this very process."""
        attempt, is_over = None, False
        for waited in _polls():
            if self._root.check([_LATEST_ATTEMPT]) and attempt != (latest := self._root.get(_LATEST_ATTEMPT).decode()):
                attempt, is_over, self.store = latest, False, self._attempt(latest)
                self.store.set(f"card/{self._rank}", json.dumps(card))
            if attempt is not None and not is_over and self.store.check(["cards"]):
                cards = json.loads(self.store.get("cards"))
                if len(cards) == self._size and cards[self._rank] == card:
                    break
                is_over = True
            if waited > self._timeout and attempt is not None and not is_over:
                self._check_absent(self._absent("card"), waited)
            self._check_absent([0], waited)
        return cards

    def _attempt(self, name: str) -> dist.Store:
        return dist.PrefixStore(f"autopar/{name}", self._root)

    def open_sockets(self, neighbours: list[int]) -> dict[int, socket.socket]:
        """Each rank calls its lower neighbours and answers the higher ones. Nothing listens afterwards."""
        if self._size == 1:
            return {}
        secret = secrets.token_hex(16)
        listener, address = self._listen()
        with listener:
            cards = self._share("address", {"address": address, "secret": secret})
            sockets = {peer: self._call(peer, **cards[peer]) for peer in neighbours if peer < self._rank}
            listener.settimeout(self._timeout)
            while absent := [peer for peer in neighbours if peer not in sockets]:
                try:
                    connection, _ = listener.accept()
                except TimeoutError:
                    raise self._absence(absent) from None
                caller = _greeted_by(connection, secret)
                if caller in absent:
                    sockets[caller] = connection
                else:
                    connection.close()
        return sockets

    def _listen(self) -> tuple[socket.socket, Any]:
        if len({place.network for place in self.places}) > 1:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            listener = socket.create_server(("", 0), family=family, backlog=self._size, dualstack_ipv6=both)
            return listener, [reachable_name(), listener.getsockname()[1]]
        if sys.platform == "linux":
            name = f"\0autopar-{secrets.token_hex(8)}"  # The leading zero byte keeps it out of the file system.
            return socket.create_server(name, family=socket.AF_UNIX, backlog=self._size), name
        listener = socket.create_server(("127.0.0.1", 0), backlog=self._size)
        return listener, listener.getsockname()

    def _call(self, peer: int, address: Any, secret: str) -> socket.socket:
        try:
            if isinstance(address, str):
                connection = socket.socket(socket.AF_UNIX)
                connection.connect(address)
            else:
                connection = socket.create_connection(tuple(address), self._timeout)
            connection.sendall(_GREETING.pack(secret.encode(), self._rank))
        except OSError as error:
            raise LaunchError(
                f"rank {self._rank} cannot reach rank {peer} at {address!r}",
                why=error,
                fix="check that the rank is alive, and that the hosts reach each other on any TCP port",
            ) from error
        return connection

    def _share(self, topic: str, value: object) -> list[Any]:
        keys = [f"{topic}/{rank}" for rank in range(self._size)]
        self.store.set(keys[self._rank], json.dumps(value))
        for waited in _polls():
            if self.store.check(keys):
                break
            if waited > min(1, self._timeout):
                self._check_absent(self._absent(topic), waited)
        return [json.loads(text) for text in self.store.multi_get(keys)]

    def _absent(self, topic: str) -> list[int]:
        return [rank for rank in range(self._size) if not self.store.check([f"{topic}/{rank}"])]

    def _check_absent(self, absent: list[int], waited: float) -> None:
        if exited := [rank for rank in absent if self._root.check([job.exit_key(rank)])]:
            raise RankError(
                f"{name_ranks(exited)} exited before joining, while rank {self._rank} needs it",
                fix="every rank must call the same program methods",
            )
        if absent and waited > self._timeout:
            raise self._absence(absent)

    def _absence(self, ranks: list[int]) -> RankError:
        return RankError(
            f"{name_ranks(ranks)} did not join within {self._timeout:g} s",
            fix="every rank must call the same program methods; if it is only slow, pass a larger timeout=",
        )


def _polls() -> Iterator[float]:
    """The seconds so far, for ever, with pauses that grow."""
    start = time.monotonic()
    while True:
        yield (waited := time.monotonic() - start)
        time.sleep(min(0.002 + waited / 10, 1))


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 3" or "ranks 0, 2"."""
    ordered = sorted(ranks)
    shown = ", ".join(map(str, ordered[:8])) + (f" and {len(ordered) - 8} more" if len(ordered) > 8 else "")
    return f"rank {shown}" if len(ordered) == 1 else f"ranks {shown}"


def _greeted_by(connection: socket.socket, secret: str) -> int | None:
    """The caller's rank, or None for a stranger."""
    connection.settimeout(10)
    with contextlib.suppress(OSError, struct.error), connection.makefile("rb", buffering=0) as stream:
        greeting = b""
        while len(greeting) < _GREETING.size and (more := stream.read(_GREETING.size - len(greeting))):
            greeting += more
        offered, caller = _GREETING.unpack(greeting)
        if secrets.compare_digest(offered, secret.encode()):
            return caller
    return None


def _this_place() -> RankLocation:
    network = host = socket.gethostname()
    with contextlib.suppress(OSError):
        # Containers may share a host name and yet see neither each other's loopback nor each other's processes.
        network += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
        host = network + os.readlink("/proc/self/ns/pid")
    return RankLocation(network, f"{host} {os.environ.get('GROUP_RANK', '')}", job.usable_cores())


def reachable_name() -> str:
    """This host's address on the network that leads to the store."""
    master = job.meeting_host()
    if master:
        with contextlib.suppress(OSError):
            family, _, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # This sends nothing: it only picks a route.
                own = probe.getsockname()[0]
            # A host often resolves its own name to loopback, while the others resolve it properly.
            return master if own.startswith("127.") or own == "::1" else own
    return socket.gethostname()
