"""A result that a rank computes only if it is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Recipe:
    calls: Sequence[tuple[Any, Sequence[Any], Sequence[tuple[str, Any]]]]
    """Each op with its arguments and keywords. All but the first take the result of the one before ahead of those."""
    shape: Sequence[int]
    dtype: torch.dtype

    def computed(self) -> Tensor:
        made: list[Tensor] = []
        for op, args, keywords in self.calls:
            made = [op(*made, *args, **dict(keywords))]
        return made[0]
