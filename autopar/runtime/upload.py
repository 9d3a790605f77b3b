"""Brings a rank's part of a batch to its device, with no wait for the work that is queued there."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.layout import Cut, Layout
from autopar.rank.shards import shard_of

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def upload_shard(
    tensor: Tensor, layout: Layout, coordinates: Sequence[int], device: torch.device, held: Layout | None = None
) -> Tensor:
    """`shard_of`, on `device`. Whole rows of images keep their channels last."""
    tensor = tensor.detach()
    keeps_order = tensor.ndim in _CHANNELS_LAST and not any(isinstance(cut, Cut) and cut.dim for cut in layout)
    if keeps_order and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=_CHANNELS_LAST[tensor.ndim]):
        return _upload(shard_of(tensor.movedim(1, -1), layout, coordinates, held), device).movedim(-1, 1)
    return _upload(shard_of(tensor, layout, coordinates, held), device)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    # Copied even if it is pinned already, since the user may refill it before the device has read it.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
