"""Turns a checkpoint's weights into one safetensors file, without the model."""

from __future__ import annotations

import os
import secrets
import warnings
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from autopar.errors import AutoparWarning, CheckpointError, some
from autopar.runtime.checkpoint.agreement import as_checkpoint_error
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.reader import Checkpoint


def convert(checkpoint: str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Returns the file: `out` if that ends in ".safetensors", and else "model.safetensors" in the folder `out`."""
    file = Path(out) if Path(out).suffix == ".safetensors" else Path(out) / "model.safetensors"
    try:
        _write(_tensors(Checkpoint(Path(checkpoint))), file)
    except (OSError, SafetensorError, KeyError) as error:  # A KeyError is a dtype that safetensors lacks.
        raise as_checkpoint_error(error, f'converting "{checkpoint}" to "{file}"') from error
    return file


def _tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """safetensors has no ties, and a strict `load_state_dict` wants every name, so each alias gets a copy."""
    values = {name: checkpoint.get("model", name) for name in checkpoint.names("model")}
    if left := [name for name, value in values.items() if not isinstance(value, Stored | Tensor)]:
        warnings.warn(f"safetensors holds only tensors, so {some(left)} is left out", AutoparWarning, stacklevel=3)
    return {
        name: value.whole() if isinstance(value, Stored) else value.contiguous()
        for name, value in values.items()
        if name not in left
    }


def _write(tensors: dict[str, Tensor], file: Path) -> None:
    if file.is_dir():
        raise CheckpointError(f'"{file}" is a folder', fix="another name")
    file.parent.mkdir(parents=True, exist_ok=True)
    pending = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    try:
        pending.touch()
        mode = pending.stat().st_mode  # safetensors makes files that only their owner can read.
        save_file(tensors, pending, metadata={"format": "pt"})
        pending.chmod(mode)
        with open(pending, "rb+") as stream:
            os.fsync(stream.fileno())
        os.replace(pending, file)
    finally:
        pending.unlink(missing_ok=True)
