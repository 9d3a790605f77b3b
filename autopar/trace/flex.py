"""`flex_attention` and `create_block_mask`, on the same pair of ops as every other attention."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as torchs

from autopar.errors import TraceError
from autopar.rules.precision import widened
from autopar.torch_private import bodies
from autopar.trace.attention import BlockAttention, Variant
from autopar.trace.mods import BATCH, HEAD, KEY, QUERY, SCORE, AllElements, Element, element_of

aten = torch.ops.aten

_PARTIAL, _FULL = 1, 2
_CREATE = bodies.copy_of(torchs.create_block_mask)


class DeferredBlockMask(torchs.BlockMask):
    """Its blocks follow from its `mask_mod`, so they are listed only if asked for, which builds the whole mask.

    It holds no tensor of its own, so a model may keep it.
    """

    def __init__(self, mask_mod: Any, shape: tuple[int, ...], block_size: Any, options: Any) -> None:
        self.mask_mod, self.made_from, self.sizes, self.options = mask_mod, mask_mod, shape, options
        self.seq_lengths = shape[2], shape[3]
        self.BLOCK_SIZE = (block_size, block_size) if isinstance(block_size, int) else block_size

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    def __getattr__(self, name: str) -> Any:
        if name not in torchs.BlockMask.__annotations__:
            raise AttributeError(name)
        return getattr(_CREATE(self.made_from, *self.sizes, BLOCK_SIZE=self.BLOCK_SIZE, **self.options), name)


def create_block_mask(
    mask_mod: Any,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: Any = 128,
    _compile: bool = False,
    **options: Any,
) -> torchs.BlockMask:
    shape = 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN
    return DeferredBlockMask(mask_mod, shape, BLOCK_SIZE, options | ({} if device is None else {"device": device}))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: torchs.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`kernel_options` only tune torch's kernels."""
    q, k, v, device = query, key, value, query.device.type
    if torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (q, k, v))
    _check_operands(q, k, v, enable_gqa)
    if return_aux is not None and (return_lse or return_aux.max_scores):
        raise TraceError("flex_attention gives no max_scores here, and lse once", fix="return_aux=AuxRequest(lse=True)")
    if k.shape[0] != q.shape[0]:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    with torch.autocast(device, enabled=False):
        elements = AllElements(q, k)
        mask = None if block_mask is None else _visible(block_mask, q, k, elements)
        score, terms = (None, []) if score_mod is None else _without_bias(element_of(score_mod, q, with_score=True))
        if terms:
            bias = functools.reduce(torch.add, (elements.tensor(x).to(widened(q).dtype) for x in terms))
            mask = bias if mask is None else torch.where(mask, bias, -math.inf)
        variant = Variant(
            scale=1 / math.sqrt(q.shape[-1]) if scale is None else float(scale),
            score="" if score is None else elements.formula(score),
            has_ones=bool(return_lse or (return_aux is not None and return_aux.lse)),
        )
        made, lse = BlockAttention.apply(
            *of_one_size(q, k, v, variant.has_ones), mask, None, variant, *elements.operands
        )
        out = made if made.shape[3] == v.shape[3] else made[..., : v.shape[3]]
        lse = lse.masked_fill(made[..., -1] == 0, -math.inf) if variant.has_ones else None
    return (out, torchs.AuxOutput(lse=lse)) if return_aux is not None else (out, lse) if return_lse else out


def of_one_size(q: Tensor, k: Tensor, v: Tensor, with_ones: bool) -> list[Tensor]:
    """The kernels take one size of head. Zeros change no score, and a result's further columns are dropped."""
    size = max(q.shape[3], v.shape[3] + with_ones)
    fills = 0, 0, int(with_ones)
    return [x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3]), value=n) for x, n in zip((q, k, v), fills)]


def _check_operands(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> None:
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3]
    fits = fits and (k.shape[0] == q.shape[0] or k.shape[0] == 1) and q.dtype == k.dtype == v.dtype
    if not (fits and (q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1])):
        raise TraceError(
            f"flex_attention got {', '.join(f'{x.dtype} {list(x.shape)}' for x in (q, k, v))}",
            fix="[batch, heads, length, size] in one dtype, and enable_gqa=True for fewer heads of keys",
        )


def _without_bias(score: Any) -> tuple[Any, list[Element]]:
    """What is only added to the scores and needs no gradient can go into a fused kernel. None is no further change."""
    terms: list[Element] = []
    while isinstance(score, Element) and score.op in (aten.add.Tensor, aten.sub.Tensor) and not score.options:
        inner, term = score.args
        if score.op is aten.add.Tensor and isinstance(term, Element) and SCORE in term.reads:
            inner, term = term, inner
        if not (isinstance(inner, Element) and isinstance(term, Element)) or inner.dtype != score.dtype:
            break
        if SCORE in term.reads or SCORE not in inner.reads or term.is_trained:
            break
        if score.op is aten.sub.Tensor:
            term = Element(aten._to_copy.default, (term,), score.dtype, term.reads)
            term = Element(aten.neg.default, (term,), score.dtype, term.reads)
        score, terms = inner, [term, *terms]
    return None if isinstance(score, Element) and score.op is None and SCORE in score.reads else score, terms


def _visible(mask: Any, q: Tensor, k: Tensor, elements: AllElements) -> Tensor:
    """As in torch's compiled kernel: all of a full block, what `mask_mod` leaves of a partial one, and no other."""
    shape, scores = (1, 1, *mask.shape)[-4:], (*q.shape[:3], k.shape[2])
    if shape[2:] != scores[2:] or any(size != wanted and size != 1 for size, wanted in zip(shape, scores[:2])):
        raise TraceError(
            f"the block mask is for scores of {list(shape)}, but they are {list(scores)}",
            fix="create_block_mask with these sizes",
        )
    element = element_of(mask.mask_mod, q, with_score=False)
    if element.dtype != torch.bool:
        raise TraceError(f"a mask_mod returns {element.dtype}", fix="return a comparison, which is torch.bool")
    seen = elements.tensor(element)
    is_own = isinstance(mask, DeferredBlockMask) and mask.mask_mod is mask.made_from
    if is_own and not any(name.endswith(("_blocks", "_indices")) for name in vars(mask)):
        for dim, name in ((BATCH, "B"), (HEAD, "H")):
            if shape[dim] != scores[dim] and dim in getattr(element, "reads", ()):
                raise TraceError(
                    f"the mask_mod reads its {name.lower()}, but the block mask was made with {name}=None or 1, so "
                    "torch's compiled and eager kernels give different results",
                    fix=f"create_block_mask(..., {name}={scores[dim]})",
                )
        return seen
    counts = [(length + size - 1) // size for length, size in zip(scores[2:], mask.BLOCK_SIZE)]
    kinds = _listed(mask.kv_num_blocks, mask.kv_indices, counts[1], _PARTIAL)
    if (full := mask.full_kv_indices) is not None:
        kinds = torch.maximum(kinds, _listed(mask.full_kv_num_blocks, full, counts[1], _FULL))
    zero = q.new_zeros((1, 1, 1, 1), dtype=torch.int64)
    planes = [zero if shape[dim] == 1 else elements.position(dim) for dim in (BATCH, HEAD)]
    blocks = [elements.position(dim) // size for dim, size in zip((QUERY, KEY), mask.BLOCK_SIZE)]
    kind = aten.index(kinds.flatten(0, 1), [planes[0] * shape[1] + planes[1], *blocks])
    return (kind >= _FULL) | ((kind >= _PARTIAL) & seen)


def _listed(counts: Tensor, indices: Tensor, width: int, kind: int) -> Tensor:
    """[batch, heads, down, across] with `kind` for the blocks that the lists name, and 0 for the others."""
    counts, indices = counts[(None,) * (3 - counts.ndim)], indices[(None,) * (4 - indices.ndim)]
    is_used = torch.arange(indices.shape[3], device=indices.device) < counts.unsqueeze(-1)
    columns = torch.where(is_used, indices.long().clamp(max=width), width)
    return columns.new_zeros(*columns.shape[:3], width + 1, dtype=torch.int8).scatter(3, columns, kind)[..., :width]


@contextlib.contextmanager
def taking_over_flex(swap: Callable[[Any], Any]) -> Iterator[None]:
    """Under whatever name they were imported, and behind `torch.compile` too."""

    def attention(*args: Any, **kwargs: Any) -> Any:
        return flex_attention(*swap(args), **swap(kwargs))

    with bodies.replaced({torchs.flex_attention: attention, torchs.create_block_mask: create_block_mask}):
        yield
