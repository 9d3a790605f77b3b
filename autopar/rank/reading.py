"""What Python learns when it reads a tensor, and whether a later call's numbers fit a trace."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from .kernels import listed


def flat_list(tensor: Tensor) -> list[Any]:
    return tensor.reshape(-1).tolist()


def plain_list(tensor: Tensor) -> list[Any]:
    """Its numbers never become symbols."""
    return flat_list(tensor)


def numbers_in(result: Any) -> list[Any]:
    """What Python learns from a result: its numbers, or its tensors' sizes."""
    return [number for item in listed(result) for number in (item.shape if isinstance(item, Tensor) else [item])]


def could_be_symbol(number: Any) -> bool:
    """Torch treats the sizes 0 and 1 apart, and 0.0 would be taken for -0.0."""
    return number > 1 if type(number) is int else type(number) is float and 0 < abs(number) < math.inf


def is_same_number(first: Any, second: Any) -> bool:
    """As text, a NaN equals itself, and -0.0 is not 0.0."""
    return repr(first) == repr(second)
