"""The main program of a rank that we spawned."""

from __future__ import annotations

import io
import json
import multiprocessing.spawn
import os
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback
import zipfile
from pathlib import Path
from typing import Any

import torch

from autopar.errors import LaunchError, RankError
from autopar.runtime.control import job
from autopar.runtime.control.preemption import listener
from autopar.runtime.launch import outside
from autopar.runtime.launch.reports import JobFolder


def main(path: str) -> None:
    folder = JobFolder(Path(path))
    task = json.loads(folder.task.read_text())
    rank, pid = job.rank(), os.getpid()
    threading.Thread(target=_end_with_parent, args=(task["parent"], folder), daemon=True).start()
    listener.on_listen.append(folder.announce)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    try:
        if "script" in task:
            outside.run_script(task["script"], job.world_size(), task["args"])
        else:
            _call_function(folder, task, rank)
    except BaseException as error:
        clean_exit = isinstance(error, SystemExit) and not error.code
        if clean_exit or os.getpid() != pid:
            raise
        if error is listener.exit:
            folder.saved(rank).write_text(str(error.code))
            raise
        # The launching process shows the first cause alone, so nothing is printed here.
        folder.report(rank, _describe(rank, error), echo=_is_echo(error))
        sys.exit(1)


def _call_function(folder: JobFolder, task: dict[str, Any], rank: int) -> None:
    multiprocessing.spawn.prepare(task["setup"])
    if _mentions_main(folder.call):
        os.environ[outside.IMPORTING_MAIN] = "1"
        multiprocessing.spawn.prepare(task["main"])
        del os.environ[outside.IMPORTING_MAIN]
    try:
        fn, args = torch.load(folder.call, weights_only=False)
    except (AttributeError, ImportError) as error:
        raise LaunchError(
            "this rank cannot import the function or one of its arguments",
            why=error,
            fix='define it at the top level of a file, outside `if __name__ == "__main__":`',
        ) from None
    torch.save(fn(*args), folder.result(rank))


def _mentions_main(saved: Path) -> bool:
    """Importing the main module runs its top level again, so it is done only where something comes from it."""
    with zipfile.ZipFile(saved) as archive:
        return any(b"__main__" in archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))


def _is_echo(error: BaseException) -> bool:
    """The user's own torch.distributed calls notice a peer's end too, with a RuntimeError from gloo."""
    return isinstance(error, RankError) or (isinstance(error, RuntimeError) and " by peer" in str(error))


def _describe(rank: int, error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"rank {rank} exited with " + (
            f"code {error.code}" if isinstance(error.code, int) else f'"{error.code}"'
        )
    frames = error.__traceback__
    launcher_files = (__file__, outside.__file__, runpy.run_path.__code__.co_filename)
    while frames is not None and frames.tb_frame.f_code.co_filename in launcher_files:
        frames = frames.tb_next
    # A RankError tells the whole story, and the error of gloo behind it would only distract.
    lines = traceback.format_exception(type(error), error, frames, chain=not isinstance(error, RankError))
    return f"rank {rank} raised {type(error).__name__}\n\n{''.join(lines).rstrip()}"


def _end_with_parent(parent: int, folder: JobFolder) -> None:
    """A launching process that was killed outright cannot stop its ranks, so they stop themselves."""
    while os.getppid() == parent and folder.path.exists():
        time.sleep(1)
    shutil.rmtree(folder.path, ignore_errors=True)
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGTERM)
