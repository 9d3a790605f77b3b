"""`F.grouped_mm`, as mixtures of experts call it, in ops that have rules."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar import torch_private


def grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Torch's kernel can be traced in bfloat16 only, and needs aligned strides, which a graph of values does not keep.

    Each group of rows is padded to whole blocks of the mean group's length. However the rows are grouped, twice as
    many blocks as groups hold them, so the shapes are static for twice the work.
    """
    if offs is None or bias is not None or (input.ndim, mat2.ndim) != (2, 3) or not input.numel() or not mat2.numel():
        return torch_private.grouped_mm(input, mat2, offs=offs, bias=bias, out_dtype=out_dtype)
    count, groups = input.shape[0], mat2.shape[0]
    length = -(-count // groups)
    rows, blocks, within = (torch.arange(size, device=input.device) for size in (count, 2 * groups, length))
    ends = offs.long()
    starts = F.pad(ends[:-1], (1, 0))
    used = (ends - starts + length - 1) // length
    padded_ends = used.cumsum(0)
    shift = (padded_ends - used) * length - starts

    def group_of(positions: Tensor, bounds: Tensor) -> Tensor:
        return (positions[:, None] >= bounds).sum(1).clamp(max=groups - 1)

    group = group_of(blocks, padded_ends)
    source = (blocks * length - shift[group])[:, None] + within
    is_padding = source >= ends[group][:, None]
    padded = input[source.clamp(max=count - 1)].masked_fill(is_padding[..., None], 0)
    with torch.autocast(input.device.type, enabled=False):
        products = torch.bmm(padded, mat2[group])
    return products.flatten(0, 1)[rows + shift[group_of(rows, ends)]].to(out_dtype or input.dtype)
