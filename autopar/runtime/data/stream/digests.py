"""A number that is equal for equal samples, in any process."""

from __future__ import annotations

import contextlib
import io
import marshal
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopar.rank.checksums import checksum
from autopar.rank.containers import children_of

_MARSHALLED = frozenset((bool, int, float, str, bytes, type(None)))
_DEEPEST = 12


def digest(item: Any, depth: int = 0) -> int:
    return zlib.crc32(_as_bytes(item, depth)) if depth < _DEEPEST else 0


def _as_bytes(item: Any, depth: int) -> bytes:
    if type(item) in _MARSHALLED or (type(item) in (list, tuple) and _MARSHALLED.issuperset(map(type, item))):
        return marshal.dumps(item, 2)  # Later versions mark the objects that are shared.
    if isinstance(item, Tensor):
        pieces = item.unbind() if item.is_nested else [item if item.layout == torch.strided else item.to_dense()]
        return repr([(each.dtype, each.shape, checksum(each)) for each in pieces]).encode()
    if isinstance(item, np.ndarray | np.generic) or hasattr(type(item), "__array_interface__"):  # Such as an image.
        array = np.asarray(item)
        return (
            _as_bytes(array.tolist(), depth) if array.dtype.hasobject else repr(array.shape).encode() + array.tobytes()
        )
    if isinstance(item, Mapping):  # Keys may have come from a set, whose order differs between processes.
        item = {(key, digest(value, depth + 1)) for key, value in item.items()}
    if isinstance(item, set | frozenset):
        return repr(sorted(digest(each, depth + 1) for each in item)).encode()
    if (children := children_of(item)) is not None:
        return repr([digest(child, depth + 1) for child in children.values()]).encode()
    with contextlib.suppress(Exception):
        pickler = pickle.Pickler(written := io.BytesIO(), 4)
        pickler.fast = True  # It too would mark shared objects.
        pickler.dump(item)
        return written.getvalue()
    return type(item).__name__.encode()
