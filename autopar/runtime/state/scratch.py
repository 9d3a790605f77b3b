"""A file on disk that stands in for tensors' memory. It has no name, so it goes however the process ends."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import UntypedStorage

from autopar import torch_private
from autopar.errors import CheckpointError

FIX = "set TMPDIR to a folder on a disk, with room for one copy of the model for each of this host's ranks"
_MS_SYNC = 4


def folder_on_disk() -> str | None:
    """The temporary folder, unless that is itself in memory, as /tmp often is."""
    folders = (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"))
    return next((each for each in folders if os.access(each, os.W_OK | os.X_OK) and not is_in_memory(each)), None)


def is_in_memory(folder: str) -> bool:
    device = os.stat(folder).st_dev
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs", "devtmpfs", "rootfs")
    return False


class Scratch:
    """The file is opened on first need. Storages that it has taken stay valid after `close`."""

    def __init__(self, folder: str) -> None:
        self._folder, self._descriptor, self._end = folder, -1, 0
        self._mapped: set[int] = set()
        self._libc = libc = ctypes.CDLL(None, use_errno=True)
        span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
        libc.mmap.argtypes, libc.mmap.restype = [*span, *[ctypes.c_int] * 3, ctypes.c_long], ctypes.c_ssize_t
        libc.munmap.argtypes = span
        libc.msync.argtypes = libc.madvise.argtypes = [*span, ctypes.c_int]

    def evict(self, storage: UntypedStorage) -> None:
        """Put the values on disk, and drop them from memory and from the page cache. They return when touched."""
        try:
            # Memory that cannot be resized is someone else's, such as a NumPy array's, and must stay where it is.
            if storage.resizable():
                self._take(storage)
            address, nbytes = storage.data_ptr(), storage.nbytes()
            if address in self._mapped:
                _checked(self._libc.msync(address, nbytes, _MS_SYNC))
                _checked(self._libc.madvise(address, nbytes, mmap.MADV_DONTNEED))
                self._drop_cache()
        except OSError as error:
            raise CheckpointError(
                f'startup cannot keep the model in a file in "{self._folder}": {error.strerror}',
                why="a model on the meta device is initialised on disk, so that it need not fit in memory",
                fix=FIX,
            ) from error

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _take(self, storage: UntypedStorage) -> None:
        if self._descriptor < 0:
            with tempfile.TemporaryFile(dir=self._folder, prefix="autopar-") as file:
                self._descriptor = os.dup(file.fileno())
        nbytes, offset = storage.nbytes(), self._end
        self._end += -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        # Written, and not copied into the mapping, where a full disk would be a SIGBUS.
        values, done = memoryview((ctypes.c_char * nbytes).from_address(storage.data_ptr())), 0
        while done < nbytes:
            done += os.pwrite(self._descriptor, values[done:], offset + done)
        # Python's own mmap would keep a descriptor open for each tensor.
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _checked(self._libc.mmap(None, nbytes, access, mmap.MAP_SHARED, self._descriptor, offset))
        mapped = (ctypes.c_char * nbytes).from_address(address)
        self._mapped.add(address)
        weakref.finalize(mapped, self._unmap, address, nbytes).atexit = False
        torch_private.swap_memory(storage, torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage())

    def _unmap(self, address: int, nbytes: int) -> None:
        self._mapped.remove(address)
        self._libc.munmap(address, nbytes)
        self._drop_cache()

    def _drop_cache(self) -> None:
        """Of the whole file, as the kernel reads ahead across tensors. Pages that are in use stay."""
        if self._descriptor >= 0:
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
