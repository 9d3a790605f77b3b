"""The `.metadata` file: torch.distributed.checkpoint's table of contents, then a line with our version and checksum.

Unpickling stops before that line, so torch's tools read the file as their own.
"""

from __future__ import annotations

import contextlib
import io
import json
import pickle
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from autopar import torch_private
from autopar.errors import CheckpointError
from autopar.layout import Shape
from autopar.runtime.checkpoint.boxes import Box

VERSION = 3
NAME = ".metadata"
_LAST_LINE = re.compile(rb"\nautopar checkpoint (\d{1,9}) (\S{1,64})\n\Z")

Key = tuple[str, ...]
"""Where an item is in the nested dict that the checkpoint stands for."""


@dataclass(frozen=True)
class Record:
    """The `torch.save` bytes of one box, or of one Python value."""

    box: Box
    file: str
    start: int
    length: int
    checksum: int | None
    """None in a checkpoint that torch has written."""


@dataclass
class Item:
    """A tensor or, without a dtype, a Python value."""

    shape: Shape = ()
    dtype: torch.dtype | None = None
    records: list[Record] = field(default_factory=list)


def encode(items: dict[Key, Item]) -> bytes:
    # Importing this takes as long as a small compile, and only rank 0 of a save needs it.
    from torch.distributed.checkpoint import metadata as dcp

    described: dict[str, Any] = {}
    storage, checksums = {}, {}
    for key, item in items.items():
        name = ".".join(key)
        if name in described:
            raise CheckpointError(f'two stored values would both be called "{name}"', fix="rename one")
        chunks = []
        for record in item.records:
            offsets = torch.Size(span.start for span in record.box)
            chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(map(len, record.box))))
            index = dcp.MetadataIndex(name, None if item.dtype is None else offsets)
            storage[index] = torch_private.checkpoint_location(record.file, record.start, record.length)
            checksums[f"{record.file}:{record.start}"] = record.checksum
        if item.dtype is None:
            described[name] = dcp.BytesStorageMetadata()
        else:
            properties = dcp.TensorProperties(item.dtype)
            described[name] = dcp.TensorStorageMetadata(properties, torch.Size(item.shape), chunks)
    table = dcp.Metadata(described, {".".join(key): key for key in items}, storage, dcp.StorageMeta(), "1.0.0")
    vars(table)["autopar_checksums"] = json.dumps(checksums)
    data = pickle.dumps(table, protocol=4)
    return data + f"\nautopar checkpoint {VERSION} {zlib.crc32(data):08x}\n".encode()


def read(folder: Path, may_be_foreign: bool = False) -> dict[Key, Item]:
    data = (folder / NAME).read_bytes()
    damaged = CheckpointError(f'the checkpoint "{folder}" is damaged: its {NAME} is truncated or corrupted')
    if (last := _LAST_LINE.search(data[-128:])) is None:
        if not is_foreign(data):
            raise damaged
        if may_be_foreign:
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                return _items(_Unpickler(io.BytesIO(data)).load().state)
        raise CheckpointError(
            f'"{folder}" is not an autopar checkpoint: another program wrote its {NAME}',
            fix="for the weights in a folder of torch.distributed.checkpoint, pass its path as startup",
        )
    if int(last[1]) > VERSION:
        raise CheckpointError(
            f'the checkpoint "{folder}" has the format version {int(last[1])}, newer than this autopar\'s {VERSION}',
            fix="upgrade autopar",
        )
    data = data[: -len(last[0])]
    if last[2] != f"{zlib.crc32(data):08x}".encode():
        raise damaged
    try:
        return _items(_Unpickler(io.BytesIO(data)).load().state)
    except Exception as error:
        raise damaged from error


def is_foreign(data: bytes) -> bool:
    """Whether this is some other whole pickle, rather than what is left of one of ours."""
    try:
        _Unpickler(io.BytesIO(data)).load()
    except Exception:
        return False
    return b"autopar_checksums" not in data


def _items(table: dict[str, Any]) -> dict[Key, Item]:
    checksums = json.loads(table["autopar_checksums"]) if "autopar_checksums" in table else defaultdict(lambda: None)
    places = {(i.state["fqn"], i.state.get("offset") or ()): at.state for i, at in table["storage_data"].items()}
    items = {}
    for name, described in table["state_dict_metadata"].items():
        item = Item()
        corners: list[tuple[Shape, Shape]] = [((), ())]
        if described.state:
            item = Item(described.state["size"], described.state["properties"].state[0])
            corners = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in described.state["chunks"]]
        for offsets, sizes in corners:
            if (at := places.get((name, offsets))) is not None:
                box = tuple(range(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
                file, start = at["relative_path"], at["offset"]
                item.records.append(Record(box, file, start, at["length"], checksums[f"{file}:{start}"]))
        items[tuple(map(str, (table["planner_data"] or {}).get(name, [name])))] = item
    return items


class _Inert:
    state: Any = None

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """Imports and calls nothing: whatever class or function the file names becomes a record of its fields."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return tuple if (module, name) == ("torch", "Size") else type("Inert", (_Inert,), {})
