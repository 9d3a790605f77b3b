"""Opens a path that holds weights, whatever its format. Values are read later, and only where they are needed."""

from __future__ import annotations

import functools
import json
import pickle
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from autopar.errors import CheckpointError, some
from autopar.runtime.checkpoint.agreement import summary
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.reader import Checkpoint, is_checkpoint

_FORMATS = "an autopar checkpoint, a safetensors file, a Hugging Face folder, or a state dict from torch.save"
# The most specific first: a folder often has the same weights in two formats, or an adapter beside them.
_IN_A_FOLDER = (
    *("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def open_weights(path: Path) -> tuple[dict[str, Any], dict[str, Stored], list[str]]:
    """The state dict, with a `Stored` for each tensor; the non-persistent buffers; and those that a step wrote."""
    if not path.exists():
        raise CheckpointError(f'startup\'s path "{path}" does not exist', fix=f"the local path of {_FORMATS}")
    if is_checkpoint(path):
        checkpoint = Checkpoint(path)
        model = {name: checkpoint.get("model", name) for name in checkpoint.names("model")}
        buffers = {name: checkpoint.get("buffers", name) for name in checkpoint.names("buffers")}
        return model, buffers, checkpoint.get("program")["written_buffers"]
    files = [path]
    if path.is_dir():
        files = next((found for pattern in _IN_A_FOLDER if (found := sorted(path.glob(pattern)))), [])
    if not files:
        raise CheckpointError(f'the folder "{path}" holds no weights', fix=_FORMATS)
    values: dict[str, Any] = {}
    for file in files:
        more = _indexed(file) if file.name.endswith(".index.json") else _file(file)
        if twice := [name for name in more if name in values]:
            raise CheckpointError(f'several files in "{path}" have {some(twice)}', fix="the path of one file")
        values |= more
    return values, {}, []


def _indexed(index: Path) -> dict[str, Any]:
    try:
        listed = {name: index.parent / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f'the index "{index}" is damaged', why=summary(error)) from error
    if missing := sorted({file.name for file in listed.values() if not file.is_file()}):
        raise CheckpointError(f'"{index.parent}" is incomplete: its index lists {some(missing)}, which it lacks')
    files = {file: _file(file) for file in dict.fromkeys(listed.values())}
    if missing := [name for name, file in listed.items() if name not in files[file]]:
        raise CheckpointError(f'"{index.parent}" is incomplete: its files lack {some(missing)}')
    return {name: files[file][name] for name, file in listed.items()}


def _file(file: Path) -> dict[str, Any]:
    with open(file, "rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{" or file.suffix == ".safetensors"
    return _safetensors(file) if is_safetensors else _torch_saved(file)


def _safetensors(file: Path) -> dict[str, Any]:
    def read(name: str) -> Tensor:
        # The tensor maps the file, so only the pages that a rank copies are read, and they go when it does.
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name)

    try:
        with safe_open(file, "pt") as opened:
            mapped = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise CheckpointError(f'the safetensors file "{file}" is truncated or damaged', why=summary(error)) from error
    return {name: _stored(tensor, functools.partial(read, name)) for name, tensor in mapped.items()}


def _torch_saved(file: Path) -> dict[str, Any]:
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise CheckpointError(
                f'"{file}" holds objects that cannot be loaded without running code',
                fix="torch.save(model.state_dict(), path)",
            ) from error
        raise CheckpointError(f'"{file}" is truncated, damaged or no file of weights', fix=_FORMATS) from error
    if not isinstance(loaded, Mapping):
        raise CheckpointError(f'"{file}" holds a {type(loaded).__name__}, not a state dict', fix=_FORMATS)
    inner = (loaded.get(key) for key in ("model", "state_dict", "model_state_dict"))
    values = next((each for each in inner if isinstance(each, Mapping)), loaded)
    return {
        str(name): _stored(value, value.detach) if isinstance(value, Tensor) and not value.is_meta else value
        for name, value in values.items()
    }


def _stored(like: Tensor, read: Any) -> Stored:
    return Stored(tuple(like.shape), like.dtype, [(tuple(map(range, like.shape)), read)])


def model_names(keys: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Each key's name in the model. If none is among `names`, add or drop the one prefix that makes most of them so.

    A base model's file has "h.0.attn.weight" where the model with a head has "transformer.h.0.attn.weight".
    """
    unchanged = {key: key for key in keys}
    if any(key in names for key in keys):
        return unchanged
    votes = Counter((prefix, True) for name in names for prefix, rest in _splits(name) if rest in keys)
    votes.update((prefix, False) for key in keys for prefix, rest in _splits(key) if rest in names)
    most = max(votes.values(), default=0)
    winners = [change for change, count in votes.items() if count == most]
    if len(winners) != 1 or 2 * most <= min(len(keys), len(names)):
        return unchanged
    prefix, adds = winners[0]
    changed = {key: prefix + key if adds else key.removeprefix(prefix) for key in keys}
    return unchanged | {key: name for key, name in changed.items() if name in names}


def _splits(name: str) -> list[tuple[str, str]]:
    return [(name[: at + 1], name[at + 1 :]) for at, letter in enumerate(name) if letter == "."]
