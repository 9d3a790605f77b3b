"""A job that we start: one process for each rank on this host, through torch's elastic `start_processes`."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autopar import torch_private
from autopar.errors import LaunchError, RankError
from autopar.rank.transports.backends import LAUNCH_ORDER
from autopar.runtime.control import job
from autopar.runtime.launch.reports import JobFolder, Output

_POLL_SECONDS = 0.05
# A RankError is usually an echo, so the rank that caused it gets a moment to tell its own story.
_ECHO_SECONDS = 2.0
_STOP_SECONDS = 4
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
_USER_SIGNALS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_WORKER = "import sys; sys.path.append({path!r}); from autopar.runtime.launch.worker import main; main(sys.argv[1])"


def run_function(fn: Callable[..., Any], nprocs: int, args: tuple[object, ...]) -> list[Any]:
    main = _main_module()
    name = getattr(fn, "__qualname__", repr(fn))
    try:
        pickle.dumps(fn)
        importable = bool(main) or getattr(fn, "__module__", None) != "__main__"
    except (pickle.PicklingError, AttributeError, TypeError):
        importable = False
    if not importable:
        raise LaunchError(
            f"the other processes cannot import {name}",
            why="a lambda, a nested function or one defined in a notebook exists only in this process",
            fix="define it at the top level of a file, and pass what it needs through args=",
        )
    with _job_folder() as folder:
        try:
            torch.save((fn, args), folder.call)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise LaunchError(
                f"the arguments of {name} cannot be sent to other processes",
                why=error,
                fix="pass plain values and tensors, and build the rest inside the function",
            ) from error
        _run(folder, nprocs, {"setup": {"sys_path": list(map(str, sys.path)), "sys_argv": sys.argv}, "main": main})
        return [torch.load(folder.result(rank), weights_only=False) for rank in range(nprocs)]


def run_script(path: str, nprocs: int, args: list[str]) -> None:
    if not os.path.isfile(path):
        raise LaunchError(f'there is no script "{path}"', fix="autopar run -n 2 train.py")
    with _job_folder() as folder:
        _run(folder, nprocs, {"script": path, "args": args})


def _main_module() -> dict[str, str]:
    """How another process finds the main module, in the terms of `multiprocessing.spawn.prepare`."""
    main = sys.modules["__main__"]
    name, path = getattr(main.__spec__, "name", None), getattr(main, "__file__", None)
    if name:
        return {"init_main_from_name": name}
    return {"init_main_from_path": os.path.abspath(path)} if path and os.path.isfile(path) else {}


@contextlib.contextmanager
def _job_folder() -> Iterator[JobFolder]:
    """A private folder. A signal that stopped the job takes its usual course once the folder is gone."""
    try:
        with tempfile.TemporaryDirectory(prefix="autopar-") as path:
            yield JobFolder(Path(path))
    except _Stopped as stopped:
        received = stopped.received
    else:
        return
    signal.raise_signal(received)
    raise RankError(f"the job was stopped by {received.name}")


class _Stopped(Exception):
    def __init__(self, received: signal.Signals) -> None:
        self.received = received


def _run(folder: JobFolder, nprocs: int, task: dict[str, object]) -> None:
    # Imported here, as it takes a while and only the launching process needs it.
    from torch.distributed.elastic import multiprocessing as elastic

    folder.task.write_text(json.dumps({**task, "parent": os.getpid()}))
    job.allow_sockets(nprocs)
    store = job.serve_store()
    package_root = str(Path(__file__).parents[3])
    command = ("-c", _WORKER.format(path=package_root), str(folder.path))
    # Rank 0 keeps the terminal, so that its progress bars work.
    redirects = {rank: elastic.Std.ALL if rank else elastic.Std.NONE for rank in range(nprocs)}
    with torch_private.patched(logging.getLogger(elastic.api.__name__), "disabled", True), _Signals(folder) as signals:
        try:
            context: Any = elastic.start_processes(
                name="rank",
                entrypoint=sys.executable,
                args=dict.fromkeys(range(nprocs), command),
                envs={rank: _environment(rank, nprocs, store.port, folder.path.name) for rank in range(nprocs)},
                logs_specs=elastic.DefaultLogsSpecs(log_dir=str(folder.path), redirects=redirects),
            )
        except elastic.SignalException as error:
            raise _Stopped(error.sigval) from None
        signals.listen()
        processes = [context.subprocess_handlers[rank].proc for rank in range(nprocs)]
        outputs = [
            Output(rank, paths[rank], stream)
            for rank in range(1, nprocs)
            for paths, stream in ((context.stdouts, sys.stdout), (context.stderrs, sys.stderr))
        ]
        succeeded = False
        try:
            failure = _watch(folder, processes, outputs, store, signals, needs_result="script" not in task)
            succeeded = not (failure or signals.received)
        finally:
            context.close(signals.received or signal.SIGTERM, timeout=_STOP_SECONDS)
            if not succeeded and hasattr(os, "killpg"):
                for process in processes:
                    # Each rank leads its own process group, in which it may have left data loaders behind.
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
            for output in outputs:
                output.close()
            with warnings.catch_warnings():
                # elastic closes the log files only of ranks that it had to stop.
                warnings.simplefilter("ignore", ResourceWarning)
                context.subprocess_handlers.clear()
    if signals.received:
        raise _Stopped(signals.received)
    if failure:
        raise failure
    for saved in filter(Path.exists, map(folder.saved, range(nprocs))):
        raise SystemExit(int(saved.read_text()))


def _watch(
    folder: JobFolder,
    processes: list[Any],
    outputs: list[Output],
    store: dist.Store,
    signals: _Signals,
    needs_result: bool,
) -> RankError | None:
    """Wait until all ranks have ended, or one has failed. elastic's own wait would take 30 s to stop a stuck rank."""
    failing_since = None
    ended: set[int] = set()
    while not signals.received:
        time.sleep(_POLL_SECONDS)
        for output in outputs:
            output.forward()
        signals.pass_on(processes)
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            if code is not None and rank not in ended:
                ended.add(rank)
                store.set(job.exit_key(rank), "")
        cause = folder.first_cause(codes, needs_result)
        if len(ended) == len(codes):
            return RankError(cause.text) if cause else None
        if cause:
            failing_since = failing_since or time.monotonic()
            # A killed rank's peers may report a lost connection just before its death shows.
            if time.monotonic() - failing_since > (_ECHO_SECONDS if cause.echo else 4 * _POLL_SECONDS):
                return RankError(cause.text)
    return None


def _environment(rank: int, nprocs: int, port: int, run_id: str) -> dict[str, str]:
    """What torchrun would set, so that the ranks can also call `init_process_group` themselves."""
    defaults = {LAUNCH_ORDER: "1"}  # Also for a script that starts NCCL before autopar does.
    if not os.environ.get("MKL_NUM_THREADS"):
        defaults["OMP_NUM_THREADS"] = str(max(1, len(job.usable_cores()) // nprocs))
    if loopback := job.loopback_interface():
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return {
        **{name: os.environ.get(name) or value for name, value in defaults.items()},
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(nprocs),
        "LOCAL_WORLD_SIZE": str(nprocs),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "ROLE_RANK": str(rank),
        "ROLE_WORLD_SIZE": str(nprocs),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


class _Signals:
    """Notes a request to stop, and afterwards puts back the handlers that elastic replaces.

    A signal on which the ranks save is only passed on: they end by themselves, however long the save takes.
    """

    def __init__(self, folder: JobFolder) -> None:
        self.received: signal.Signals | None = None
        self._folder = folder
        self._for_ranks: list[int] = []
        self._before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            fatal = [number for number in _USER_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
            self._before = {number: signal.getsignal(number) for number in _STOP_SIGNALS + fatal}

    def __enter__(self) -> _Signals:
        return self

    def listen(self) -> None:
        """elastic's handlers raise, which a second Ctrl-C would do in the middle of the clean-up. They undo nohup."""
        for number, handler in self._before.items():
            signal.signal(number, handler if handler == signal.SIG_IGN else self._note)

    def pass_on(self, processes: list[Any]) -> None:
        for number in self._folder.announced() - self._before.keys() if self._before else ():
            self._before[number] = signal.signal(number, self._note)
        while self._for_ranks:
            number = self._for_ranks.pop(0)
            for process in processes:
                process.send_signal(number)  # Not to its group, whose data loaders would end.

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        if number in self._folder.announced():
            self._for_ranks.append(number)
        else:
            self.received = self.received or signal.Signals(number)
