"""Numbers that are equal on ranks which have the same batch, settings and seed."""

from __future__ import annotations

import ctypes
import hashlib
import marshal
import re
import zlib

import torch
from torch import Tensor, optim

_PER_PROCESS = re.compile(r"device='[^']*'| at 0x\w+")
_MARSHALLED = frozenset((bool, int, float, str, type(None)))
_LONG_BYTES = 2**16


def describe_settings(optimizer: optim.Optimizer) -> str:
    """Ranks whose schedulers disagree would drift apart."""
    groups = optimizer.param_groups
    settings = [value for group in groups for key, value in group.items() if key != "params"]
    values = [each for value in settings for each in (value if type(value) is tuple else (value,))]
    if _MARSHALLED.issuperset(map(type, values)):
        text = marshal.dumps(values, 2)  # Later versions mark the objects that are shared.
    else:
        exact = [value.tolist() if isinstance(value, Tensor) else value for value in values]
        text = _PER_PROCESS.sub("", repr(exact)).encode()
    return f"lr {float(groups[0].get('lr') or 0):g}, optimizer settings #{zlib.crc32(text):08x}"


def checksum(tensor: Tensor) -> int:
    if type(tensor) is Tensor and tensor.is_cpu and 0 < (size := tensor.nbytes) <= _LONG_BYTES:
        # After a step's compute the caches are cold, and each call of an operator costs more than all of this.
        dense = tensor.resolve_conj() if tensor.is_conj() else tensor.resolve_neg() if tensor.is_neg() else tensor
        dense = dense if dense.is_contiguous() else dense.contiguous()
        return zlib.crc32(ctypes.string_at(dense.data_ptr(), size))
    if tensor.is_meta or not tensor.numel():
        return 0
    data = summary(tensor).cpu()
    return zlib.crc32(ctypes.string_at(data.data_ptr(), len(data)))


def summary(tensor: Tensor) -> Tensor:
    """Bytes that stand for the tensor, on its device."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    if len(data) > _LONG_BYTES:
        # Too long to read byte by byte. The sums of its words by row and by column still notice a change or a move.
        words = (
            torch.cat([data, data.new_zeros(-len(data) % 4096)]) if len(data) % 4096 or data.data_ptr() % 8 else data
        )
        grid = words.view(torch.int64).view(-1, 512)
        data = torch.cat([grid.sum(0), grid.sum(1)]).view(torch.uint8)
    return data


def draws_key(seed: int, draws: int) -> int:
    return hash_of(f"{seed} {draws}".encode())


def hash_of(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)
