"""Opens a path that holds weights, whatever its format. Values are read later, and only where they are needed."""

from __future__ import annotations

import functools
import json
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from autopar import torch_private
from autopar.errors import CheckpointError, some
from autopar.ir.files import read_json
from autopar.rank.writing import PENDING
from autopar.runtime.checkpoint.agreement import summary
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.reader import Checkpoint, is_checkpoint

_FORMATS = "a checkpoint, a safetensors file, a Hugging Face or peft folder, or a state dict from torch.save"
# A folder often has the same weights in two formats. First comes what `from_pretrained` looks for, in its order.
_OF_A_MODEL = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("model-*-of-*.safetensors", "pytorch_model-*.bin", "*.safetensors.index.json", "*.safetensors"),
)
_OF_AN_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.\w+)")
_USUAL_KEYS = ("model", "state_dict", "model_state_dict")


@dataclass
class Weights:
    values: dict[str, Any]
    """The state dict. Each tensor of a file is a `Stored`."""
    optional: set[Stored] = field(default_factory=set)
    """The values of non-persistent buffers that no step has written."""
    is_file: bool = True
    has_own_names: bool = False
    """Whether autopar wrote it, with the names of the tensors and not those of a state dict's hooks."""
    is_pretrained: bool = False
    """Whether `save_pretrained` wrote it."""
    adapter: Mapping[str, Any] | None = None
    """The settings of peft's adapter, if it is one."""


def open_weights(path: Path) -> list[Weights]:
    """A model's weights, an adapter's, or both in that order."""
    if not path.exists():
        raise CheckpointError(f'startup\'s path "{path}" does not exist', fix=f"the local path of {_FORMATS}")
    if is_checkpoint(path):
        return [_checkpoint(Checkpoint(path, may_be_foreign=True))]
    if (path / PENDING).is_dir():
        fix = f'move the files of its folder "{PENDING}" into it, and remove that folder'
        raise CheckpointError(f'a save to "{path}" was interrupted, so it may have files of two saves', fix=fix)
    folder, groups = path.parent, [[path]]
    if path.is_dir():
        folder, groups = path, [_first(path, _OF_A_MODEL, _OF_AN_ADAPTER), _first(path, _OF_AN_ADAPTER, ())]
    found = []
    for files in filter(None, groups):
        if path.is_dir():
            _check_shards(files)
        found.append(weights := Weights(_joined(files)))
        if files[0].name in _OF_AN_ADAPTER:
            weights.adapter = _settings(folder / "adapter_config.json")
        else:
            weights.is_pretrained = (folder / "config.json").is_file() and files[0].match("*model*")
    if not found:
        raise CheckpointError(f'the folder "{path}" holds no weights', fix=_FORMATS)
    return found


def _checkpoint(checkpoint: Checkpoint) -> Weights:
    if checkpoint.is_foreign:
        depth = min((at for key in checkpoint for at, part in enumerate(key[:-1]) if part in _USUAL_KEYS), default=-1)
        keys = [key for key in checkpoint if depth < 0 or (len(key) > depth + 1 and key[depth] in _USUAL_KEYS)]
        return Weights({".".join(key[depth + 1 :]): checkpoint.get(*key) for key in keys})
    values = {name: checkpoint.get(part, name) for part in ("model", "buffers") for name in checkpoint.names(part)}
    optional = set(checkpoint.names("buffers")).difference(checkpoint.get("program")["written_buffers"])
    return Weights(values, {values[name] for name in optional}, has_own_names=True)


def _first(folder: Path, patterns: Sequence[str], but: Sequence[str]) -> list[Path]:
    matches = (sorted(file for file in folder.glob(pattern) if file.name not in but) for pattern in patterns)
    return next(filter(None, matches), [])


def _check_shards(files: Sequence[Path]) -> None:
    """Their names say how many there are."""
    for shard in filter(None, (_SHARD.fullmatch(file.name) for file in files[:1])):
        wanted = (f"{shard[1]}{number:05}{shard[3]}" for number in range(1, int(shard[4]) + 1))
        if len(files) < int(shard[4]):
            missing = [name for name in wanted if not (files[0].parent / name).exists()]
            raise CheckpointError(f'"{files[0].parent}" is incomplete: it lacks {some(missing)}')


def _joined(files: Sequence[Path]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for file in files:
        more = _indexed(file) if file.name.endswith(".index.json") else _file(file)
        if twice := [name for name in more if name in values]:
            raise CheckpointError(f'several files in "{file.parent}" have {some(twice)}', fix="the path of one file")
        values |= more
    return values


def _settings(file: Path) -> dict[str, Any]:
    return read_json(file, "adapter's settings") if file.is_file() else {}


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
    return {name: as_stored(tensor, functools.partial(read, name)) for name, tensor in mapped.items()}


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
    inner = [key for key in _USUAL_KEYS if _tensor_count(loaded.get(key))][:1]
    if not inner:  # Beside a state dict, there may be a tensor or two, such as the latest loss.
        nested = (key for key in loaded if not str(key).endswith(torch_private.EXTRA_STATE))
        inner = [key for key in nested if _tensor_count(loaded[key]) > _tensor_count(loaded)]
    if len(inner) > 1:
        problem = f'"{file}" has several state dicts: {some(list(map(str, inner)))}'
        raise CheckpointError(problem, fix=f"startup=torch.load(path, mmap=True)[{inner[0]!r}]")
    values = loaded[inner[0]] if inner else loaded
    return {
        str(name): as_stored(value, value.detach) if isinstance(value, Tensor) and not value.is_meta else value
        for name, value in values.items()
    }


def _tensor_count(value: Any) -> int:
    return sum(isinstance(each, Tensor) for each in value.values()) if isinstance(value, Mapping) else 0


def as_stored(like: Tensor, read: Any) -> Stored:
    return Stored(tuple(like.shape), like.dtype, [(tuple(map(range, like.shape)), read)])
