"""What an attention costs on one rank: the blocks that its band leaves. A batch's mask may hide more, on a CPU."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from torch import Tensor, fx

from autopar.ir.kernels import own
from autopar.ir.records import val_of
from autopar.ir.types import example_type
from autopar.layout.sizes import example
from autopar.rank.kernels import blocks, formulas
from autopar.rank.kernels.blockwise import MaskFunction

ATTENTION = (own.attention.default, own.attention_backward.default, own.attention_operand_gradients.default)
_CAUSAL_BLOCK_ON_CPU, _CAUSAL_BLOCK_ON_GPU = 512, 128
"""The causal kernel skips only whole blocks of keys."""
_CALLS_OF_A_BLOCK, _CALLS_OF_DROPOUT = 12, 24
_BYTES_OF_A_HASH = 12
"""What is alive for each score while its bits are mixed."""
_PASSES_OF_PRODUCTS = 6
_PASSES_OF_DROPOUT = 24
"""Over 4 bytes of each score, for the hash and the softmax on a CPU."""


class AttentionWork(NamedTuple):
    share: float
    """Of all products of queries and keys."""
    calls: int = 0
    moved: int = 0
    """Beside one call that reads the operands and writes the results."""
    working_bytes: int = 0


def attention_work(node: fx.Node, on_gpu: bool) -> AttentionWork:
    args: Any = fx.map_arg(node.args, lambda value: example_type(val_of(value)))
    first = int(node.target is not own.attention.default)
    shapes = tuple(Shaped(x.shape, x.itemsize) for x in (*args[first : first + 2], *args[-1]))
    return work_of(mask_of(node), shapes, bool(first), on_gpu)


def mask_of(node: fx.Node) -> MaskFunction:
    """At the example's sizes."""
    keywords: Any = fx.node.map_aggregate(node.kwargs, example)
    keywords = {name: tuple(x) if isinstance(x, list) else x for name, x in keywords.items() if name != "trained"}
    return MaskFunction(**keywords)


class Shaped(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int


@functools.lru_cache(maxsize=256)
def work_of(mask: MaskFunction, given: Any, is_backward: bool, on_gpu: bool) -> AttentionWork:
    q: Tensor
    q, k, *operands = given
    batch, heads, queries, size = q.shape
    causal_block = _CAUSAL_BLOCK_ON_GPU if on_gpu else _CAUSAL_BLOCK_ON_CPU

    def computed(causal: bool, keys: int) -> float:
        return (1 + min(1, causal_block / keys)) / 2 if causal and not mask.has_scores else 1

    if mask.is_plain:
        return AttentionWork(computed(mask.highest is not None, k.shape[2]))
    blocking = mask.blocking(q, k, operands, blocks.ON_GPU if on_gpu else blocks.ON_CPU)
    strips = blocking.without_values(mask.has_formula, mask.may_be_faint)
    shape, wide = mask.shape(operands), max(q.itemsize, 4)
    ops = sum(each.name != "operand" for text in (mask.visible, mask.bias) if text for each in formulas.parse(text))
    is_fused_dropout = bool(mask.kept) and on_gpu and not mask.may_be_faint
    scores, calls, moved, largest = 0.0, 0, 0, 0
    is_merged = is_fused_dropout or sum(len(strip.spans) for strip in strips) > 1
    for strip in strips:
        for span in strip.spans:
            rows, columns, causal = strip.stop - strip.start, span.stop - span.start, span.edge == "causal"
            scores += rows * columns * computed(causal, columns) * (1 + is_fused_dropout)
            is_dense = span.edge == "band" or (span.masked and (1 not in shape[2:] or (causal and on_gpu)))
            held = rows * columns * math.prod(shape[:2]) * (wide + 1 if mask.bias else q.itemsize + 1) * is_dense
            moved += held * (2 + ops)
            calls += 1 + (3 + ops) * (span.masked or is_dense) + _CALLS_OF_A_BLOCK * is_merged
            if mask.kept:
                drawn = batch * heads * rows * columns
                held += drawn * (6 if is_fused_dropout else max(_BYTES_OF_A_HASH, 1 + wide * (2 + is_backward)))
                moved += drawn * (16 + 4 * q.itemsize if is_fused_dropout else 4 * _PASSES_OF_DROPOUT)
                calls += _CALLS_OF_DROPOUT
            if mask.score:  # Backward keeps about every other value of the formula.
                made, steps = batch * heads * rows * columns * wide, len(formulas.parse(mask.score))
                held += made * (3 + is_backward * (2 + steps // 2))
                moved += made * 2 * (steps + _PASSES_OF_PRODUCTS) * (1 + is_backward)
                calls += (steps + _CALLS_OF_A_BLOCK) * (1 + is_backward)
            if is_merged:  # A block's own results, and their way into the totals.
                results = batch * size * (heads * rows + 2 * k.shape[1] * columns * is_backward)
                held, moved = held + results * (q.itemsize + 2 * wide * (not is_backward)), moved + 3 * wide * results
            largest = max(largest, held)
    if is_merged and is_backward and wide > q.itemsize:
        largest += (math.prod(q.shape) + 2 * math.prod(k.shape)) * wide
    return AttentionWork(scores / (queries * k.shape[2]), max(0, calls - 1), moved, largest)
