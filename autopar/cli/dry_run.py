"""Runs a user's script as far as its first compile, shows the plan, and ends the process there."""

from __future__ import annotations

import contextlib
import inspect
import multiprocessing
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch

from autopar import torch_private
from autopar.cli.one_rank import OneRank, comparison, measure
from autopar.errors import AutoparError, LaunchError, PlanError
from autopar.program import api
from autopar.program.compiled import Compiled
from autopar.program.engine import Engine
from autopar.program.program import Program
from autopar.runtime.control import job
from autopar.runtime.data.parts import Part, data_position
from autopar.runtime.executors import Executor
from autopar.trace import source
from autopar.trace.batch import Batch, Readable, with_values
from autopar.trace.traced import Use

_FIX = "give parallelize an example batch, as in inputs=(x, y); meta tensors will do"


def explain_script(
    path: str, args: Sequence[str], world_size: int, html: str | None, measured_rank: int | None = None
) -> NoReturn:
    """The script sees itself as rank 0 of `world_size`. If it never compiles a step, this raises."""
    if not os.path.isfile(path):
        raise LaunchError(f'there is no script "{path}"', fix="autopar explain train.py")
    if world_size < 1:
        raise LaunchError(f"the number of ranks must be at least 1, but is {world_size}")
    page = Path(html).expanduser().absolute() if html else None  # The script may change the working folder.
    dry_run = _DryRun(page, measured_rank, sys.stdout, sys.stderr)
    with job.assuming(world_size), torch_private.patched(api, "Engine", dry_run.engine), _as_main(path, args):
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise LaunchError(f'"{path}" exited before it compiled a step', why=f"exit({stop.code!r})") from None
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != path:
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames, file=dry_run.errors)
            raise LaunchError(f'"{path}" failed before it compiled a step') from None
    fix = _FIX if dry_run.engines else "call ap.parallelize in the script's own process, or through ap.launch"
    raise PlanError(f'"{path}" ended without compiling a step', fix=fix)


@contextlib.contextmanager
def _as_main(path: str, args: Sequence[str]) -> Iterator[None]:
    folders = [os.path.dirname(os.path.realpath(path)), *sys.path[1:]]
    with torch_private.patched(sys, "argv", [path, *args]), torch_private.patched(sys, "path", folders):
        yield


@dataclass
class _DryRun:
    page: Path | None
    measured_rank: int | None
    output: TextIO
    errors: TextIO
    """The command's own streams, which the script may have redirected."""
    engines: list[Engine] = field(default_factory=list)

    def engine(self, *args: Any, **kwargs: Any) -> Engine:
        self.engines.append(engine := _DryEngine(*args, **kwargs))
        engine.dry_run = self
        return engine

    def end(self, last: Callable[[], None]) -> NoReturn:
        """No exception would do: the script could catch it, or save its untrained model in a `finally`."""
        status = 1
        try:
            sys.stdout.flush()
            last()
            status = 0
        except AutoparError as error:
            print(f"{type(error).__name__}: {error}", file=self.errors)
        except BaseException:
            traceback.print_exc(file=self.errors)
        for worker in multiprocessing.active_children():  # Such as a data loader's.
            worker.kill()
        for stream in (self.output, self.errors):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(status)

    def show(self, program: Program) -> None:
        print(program.explain(), file=self.output)
        if program.mesh.size == job.world_size() == 1:
            print("This is the plan for one rank; -n N sets the world size that a mesh assumes.", file=self.output)
        if self.page:
            try:
                program.report(self.page)
            except OSError as error:
                raise LaunchError(f'"{self.page}" cannot be written', why=error.strerror) from None
            print(f"wrote {self.page}", file=self.output)


class _DryEngine(Engine):
    """Every way into a step ends at its plan, and every way to the weights in an error."""

    dry_run: _DryRun
    _compiling = False

    def connected(self) -> Executor:
        """A sharded loader asks for this. With all ranks in one process, it yields global batches."""
        return Executor(self.compiler.mesh, torch.device("cpu"))

    def data_position(self) -> tuple[int, int]:
        return data_position(self.compiler.mesh, 0)

    def batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], signature: inspect.Signature | None = None) -> Batch:
        """Every data rank is taken to have a part like the one that the script marked with `ap.local`."""
        parts, given = self.data_position()[1], Batch(signature or self.signature, args, kwargs).tensors
        batch = super().batch(args, kwargs, signature)
        if any(flags := [isinstance(tensor, Part) and not tensor.lineage for tensor in given]):
            keeps_values = self.dry_run.measured_rank is not None
            joined = [_repeated(t, parts, keeps_values) if is_part else t for t, is_part in zip(batch.tensors, flags)]
            batch.replace(joined, joined)

        def fetch(whole: Batch, read: Readable, replica: int | None) -> torch.Tensor:
            if not isinstance(read, int):
                return self._fetch(whole, read, replica)
            return with_values(
                _repeated(given[read].as_subclass(torch.Tensor), parts, True) if flags[read] else whole.tensors[read]
            )

        batch.fetch = fetch
        return batch

    def compile(self, batch: Batch) -> None:
        def last() -> None:
            self._compiling = True
            with torch.inference_mode(False):
                Engine.compile(self, batch)
                rank = self.dry_run.measured_rank
                one = None if rank is None else OneRank(self, batch, rank)
                self.dry_run.show(Program(self))
                if one:
                    self.dry_run.output.flush()
                    print(f"\n{comparison(one, measure(one))}", file=self.dry_run.output)

        self.dry_run.end(last)

    def run(self, method: str, use: Use, fn: Callable[..., Any], batch: Batch, optimizer: Any = None) -> Any:
        self.trace(use, fn, batch)

    def trace(self, use: Use, function: Callable[..., Any], batch: Batch) -> Compiled:
        if use == "function":
            self.start()
        if not self._compiling:
            self.compile(batch)
        return super().trace(use, function, batch)

    def start(self) -> None:
        def last() -> None:
            raise PlanError("the script uses the weights before it compiles a step", at=source.here()[0], fix=_FIX)

        self.dry_run.end(last)

    def load(self, path: Any) -> Any:
        self.start()


def _repeated(part: torch.Tensor, times: int, keeps_values: bool) -> torch.Tensor:
    rows = part.detach().to("cpu" if keeps_values and not part.is_meta else "meta")
    return torch.cat([rows] * times).requires_grad_(part.requires_grad)
