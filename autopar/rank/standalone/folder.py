"""The files of an exported folder. `plan.py` describes the step, and the values load with `weights_only=True`."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from ..layouts import Layout


@dataclass(frozen=True)
class Value:
    """One input of the step: its global shape, and how the ranks hold it."""

    name: str
    role: str
    """One of "batch", "derived" (by `prologue.py`), "state", "borrowed" (read, but no parameter) and "number"."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout


@dataclass(frozen=True)
class Result:
    """Stands for the step's result with this index."""

    index: int


@dataclass(frozen=True)
class Description:
    mesh: dict[str, int]
    coordinates: list[tuple[int, ...]]
    """Of each rank."""
    groups: dict[tuple[str, ...], list[tuple[int, ...]]]
    """For each set of axes in use: the ranks that differ only along them."""
    device: str
    default_dtype: torch.dtype
    """Of torch, while the step was traced. It decides the dtype of a quotient of integers, for one."""
    arguments: dict[str, str]
    """The loss's parameters, and their kinds."""
    fixed: dict[str, str | None]
    """The arguments that are no tensors, and so are part of the code: their `repr`, if they are plain values."""
    strides: dict[str, tuple[int, ...]]
    """Of the batch, if the code holds only for those."""
    orders: dict[str, tuple[int, ...]]
    """The batch's dims from the outermost in memory, if the code holds for any strides in that order."""
    twins: dict[str, str]
    """The tensors of the batch that were an earlier one, passed again. The code reads that one."""
    inputs: list[Value]
    saved: dict[str, str]
    """For each key of the model's state dict: its input. Tied weights share one."""
    result: Any
    gradients: dict[str, Layout]
    """What a step without an optimizer returns."""
    trained: list[str]
    written: list[int]
    """The batch and borrowed inputs that the step changes."""
    draws: bool
    clip_norm: float | None
    optimizer: str | None
    """A class of `torch.optim`."""
    scheduled: bool
    """Whether it had a scheduler, which is not exported."""
    defaults: dict[str, Any]
    optimized: list[str | None]
    """The optimizer's parameters, in order. None is a frozen one from outside the model."""
    stepped: dict[str, Layout]
    """How the optimizer sees each of them, and holds its state."""


@dataclass(frozen=True)
class Sizing:
    """How the batch of a step with symbols may vary. Each function takes the symbols' values."""

    dims: dict[str, tuple[str, int]]
    """For each of the first symbols: a tensor of the batch, and its dim of that size. `prologue.py` reads the rest."""
    shapes: Callable[..., dict[str, tuple[int, ...]]]
    """Of the batch, from those first symbols."""
    guards: dict[int, dict[str, Callable[..., bool]]]
    """What the code assumes, by how many symbols each takes. An earlier one may keep a later one from dividing by 0."""
    layouts: Callable[..., dict[tuple[str, str], Layout]]
    """Of the inputs whose shapes may vary, by their roles and names."""


WEIGHTS_FILE, OPTIMIZER_FILE, STATE_FILE, CONSTANTS_FILE = "weights.pt", "optimizer.pt", "state.pt", "constants.pt"
PROLOGUE_FILE = "prologue.py"


def read_values(path: str | os.PathLike[str]) -> Any:
    """Mapped into memory, so that a rank reads only the parts that it takes."""
    try:
        return torch.load(Path(path).expanduser(), map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        why = getattr(error, "strerror", None) or "it is not a file of tensors and plain values from torch.save"
        raise CheckpointError(f'"{path}" cannot be read', why=why) from error


def write_values(folder: Path, files: Mapping[str, Any]) -> None:
    for name, values in files.items():
        with open(folder / name, "wb") as stream:
            torch.save(values, stream)


def run_source(path: Path) -> dict[str, Any]:
    """The names that a file defines. It is not imported, so that one process can use several exported folders."""
    scope: dict[str, Any] = {"__name__": path.stem}
    exec(compile(path.read_bytes(), path, "exec"), scope)
    return scope
