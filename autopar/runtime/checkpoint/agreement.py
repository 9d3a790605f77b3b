"""Turns a failure on any rank into the same CheckpointError on all of them, after which they can go on together."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from autopar.errors import AutoparError, CheckpointError, SpecError
from autopar.runtime.executors import Executor

_AGREED = "raised_on_every_rank"


@contextlib.contextmanager
def calling(executor: Executor, method: str, path: str | os.PathLike[str]) -> Iterator[Path]:
    """`executor.call` for a method that takes a path. An error of `agreed` is raised outside, so the job survives."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise SpecError(f"{method} takes a path, not {path!r:.60}", fix=f'program.{method}("checkpoints/latest")')
    folder, failure = Path(os.fsdecode(path)), None
    with executor.call(f'{method}("{folder}")'), torch.inference_mode(False):
        executor.confirm()  # A rank that saves alone must not touch the folder.
        try:
            yield folder.expanduser()
        except CheckpointError as error:
            if _AGREED not in vars(error):
                raise
            failure = error
    if failure is not None:
        raise failure


def agreed(executor: Executor, doing: str, work: Callable[[], object]) -> list[Any]:
    """Run `work`, which must not communicate, and return each process's small, JSON-able result."""
    cause, result, failure = None, None, None
    try:
        result = work()
    except Exception as error:
        cause, known = error, as_checkpoint_error(error, doing)
        failure = known.message, {label: str(text) for label, text in known.details.items() if text is not None}
    outcomes = executor.every_rank([result, failure])
    failed = [rank for rank, (_, failure) in enumerate(outcomes) if failure is not None]
    if not failed:
        return [result for result, _ in outcomes]
    message, details = outcomes[failed[0]][1]
    shared = CheckpointError(message, **({"rank": failed[0]} if len(failed) < len(outcomes) else {}), **details)
    vars(shared)[_AGREED] = True
    raise shared from (cause.__cause__ if isinstance(cause, CheckpointError) else cause)


def as_checkpoint_error(error: Exception, doing: str) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    if isinstance(error, AutoparError):
        return CheckpointError(f"{doing} failed: {error.message}", **error.details)
    return CheckpointError(f"{doing} failed: {summary(error)}")


def summary(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f' ("{error.filename}")' if error.filename else "")
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]:.200}".removesuffix(": ")
