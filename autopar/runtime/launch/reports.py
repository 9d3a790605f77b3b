"""What spawned ranks hand to the launching process: results, the cause of a failure, and their output."""

from __future__ import annotations

import json
import signal
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO


@dataclass(frozen=True, order=True)
class Cause:
    """Why a rank failed. The least of several is the likeliest to have come first."""

    echo: bool
    """The rank only noticed that something was wrong with its peers."""
    time: float
    text: str


@dataclass(frozen=True)
class JobFolder:
    """The files of one job. Files, unlike pipes, take results of any size and outlive their writer."""

    path: Path

    @property
    def task(self) -> Path:
        return self.path / "task.json"

    @property
    def call(self) -> Path:
        return self.path / "call.pt"

    def result(self, rank: int) -> Path:
        return self.path / f"result-{rank}.pt"

    def announce(self, signals: list[int]) -> None:
        """Say that the ranks save on these signals, so that the launching process passes them on and waits."""
        for number in signals:
            (self.path / f"saves-on-{number}").touch()

    def announced(self) -> set[int]:
        return {int(path.name.rpartition("-")[2]) for path in self.path.glob("saves-on-*")}

    def saved(self, rank: int) -> Path:
        """Exists once the rank has saved on a signal, and is exiting for that reason."""
        return self.path / f"saved-{rank}"

    def report(self, rank: int, text: str, echo: bool = False) -> None:
        draft = self.path / f"draft-{rank}"
        draft.write_text(json.dumps(asdict(Cause(echo, time.time(), text))))
        draft.replace(self._report(rank))

    def first_cause(self, exit_codes: list[int | None], needs_result: bool) -> Cause | None:
        causes = []
        for rank, code in enumerate(exit_codes):
            if self._report(rank).exists():
                causes.append(Cause(**json.loads(self._report(rank).read_text())))
            elif self.saved(rank).exists():
                continue
            elif code or (code == 0 and needs_result and not self.result(rank).exists()):
                causes.append(Cause(False, 0, f"rank {rank} {_describe_exit(code)}"))
        return min(causes, default=None)

    def _report(self, rank: int) -> Path:
        return self.path / f"failure-{rank}.json"


def _describe_exit(code: int) -> str:
    if code == 0:
        return "exited before its function returned"
    if code > 0:
        return f"exited with code {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + ("; running out of memory is a common cause" if name == "SIGKILL" else "")


class Output:
    """Copies one stream of one rank to ours, in whole lines that start with the rank."""

    def __init__(self, rank: int, path: str, stream: TextIO) -> None:
        self._prefix = f"[rank {rank}] "
        self._source = open(path, "rb")  # noqa: SIM115
        self._stream = stream
        self._unfinished = b""

    def forward(self) -> None:
        *lines, rest = (self._unfinished + self._source.read()).split(b"\n")
        # A progress bar redraws its line after each carriage return; only its last state is worth showing.
        self._unfinished = rest[rest.rfind(b"\r", 0, -1) + 1 :]
        self._write([line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines])

    def close(self) -> None:
        with self._source:
            self.forward()
            if self._unfinished.strip():
                self._write([self._unfinished.rstrip(b"\r")])

    def _write(self, lines: list[bytes]) -> None:
        if lines:
            self._stream.write("".join(f"{self._prefix}{line.decode(errors='replace')}\n" for line in lines))
            self._stream.flush()
