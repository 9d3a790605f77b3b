"""What a traced step checks when it runs, with no wait for the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from autopar.errors import AutoparError

_CHECKS: dict[str, tuple[type[AutoparError], dict[str, str]]] = {}
"""By the problem that it looks for: each one's error."""


def check_when_run(holds: Tensor, error: type[AutoparError], problem: str, **details: str) -> None:
    _CHECKS[problem] = error, details
    torch.ops.aten._assert_async.msg(holds, problem)


@contextlib.contextmanager
def explaining_checks() -> Iterator[None]:
    """A check inside the graph can only raise torch's own error, to which torch may add a backtrace."""
    try:
        yield
    except RuntimeError as error:
        for problem in _CHECKS.keys() & str(error).splitlines()[:1]:
            kind, details = _CHECKS[problem]
            raise kind(problem, **details) from None
        raise
