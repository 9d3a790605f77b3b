"""Lets ordinary eager code work on more tensors than fit in memory, by moving those that it is done with to disk."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, strided

from autopar import torch_private
from autopar.errors import AutoparWarning, with_details
from autopar.ir.state import State
from autopar.runtime import allocator
from autopar.runtime.state import scratch

RESIDENT_BYTES = 64 * 2**20
"""How much may be touched between two evictions. A model up to this size needs no file."""
_SMALLEST_BYTES = 64 * 2**10  # Each tensor in the file is a mapping, of which Linux allows a process 65,530.


def needs_paging(states: Sequence[State]) -> bool:
    is_supported = sys.platform == "linux" and torch_private.CAN_SWAP_MEMORY
    return is_supported and sum(state.tensor.nbytes for state in states) > RESIDENT_BYTES


class Pager(torch_private.TorchDispatchMode):
    """Watches which memory each op touches, and changes no op, so the results are one device's bit for bit.

    It follows the states' present memory, so also what `to_empty`, `.data = ...` or a new parameter has put there.
    """

    def __init__(self, states: Sequence[State]) -> None:
        super().__init__()
        folder = scratch.folder_on_disk() if states else None
        if states and folder is None:
            message = "startup holds the whole model in memory, as it finds no temporary folder on a disk"
            warnings.warn(with_details(message, fix=scratch.FIX), AutoparWarning, stacklevel=2)
        self._states, self._scratch = states, scratch.Scratch(folder) if folder else None
        self._touched: dict[int, None] = {}
        """The addresses that may be in memory, the latest last."""
        self._counted: set[int] = set()
        self._counted_bytes = 0

    def __enter__(self) -> Any:
        return super().__enter__() if self._scratch else self

    def __exit__(self, *exception: Any) -> None:
        if self._scratch:
            super().__exit__(*exception)

    def close(self) -> None:
        """Until this, a tensor that is freed leaves the page cache too."""
        if self._scratch:
            self._scratch.close()

    def flush(self) -> None:
        """Evict all. Memory moves only once, so after this even code that is not watched may work on it."""
        if self._scratch:
            self._evict(self._owned(), kept=())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = dict(_addresses([args, list((kwargs or {}).values())]))
        self._note(used)
        if self._counted_bytes > RESIDENT_BYTES:
            owned = self._owned()
            # Between two ops on one weight there are often some on temporaries, as in `trunc_normal_`.
            self._evict(owned, kept={*used, *([] if used.keys() & owned else list(owned)[-1:])})
        result = func(*args, **(kwargs or {}))
        self._note(dict(_addresses([result])))
        return result

    def _note(self, used: dict[int, int]) -> None:
        for address, nbytes in used.items():
            self._touched.pop(address, None)
            self._touched[address] = None
            self._counted_bytes += nbytes * (address not in self._counted)
            self._counted.add(address)

    def _owned(self) -> dict[int, UntypedStorage]:
        """The states' storages that may be in memory, the latest used last."""
        tensors = ([state.tensor, *(table.get(key) for table, key in state.slots)] for state in self._states)
        storages = {storage.data_ptr(): storage for storage in _storages(tensors)}
        return {address: storages[address] for address in self._touched if address in storages}

    def _evict(self, owned: dict[int, UntypedStorage], kept: Collection[int]) -> None:
        assert self._scratch is not None
        for address, storage in owned.items():
            if address not in kept:
                self._scratch.evict(storage)
                del self._touched[address]
        self._counted, self._counted_bytes = set(kept), 0
        allocator.trim()


def _storages(items: Iterable[Any]) -> Iterator[UntypedStorage]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from _storages(item)
        elif isinstance(item, Tensor) and _is_plain(item) and item.untyped_storage().nbytes() >= _SMALLEST_BYTES:
            yield item.untyped_storage()


def _is_plain(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.is_cpu and tensor.layout == strided and not is_wrapper


def _addresses(items: Iterable[Any]) -> Iterator[tuple[int, int]]:
    return ((storage.data_ptr(), storage.nbytes()) for storage in _storages(items))
