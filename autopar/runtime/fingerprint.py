"""Describes a call in a few words that are equal on ranks which were given the same batch."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, optim

from autopar.ir.graph import Input

_PER_PROCESS = re.compile(r"device='[^']*'| at 0x\w+")


def describe_call(method: str, names: Sequence[Input], tensors: Sequence[Tensor], context: Sequence[str]) -> str:
    """For example "step(x: int64[8, 32] #1a2b3c4d) with plan 9f8e7d6c5b4a, optimizer settings #5e6f7a8b"."""
    shown = (
        f"{described.name}: {str(tensor.dtype)[6:]}{list(tensor.shape)} #{checksum(tensor):08x}"
        for described, tensor in zip(names, tensors)
    )
    return f"{method}({', '.join(shown)}) with {', '.join(context)}"


def describe_settings(optimizer: optim.Optimizer) -> str:
    """Ranks whose schedulers disagree would drift apart."""
    groups = [[value for key, value in group.items() if key != "params"] for group in optimizer.param_groups]
    return f"optimizer settings #{zlib.crc32(_PER_PROCESS.sub('', repr(groups)).encode()):08x}"


def checksum(tensor: Tensor) -> int:
    if tensor.is_meta or not tensor.numel():
        return 0
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    if len(data) > 2**16:
        # Too long to read byte by byte. The sums of its words by row and by column still notice a change or a move.
        words = (
            torch.cat([data, data.new_zeros(-len(data) % 4096)]) if len(data) % 4096 or data.data_ptr() % 8 else data
        )
        grid = words.view(torch.int64).view(-1, 512)
        data = torch.cat([grid.sum(0), grid.sum(1)]).view(torch.uint8)
    return zlib.crc32(data.cpu().numpy())  # type: ignore[arg-type]
