"""A job that something else started, such as torchrun. This process is one of its ranks, and spawns nothing."""

from __future__ import annotations

import io
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch

from autopar.errors import LaunchError
from autopar.runtime.control import job
from autopar.runtime.control.peers import JointCall, join

IMPORTING_MAIN = "AUTOPAR_IMPORTING_MAIN"
"""This variable is set while a spawned rank imports the user's script to find its function."""
_JOIN_SECONDS = 600
_FOREVER = float("inf")


def run_function(fn: Callable[..., Any], nprocs: int, args: tuple[object, ...]) -> list[Any]:
    if IMPORTING_MAIN in os.environ:
        raise LaunchError(
            "the script calls launch when it is imported, and every rank imports it to find the function",
            fix='put the call under `if __name__ == "__main__":`',
        )
    _check_size(nprocs)
    peers = join(_JOIN_SECONDS)
    try:
        result = io.BytesIO()
        torch.save(fn(*args), result)
    except BaseException as error:
        peers.give_up(f"rank {peers.rank} failed with {type(error).__name__}: {error}")
        raise
    # One rank may work for hours after the others have returned.
    with JointCall(peers, "the end of launch()", _FOREVER):
        results = peers.exchange(result.getvalue(), range(nprocs))
    return [torch.load(io.BytesIO(result), weights_only=False) for result in results]


def run_script(path: str, nprocs: int, args: list[str]) -> None:
    """Run the file as `python path args` would."""
    _check_size(nprocs)
    sys.argv = [path, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    runpy.run_path(path, run_name="__main__")


def _check_size(nprocs: int) -> None:
    if nprocs != job.world_size():
        raise LaunchError(
            f"{nprocs} processes were asked for, but this one is already a rank of a job of {job.world_size()}",
            fix=f"ask for {job.world_size()}, or run the script with plain python",
        )
