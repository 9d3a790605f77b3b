"""Replaces the checkpoint in a folder in one step.

Every save names its files anew, so the old ones stay whole until `.metadata` is renamed over. A folder that does not
exist yet is filled under another name first, so that a path that exists can always be loaded.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autopar.errors import CheckpointError
from autopar.runtime.checkpoint import metadata

OWN_FILE = re.compile(r"autopar-[0-9a-f]{12}(-\d+\.(distcp|boxes)|\.metadata)")
"""Nothing else is ever deleted."""


@dataclass(frozen=True)
class Draft:
    """A save that is under way."""

    target: Path
    token: str
    is_new: bool

    @property
    def folder(self) -> Path:
        return self.target.with_name(f".{self.target.name}.saving") if self.is_new else self.target

    def data(self, rank: int) -> Path:
        return self.folder / f"autopar-{self.token}-{rank}.distcp"

    def boxes(self, rank: int) -> Path:
        """Where a rank tells rank 0 what it has written."""
        return self.data(rank).with_suffix(".boxes")

    def commit(self, table: bytes) -> None:
        pending = self.folder / f"autopar-{self.token}.metadata"
        with open(pending, "xb") as stream:
            stream.write(table)
            stream.flush()
            os.fsync(stream.fileno())
        sync_folder(self.folder)
        os.replace(pending, self.folder / metadata.NAME)
        sync_folder(self.folder)
        if self.is_new:
            os.replace(self.folder, self.target)
            sync_folder(self.target.parent)
        _remove(self.target, lambda name: self.token not in name or not name.endswith(".distcp"))

    def abandon(self) -> None:
        """Give back the space, unless the failure came after the rename."""
        with contextlib.suppress(OSError):
            if self.is_new:
                _remove(self.folder, lambda name: True)
                (self.folder / metadata.NAME).unlink(missing_ok=True)
                self.folder.rmdir()
            elif not any(self.token in name for name in _files_in_use(self.target) or ()):
                _remove(self.folder, lambda name: self.token in name)


def begin(target: Path) -> Draft:
    """Check that `target` may be replaced, and clear away what interrupted saves have left."""
    draft = Draft(target, secrets.token_hex(6), not target.exists())
    Draft(target, draft.token, is_new=True).abandon()
    if draft.is_new:
        draft.folder.mkdir(parents=True, exist_ok=True)
        return draft
    if not target.is_dir() or not _is_ours(target):
        what = "a folder that holds other things" if target.is_dir() else "a file"
        raise CheckpointError(
            f'"{target}" is not an autopar checkpoint but {what}, so save leaves it alone',
            fix="a path that does not exist yet, or an empty folder",
        )
    if (used := _files_in_use(target)) is not None:
        _remove(target, lambda name: name not in used)
    return draft


def _is_ours(folder: Path) -> bool:
    names = set(os.listdir(folder)) - {"lost+found"}
    if metadata.NAME in names:
        table = (folder / metadata.NAME).read_bytes()
        if b"autopar_checksums" in table or metadata.is_foreign(table):
            return b"autopar_checksums" in table
    return not names or any(map(OWN_FILE.fullmatch, names))


def _files_in_use(folder: Path) -> set[str] | None:
    """None if that cannot be told."""
    try:
        return {record.file for item in metadata.read(folder).values() for record in item.records}
    except FileNotFoundError:
        return set()
    except CheckpointError:
        return None


def _remove(folder: Path, unwanted: Callable[[str], bool]) -> None:
    for name in os.listdir(folder):
        if OWN_FILE.fullmatch(name) and unwanted(name):
            with contextlib.suppress(OSError):  # The next save tries again.
                os.unlink(folder / name)


def sync_folder(folder: Path) -> None:
    """Make its names survive a power cut, where the system can."""
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
