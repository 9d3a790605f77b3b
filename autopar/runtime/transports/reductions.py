"""The arithmetic of reductions, for the transports that do it themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autopar.runtime.transports.base import Reduction

# Unlike gloo's, these keep NaN, and adding bools gives their "or".
COMBINE: dict[Reduction, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def reduce_into(out: Tensor, parts: Sequence[Tensor], op: Reduction) -> None:
    """Reduce two or more parts in their order, which fixes the bits. `out` may be one of the first two."""
    combine = COMBINE[op]
    combine(parts[0], parts[1], out=out)
    for part in parts[2:]:
        combine(out, part, out=out)


def even_sizes(numel: int, count: int) -> list[int]:
    return [numel // count + (index < numel % count) for index in range(count)]
