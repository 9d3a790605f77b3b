"""Trims a shard's queries and a block of keys to those that a band lets see each other.

Of two ranks' parts of a causal zigzag, that leaves a rectangle in which nothing is hidden: one fused call with no mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..owners import Owners, held_ranges
from .blockwise import MaskFunction


class Crop(NamedTuple):
    """Consecutive indices of a shard."""

    start: int
    length: int
    positions: tuple[int, ...]
    """Their global ones, as starts and stops in turn."""

    def of(self, x: Tensor) -> Tensor:
        """A view of a tensor whose dim 2 is the shard's."""
        return x.narrow(2, self.start, self.length)


def positions_of(owners: Owners, owner: int) -> tuple[int, ...]:
    """As starts and stops in turn."""
    return tuple(end for run in held_ranges(owners.size, [(owners, owner)]) for end in (run.start, run.stop))


def cropped(own: Sequence[int], others: Sequence[int], lowest: int | None, highest: int | None) -> Crop | None:
    """From the first to the last `own` position that has an other with `lowest <= own - other <= highest`."""
    low, high = -math.inf if lowest is None else lowest, math.inf if highest is None else highest
    runs, reach = _runs(own), [(start + low, stop + high) for start, stop in _runs(others)]
    seen = [
        (int(max(a, c)), int(min(b, d))) for a, b in runs for c, d in reach if max(a, c) < min(b, d) and low <= high
    ]
    if not seen:
        return None
    first, last = min(start for start, _ in seen), max(stop for _, stop in seen)
    kept = [(max(start, first), min(stop, last)) for start, stop in runs if first < stop and start < last]
    before = sum(max(0, min(stop, first) - start) for start, stop in runs)
    return Crop(before, sum(stop - start for start, stop in kept), tuple(end for run in kept for end in run))


def mask_of_block(mask: MaskFunction, length: int, keys: Crop) -> tuple[Crop | None, MaskFunction]:
    """Which of a shard's `length` queries see any of these keys, and the mask between them."""
    lowest, highest = (None if limit is None else -limit for limit in (mask.highest, mask.lowest))
    if not (queries := cropped(mask.queries or (0, length), keys.positions, lowest, highest)):
        return None, mask
    # Among a rank's own positions a causal mask is causal again, so that even a zigzag is one fused call.
    if mask.lowest is None and mask.highest == 0 and queries.positions == keys.positions:
        return queries, mask._replace(queries=(0, keys.length), keys=(0, keys.length))
    if mask.lowest is None and (mask.highest is None or keys.positions[-1] - 1 - queries.positions[0] <= mask.highest):
        return queries, mask._replace(highest=None, queries=None, keys=(0, keys.length))
    return queries, mask._replace(queries=queries.positions, keys=keys.positions)


def _runs(positions: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(positions[::2], positions[1::2]))
