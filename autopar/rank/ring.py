"""Attention over keys that stay cut. They go round the ranks a block at a time, with the next block in flight.

In turn `d`, a rank has the block of the rank `d` places before it. The block comes straight from its owner and its
gradients go straight back, so what the band hides is not even sent. Each hand-over is one all-to-all with a single
piece: all ranks start those in one order, which cannot deadlock, and NCCL sends and receives at once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .collectives import Axes, Comm, Started, Task, all_reduce
from .kernels import blockwise, formulas
from .kernels.blockwise import MaskFunction
from .kernels.crops import Crop, cropped, mask_of_block, positions_of
from .owners import Owners


class KeyRing(NamedTuple):
    """Along which axes the blocks go, and who there has which queries and keys. A plain tuple may stand for it."""

    axes: Axes
    queries: Owners
    keys: Owners


def ring_attention(
    comm: Comm,
    ring: KeyRing,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    operands: Sequence[Tensor],
    **keywords: Any,
) -> Task:
    """`attention` for this rank's queries. `k` and `v` are its own block, and `operands` are whole along the keys."""
    member = _Member(comm, KeyRing(*ring), q, k, v, scale, operands, MaskFunction(**keywords))
    out, lse = yield from member.forward()
    faint = blockwise.is_faint(lse) & (lse > -math.inf)
    if (yield from member.may_have(faint)):
        exact, rest = yield from member.relative_to(lse).only(faint).forward()
        out, lse = torch.where(faint.unsqueeze(-1), exact, out), torch.where(faint, lse + rest, lse)
    return out.to(q.dtype), lse.nan_to_num(math.nan, math.inf, 0)


def ring_attention_backward(
    comm: Comm,
    ring: KeyRing,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    operands: Sequence[Tensor],
    **keywords: Any,
) -> Task:
    """The gradients of this rank's queries, and of its own keys and values."""
    member = _Member(comm, KeyRing(*ring), q, k, v, scale, operands, MaskFunction(**keywords))
    member, lse = yield from member.for_backward(lse)
    totals: list[Tensor | None] = [None] * 3

    def add(at: int, term: Tensor, part: Crop) -> None:
        total, like = totals[at], (q, k, v)[at]
        if total is None and term.shape == like.shape:
            totals[at] = term.to(lse.dtype)
        else:
            totals[at] = total = torch.zeros_like(like, dtype=lse.dtype) if total is None else total
            part.of(total).add_(term)

    def visit(block: _Block) -> Sequence[Tensor]:
        terms = blockwise.attention_backward(*block.for_backward(grad, out, lse, scale), **block.mask._asdict())
        add(0, terms[0], block.queries)
        return terms[1:]

    def collect(terms: Sequence[Tensor], keys: Crop) -> None:
        add(1, terms[0], keys)
        add(2, terms[1], keys)

    yield from member.lap(visit, collect)
    return [torch.zeros_like(x) if total is None else total.to(x.dtype) for total, x in zip(totals, (q, k, v))]


def ring_attention_operand_gradients(
    comm: Comm,
    ring: KeyRing,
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
    **keywords: Any,
) -> Task:
    """What this rank's queries give to the gradients of the operands with these numbers."""
    member = _Member(comm, KeyRing(*ring), q, k, v, scale, operands, MaskFunction(**keywords))
    member, lse = yield from member.for_backward(lse)
    totals = [operands[number].new_zeros(operands[number].shape) for number in trained]

    def visit(block: _Block) -> None:
        given = block.for_backward(grad, out, lse, scale)
        terms = blockwise.attention_operand_gradients(*given, trained=trained, **block.mask._asdict())
        for total, term in zip(totals, terms):
            places = block.parts_of(total)
            for place, part in zip(places, term.split([x.shape[3] for x in places], 3) if places[1:] else [term]):
                place.add_(part)

    yield from member.lap(visit)
    return totals


RINGS = (ring_attention, ring_attention_backward, ring_attention_operand_gradients)
"""These wait for their own messages. A rank that takes turns with others runs them by `yield from`."""


class Turns(NamedTuple):
    needed: Mapping[tuple[int, int], Crop]
    """By (rank, owner): the part of the owner's keys that the band lets the rank's queries see, if there is any."""
    distances: list[int]
    """Of the turns after a rank's own block, without those in which nobody needs anything."""


@functools.lru_cache(maxsize=64)
def turns_of(ring: KeyRing, count: int, lowest: int | None, highest: int | None) -> Turns:
    queries, keys = ([positions_of(owners, at) for at in range(count)] for owners in (ring.queries, ring.keys))
    pairs = itertools.product(range(count), repeat=2)
    needed = {
        (rank, owner): crop for rank, owner in pairs if (crop := cropped(keys[owner], queries[rank], lowest, highest))
    }
    return Turns(needed, sorted({(rank - owner) % count for rank, owner in needed} - {0}))


def mask_relative_to(mask: MaskFunction, number: int) -> MaskFunction:
    """The same weights, from scores less the operand with this number."""
    added = f" + ({mask.bias})" if mask.bias else ""
    return mask._replace(bias="", score=f"({mask.score or 'score'}){added} - x{number}")


class _Block(NamedTuple):
    """The queries and keys of one turn."""

    queries: Crop
    keys: Crop
    q: Tensor
    k: Tensor
    v: Tensor
    mask: MaskFunction
    whole_operands: Sequence[Tensor]

    @property
    def operands(self) -> list[Tensor]:
        return [torch.cat(parts, 3) if parts[1:] else parts[0] for parts in map(self.parts_of, self.whole_operands)]

    def parts_of(self, operand: Tensor) -> list[Tensor]:
        """What the block reads of an operand, as a view for each run of its keys."""
        if operand.ndim != 4:
            return [operand]
        rows, ends = self.queries.of(operand) if operand.shape[2] > 1 else operand, self.keys.positions
        return [rows[..., start:stop] for start, stop in zip(ends[::2], ends[1::2])] if rows.shape[3] > 1 else [rows]

    def for_backward(self, grad: Tensor, out: Tensor, lse: Tensor, scale: float) -> Any:
        own = self.queries.of
        return own(grad), self.q, self.k, self.v, own(out), own(lse), scale, self.operands


class _Member(NamedTuple):
    """One rank's part in an attention.

    A row is *faint* if the mask adds something like -1e38 to all its scores. Its blocks' log-sum-exps are then equal
    however many keys they have, and cannot be merged. Less that log-sum-exp they can, which takes one more lap.
    """

    comm: Comm
    ring: KeyRing
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    operands: Sequence[Tensor]
    mask: MaskFunction

    def forward(self) -> Task:
        """In at least 32 bits. The log-sum-exp of a row that sees no key is -inf."""
        q, wide, made = self.q, torch.promote_types(self.q.dtype, torch.float32), list[Tensor]()

        def nothing() -> list[Tensor]:
            return [torch.zeros_like(q, dtype=wide), q.new_full(q.shape[:3], -math.inf, dtype=wide)]

        def visit(block: _Block) -> None:
            beside = block.queries.of(made[1]) if made else None
            out, lse = blockwise.attention_beside(
                block.q, block.k, block.v, self.scale, block.operands, block.mask, beside
            )
            if not made and out.shape == q.shape:
                made[:] = out.to(wide), lse
                return
            made[:] = made or nothing()
            total, total_lse = map(block.queries.of, made)
            total.lerp_(out.to(wide), torch.sigmoid(lse - total_lse).nan_to_num(0).unsqueeze(-1))
            total_lse.copy_(torch.logaddexp(total_lse, lse))

        yield from self.lap(visit)
        return made or nothing()

    def may_have(self, faint: Tensor) -> Task:
        """Whether any rank has a faint row. A GPU is not asked, as the host would have to wait for it."""
        if not self.mask.may_be_faint or not blockwise.tiling_on(faint.device).on_host:
            return self.mask.may_be_faint
        return bool((yield all_reduce(self.comm, faint.any(), self.ring.axes)))

    def relative_to(self, lse: Tensor) -> _Member:
        shift = lse.where(blockwise.is_faint(lse) & (lse > -math.inf), 0).unsqueeze(-1)
        return self._replace(operands=[*self.operands, shift], mask=mask_relative_to(self.mask, len(self.operands)))

    def only(self, rows: Tensor) -> _Member:
        visible = f"x{len(self.operands)}{f' & ({self.mask.visible})' if self.mask.visible else ''}"
        return self._replace(operands=[*self.operands, rows.unsqueeze(-1)], mask=self.mask._replace(visible=visible))

    def for_backward(self, lse: Tensor) -> Task:
        """Itself and the log-sum-exp. Fused kernels take a faint row's as it is, as on one device. Products don't."""
        if not (self._runs_products and (yield from self.may_have(faint := blockwise.is_faint(lse)))):
            return self, lse
        relative = self.relative_to(lse)
        _, rest = yield from relative.only(faint).forward()
        return relative, torch.where(faint, rest, lse)

    @property
    def _runs_products(self) -> bool:
        if self.mask.has_scores or not self.mask.bias or self.q.device.type == "cpu":
            return self.mask.has_scores
        bias = formulas.evaluate(self.mask.bias, self.operands, [slice(1)] * 4)
        return self.q.dtype == torch.float64 or bias.dtype != self.q.dtype

    def lap(self, visit: Callable[[_Block], Any], collect: Callable[[Any, Crop], None] | None = None) -> Task:
        """Visit each block that this rank needs. With `collect`, a visit's two gradients are for the block's owner."""
        group, me = self.comm.group(self.ring.axes)
        count = len(group)
        needed, distances = turns_of(self.ring, count, self.mask.lowest, self.mask.highest)
        held: Any = self._own(needed.get((me, me)))
        returning: list[tuple[Started, Crop | None]] = []

        def take_back() -> Task:
            while returning and collect:
                started, keys = returning.pop()
                terms = yield started
                if keys:
                    collect(terms, keys)

        for distance, following in itertools.pairwise([0, *distances, 0]):
            owner, reader = (me - distance) % count, (me + distance) % count
            if following:
                source, to = (me - following) % count, (me + following) % count
                arriving = self._pass(self._own(needed.get((to, me))), to, source, needed.get((me, source)))
            terms = None
            if (keys := needed.get((me, owner))) and (block := self._block(keys, *held)):
                terms = visit(block)
            elif keys and collect:  # Another axis has left this rank none of the queries that see them.
                terms = [*map(torch.zeros_like, held)]
            held = block = None
            yield from take_back()
            if collect and distance:
                returning.append((self._pass(terms, owner, reader, own := needed.get((reader, me))), own))
            elif collect and keys:
                collect(terms, keys)
            terms = None
            if following:
                held = yield arriving
        yield from take_back()

    def _own(self, keys: Crop | None) -> Sequence[Tensor]:
        return [keys.of(self.k), keys.of(self.v)] if keys else []

    def _block(self, keys: Crop, k: Tensor, v: Tensor) -> _Block | None:
        queries, mask = mask_of_block(self.mask, self.q.shape[2], keys) if self.q.numel() else (None, self.mask)
        return _Block(queries, keys, queries.of(self.q), k, v, mask, self.operands) if queries else None

    def _pass(self, pair: Sequence[Tensor] | None, to: int, source: int, arriving: Crop | None) -> Started:
        """Send a pair of tensors, if there is one, and receive a pair for these keys."""
        group, _ = self.comm.group(self.ring.axes)
        batch, heads, _, size = self.k.shape
        arrived = self.k.new_empty(2, batch, heads, arriving.length if arriving else 0, size)
        sent = self.k.new_empty(0)
        if pair:
            sent = torch.stack(list(pair), out=self.k.new_empty(2, *pair[0].shape)).view(-1)
        out_sizes, sent_sizes = [0] * len(group), [0] * len(group)
        out_sizes[source], sent_sizes[to] = arrived.numel(), sent.numel()
        return Started(
            self.comm.transport.all_to_all(group, arrived.view(-1), sent, out_sizes, sent_sizes), arrived.unbind
        )
