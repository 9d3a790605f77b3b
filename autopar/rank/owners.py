"""Which coordinate of a mesh axis owns each index of a dim."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

Run = tuple[int, int]


@dataclass(frozen=True)
class Owners:
    """Runs of (owner, length), repeated. A rank holds its indices in ascending order.

    One form says every cut. On 2 ranks:

        8 rows                              00001111          runs ((0, 4), (1, 4))
        fused QKV, [3, heads=2, d=2]        001100110011      runs ((0, 2), (1, 2)), repeat 3
        unequal sections, q=4, k=2, v=2     00110101          runs ((0, 2), (1, 2), (0, 1), (1, 1), (0, 1), (1, 1))

    Make one with `of`, which gives equal patterns one spelling.
    """

    runs: tuple[Run, ...]
    repeat: int = 1

    @staticmethod
    def of(runs: Iterable[Run], repeat: int = 1) -> Owners:
        merged: list[Run] = []
        for owner, length in runs:
            if merged and merged[-1][0] == owner:
                merged[-1] = (owner, merged[-1][1] + length)
            elif length:
                merged.append((owner, length))
        if not merged or not repeat:
            return Owners(())
        if len(merged) == 1:
            return Owners(((merged[0][0], merged[0][1] * repeat),))
        count = len(merged)
        period = next(p for p in range(1, count + 1) if count % p == 0 and merged[p:] == merged[:-p])
        return Owners(tuple(merged[:period]), repeat * count // period)

    @staticmethod
    def deal(units: int, parts: Sequence[int], zigzag: int | None = None) -> list[Owners]:
        """Deal `units` evenly over nested axes of these sizes, major first: 12 on 5 ranks are 3, 3, 2, 2, 2.

        The axis at position `zigzag` deals the same counts there and back, as in 0 1 2 3 3 2 1 0.
        """
        dealt, blocks = [], [units]
        for at, count in enumerate(parts):
            runs = [run for block in blocks for run in (_there_and_back if at == zigzag else _dealt)(block, count)]
            dealt.append(Owners.of(runs))
            blocks = [length for _, length in runs]
        return dealt

    @staticmethod
    def join(sections: Iterable[Owners]) -> Owners:
        if len(set(listed := list(sections))) == 1:
            return listed[0].embed(len(listed), 1)
        return Owners.of(run for section in listed for run in section.runs * section.repeat)

    @functools.cached_property
    def size(self) -> int:
        return self.repeat * self._period

    def count(self, owner: int) -> int:
        return self.repeat * sum(stop - start for start, stop in self.ranges.get(owner, ()))

    @functools.cached_property
    def ranges(self) -> dict[int, list[tuple[int, int]]]:
        """(start, stop) of each owner's runs, before any repeat. Every rank asks in each step, so it is kept."""
        ranges: dict[int, list[tuple[int, int]]] = {}
        start = 0
        for owner, length in self.runs:
            ranges.setdefault(owner, []).append((start, start + length))
            start += length
        return ranges

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.runs, self.repeat))

    def __hash__(self) -> int:
        return self._hash

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """(owner, start, stop) of every run, repeats included."""
        start = 0
        for owner, length in self.runs * self.repeat:
            yield owner, start, start + length
            start += length

    def embed(self, outer: int, inner: int) -> Owners:
        """The owners of a dim [outer, this factor, inner]."""
        if outer == inner == 1:
            return self
        return Owners.of(((owner, length * inner) for owner, length in self.runs), self.repeat * outer)

    def factor(self, outer: int, inner: int) -> Owners | None:
        """The inverse of `embed`, or None if ownership also depends on the outer or inner index."""
        if outer == inner == 1:
            return self
        if not self.runs or any(length % inner != 0 for _, length in self.runs):
            return None
        if len(self.runs) == 1:
            return Owners.of([(self.runs[0][0], self.size // (outer * inner))])
        if self.repeat % outer != 0:
            return None
        return Owners.of(((owner, length // inner) for owner, length in self.runs), self.repeat // outer)

    def window(self, start: int, stop: int) -> Owners:
        """The owners of the indices from `start` up to `stop`."""
        if self.repeat != 1 and start % self._period == 0 and stop % self._period == 0:
            return Owners.of(self.runs, (stop - start) // self._period)
        return Owners.of((owner, max(0, min(end, stop) - max(begin, start))) for owner, begin, end in self.spans())

    def among(self, other: Owners, owner: int) -> Owners:
        """The owners of only those indices that `other` gives to `owner`."""
        if self._tiles(other):
            return Owners.of(self.runs, other.count(owner) // self._period)
        if other._tiles(self):
            share = sum(length for holder, length in other.runs if holder == owner)
            return Owners.of(((holder, length // other._period * share) for holder, length in self.runs), self.repeat)
        repeat = math.gcd(self.repeat, other.repeat)
        mine = iter(self.runs * (self.repeat // repeat))
        kept, holder, left = [], 0, 0
        for other_holder, length in other.runs * (other.repeat // repeat):
            while length:
                if not left:
                    holder, left = next(mine)
                step = min(length, left)
                if other_holder == owner:
                    kept.append((holder, step))
                length, left = length - step, left - step
        return Owners.of(kept, repeat)

    @functools.cached_property
    def _period(self) -> int:
        return sum(length for _, length in self.runs)

    def _tiles(self, other: Owners) -> bool:
        """Whether each run of `other` is a whole number of this pattern's periods, as with rows and their heads."""
        is_cut = len(self.runs) > 1 and len(other.runs) > 1
        return is_cut and all(length % self._period == 0 for _, length in other.runs)

    def __repr__(self) -> str:
        return f"Owners({self.runs}{f', repeat={self.repeat}' if self.repeat != 1 else ''})"


def _dealt(units: int, count: int) -> list[Run]:
    """The last takes the rest, so that the lengths add up to `units` also where that is a symbol."""
    lengths = [(units + count - 1 - owner) // count for owner in range(count - 1)]
    return list(enumerate([*lengths, units - sum(lengths)]))


def _there_and_back(units: int, count: int) -> list[Run]:
    """The turn is one run, which takes the rest."""
    there = [(owner, (units + count - 1 - owner) // (2 * count)) for owner in range(count - 1)]
    back = [(owner, (units + 2 * count - 1 - owner) // (2 * count)) for owner in reversed(range(count - 1))]
    return [*there, (count - 1, units - sum(length for _, length in there + back)), *back]


@functools.lru_cache(maxsize=1024)
def combined(major: Owners, minor: Owners, count: int) -> Owners:
    """The cuts of one dim by two axes, as the cut by one axis that has all their ranks. The minor has `count`."""
    runs, others, holder, left = [], iter(major.runs * major.repeat), 0, 0
    for owner, length in minor.runs * minor.repeat:
        while length:
            if not left:
                holder, left = next(others)
            runs.append((holder * count + owner, step := min(length, left)))
            length, left = length - step, left - step
    return Owners.of(runs)


Claim = tuple[Owners, int]
"""A cut by one axis, and a rank's coordinate on that axis."""


def restrict(owners: Owners, claims: Sequence[Claim]) -> Owners:
    """The owners of only those indices that a rank holds under all of `claims`."""
    if not claims:
        return owners
    (first, coordinate), rest = claims[0], claims[1:]
    return restrict(owners.among(first, coordinate), [(other.among(first, coordinate), at) for other, at in rest])


def held_count(size: int, claims: Sequence[Claim]) -> int:
    """How many of `size` indices a rank holds under all of `claims`."""
    if not claims:
        return size
    *others, (owners, coordinate) = claims
    return _counts(owners, *others)[coordinate]


@functools.lru_cache(maxsize=1024)
def _counts(owners: Owners, *claims: Claim) -> Counter[int]:
    """For all owners at once, as a loop asks for each of its microbatches."""
    counts, held = Counter[int](), restrict(owners, claims)
    for owner, length in held.runs:
        counts[owner] += length * held.repeat
    return counts


forget_counts = _counts.cache_clear


def held_ranges(size: int, claims: Sequence[Claim]) -> list[range]:
    """The global indices that a rank holds under all of `claims`, ascending."""
    held = [range(size)]
    for owners, coordinate in claims:
        own = [(start, stop) for owner, start, stop in owners.spans() if owner == coordinate]
        overlaps = (range(max(kept.start, start), min(kept.stop, stop)) for kept in held for start, stop in own)
        held = [overlap for overlap in overlaps if overlap]
    return held
