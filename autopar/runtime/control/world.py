"""One rank's connection to the others: the choice of backend and device, the transport, and the checks around it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from autopar.errors import AutoparWarning, LaunchError, RankError, with_details
from autopar.rank.transports.backends import gpu_identity, own_gpu
from autopar.rank.transports.base import Group
from autopar.runtime.control import job
from autopar.runtime.control.call_table import CallTable
from autopar.runtime.control.fingerprint import CallRecord
from autopar.runtime.control.link import name_ranks
from autopar.runtime.control.peers import JointCall, Peers, join
from autopar.runtime.transports import segments
from autopar.runtime.transports.processes import ProcessTransport

BACKENDS = ("local", "gloo", "nccl", "shm")
_DEVICE_TYPES = {"gloo": ("cpu", "cuda"), "nccl": ("cuda",), "shm": ("cpu", "cuda")}

# Programs come and go, but closing a group takes all of its ranks, so a process keeps its transports for all of them.
_transports: dict[tuple[Peers, str, torch.device], ProcessTransport] = {}


def checked_device(device: Any) -> torch.device:
    if device is None:
        return default_device()
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = torch.device("meta")
    if chosen.type == "meta":
        raise LaunchError(f"a program cannot run on the device {device!r}", fix='"cpu" or "cuda"')
    if chosen.type == "cuda" and chosen.index is None and torch.cuda.is_available():
        return default_device()
    return torch.device("cpu") if chosen.type == "cpu" else chosen


def default_device() -> torch.device:
    """This rank's GPU if there is one, else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return own_gpu(job.local_rank() if job.launched() else 0)


def choose_backend(backend: str | None, device: torch.device) -> str:
    """The backend that was asked for, by argument or by AUTOPAR_BACKEND, or else the best one. Starts nothing."""
    origin = None
    if backend is None and os.environ.get("AUTOPAR_BACKEND"):
        backend, origin = os.environ["AUTOPAR_BACKEND"], "the variable AUTOPAR_BACKEND"
    if backend is None:
        backend = "local" if not job.launched() else "nccl" if device.type == "cuda" else "shm"
    if backend not in BACKENDS:
        names = ", ".join(f'"{name}"' for name in BACKENDS)
        raise LaunchError(f'there is no backend "{backend}"', at=origin, fix=f"one of {names}")
    if backend != "local" and device.type not in _DEVICE_TYPES[backend]:
        needed, fitting = _DEVICE_TYPES[backend][0], '"shm" or "gloo"' if device.type == "cpu" else '"local"'
        raise LaunchError(
            f'the backend "{backend}" moves {needed} tensors, but the device is {device}',
            at=origin,
            fix=f'backend={fitting}, or device="{needed}"',
        )
    return backend


class World:
    """What one program needs to talk to its copies on the other ranks."""

    def __init__(self, peers: Peers, transport: ProcessTransport, timeout: float) -> None:
        self.rank, self.size = peers.rank, peers.size
        self.transport = transport
        self._peers = peers
        self._timeout = timeout

    def call(self, what: str | CallRecord, group: Group = ()) -> contextlib.AbstractContextManager[None]:
        """Wrap a method that communicates. `what` describes it, and must be equal on all ranks, or in the `group`.

        Entering does not block. The calls are compared before any collective gives a result, and at the latest on
        leaving. An exception that leaves the block reaches the peers as a RankError, and every later call raises one.
        """
        return JointCall(self._peers, what, self._timeout, group)

    def confirm(self) -> None:
        """Return once every rank is known to be in the current call."""
        self._peers.confirm()

    def must_amend(self) -> bool:
        """Whether the ranks' plans for the current, tentative call differ."""
        self._peers.confirm()
        return self._peers.must_amend

    def amend(self, plan: str) -> None:
        self._peers.amend(plan)

    def compare(self, record: CallRecord, group: Group) -> None:
        records = list(map(CallRecord.decode, self._peers.exchange(record.encode(), group)))
        if len(set(records)) > 1:
            deeds = {name_ranks(r for r, own in zip(group, records) if own == each): str(each) for each in records}
            fix = "give them the same batch and the same seed, and run the same code around the module"
            self._peers.fail(RankError("ranks that share a data rank differ", **deeds, fix=fix))

    def host_of(self, rank: int) -> str:
        return self._peers.places[rank].host

    def open_groups(self, groups: Sequence[Group]) -> None:
        """Prepare groups for collectives. Every rank passes the same list, with the groups that it is not in."""
        new = [group for group in dict.fromkeys(groups) if not self.transport.knows(group)]
        if not new:
            return
        listed = ", ".join(map(str, new))
        if len(listed) > 80:
            listed = f"{len(new)} groups #{hashlib.sha256(listed.encode()).hexdigest()[:8]}"
        with self.call(f"open_groups({listed}) on {self.transport.backend}"):
            self.confirm()
            for group in new:
                self.transport.open(group)

    def all_objects(self, obj: object) -> list[Any]:
        """Every rank's `obj`, by rank, after a trip through JSON."""
        with self.call(self._peers.what or "all_objects()"):
            return self._peers.exchange_objects(obj, range(self.size))


def connect(backend: str, device: torch.device, timeout: float) -> World:
    """Join the other ranks. Every rank calls this; only the first call for a backend communicates."""
    assert backend != "local", "the local backend has no other processes"
    choose_backend(backend, device)
    if not (dist.is_available() and (dist.is_nccl_available() if backend == "nccl" else dist.is_gloo_available())):
        library = "NCCL" if backend == "nccl" else "gloo"
        raise LaunchError(f"this build of torch lacks {library}", fix='another build, or backend="local"')
    if device.type == "cuda":
        device = default_device() if device.index is None else device
        torch.cuda.set_device(device)
    peers = join(timeout)
    peers.timeout = timeout
    if (peers, backend, device) not in _transports:
        with JointCall(peers, f'parallelize(backend="{backend}")', timeout):
            _share_call_table(peers)
            usable = "shm" if backend == "nccl" and _share_gpus(peers, device) else backend
        name = f"transport{sum(owner is peers for owner, _, _ in _transports)}"
        _transports[peers, backend, device] = ProcessTransport(peers, usable, device, name)
    world = World(peers, _transports[peers, backend, device], timeout)
    world.open_groups([tuple(range(world.size))])
    return world


def _share_gpus(peers: Peers, device: torch.device) -> bool:
    """Whether any two ranks are on one GPU. All groups then do without NCCL, so that ranks wait in only one way."""
    gpus = peers.exchange_objects(gpu_identity(device), range(peers.size))
    if len(set(gpus)) == len(gpus):
        return False
    if peers.rank == 0:
        shared = max(gpus, key=gpus.count)
        ranks = name_ranks(rank for rank, gpu in enumerate(gpus) if gpu == shared)
        message = f"{ranks} share a GPU, which NCCL refuses, so tensors travel through the host, which is slower"
        fix = 'a GPU for each rank, or backend="shm" to silence this'
        warnings.warn(with_details(message, fix=fix), AutoparWarning, stacklevel=2)
    return True


def _share_call_table(peers: Peers) -> None:
    if peers.call_table is None and segments.SUPPORTED and len({place.host for place in peers.places}) == 1:
        with contextlib.suppress(segments.Unavailable):
            memory = segments.share(peers, tuple(range(peers.size)), CallTable.bytes_needed(peers.size))
            peers.call_table = CallTable(memory, peers.rank, peers.size)
