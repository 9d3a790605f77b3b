"""Reads a process's place in its job from the variables that torchrun, mpirun or srun has set."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import zlib
from dataclasses import dataclass

from autopar import limits
from autopar.errors import LaunchError

LAUNCHER_FIX = "start the script with `autopar run -n N` or torchrun, or unset RANK and WORLD_SIZE"
_MPI_VARIABLES = (  # The rank and the size, in the job and then on this host.
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_MPI_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "MPIRUN_ID")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""From here on, Slurm's step numbers mean a batch script or salloc's shell."""
_PORTS = range(20000, 29000)
"""Below torchrun's, and those that the kernel hands out."""


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    local_rank: int | None = None
    first_host: str | None = None
    job_name: str = ""
    """Tells this job from others on its hosts, where the launcher gives no port of its own."""

    @property
    def host(self) -> str | None:
        """Where the ranks meet."""
        return os.environ.get("MASTER_ADDR") or self.first_host

    def address(self) -> tuple[str, int]:
        port = None
        if os.environ.get("MASTER_PORT"):
            port = whole_number("MASTER_PORT")
        elif self.job_name:
            port = _PORTS[zlib.crc32(self.job_name.encode()) % len(_PORTS)]
        if self.host is not None and port is not None:
            return self.host, port
        missing = " and ".join(n for n, value in [("MASTER_ADDR", self.host), ("MASTER_PORT", port)] if value is None)
        if self.launcher == "torchrun":
            raise LaunchError(f"RANK and WORLD_SIZE are set, but not {missing}", fix=LAUNCHER_FIX)
        raise LaunchError(
            f"{self.launcher} started {self.size} processes, which need {missing} to find each other",
            fix=f"{self.launcher} ... env MASTER_ADDR=<the host of rank 0> MASTER_PORT=29500 python train.py",
        )


def current_launch() -> Launch | None:
    """The innermost launcher counts: srun may start mpirun's daemons, and either may start torchrun."""
    if place := _place("RANK", "WORLD_SIZE"):
        return Launch("torchrun", *place)
    launch = _by_mpirun() or _by_srun()
    return launch if launch and launch.size > 1 else None


def whole_number(variable: str) -> int:
    text = os.environ[variable]
    if not text.strip().isdecimal() or len(text) > 20:
        raise LaunchError(f'{variable} is "{text:.60}", which is not a whole number', fix=_fix(variable))
    return int(text)


def first_host(hosts: str) -> str:
    """Of a list as Slurm writes it: "gpu[07-09,12],cpu1" begins with "gpu07"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _by_mpirun() -> Launch | None:
    for rank, size, local_rank, local_size in _MPI_VARIABLES:
        if place := _place(rank, size):
            if rank == "PMI_RANK" and local_rank not in os.environ and place == _slurm_place():
                return None  # `srun --mpi=pmi2` sets these too.
            host = "127.0.0.1" if _optional(local_size) == place[1] else None
            name = next(filter(None, map(os.environ.get, _MPI_JOB_NAMES)), "") or (_hydra_proxy() if host else "")
            return Launch("mpirun", *place, _optional(local_rank), host, name)
    return None


def _hydra_proxy() -> str:
    """MPICH names no job. But all ranks of a host have a socket to one process, and Linux tells its id."""
    with contextlib.suppress(KeyError, ValueError, OSError, AttributeError):
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link:
            pid = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
        return f"hydra{pid}" if pid > 0 else ""
    return ""


def _by_srun() -> Launch | None:
    place, step = _slurm_place(), _slurm_step()
    if place is None or (place[0] == 0 and _is_in_sruns_shell(step)):
        return None
    hosts = os.environ.get("SLURM_STEP_NODELIST", "")
    is_one_host = _optional("SLURM_STEP_NUM_NODES") == 1 or first_host(hosts) == hosts != ""
    host = "127.0.0.1" if is_one_host else first_host(hosts) or None
    return Launch("srun", *place, _optional("SLURM_LOCALID"), host, f"{os.environ.get('SLURM_JOB_ID')}.{step}")


def _slurm_step() -> str:
    return os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")


def _slurm_place() -> tuple[int, int] | None:
    """A batch script has a rank and a number of tasks too, but is no step, and runs once."""
    step = _slurm_step()
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP:
        return None
    return _place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") or _place("SLURM_PROCID", "SLURM_NTASKS")


def _is_in_sruns_shell(step: str) -> bool:
    """`srun --pty bash` is a step whose other tasks have ended. Steps that it starts inherit its variable."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return step == "0"
    return True


def _place(rank_variable: str, size_variable: str) -> tuple[int, int] | None:
    if not (os.environ.get(rank_variable) and os.environ.get(size_variable)):
        return None
    rank, size = whole_number(rank_variable), whole_number(size_variable)
    limits.RANKS.check(size, f"{size_variable} is")
    if rank >= size:
        problem = f"{rank_variable} is {rank}, which is not below {size_variable}, {size}"
        raise LaunchError(problem, fix=_fix(rank_variable))
    return rank, size


def _optional(variable: str) -> int | None:
    return whole_number(variable) if os.environ.get(variable) else None


def _fix(variable: str) -> str:
    return LAUNCHER_FIX if variable in ("RANK", "WORLD_SIZE") else f"correct {variable}, or unset it"
