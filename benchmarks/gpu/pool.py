"""Runs rows in processes of their own. They compile side by side, and all others are paused while one is timed."""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.gpu.rows import CONTENDERS, WORKLOADS, Outcome, Row, Settings

Serve = Callable[[list[Row], Settings, Connection], None]
TURN_SECONDS = 90
"""A row that is timed for this much longer than it should be has hung."""


def serve(rows: list[Row], settings: Settings, leader: Connection) -> None:
    from benchmarks.gpu import worker

    for row in rows:
        worker.run_row(row, settings, leader)
        worker.clean_up()


def _process(serving: Serve, rows: list[Row], settings: Settings, leader: Connection, cache: Path | None) -> None:
    os.setpgid(0, 0)  # Inductor's own processes are paused with this one.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4" if settings.device == "cuda" else "1")
    if cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=str(cache / "triton"))
    try:
        serving(rows, settings, leader)
    except Exception as error:  # After an error of CUDA, no later row could trust this process.
        traceback.print_exc()
        leader.send(("failed", f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"))


@dataclass(eq=False)
class Job:
    """Rows that one process runs in turn, as they share compiled code."""

    rows: list[Row]
    gibibytes: float
    is_cold: bool = True
    process: Any = None

    def signal(self, number: int) -> None:
        try:
            os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):  # It has no group of its own yet, or has ended.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


def jobs_of(rows: Sequence[Row]) -> list[Job]:
    """Those that compile come first, as they take longest."""
    groups: dict[tuple[str, bool, bool], list[Row]] = {}
    for row in sorted(rows, key=lambda r: not CONTENDERS[r.contender].compiles):
        contender = CONTENDERS[row.contender]
        groups.setdefault((row.workload, contender.compiles, contender.compiles and contender.is_autopar), []).append(
            row
        )
    return [Job(group, WORKLOADS[group[0].workload].gibibytes) for group in groups.values()]


class Pool:
    def __init__(
        self, settings: Settings, most_jobs: int, gibibytes: float, caches: Path | None, serving: Serve = serve
    ) -> None:
        """With a folder for `caches`, each process starts with an empty one."""
        self._settings, self._most_jobs, self._gibibytes, self._caches = settings, most_jobs, gibibytes, caches
        self._serving = serving
        # A fork saves importing torch again, but an import may have touched CUDA, which a fork cannot inherit.
        self._context: Any = multiprocessing.get_context("spawn" if settings.device == "cuda" else "forkserver")
        if settings.device != "cuda" and serving is serve:
            self._context.set_forkserver_preload(["benchmarks.gpu.worker"])
        self._waiting: list[Job] = []
        self._running: dict[Connection, Job] = {}
        self._pauses: list[tuple[float, float]] = []
        self._outcomes: dict[Row, Outcome] = {}

    def run(self, rows: Sequence[Row], seconds: float) -> dict[Row, Outcome]:
        """A row that is not done after `seconds`, or at an interrupt, has failed."""
        self._waiting, deadline, reason = jobs_of(rows), time.monotonic() + seconds, f"not done within {seconds:g} s"
        try:
            while (self._waiting or self._running) and time.monotonic() < deadline:
                self._start_what_fits()
                for connection in wait(list(self._running), deadline - time.monotonic())[:1]:
                    self._hear(connection)
        except KeyboardInterrupt:
            reason = "interrupted"
        finally:
            for connection in list(self._running):
                self._end(connection)
        return {row: self._outcomes.get(row, Outcome(reason)) for row in rows}

    def _start_what_fits(self) -> None:
        for job in list(self._waiting):
            taken = sum(each.gibibytes for each in self._running.values())
            if not self._running or (len(self._running) < self._most_jobs and taken + job.gibibytes <= self._gibibytes):
                ours, theirs = self._context.Pipe()
                cache = self._caches and self._caches / str(job.rows[0])
                job.process = self._context.Process(
                    target=_process, args=(self._serving, job.rows, self._settings, theirs, cache)
                )
                job.process.start()
                theirs.close()
                self._running[ours] = job
                self._waiting.remove(job)

    def _hear(self, connection: Connection) -> None:
        job, (kind, content) = self._running[connection], self._receive(connection)
        if kind == "ready":
            first_seconds = self._unpaused(*content)
            kind, content = self._time_alone(connection)
        row = job.rows.pop(0)
        if kind == "done":
            content.first_seconds, content.is_cold = first_seconds, job.is_cold
            job.is_cold = not CONTENDERS[row.contender].compiles
            self._outcomes[row] = content
        else:
            self._outcomes[row] = Outcome(content)
            self._waiting[:0] = [Job(job.rows, job.gibibytes)] if job.rows else []
            if (
                re.search("out of memory|alloc_failed", content.lower())
                and self._most_jobs > 1
                and job.gibibytes < float("inf")
            ):
                self._waiting.append(Job([row], float("inf")))  # Its neighbours may have taken the memory.
        print(f"{row}: {f'{content.step_seconds * 1e3:.2f} ms' if kind == 'done' else content}", file=sys.stderr)
        if kind != "done" or not job.rows:
            self._end(connection)

    def _receive(self, connection: Connection) -> tuple[str, Any]:
        try:
            return connection.recv()
        except (EOFError, OSError):
            process = self._running[connection].process
            process.join(5)
            return "failed", f"the process ended with the status {process.exitcode}"

    def _time_alone(self, connection: Connection) -> tuple[str, Any]:
        others, started = [job for each, job in self._running.items() if each is not connection], time.monotonic()
        for job in others:
            job.signal(signal.SIGSTOP)
        try:
            with contextlib.suppress(OSError):
                connection.send("go")
            has_answered = connection.poll(self._settings.seconds + TURN_SECONDS)
            return self._receive(connection) if has_answered else ("failed", "it hung while it was timed")
        finally:
            for job in others:
                job.signal(signal.SIGCONT)
            self._pauses.append((started, time.monotonic()))

    def _unpaused(self, start: float, stop: float) -> float:
        return stop - start - sum(max(0, min(stop, end) - max(start, begin)) for begin, end in self._pauses)

    def _end(self, connection: Connection) -> None:
        job = self._running.pop(connection)
        job.signal(signal.SIGKILL)
        job.process.join()
        connection.close()
