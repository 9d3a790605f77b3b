"""How every file is written: whole or not at all, with the permissions that it had, and never over a user's own."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from .errors import CheckpointError

PENDING = ".autopar-pending"
"""A folder of complete files that have yet to be moved into its parent."""
LOCK = ".autopar-lock"
_LISTING = ".autopar-written"
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV)


@contextlib.contextmanager
def replacing(target: Path, draft: Path | None = None) -> Iterator[Path]:
    """Gives a file to fill, which then takes the place of `target`. Several ranks may do so at once."""
    if target.exists() and not target.is_file():  # A rename would put a file in the place of a device or a pipe.
        raise OSError(errno.EINVAL, "it is not a regular file", str(target))
    draft = draft or target.parent / f".autopar-{secrets.token_hex(8)}"
    try:
        draft.touch(exist_ok=False)
        keep_mode(draft, target)
        mode = stat.S_IMODE(draft.stat().st_mode)
        draft.chmod(mode | stat.S_IWUSR)
        yield draft
        _sync_file(draft)
        draft.chmod(mode)  # Some libraries make a new file, which only its owner can read.
        move(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_whole(target: Path, text: str) -> None:
    with replacing(target) as draft:
        draft.write_bytes(text.encode())


@contextlib.contextmanager
def replacing_together(folder: Path, writer: str, also: str = "") -> Iterator[Path]:
    """Gives an empty folder to fill. Its files then replace those that `writer` has put into `folder` before.

    One rename decides for all of them, and from then on `latest` finds the new ones. See `check_free` for `also`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with alone_in(folder, folder):
        _finish(folder)
        draft = folder / f".autopar-{secrets.token_hex(8)}"
        draft.mkdir(mode=stat.S_IRWXU)
        try:
            yield draft
            names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
            check_free(folder, names, writer, also)
            (draft / f"{_LISTING}-{writer}").write_text("".join(f"{_digest(draft / name)} {name}\n" for name in names))
            for name in (*names, f"{_LISTING}-{writer}"):
                _sync_file(draft / name)
                keep_mode(draft / name, folder / name)
            outdated = [name for name in _unchanged(folder, writer) if name not in names]
            move(draft, folder / PENDING)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _finish(folder)
        for name in outdated:
            (folder / name).unlink()


@contextlib.contextmanager
def alone_in(folder: Path, target: Path) -> Iterator[None]:
    """Keeps other processes from writing `folder`, which is `target` or may be renamed to it meanwhile.

    The system drops the lock if the process dies. It is on a file, as NFS locks only what is open for writing.
    """
    if os.name != "posix":
        yield
        return
    import fcntl

    with open(folder / LOCK, "ab") as stream:

        def is_in(place: Path) -> bool:
            return os.path.samestat(os.fstat(stream.fileno()), (place / LOCK).stat())

        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_mine = is_in(folder)  # Its last holder may have removed it.
        except OSError as error:
            is_mine = error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
        if not is_mine:
            raise CheckpointError(f'another job is saving to "{target}"', fix="a path of its own for each job")
        try:
            yield
        finally:
            for place in {folder, target}:
                with contextlib.suppress(OSError):
                    if is_in(place):
                        (place / LOCK).unlink()


def check_free(folder: Path, names: Collection[str], writer: str, also: str = "") -> None:
    """Refuse to replace a file unless `writer` or `also` has written it, and nobody has changed it since."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        why = f'"{nearest}" is {"read-only" if nearest.is_dir() else "no folder"}'
        raise CheckpointError(f'"{folder}" cannot be written', why=why, fix="another folder")
    ours = {name for each in (writer, also) for name in _unchanged(folder, each)}
    for name in (name for name in names if name not in ours and os.path.lexists(latest(folder, name))):
        raise CheckpointError(
            f'"{folder / name}" exists, and is not as an earlier {writer} wrote it, so it is left alone',
            fix="a new folder, or move that file",
        )


def latest(folder: Path, name: str) -> Path:
    """One of the files of `replacing_together`, also if that was interrupted."""
    return folder / PENDING / name if (folder / PENDING / name).exists() else folder / name


def move(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        why = "its file system cannot rename, as some mounted buckets cannot"
        raise OSError(error.errno, f"{why}; write to a disk, and copy from there", str(target)) from error
    sync_folder(target.parent)


def keep_mode(new: Path, old: Path) -> None:
    with contextlib.suppress(OSError):  # There is none yet, or the file system has no modes.
        shutil.copymode(old, new)
        if os.name == "posix":
            os.chown(new, -1, old.stat().st_gid)  # Or the group's permissions would go to another group.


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


def _sync_file(file: Path) -> None:
    with open(file, "rb+") as stream:
        os.fsync(stream.fileno())


def _finish(folder: Path) -> None:
    if (pending := folder / PENDING).is_dir():
        for file in [path for path in pending.rglob("*") if path.is_file()]:
            (target := folder / file.relative_to(pending)).parent.mkdir(parents=True, exist_ok=True)
            move(file, target)
        shutil.rmtree(pending)


def _unchanged(folder: Path, writer: str) -> list[str]:
    listing = latest(folder, f"{_LISTING}-{writer}")
    lines = listing.read_text(errors="replace").splitlines() if listing.is_file() else []
    listed = {name: digest for digest, _, name in (line.partition(" ") for line in lines)}
    inside = (name for name in listed if ".." not in Path(name).parts and not Path(name).is_absolute())
    return [name for name in inside if latest(folder, name).is_file() and _digest(latest(folder, name)) == listed[name]]


def _digest(file: Path) -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
