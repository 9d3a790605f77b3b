"""Turns a checkpoint's weights into one safetensors file, without the model."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from autopar.errors import AutoparWarning, CheckpointError, some
from autopar.rank.writing import check_free, replacing, replacing_together
from autopar.runtime.checkpoint.agreement import as_checkpoint_error
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.reader import Checkpoint

_METADATA = {"format": "pt"}


def convert(checkpoint: str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Returns the file: `out` if that ends in ".safetensors", and else "model.safetensors" in the folder `out`."""
    given = Path(out).expanduser()
    file = given if given.suffix == ".safetensors" else given / "model.safetensors"
    if file.is_dir():
        raise CheckpointError(f'"{file}" is a folder', fix="another name")
    try:
        opened = Checkpoint(Path(checkpoint).expanduser())
        if file is given:
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file.resolve()) as draft:
                save_file(_tensors(opened), draft, metadata=_METADATA)
        else:
            _refuse_hiding(given)
            check_free(given, [file.name], "convert")
            with replacing_together(given, "convert") as folder, replacing(folder / file.name) as draft:
                save_file(_tensors(opened), draft, metadata=_METADATA)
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


def _refuse_hiding(folder: Path) -> None:
    """Loaders prefer "model.safetensors" to the weights that a pretrained folder has under another name."""
    for other in (*folder.glob("model*.index.json"), *folder.glob("pytorch_model*")):
        raise CheckpointError(f'"{other}" would be hidden by a new model.safetensors beside it', fix="a new folder")
