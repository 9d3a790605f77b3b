"""Names a call and its collectives in `torch.profiler`. While no profiler runs, it costs one test for each call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.profiler import record_function

from autopar.rank.transports.base import Group, Work
from autopar.runtime.executors import RankComm
from autopar.runtime.measuring.intercept import intercepted


@contextlib.contextmanager
def named(method: str, comms: Sequence[RankComm]) -> Iterator[None]:
    """Gives ranges such as "autopar::step", "autopar::all_reduce(dp)" and "autopar::wait all_reduce(dp)"."""
    with intercepted(comms, _start), record_function(f"autopar::{method}"):
        yield


def _start(comm: RankComm, kind: str, group: Group, start: Callable[[], Work]) -> Work:
    label = f"{kind}({', '.join(comm.axes_of(group))})"
    with record_function(f"autopar::{label}"):
        return _NamedWork(start(), label)


class _NamedWork:
    def __init__(self, work: Any, label: str) -> None:
        self._work, self._label = work, label

    @property
    def done(self) -> bool:
        return self._work.done

    def wait(self) -> None:
        with record_function(f"autopar::wait {self._label}"):
            self._work.wait()
