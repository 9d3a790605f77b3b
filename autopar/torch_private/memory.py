"""A tensor that does not keep its memory from the allocator."""

from __future__ import annotations

import torch
from torch import Tensor


def unowned(tensor: Tensor) -> Tensor:
    """The same elements, for as long as something else, such as a CUDA graph's pool, keeps their addresses mapped."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
