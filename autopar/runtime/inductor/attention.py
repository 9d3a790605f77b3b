"""Attention in blocks as a call that Inductor does not look into: the blocks follow from sizes and from values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.kernels import own
from autopar.rank.kernels import blockwise
from autopar.rank.kernels.blockwise import MaskFunction
from autopar.runtime.inductor.opaque import opaque


def _fake(tensors: Sequence[Tensor], *_: Any) -> list[Tensor]:
    """Positions come before heads, as the kernels store them, so that making a result contiguous is no copy."""
    if len(tensors) > 3:
        return [x.new_empty(x.transpose(1, 2).shape) for x in tensors[1:4]]
    q = tensors[0].transpose(1, 2)
    return [q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))]


@opaque("attention", _fake)
def _attention(
    tensors: Sequence[Tensor],
    scale: float,
    operands: Sequence[Tensor],
    lowest: int | None,
    highest: int | None,
    visible: str,
    bias: str,
    kept: str,
    dropout: float,
    queries: Sequence[int] | None,
    keys: Sequence[int] | None,
    score: str,
) -> list[Tensor]:
    kernel: Any = blockwise.attention_backward if len(tensors) > 3 else blockwise.attention
    mask = MaskFunction(lowest, highest, visible, bias, kept, dropout, queries, keys, score)
    return [x.transpose(1, 2).contiguous() for x in kernel(*tensors, scale, operands, **mask._asdict())]


def _in_blocks(*args: Any, **keywords: Any) -> tuple[Tensor, ...]:
    *tensors, scale, operands = args
    made = torch.ops.autopar_inductor.attention(tensors, scale, operands, *MaskFunction(**keywords))
    return tuple(x.transpose(1, 2) for x in made)


IN_BLOCKS: dict[Any, Callable[..., Any]] = dict.fromkeys(
    [own.attention.default, own.attention_backward.default], _in_blocks
)
