"""Which rank of which job this process is, whoever started it. Asking starts nothing."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from autopar.errors import LaunchError
from autopar.runtime.control.launchers import current_launch, whole_number

_assumed_sizes: list[int] = []


@contextlib.contextmanager
def assuming(size: int) -> Iterator[None]:
    """Have this one process plan as rank 0 of a job of `size` would, although nothing was launched."""
    _assumed_sizes.append(size)
    try:
        yield
    finally:
        _assumed_sizes.pop()


def is_assumed() -> bool:
    return bool(_assumed_sizes) and not launched()


def launched() -> bool:
    """Whether this process is one rank of a job: a launcher started it, or the user started a process group."""
    return _has_process_group() or current_launch() is not None


def rank() -> int:
    """This process's rank; 0 with no launcher."""
    if _has_process_group():
        return dist.get_rank()
    return launch.rank if (launch := current_launch()) else 0


def is_first_rank() -> bool:
    return rank() == 0


def world_size() -> int:
    """The number of processes in this job; 1 with no launcher."""
    if is_assumed():
        return _assumed_sizes[-1]
    if _has_process_group():
        return dist.get_world_size()
    return launch.size if (launch := current_launch()) else 1


def local_rank() -> int:
    """This rank's place among those of its host, where the launcher tells it; else its rank."""
    if os.environ.get("LOCAL_RANK"):
        return whole_number("LOCAL_RANK")
    launch = current_launch()
    return rank() if launch is None or launch.local_rank is None else launch.local_rank


def meeting_host() -> str | None:
    return launch.host if (launch := current_launch()) else os.environ.get("MASTER_ADDR")


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def allow_sockets(ranks: int) -> None:
    """gloo has one for each member of each group, and the store one for each rank. The usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 512 + 8 * ranks):
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


def loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def interface_with(address: str | None) -> str | None:
    """The network interface whose first IPv4 address this is, on Linux."""
    if sys.platform != "linux" or address is None:
        return None
    import fcntl

    get_address = 0x8915  # SIOCGIFADDR
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(handle, get_address, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def exit_key(rank: int) -> str:
    """The store key that our launcher sets when a rank has ended, so that nobody waits for it to join."""
    return f"autopar/exited/{rank}"


def open_store(timeout: float) -> dist.Store:
    """The key-value store in which the ranks meet. The default process group stays the user's to start or end."""
    if _has_process_group():
        assert dist.group.WORLD is not None
        return dist.group.WORLD.get_group_store()
    launch = current_launch()
    if launch is None or launch.size == 1:
        return dist.HashStore()
    host, port = launch.address()
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        server = _serve_on_loopback(host, port) if serves else None
        patience = timedelta(seconds=timeout)
        store = dist.TCPStore(host, port, None, serves, patience, wait_for_workers=False, multi_tenant=True)
        del server  # From here on the store keeps it alive.
    except (RuntimeError, ValueError, TypeError) as error:
        raise LaunchError(
            f"rank {launch.rank} could not meet the others at {host}:{port}",
            why=str(error).splitlines()[0],
            fix="check MASTER_ADDR and MASTER_PORT, and that every rank was started",
        ) from error
    # Two jobs that come to the same port must not take each other's ranks.
    return dist.PrefixStore(launch.job_name, store) if launch.job_name else store


def open_default_group(device: torch.device, timeout: float) -> None:
    if not _has_process_group():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        store, patience = dist.PrefixStore("default_group", open_store(timeout)), timedelta(seconds=timeout)
        dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), timeout=patience)


def serve_store(port: int = 0) -> dist.TCPStore:
    """A store that listens on loopback alone. It takes over a bound socket, so no other job can slip in on the port."""
    listener = socket.create_server(("127.0.0.1", port))
    return dist.TCPStore(
        "127.0.0.1",
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _serve_on_loopback(host: str, port: int) -> dist.TCPStore | None:
    """Where no launcher runs the store, rank 0 does, and torch would open it to every network. It reuses this one."""
    if host in ("127.0.0.1", "localhost"):
        with contextlib.suppress(OSError, OverflowError):  # torch then reuses the port's server, or reports the fault.
            return serve_store(port)
    return None


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()
