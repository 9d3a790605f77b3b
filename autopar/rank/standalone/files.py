"""The files that hold an exported program's values. All load with `weights_only=True`."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError

WEIGHTS_FILE, OPTIMIZER_FILE, STATE_FILE, CONSTANTS_FILE = "weights.pt", "optimizer.pt", "state.pt", "constants.pt"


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
