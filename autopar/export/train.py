"""Trains the exported step. It needs torch alone.

    torchrun --nproc-per-node N train.py --batches batches.pt --save trained

Or, in a script of your own that torchrun starts:

    from train import Trainer

    trainer = Trainer()
    for x, y in loader:  # The global batch, the same on every rank.
        loss = trainer.step(x, y)
    weights = trainer.state_dict()
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from autopar.rank.checksums import checksum, describe_settings, draws_key
from autopar.rank.errors import AutoparError, CheckpointError, PlanError, SpecError, some
from autopar.rank.layouts import Layout
from autopar.rank.standalone.batch import BatchForm, filled
from autopar.rank.standalone.comm import Connection
from autopar.rank.standalone.folder import (
    CONSTANTS_FILE,
    OPTIMIZER_FILE,
    PROLOGUE_FILE,
    STATE_FILE,
    WEIGHTS_FILE,
    Description,
    Value,
    read_values,
    run_source,
    write_values,
)
from autopar.rank.standalone.reads import ReadChecker
from autopar.rank.standalone.update import StandaloneUpdate
from autopar.rank.torch_private import count_as_stepped
from autopar.rank.update.scaling import Scaling
from autopar.rank.writing import check_free, latest, replacing_together

FOLDER = Path(__file__).resolve().parent


class Trainer:
    """One rank of the step. Every rank calls the same methods with the same arguments, and gets whole results."""

    def __init__(
        self,
        weights: Mapping[str, Tensor] | str | os.PathLike[str] | None = None,
        resume: str | os.PathLike[str] | None = None,
        timeout: float = 1800,
        constant: bool = False,
    ) -> None:
        """Start from the exported values, or `resume` from a folder that `save` wrote.

        `weights` is a state dict, or a file with one, to start from. A process group that has been started is used.
        With `constant`, an optimizer that had a scheduler goes on without one.
        """
        described = run_source(FOLDER / "plan.py")
        self._plan: Description = described["PLAN"]
        plan, values = self._plan, Path(resume or FOLDER).expanduser()
        self._comm = comm = Connection(plan, timeout)
        self.rank, self.batch_form = comm.rank, BatchForm(plan, described.get("SIZING"))
        state = read_values(latest(values, STATE_FILE))
        wholes = self._first_values(state, read_values(latest(values, WEIGHTS_FILE)), weights)
        self._shards = {
            value.name: comm.shard(wholes[value], value.layout, copy=True).to(value.dtype)
            for value in self._inputs("state")
        }
        self.borrowed = {
            value.name: wholes[value].to(comm.device, value.dtype, copy=True) for value in self._inputs("borrowed")
        }
        """The other tensors that the loss reads, whole. They may be changed in place between steps."""
        self._seed, self._draws = state["seed"], state["draws"]
        self._scaling = Scaling(plan.clip_norm, state.get("loss_scale"), state.get("good_steps", 0))
        self._updater, self._lacks_schedule = None, plan.scheduled and not constant
        if plan.optimizer:
            self._updater = StandaloneUpdate(plan, comm, self._scaling, read_values(latest(values, OPTIMIZER_FILE)))
        self._constants = read_values(FOLDER / CONSTANTS_FILE)
        self._prologue = run_source(FOLDER / PROLOGUE_FILE)["prologue"] if described.get("READS") else None
        code = run_source(FOLDER / "ranks" / f"rank_{comm.rank}.py")
        self._forward, self._taken = self._bound(code), [plan.inputs[index] for index in code["INPUTS"]]
        self._buckets = [torch.zeros(numel, dtype=dtype, device=comm.device) for numel, dtype in code["BUCKETS"]]

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """For a scheduler, or to change the settings of its groups. Whoever takes it looks after the schedule."""
        self._lacks_schedule = False
        return self._checked_updater().inner

    @property
    def grad_norm(self) -> Tensor | None:
        """The latest step's global gradient norm, before clipping. It is measured only with clipping or fp16."""
        return self._scaling.grad_norm

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Forward, backward and the update, on the global batch as the loss takes it. Returns what the loss returns."""
        self._checked_updater()
        return self.run(self.batch_form.named(args, kwargs))[0]

    def value_and_grad(self, /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor | None]]:
        """For a program without an optimizer: what the loss returns, and each trained parameter's whole gradient."""
        if self._updater:
            raise PlanError("this step ends with its update", fix="step(batch), or export a program with no optimizer")
        return self.run(self.batch_form.named(args, kwargs))

    def run(self, named: dict[str, Any]) -> tuple[Any, dict[str, Tensor | None]]:
        """The step on a batch that is given by argument and path, as in `{"batch.input_ids": ids}`."""
        if self._lacks_schedule:
            raise PlanError(
                "the optimizer had a scheduler, which is not exported",
                fix="make one for trainer.optimizer; to go on without, --constant or Trainer(constant=True)",
            )
        plan, comm, batch = self._plan, self._comm, self.batch_form.tensors(named)
        checks = [*self.batch_form.sizes, *map(checksum, batch.values())]
        described = f"{checks}{self._updater and describe_settings(self._updater.inner)}"
        comm.compare(
            zlib.crc32(described.encode()),
            "have different batches or optimizer settings",
            fix="give every rank the same, global batch, and step schedulers on all of them",
        )
        with _as_traced(plan):
            self._scaling.grad_norm = None
            given = {"batch": batch, "derived": self._derived(batch)}
            layouts = self.batch_form.layouts()
            inputs = [self._read(each, given, layouts.get((each.role, each.name), each.layout)) for each in self._taken]
            results, shards, written = self._forward(comm, self._updater, *inputs, *self._buckets)
            self._scaling.after_step()
            if self._updater:
                self._updater.forget()
                count_as_stepped(self._updater.inner)
            self._draws += plan.draws
            for value, new in zip(map(plan.inputs.__getitem__, plan.written), written):
                (batch if value.role == "batch" else self.borrowed)[value.name].copy_(new)
            gradients = {name: comm.whole(own, layout) for (name, layout), own in zip(plan.gradients.items(), shards)}
        return filled(plan.result, results), {} if self._updater else {
            name: gradients.get(name) for name in plan.trained
        }

    def state_dict(self, rank: int | None = None) -> dict[str, Tensor]:
        """Whole CPU tensors, for the plain model's `load_state_dict`. With `rank`, the others get an empty dict."""
        wholes = self._gather(self._plan.saved.values(), rank)
        return {key: wholes[name] for key, name in self._plan.saved.items() if name in wholes}

    def optimizer_state_dict(self, rank: int | None = None) -> dict[str, Any]:
        """Whole CPU tensors, for the plain optimizer's `load_state_dict`. With `rank`, the others get an empty dict."""
        return self._checked_updater().state_dict(keep=self._receives(rank))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Have rank 0 write all values to `folder`, for `resume`. Its `weights.pt` is the plain model's state dict."""
        state = {"seed": self._seed, "draws": self._draws, **self._scaling.state_dict()}
        state["buffers"] = self._gather(self._shards.keys() - self._plan.saved.values(), rank=0)
        state["borrowed"] = {name: tensor.cpu() for name, tensor in self.borrowed.items()}
        files = {STATE_FILE: state, WEIGHTS_FILE: self.state_dict(rank=0)}
        files |= {OPTIMIZER_FILE: self.optimizer_state_dict(rank=0)} if self._updater else {}
        if self.rank == 0:
            with replacing_together(Path(folder).expanduser(), "save", also="export") as draft:
                write_values(draft, files)
        self._comm.compare(0, "are out of step", fix="call save on every rank")

    def _inputs(self, role: str) -> list[Value]:
        return [value for value in self._plan.inputs if value.role == role]

    def _first_values(self, state: Mapping[str, Any], saved: Mapping[str, Tensor], weights: Any) -> dict[Value, Tensor]:
        given = read_values(weights) if isinstance(weights, str | os.PathLike) else weights or {}
        if not isinstance(given, Mapping):
            raise CheckpointError(f"weights is {type(given).__name__}", fix="a state dict, or a file with one")
        values = {value.name: value for value in (*self._inputs("borrowed"), *self._inputs("state"))}
        wholes: dict[Value, Tensor] = {}
        for source in (state["borrowed"], state["buffers"], saved, given):
            found: dict[Value, Tensor] = {}
            for key, tensor in source.items():
                if (value := values.get(self._plan.saved.get(key, key))) is None:
                    raise CheckpointError(f'the exported model has no tensor "{key}"', fix="this model's state dict")
                if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.shape != value.shape:
                    raise CheckpointError(f'"{key}" must be a tensor with values, of the shape {list(value.shape)}')
                if value in found and not found[value].is_set_to(tensor) and not found[value].equal(tensor):
                    raise CheckpointError(f'"{key}" is tied to "{value.name}", but has other values')
                found[value] = tensor.detach()
            wholes |= found
        if missing := [name for name, value in values.items() if value not in wholes]:
            raise CheckpointError(
                f"the model was exported from the meta device, with no values for {some(missing)}",
                fix="train.py --weights FILE, or Trainer(weights=state_dict)",
            )
        kept = [key for key in saved if values[self._plan.saved.get(key, key)] not in found]
        if kept and any(key in saved for key in given):
            raise CheckpointError(
                f"the weights lack {some(kept)}", fix=f'if that is meant, torch.load("{WEIGHTS_FILE}") | weights'
            )
        return wholes

    def _bound(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        """The rank's `forward`, with a `self` that has the constants, and the pieces of its loops at any depth."""
        constants = {name: each.to(self._comm.device, copy=True) for name, each in self._constants.items()}
        module = SimpleNamespace(**constants)
        module.sizes = self.batch_form.sizes
        for name in code["PIECES"]:
            piece = run_source(FOLDER / "ranks" / f"rank_{self.rank}_{name}.py")
            setattr(module, name, functools.partial(piece["forward"], module))
        return functools.partial(code["forward"], module)

    def _derived(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The further inputs. It raises, on every rank, if the step's Python would take another branch."""

        def whole(role: str, name: str) -> Tensor:
            if role == "state":
                return self._gather([name], rank=None)[name]
            tensors = {"batch": batch, "borrowed": self.borrowed, "constant": self._constants}[role]
            return tensors[name].detach().cpu()

        derived = self._prologue(ReadChecker(self.batch_form, whole)) if self._prologue else {}
        return {name: tensor.contiguous() for name, tensor in derived.items()}

    def _read(self, value: Value, given: Mapping[str, Mapping[str, Tensor]], layout: Layout) -> Tensor:
        if value.role == "state":
            return self._shards[value.name]
        if value.role == "number":
            number = draws_key(self._seed, self._draws) if value.name == "key" else self._scaling.loss_scale
            return torch.tensor(number, dtype=value.dtype, device=self._comm.device)
        return self._comm.shard(given.get(value.role, self.borrowed)[value.name], layout)

    def _gather(self, names: Iterable[str], rank: int | None) -> dict[str, Tensor]:
        wanted, keep, wholes = set(names), self._receives(rank), {}
        for value in (value for value in self._inputs("state") if value.name in wanted):
            whole = self._comm.whole(self._shards[value.name], value.layout)
            if keep:
                wholes[value.name] = whole.cpu()
        return wholes

    def _receives(self, rank: int | None) -> bool:
        if rank is not None and rank not in range(size := len(self._plan.coordinates)):
            raise SpecError(f"there is no rank {rank!r}", fix=f"a rank from 0 to {size - 1}, or None for all")
        return rank in (None, self.rank)

    def _checked_updater(self) -> StandaloneUpdate:
        if self._updater is None:
            raise PlanError("this program was exported without an optimizer", fix="value_and_grad(batch)")
        return self._updater


@contextlib.contextmanager
def _as_traced(plan: Description) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(plan.default_dtype)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(plan.device, enabled=False):
            yield
    finally:
        torch.set_default_dtype(before)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Train the exported step. Start one process for each rank.")
    batches = "a torch.save'd list of global batches, each a tuple of arguments or a dict of keywords"
    parser.add_argument("--batches", metavar="FILE", help=f"{batches} (default: one made-up batch)")
    parser.add_argument("--steps", type=int, metavar="N", help="default: one for each batch, or 10 on the made-up one")
    parser.add_argument("--weights", metavar="FILE", help="a torch.save'd state dict to start from")
    parser.add_argument("--resume", metavar="FOLDER", help="go on from what --save wrote")
    parser.add_argument("--save", metavar="FOLDER", help="write the weights and all other state there at the end")
    parser.add_argument("--constant", action="store_true", help="go on without the scheduler that the optimizer had")
    options = parser.parse_args(argv)
    if options.steps is not None and options.steps < 0:
        parser.error("--steps cannot be negative")
    try:
        _train(Trainer(options.weights, options.resume, constant=options.constant), options)
    except AutoparError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0


def _train(trainer: Trainer, options: argparse.Namespace) -> None:
    say = functools.partial(print, flush=True) if trainer.rank == 0 else lambda text: None
    form = trainer.batch_form
    if options.save and trainer.rank == 0:  # Now, and not after the training.
        check_free(Path(options.save).expanduser(), [STATE_FILE, WEIGHTS_FILE, OPTIMIZER_FILE], "save", also="export")
    if options.batches:
        loaded = read_values(options.batches)
        if not isinstance(loaded, list) or not loaded:
            raise SpecError(f'"{options.batches}" holds no list of batches', fix="torch.save([(x, y), ...], file)")
        batches = [form.named((), each) if isinstance(each, dict) else form.named(_listed(each), {}) for each in loaded]
    else:
        say("Training on a made-up batch; --batches FILE gives real ones.")
        batches = [form.made_up()] * 10
    steps = len(batches) if options.steps is None else options.steps
    for number, batch in zip(range(1, steps + 1), itertools.cycle(batches)):
        result = trainer.run(batch)[0]
        loss = result["loss"] if isinstance(result, dict) else _listed(result)[0]
        say(f"step {number}  loss {loss.item():.6f}")
    if options.save:
        trainer.save(options.save)


def _listed(item: Any) -> Sequence[Any]:
    return item if isinstance(item, tuple | list) else [item]


if __name__ == "__main__":
    sys.exit(main())
