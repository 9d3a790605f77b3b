"""Puts a function around each collective that the ranks start."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autopar.rank.transports.base import Group, Work
from autopar.runtime.executors import RankComm

_KINDS = {name: name for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")}
_KINDS |= {"send": "send", "recv": "recv", "gather_pieces": "all_gather", "reduce_pieces": "reduce_scatter"}

Around = Callable[[RankComm, str, Group, Callable[[], Work]], Work]
"""Gets the rank, the kind of collective, its group and the call that starts it."""


@contextlib.contextmanager
def intercepted(comms: Sequence[RankComm], around: Around) -> Iterator[None]:
    for comm in comms:
        comm.transport = _Intercepted(comm, around)
    try:
        yield
    finally:
        for comm in comms:  # After a failure, the executor has put a new one in place.
            comm.transport = getattr(comm.transport, "intercepted", comm.transport)


class _Intercepted:
    def __init__(self, comm: RankComm, around: Around) -> None:
        self.intercepted, self._comm, self._around = comm.transport, comm, around

    def __getattr__(self, name: str) -> Any:
        def start(group: Group, *args: Any, **kwargs: Any) -> Work:
            return self._around(self._comm, _KINDS[name], group, functools.partial(method, group, *args, **kwargs))

        method = getattr(self.intercepted, name)
        return start if name in _KINDS else method
