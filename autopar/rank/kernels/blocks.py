"""Which blocks of the scores an attention computes. This is arithmetic on positions, and needs no tensor.

Queries go in strips, and a strip's keys in spans. With a window, where `b` needs a mask and `c` is causal:

    c . . . .
    f c . . .      f   a span that is full
    b f c . .      .   keys that are skipped
    . b f c .
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

Runs = tuple[tuple[int, int], ...]
"""The global positions along a dim, as (start, stop) in ascending order."""


class Tiling(NamedTuple):
    """What suits a kind of device."""

    on_host: bool
    """Whether a mask's values can be read without waiting."""
    elements: int
    """Of a block's mask or scores, if its sides allow."""
    shortest: int
    longest: int
    """Of a block's sides."""


ON_CPU, ON_GPU = Tiling(True, 2**20, 128, 512), Tiling(False, 2**27, 256, 2048)


class Tile(enum.IntEnum):
    """What a mask does to some scores."""

    HIDDEN = 0
    FAINT = 1
    """It adds so much less than 0 that they count only in a row that has nothing better."""
    MIXED = 2
    UNTOUCHED = 3


class KeySpan(NamedTuple):
    start: int
    stop: int
    edge: Literal["none", "causal", "band"]
    """How the band cuts it: not at all, along the diagonal from its first corner, or in another way."""
    masked: bool
    """Whether the formulas apply."""


class Strip(NamedTuple):
    start: int
    stop: int
    spans: Sequence[KeySpan]


class Band(NamedTuple):
    """A query sees a key only if `lowest <= key - query <= highest`. None is no limit."""

    queries: Runs
    keys: Runs
    lowest: int | None
    highest: int | None

    @staticmethod
    def of(queries: Sequence[int], keys: Sequence[int], lowest: int | None, highest: int | None) -> Band:
        """From starts and stops in turn. A limit that hides nothing is dropped."""
        rows, columns = (tuple(zip(ends[::2], ends[1::2])) for ends in (queries, keys))
        low = None if lowest is None or lowest <= keys[0] - (queries[-1] - 1) else lowest
        return Band(rows, columns, low, None if highest is None or highest >= keys[-1] - 1 - queries[0] else highest)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(stop - start for start, stop in self.queries), sum(stop - start for start, stop in self.keys)

    def at_once(self, masked: bool) -> Strip:
        (rows, columns), start = self.shape, self.keys[0][0] - self.queries[0][0]
        if self.lowest is None and self.highest is None:
            return Strip(0, rows, [KeySpan(0, columns, "none", masked)])
        is_causal = self.lowest is None and self.highest == start and len(self.queries) == len(self.keys) == 1
        return Strip(0, rows, [KeySpan(0, columns, "causal" if is_causal else "band", masked)])

    def strips(self, height: int, masked: bool) -> Iterator[Strip]:
        """They end at each multiple of `height`, and where the diagonal enters or leaves a run of keys."""
        corners = [] if self.highest is None else [end - self.highest for run in self.keys for end in run]
        for offset, first, last in _with_offsets(self.queries):
            ends = {first, last, *range(first + -(first + offset) % height, last, height)}
            ends |= {corner for corner in corners if first < corner < last}
            for start, stop in itertools.pairwise(sorted(ends)):
                yield Strip(start + offset, stop + offset, _joined(self._spans(start, stop, masked)))

    def _spans(self, first: int, last: int, masked: bool) -> Iterator[KeySpan]:
        begin, end = self.keys[0][0], self.keys[-1][1]
        rise, top = (begin, begin) if self.lowest is None else (first + self.lowest, last + self.lowest)
        fall, foot = (end, end) if self.highest is None else (first + self.highest, last + self.highest)
        regions: list[tuple[int, int, Literal["none", "causal", "band"]]] = [(rise, foot, "band")]
        if top <= fall or self.lowest is None:
            regions = [(rise, top, "band"), (top, fall, "none"), (fall, foot, "causal")]
        for offset, least, most in _with_offsets(self.keys):
            for start, stop, edge in regions:
                if max(start, least) < min(stop, most):
                    shape = "band" if edge == "causal" and start < least else edge
                    yield KeySpan(max(start, least) + offset, min(stop, most) + offset, shape, masked)


def _with_offsets(runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Each run, after what to add to its positions for their indices."""
    count = 0
    for start, stop in runs:
        yield count - start, start, stop
        count += stop - start


def _joined(spans: Iterable[KeySpan]) -> list[KeySpan]:
    made: list[KeySpan] = []
    for span in spans:
        if made and made[-1].stop == span.start and made[-1][2:] == span[2:] and span.edge != "causal":
            span = span._replace(start=made.pop().start)
        made.append(span)
    return made


class Blocking:
    """The blocks of one call.

    planes    how many matrices a block's mask or scores have: the batch and the heads on which they depend
    is_thin   whether the formulas depend on only one of query and key, so that they are small on any block
    is_drawn  whether there is dropout or a function of the scores, for which every block is as large as its scores
    """

    def __init__(self, band: Band, tiling: Tiling, planes: int, is_thin: bool, is_drawn: bool) -> None:
        self.band, self.tiling, self._is_thin, self._is_drawn = band, tiling, is_thin, is_drawn
        self._area = max(1, tiling.elements // planes)
        side = min(max(2 ** (math.isqrt(self._area).bit_length() - 1), tiling.shortest), tiling.longest)
        self.is_short = math.prod(band.shape) <= (side if is_drawn else tiling.longest) ** 2
        if band.lowest is not None and band.highest is not None and band.highest - band.lowest < 2 * side:
            side = max(side // 2, tiling.shortest)  # Half of each edge's block is wasted.
        self.height, self._widest = side, max(self._area // side, side)

    def strips(self, masked: bool, tiles: Sequence[Sequence[int]] | None = None) -> list[Strip]:
        """`tiles` has a `Tile` for each `height` queries and `tiling.shortest` keys."""
        if self.is_short:
            return [self.band.at_once(masked)]
        is_cut = self.band.lowest is not None or self.band.highest is not None
        is_light = not masked or (self._is_thin and not is_cut and len({tuple(row) for row in tiles or ()}) <= 1)
        is_tall = is_light and self.band.lowest is None and not self._is_drawn
        made = []
        for start, stop, spans in self.band.strips(self.band.shape[0] if is_tall else self.height, masked):
            if tiles:
                spans = _joined(self._refined(spans, tiles[start // self.height], Tile.MIXED))
            if len(spans) > 1 and not is_tall and spans[-1].stop - spans[0].start < 2 * self.height:
                spans = [self._around(spans)]
            made.append(Strip(start, stop, [part for span in spans for part in self._narrowed(span)]))
        return made

    def without_values(self, masked: bool, is_additive: bool) -> list[Strip]:
        """The strips for a mask that nobody has looked at."""
        if is_additive and not (self.is_short or self.tiling.on_host):
            return list(self.unmerged(self.band.at_once(True)))
        return self.strips(masked)

    def unmerged(self, strip: Strip, tiles: Sequence[Sequence[int]] | None = None) -> Iterator[Strip]:
        """The same queries, each in one block with all the keys that can count for it.

        A row whose every score has -1e38 added is uniform, and the log-sum-exp of a part no longer says how long it is.
        """
        for start, stop, spans in self.band.strips(self.height, True):
            first, last = max(start, strip.start), min(stop, strip.stop)
            if first < last and tiles:
                spans = list(self._refined(spans, tiles[start // self.height], Tile.FAINT))
            if first < last and spans:
                span = self._around(spans)
                is_small = self._is_thin and span.edge == "none" and not self._is_drawn
                step = self.height if is_small else max(self._area // (span.stop - span.start), self.height // 8, 1)
                yield from (Strip(at, min(at + step, last), [span]) for at in range(first, last, step))

    def _refined(self, spans: Sequence[KeySpan], row: Sequence[int], least: Tile) -> Iterator[KeySpan]:
        width = self.tiling.shortest
        for span in spans:
            at = span.start // width
            tiles = row[at : -(-span.stop // width)]
            if span.edge == "causal" and max(tiles) >= least:  # It is causal only from its own corner.
                yield span._replace(masked=min(tiles) != Tile.UNTOUCHED)
                continue
            for tile, same in itertools.groupby(tiles):
                start, at = at, at + len(list(same))
                if tile >= least:
                    ends = max(span.start, start * width), min(span.stop, at * width)
                    yield KeySpan(*ends, span.edge, tile != Tile.UNTOUCHED)

    def _around(self, spans: Sequence[KeySpan]) -> KeySpan:
        has_gaps = any(left.stop != right.start for left, right in itertools.pairwise(spans))
        edge: Literal["none", "band"] = "band" if any(span.edge != "none" for span in spans) else "none"
        return KeySpan(spans[0].start, spans[-1].stop, edge, has_gaps or any(span.masked for span in spans))

    def _narrowed(self, span: KeySpan) -> Iterator[KeySpan]:
        is_dense = self._is_drawn or span.edge == "band" or (span.masked and not self._is_thin)
        step = self._widest if is_dense and span.edge != "causal" else span.stop - span.start
        return (span._replace(start=at, stop=min(at + step, span.stop)) for at in range(span.start, span.stop, step))
