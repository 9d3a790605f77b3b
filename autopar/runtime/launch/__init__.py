"""Starting a job: one process for each rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from autopar import limits
from autopar.errors import LaunchError
from autopar.runtime.control.job import assuming, is_assumed, launched, rank, world_size
from autopar.runtime.launch import outside, spawn

__all__ = ["launch", "launch_script", "launched", "rank", "world_size"]

Result = TypeVar("Result")


def launch(fn: Callable[..., Result], nprocs: int, args: Sequence[object] = ()) -> list[Result]:
    """Run `fn(*args)` on `nprocs` ranks, and return their results by rank.

    `fn` must be importable, and `args` and the results picklable. If a rank fails, all are stopped, and a RankError
    shows the first cause. Under a launcher such as torchrun this process already is a rank, and nothing is spawned.
    """
    _check_count(nprocs)
    if not callable(fn):
        raise LaunchError(f"launch needs a function, but got {type(fn).__name__}", fix="ap.launch(main, 2)")
    if not isinstance(args, tuple | list):
        raise LaunchError(f"args must be a tuple, but is {type(args).__name__}", fix="args=(value,)")
    if is_assumed():
        with assuming(nprocs):
            return [fn(*args)] * nprocs
    if launched():
        return outside.run_function(fn, nprocs, tuple(args))
    return spawn.run_function(fn, nprocs, tuple(args))


def launch_script(path: str, nprocs: int, args: Sequence[str] = ()) -> None:
    """Run a Python file as the main program of `nprocs` ranks."""
    _check_count(nprocs)
    if launched():
        outside.run_script(path, nprocs, list(args))
    else:
        spawn.run_script(path, nprocs, list(args))


def _check_count(nprocs: object) -> None:
    if isinstance(nprocs, bool) or not isinstance(nprocs, int) or nprocs < 1:
        raise LaunchError(f"the number of processes must be a whole number of at least 1, but is {nprocs!r}")
    if not (launched() or is_assumed()):
        limits.DEVICES_PER_HOST.check(nprocs, "the number of processes is")
