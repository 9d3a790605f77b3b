"""Opens a checkpoint: checks that it is all there, and reads boxes and values on demand."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from autopar.errors import CheckpointError
from autopar.runtime.checkpoint import metadata
from autopar.runtime.checkpoint.boxes import Stored, tile
from autopar.runtime.checkpoint.folder import OWN_FILE
from autopar.runtime.checkpoint.metadata import Item, Key, Record
from autopar.runtime.checkpoint.values import from_bytes


def is_checkpoint(folder: Path) -> bool:
    """Whether it is meant as one, whole or not."""
    return folder.is_dir() and any(name == metadata.NAME or OWN_FILE.fullmatch(name) for name in os.listdir(folder))


class Checkpoint:
    def __init__(self, folder: Path, may_be_foreign: bool = False) -> None:
        """A foreign one is any that torch.distributed.checkpoint has written."""
        self.folder = folder
        if not folder.exists():
            raise CheckpointError(f'there is no checkpoint at "{folder}": the path does not exist')
        if not is_checkpoint(folder):
            raise CheckpointError(
                f'"{folder}" is not an autopar checkpoint',
                fix="a folder that program.save wrote; for safetensors or a state dict, pass the path as startup",
            )
        if not (folder / metadata.NAME).exists():
            raise CheckpointError(
                f'the checkpoint "{folder}" is incomplete: it has no {metadata.NAME}',
                why="its first save was interrupted, or a copy left out the hidden file",
            )
        self._items = metadata.read(folder, may_be_foreign)
        self.is_foreign = any(record.checksum is None for item in self._items.values() for record in item.records)
        self._stored: dict[tuple[object, ...], Stored] = {}
        self.files = self._checked_files()
        self._sections: dict[Key, list[str]] = {}
        for key, item in self._items.items():
            self._sections.setdefault(key[:-1], []).append(key[-1])
            if not tile([record.box for record in item.records], item.shape):
                raise self._error("incomplete", f'a box of "{".".join(key)}" is missing')

    def __contains__(self, key: Key) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[Key]:
        return iter(self._items)

    def names(self, *section: str) -> list[str]:
        return self._sections.get(section, [])

    def get(self, *key: str) -> Any:
        """A tensor as a `Stored`, or a Python value."""
        if (item := self._items.get(key)) is None:
            raise self._error("incomplete", f'"{".".join(key)}" is missing')
        if item.dtype is None:
            return self._read(key, item.records[0])
        pieces = [(record.box, functools.partial(self._box, key, item, record)) for record in item.records]
        return self._stored.setdefault((item.shape, item.dtype, *item.records), Stored(item.shape, item.dtype, pieces))

    def malformed(self, *key: str) -> CheckpointError:
        return self._error("damaged", f'"{".".join(key)}" is not as save writes it')

    def _checked_files(self) -> list[str]:
        ends: dict[str, int] = {}
        for record in (record for item in self._items.values() for record in item.records):
            ends[record.file] = max(ends.get(record.file, 0), record.start + record.length)
        for name, end in ends.items():
            if not (Path(name).name == name if self.is_foreign else OWN_FILE.fullmatch(name)):
                raise self._error("damaged", f'it refers to "{name}", which is not one of its files')
            if not (self.folder / name).is_file():
                raise self._error("incomplete", f"the file {name} is missing")
            if (size := (self.folder / name).stat().st_size) < end:
                raise self._error("damaged", f"the file {name} is truncated to {size} of {end} bytes")
        return sorted(ends)

    def _read(self, key: Key, record: Record) -> Any:
        with open(self.folder / record.file, "rb") as stream:
            stream.seek(record.start)
            data = stream.read(record.length)
        if record.checksum not in (None, zlib.crc32(data)):
            raise self._error("damaged", f'"{".".join(key)}" in {record.file} is corrupted, and fails its checksum')
        try:
            return from_bytes(data)
        except MemoryError:
            raise
        except Exception as error:
            raise self._error("refused", f'"{".".join(key)}" cannot be loaded without running code') from error

    def _box(self, key: Key, item: Item, record: Record) -> Tensor:
        piece = self._read(key, record)
        if not isinstance(piece, Tensor) or (piece.shape, piece.dtype) != (tuple(map(len, record.box)), item.dtype):
            raise self._error("damaged", f'a box of "{".".join(key)}" is not what {metadata.NAME} says')
        return piece.detach()

    def _error(self, state: str, problem: str) -> CheckpointError:
        return CheckpointError(f'the checkpoint "{self.folder}" is {state}: {problem}')
