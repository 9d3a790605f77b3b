"""Attention whose mask is a function of positions and small tensors. It runs in blocks, which are merged."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import attending, blocks, formulas
from .blocks import Band, Blocking, KeySpan, Strip, Tile, Tiling

HIDING = -(2.0**29)
"""Added to a score, this leaves a weight of exactly 0, unless the others in its row are as low."""
_LEAST_MERGED = -1024.0
"""A log-sum-exp below this comes from a mask, and has lost the digits that merging needs."""
_ALL = slice(None)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    operands: Sequence[Tensor],
    *,
    lowest: int | None = None,
    highest: int | None = None,
    visible: str = "",
    bias: str = "",
    kept: str = "",
    dropout: float = 0.0,
    queries: Sequence[int] | None = None,
    keys: Sequence[int] | None = None,
    score: str = "",
) -> tuple[Tensor, Tensor]:
    """Attention on [batch, heads, length, size]. Also gives each row's log-sum-exp, which is from before dropout.

    lowest, highest  a query sees a key only if `lowest <= key - query <= highest`. `highest=0` is causal
    visible          and only where this formula of `operands` holds. `formulas.py` has their syntax
    bias             a formula for what is added to the scores
    score            a formula for what each scaled score becomes before that, such as a soft cap
    kept             a formula for the weights that `dropout`, the rate, leaves
    queries, keys    the positions of a shard, as starts and stops in turn. By default they count from 0

    A row that sees no key gives zeros. Its log-sum-exp is 0, as in torch's kernels; but with `keys` it is -inf, so
    that `merge` can join the results for several parts of the keys.
    """
    mask = MaskFunction(lowest, highest, visible, bias, kept, dropout, queries, keys, score)
    if mask.is_plain:
        return attending.attend(q, k, v, None, highest is not None, scale)
    return _BlockRunner(q, k, v, scale, operands, mask).forward()


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    operands: Sequence[Tensor],
    *,
    lowest: int | None = None,
    highest: int | None = None,
    visible: str = "",
    bias: str = "",
    kept: str = "",
    dropout: float = 0.0,
    queries: Sequence[int] | None = None,
    keys: Sequence[int] | None = None,
    score: str = "",
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. For a part of the keys, `out` and `lse` are the merged ones, and q's is a term."""
    mask = MaskFunction(lowest, highest, visible, bias, kept, dropout, queries, keys, score)
    if mask.is_plain:
        return attending.attend_backward(grad, q, k, v, None, out, lse, highest is not None, scale)
    return _BlockRunner(q, k, v, scale, operands, mask).backward(grad, out, lse)


def attention_operand_gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    operands: Sequence[Tensor],
    *,
    trained: Sequence[int],
    lowest: int | None = None,
    highest: int | None = None,
    visible: str = "",
    bias: str = "",
    kept: str = "",
    dropout: float = 0.0,
    queries: Sequence[int] | None = None,
    keys: Sequence[int] | None = None,
    score: str = "",
) -> list[Tensor]:
    """The gradients of the operands with these numbers, through `score`."""
    mask = MaskFunction(lowest, highest, visible, bias, kept, dropout, queries, keys, score)
    totals = {number: operands[number].new_zeros(operands[number].shape) for number in trained}
    _BlockRunner(q, k, v, scale, operands, mask, totals).backward(grad, out, lse)
    return list(totals.values())


def attention_beside(
    q: Tensor, k: Tensor, v: Tensor, scale: float, operands: Sequence[Tensor], mask: MaskFunction, lse: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For a part of the keys, beside others with this log-sum-exp. It skips what is too faint to count there."""
    return _BlockRunner(q, k, v, scale, operands, mask).forward(lse)


def is_faint(lse: Tensor) -> Tensor:
    return lse < _LEAST_MERGED


def merge(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys, from that over each. It has the log-sum-exp's dtype, of at least 32 bits."""
    share = torch.sigmoid(other_lse - lse).nan_to_num(0).unsqueeze(-1)
    return torch.lerp(out.to(lse.dtype), other.to(lse.dtype), share), torch.logaddexp(lse, other_lse)


def tiling_on(device: torch.device) -> Tiling:
    return blocks.ON_CPU if device.type == "cpu" else blocks.ON_GPU


class MaskFunction(NamedTuple):
    """The keywords of `attention`."""

    lowest: int | None = None
    highest: int | None = None
    visible: str = ""
    bias: str = ""
    kept: str = ""
    dropout: float = 0.0
    queries: Sequence[int] | None = None
    keys: Sequence[int] | None = None
    score: str = ""

    @property
    def has_scores(self) -> bool:
        """Whether a block takes as much memory as its scores."""
        return bool(self.kept or self.score)

    @property
    def may_be_faint(self) -> bool:
        """Whether all scores of a row may be so low that its parts cannot be merged."""
        return bool(self.bias or self.score)

    @property
    def has_formula(self) -> bool:
        return bool(self.visible or self.bias)

    @property
    def is_plain(self) -> bool:
        """Whether it is one call of a fused kernel with no mask, at any length."""
        is_causal_at_most = self.lowest is None and (self.highest is None or self.highest == 0)
        return is_causal_at_most and not (self.has_formula or self.has_scores or self.queries or self.keys)

    def shape(self, operands: Sequence[Tensor]) -> list[int]:
        """Of `visible` and `bias` together."""
        read = [operands[number].shape for text in (self.visible, self.bias) for number in formulas.operands_of(text)]
        return [max(sizes) for sizes in zip((1, 1, 1, 1), *(shape for shape in read if len(shape) == 4))]

    def blocking(self, q: Tensor, k: Tensor, operands: Sequence[Tensor], tiling: Tiling) -> Blocking:
        band = Band.of(self.queries or (0, q.shape[2]), self.keys or (0, k.shape[2]), self.lowest, self.highest)
        shape = self.shape(operands)
        planes = math.prod(q.shape[:2] if self.has_scores else shape[:2])
        return Blocking(band, tiling, planes, is_thin=1 in shape[2:], is_drawn=self.has_scores)


class _KernelCall(NamedTuple):
    """What one call of a kernel works on."""

    keys: slice
    mask: Tensor | None
    causal: bool
    kept: Tensor | None = None
    """Only products take this."""
    gain: float = 1
    """A factor of the values."""
    change: attending.ScoreFunction | None = None

    @property
    def for_products(self) -> Any:
        return self.kept, self.change

    @property
    def is_fused(self) -> bool:
        return self.kept is None and self.change is None


Tiles = list[list[int]] | None


class _BlockRunner:
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        operands: Sequence[Tensor],
        mask: MaskFunction,
        totals: Mapping[int, Tensor] = {},
    ) -> None:
        """Backward adds the gradients of operands to `totals`, which has them by their numbers."""
        self._totals = totals
        self._q, self._k, self._v, self._scale, self._operands, self._mask = q, k, v, scale, operands, mask
        self._tiling = tiling_on(q.device)
        self._blocking = mask.blocking(q, k, operands, self._tiling)
        self._merges = not self._blocking.is_short or bool(mask.keys) or mask.has_scores

    def forward(self, beside: Tensor | None = None) -> tuple[Tensor, Tensor]:
        q, made = self._q, None
        for rows, tiles, strip in self._strips():
            parts = [(strip, self._forward(rows, strip))]
            known = [parts[0][1][1], *([] if beside is None else [beside[rows, :, strip.start : strip.stop]])]
            if self._checks_rows and _has_faint_row(functools.reduce(torch.maximum, known)):
                parts += [(each, self._forward(rows, each)) for each in self._blocking.unmerged(strip, tiles)]
            for each, (out, lse) in parts:
                if len(parts) == 1 and out.shape == q.shape:
                    made = out.to(q.dtype), lse
                else:
                    made = made or self._nothing(q)
                    made[0][rows, :, each.start : each.stop], made[1][rows, :, each.start : each.stop] = out, lse
        out, lse = made or self._nothing(q)
        return out, _finite(lse) if self._merges and not self._mask.keys else lse

    def backward(self, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        given, totals = (self._q, self._k, self._v), list[Tensor | None]([None] * 3)
        lse = _finite(lse) if self._mask.keys else lse
        for rows, tiles, strip in self._strips():
            is_faint = self._checks_rows and _has_faint_row(lse[rows, :, strip.start : strip.stop])
            for each in self._blocking.unmerged(strip, tiles) if is_faint else [strip]:
                queries = rows, _ALL, slice(each.start, each.stop)
                for call in self._calls(rows, each):
                    terms = self._backward(call, grad[queries], self._q[queries], out[queries], lse[queries], rows)
                    places = queries, (rows, _ALL, call.keys), (rows, _ALL, call.keys)
                    totals = list(map(_added, totals, terms, places, given))
        grad_q, grad_k, grad_v = (torch.zeros_like(x) if t is None else t.to(x.dtype) for t, x in zip(totals, given))
        return grad_q, grad_k, grad_v

    @property
    def _checks_rows(self) -> bool:
        """Whether strips are merged in the hope that `bias` leaves each row a key."""
        return self._mask.may_be_faint and self._tiling.on_host and not self._blocking.is_short

    def _strips(self) -> Iterator[tuple[slice, Tiles, Strip]]:
        """Each with its rows of the batch."""
        blocking, mask = self._blocking, self._mask
        if blocking.is_short or not (mask.has_formula and self._tiling.on_host):
            yield from ((_ALL, None, strip) for strip in blocking.without_values(mask.has_formula, mask.may_be_faint))
        else:
            tiles = self._tiles()
            tiles = tiles[:1] if (tiles == tiles[0]).all() else tiles
            for row, own in enumerate(tiles):
                listed = None if (own == Tile.UNTOUCHED).all() else own.tolist()
                rows = _ALL if len(tiles) == 1 else slice(row, row + 1)
                yield from ((rows, listed, strip) for strip in blocking.strips(listed is not None, listed))

    def _tiles(self) -> Tensor:
        """A `Tile` for each of [batch, down, across]."""
        sides = self._blocking.height, self._tiling.shortest
        counts = (-(-length // side) for length, side in zip(self._blocking.band.shape, sides))
        tiles = torch.full((1, *counts), int(Tile.UNTOUCHED), device=self._q.device)
        if self._mask.bias:
            low, high = formulas.bounds(self._mask.bias, self._operands, *sides).double()
            tiles = tiles.where((low == 0) & (high == 0), int(Tile.MIXED)).where(high > HIDING, int(Tile.FAINT))
            tiles = tiles.where(high > -math.inf, int(Tile.HIDDEN))
        if self._mask.visible:
            everywhere, somewhere = formulas.bounds(self._mask.visible, self._operands, *sides)
            tiles = tiles.where(everywhere, tiles.clamp(max=int(Tile.MIXED))).where(somewhere, int(Tile.HIDDEN))
        return tiles

    def _calls(self, rows: slice, strip: Strip) -> Iterator[_KernelCall]:
        mask = self._mask
        gain = 1 / (1 - mask.dropout)
        for span in strip.spans:
            keys, causal = slice(span.start, span.stop), span.edge == "causal"
            part = rows, _ALL, slice(strip.start, strip.stop), keys
            visible = formulas.evaluate(mask.visible, self._operands, part) if span.masked and mask.visible else None
            if visible is not None and self._tiling.on_host:
                if not (count := int(visible.count_nonzero())) and self._merges:
                    continue
                visible = None if count == visible.numel() else visible
            visible = _both(visible, self._inside(strip, span) if span.edge == "band" else None)
            bias = formulas.evaluate(mask.bias, self._operands, part) if span.masked and mask.bias else None
            if causal and bias is not None and 1 not in bias.shape[2:]:
                bias = bias.tril()  # A kernel adds it to hidden scores too, and there it may be NaN.
            change = self._change(part) if mask.score else None
            if not mask.kept:
                yield _KernelCall(keys, self._additive(visible, bias), causal, change=change)
                continue
            kept = formulas.evaluate(mask.kept, self._operands, part)
            if self._tiling.on_host or mask.may_be_faint:
                yield _KernelCall(keys, self._additive(visible, bias), causal, kept, gain, change)
            else:  # A dropped score counts in its row's total, with a value of 0. So they are two sets of keys.
                yield _KernelCall(keys, self._additive(_both(visible, kept), None), causal, gain=gain)
                yield _KernelCall(keys, self._additive(_both(visible, ~kept), None), causal, gain=0)

    def _change(self, part: Sequence[slice]) -> attending.ScoreFunction:
        totals = {number: formulas.part_of(total, part) for number, total in self._totals.items()}
        return attending.ScoreFunction(self._mask.score, [formulas.part_of(x, part) for x in self._operands], totals)

    @functools.cached_property
    def _positions(self) -> list[Tensor]:
        band, device = self._blocking.band, self._q.device
        return [torch.cat([torch.arange(*run, device=device) for run in runs]) for runs in (band.queries, band.keys)]

    def _inside(self, strip: Strip, span: KeySpan) -> Tensor | None:
        queries = self._positions[0][strip.start : strip.stop].view(1, 1, -1, 1)
        keys, (_, _, lowest, highest) = self._positions[1][span.start : span.stop], self._blocking.band
        above = None if lowest is None else keys >= queries + lowest
        return _both(above, None if highest is None else keys <= queries + highest)

    def _additive(self, visible: Tensor | None, bias: Tensor | None) -> Tensor | None:
        if visible is None:
            return bias
        return torch.where(visible, self._q.new_zeros(()) if bias is None else bias, -math.inf)

    def _forward(self, rows: slice, strip: Strip) -> tuple[Tensor, Tensor]:
        q, made = self._q[rows, :, strip.start : strip.stop], None
        for call in self._calls(rows, strip):
            given = q, *self._keys_and_values(call, rows), call.mask, call.causal, self._scale
            out, lse = attending.attend(*given) if call.is_fused else attending.by_products(*given, *call.for_products)
            if self._merges and call.mask is not None and call.change is None:
                is_blind = _sees_nothing(call.mask, call.causal, q.shape[2])
                out, lse = out.masked_fill_(is_blind.unsqueeze(-1), 0), lse.masked_fill(is_blind, -math.inf)
            made = (out, lse) if made is None else merge(*made, out, lse)
        return made or self._nothing(q)

    def _backward(
        self, call: _KernelCall, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, rows: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        given: Any = grad, q, *self._keys_and_values(call, rows), call.mask, out, lse, call.causal, self._scale
        if call.is_fused:
            grad_q, grad_k, grad_v = attending.attend_backward(*given)
        else:
            grad_q, grad_k, grad_v = attending.backward_by_products(*given, *call.for_products)
        return grad_q, grad_k, grad_v if call.gain == 1 else grad_v * call.gain

    def _keys_and_values(self, call: _KernelCall, rows: slice) -> tuple[Tensor, Tensor]:
        k, v = self._k[rows, :, call.keys], self._v[rows, :, call.keys]
        v = v if call.is_fused else v.to(_wide(v))
        return k, v if call.gain == 1 else v * call.gain

    def _nothing(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """The results for queries that see no key. Heads lie inside positions, as the fused kernels leave them."""
        batch, heads, length, size = q.shape
        lse = q.new_full(q.shape[:3], -math.inf, dtype=_wide(q))
        return q.new_zeros(batch, length, heads, size).transpose(1, 2), lse


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if second is None else second if first is None else first & second


def _finite(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, math.inf, 0)


def _has_faint_row(lse: Tensor) -> bool:
    return bool(is_faint(lse).any())


def _sees_nothing(mask: Tensor, causal: bool, queries: int) -> Tensor:
    if not causal:
        return mask.amax(-1) == -math.inf
    sees, first = (mask != -math.inf).max(-1)
    return ~sees | (first > torch.arange(queries, device=mask.device))


def _added(total: Tensor | None, term: Tensor, place: tuple[slice, ...], like: Tensor) -> Tensor:
    """Terms are summed in at least 32 bits. A first one that is whole is not copied."""
    if total is None and term.shape == like.shape:
        return term
    total = torch.zeros_like(like, dtype=_wide(like)) if total is None else total.to(_wide(like))
    total[place].add_(term)
    return total
