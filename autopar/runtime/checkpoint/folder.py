"""Replaces the checkpoint in a folder in one step.

Every save names its files anew, so the old ones stay whole until `.metadata` is renamed over. A folder that does not
exist yet is filled under another name first, so that a path that exists can always be loaded.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autopar.errors import CheckpointError
from autopar.rank.writing import LOCK, alone_in, keep_mode, move, replacing, sync_folder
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
        for data in self.folder.glob(f"autopar-{self.token}-*.distcp"):
            keep_mode(data, self.folder / metadata.NAME)
        sync_folder(self.folder)
        with replacing(self.folder / metadata.NAME, self.folder / f"autopar-{self.token}.metadata") as pending:
            pending.write_bytes(table)
        if self.is_new:
            move(self.folder, self.target)
        _remove(self.target, lambda name: self.token not in name or not name.endswith(".distcp"))

    def abandon(self) -> None:
        """Give back the space, unless the failure came after the rename."""
        with contextlib.suppress(OSError):
            if self.is_new:
                _remove(self.folder, lambda name: True)
                for name in (metadata.NAME, LOCK):
                    (self.folder / name).unlink(missing_ok=True)
                self.folder.rmdir()
            elif not any(self.token in name for name in _files_in_use(self.target) or ()):
                _remove(self.folder, lambda name: self.token in name)


def begin(target: Path, held: contextlib.ExitStack) -> Draft:
    """Check that `target` may be replaced, and clear away what interrupted saves have left. `held` keeps others out."""
    draft = Draft(target, secrets.token_hex(6), not target.exists())
    if draft.is_new:
        draft.folder.mkdir(parents=True, exist_ok=True)
    elif not target.is_dir() or not _is_ours(target):
        what = "a folder that holds other things" if target.is_dir() else "a file"
        raise CheckpointError(
            f'"{target}" is not an autopar checkpoint but {what}, so save leaves it alone',
            fix="a path that does not exist yet, or an empty folder",
        )
    held.enter_context(alone_in(draft.folder, target))
    if draft.is_new:
        _remove(draft.folder, lambda name: True)
        return draft
    Draft(target, draft.token, is_new=True).abandon()
    if (used := _files_in_use(target)) is not None:
        _remove(target, lambda name: name not in used)
    return draft


def _is_ours(folder: Path) -> bool:
    names = set(os.listdir(folder)) - {"lost+found", LOCK}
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
