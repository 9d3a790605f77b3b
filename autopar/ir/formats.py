"""The memory format that the user chose for a tensor. It changes what a convolution costs, never its value."""

from __future__ import annotations

import torch
from torch import Tensor

from autopar import torch_private

_NOTED = "_autopar_format"


def channels_last_format(tensor: Tensor) -> torch.memory_format | None:
    """`channels_last` or `channels_last_3d`, if the tensor is in one, or was when `note_format` saw it."""
    with torch_private.no_torch_function():
        found = vars(tensor).get(_NOTED) or torch_private.suggest_memory_format(tensor)
    return None if found == torch.contiguous_format else found


def note_format(tensor: Tensor) -> None:
    """Before a tensor gives up its memory."""
    if found := channels_last_format(tensor):
        vars(tensor)[_NOTED] = found


def restored_format(tensor: Tensor, value: Tensor) -> Tensor:
    """`value` in the format of the tensor that it is about to fill."""
    found = channels_last_format(tensor)
    vars(tensor).pop(_NOTED, None)
    return value if found is None else value.to(memory_format=found)
