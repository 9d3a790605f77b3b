"""Gathers and scatters along one dim. Where that dim is cut, each rank serves the indices that it holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.kernels import own
from autopar.rules.rule import REWRITES, Call, Rule, dims, lowering, notation, rewrite, rule

aten = torch.ops.aten


def _sides(call: Call) -> tuple[list[str], list[str]]:
    """The dims of the indexed tensor, and of the values taken from it or put into it."""
    return dims(len(call.shape), {call.dim(): "all"}), dims(len(call.shape), {call.dim(): "picked"})


def _held(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """Cut as `x` is, the ramp tells a shard its global indices."""
    return torch.arange(x.shape[dim], device=x.device), x.shape[dim]


def _spread(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """One index for all rows, as in `index_select`, shaped to broadcast as one for each row, as in `gather`."""
    if index.ndim == x.ndim:
        return index
    return index.reshape([index.numel() if at == dim % x.ndim else 1 for at in range(x.ndim)])


def _corner(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x[tuple(slice(size) for size in shape)]


def _rows_match(x: Tensor, dim: int, index: Tensor) -> bool:
    sizes = enumerate(zip(x.shape, index.shape))
    return x.ndim == index.ndim and all(a == b for at, (a, b) in sizes if at != dim % x.ndim)


def _rows_of(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """An index that has fewer rows than `x` reaches only the first ones."""
    return _corner(x, [x.shape[at] if at == dim % x.ndim else size for at, size in enumerate(index.shape)])


def _with_corner(x: Tensor, corner: Tensor) -> Tensor:
    for dim, size in enumerate(corner.shape):
        if size != x.shape[dim]:
            return x.slice_scatter(_with_corner(x.narrow(dim, 0, size), corner), dim, 0, size)
    return corner


@rewrite(aten.gather.default)
def gather_from_corner(x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    if not index.numel():
        return x.new_zeros(index.shape)
    if x.ndim != index.ndim or _rows_match(x, dim, index):
        return NotImplemented
    return _rows_of(x, dim, index).gather(dim, index)


def _into_corner(op: Any) -> Callable[..., Any]:
    """A scatter's index may be smaller than its target and than its values. The rules want them alike."""

    def scatter(x: Tensor, dim: int, index: Tensor, values: Any, *args: Any, **options: Any) -> Any:
        if not index.numel():
            return x
        if x.ndim != index.ndim or getattr(values, "ndim", x.ndim) != x.ndim:
            return NotImplemented
        if _rows_match(x, dim, index) and getattr(values, "shape", index.shape) == index.shape:
            return NotImplemented
        values = _corner(values, index.shape) if isinstance(values, Tensor) else values
        return _with_corner(x, op(_rows_of(x, dim, index), dim, index, values, *args, **options))

    return scatter


_SCATTERS = [aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce]
REWRITES.update({op: _into_corner(op) for op in (*_SCATTERS, aten.scatter_add.default, aten.scatter_reduce.two)})


@rule(aten.gather.default)
def gather(call: Call) -> Rule | None:
    source, picked = _sides(call)
    if not _rows_match(call["self"], call["dim"], call["index"]):
        return None
    return Rule(notation([source, picked], [picked]), lowered=["all"] if source else [], linear_in=(0,))


@rule(aten.index_select.default)
def index_select(call: Call) -> Rule | None:
    source, picked = _sides(call)
    text = notation([source, ["picked"] * call["index"].ndim], [picked])
    return Rule(text, lowered=["all"], linear_in=(0,)) if source else None


@lowering(aten.gather.default, aten.index_select.default)
def gather_by_lookup(x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    return own.pick(x, dim % x.ndim, _spread(index, x, dim), *_held(x, dim))


def _scatter(call: Call, lowered: Sequence[str]) -> Rule | None:
    """The rule of an op on a target, an index and perhaps values. What is not lowered of `dim` stays whole."""
    target, picked = _sides(call)
    index, values = call["index"], call.inputs[2:]
    if call.op in (aten.index_add.default, aten.index_copy.default, aten.index_reduce.default):
        fits = bool(target) and call["source"].ndim == len(target)
        index_dims = ["picked"] * index.ndim
    else:
        values_fit = all(each is None or each.shape == index.shape for each in values)
        fits, index_dims = values_fit and _rows_match(call["self"], call["dim"], index), picked
    if not fits:
        return None
    whole = [name for name in ("all", "picked") if name not in lowered]
    text = notation([target, index_dims, *[picked] * len(values)], [target])
    return Rule(text, whole=whole, lowered=lowered if target else [])


@rule(aten.scatter_add.default, aten.index_add.default, aten.scatter.value)
def scatter_in_any_order(call: Call) -> Rule | None:
    return _scatter(call, ["all", "picked"])


@rule(aten.scatter.src, aten.index_copy.default)
def scatter_in_order(call: Call) -> Rule | None:
    return _scatter(call, ["all"])


@rule(aten.scatter_reduce.two, aten.scatter.reduce, aten.scatter.value_reduce, aten.index_reduce.default)
def scatter_reduce(call: Call) -> Rule | None:
    return _scatter(call, [])


@lowering(aten.scatter_add.default, aten.index_add.default)
def scatter_add_by_sums(x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: Any = 1) -> Tensor:
    return x.add(own.place(values, dim % x.ndim, _spread(index, x, dim), *_held(x, dim)), alpha=alpha)


@lowering(aten.scatter.value)
def scatter_by_mask(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    hits = own.place(torch.ones_like(index, dtype=torch.int32), dim % x.ndim, index, *_held(x, dim))
    return x.masked_fill(hits > 0, value)


@lowering(aten.scatter.src, aten.index_copy.default)
def scatter_to_held(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return own.overwrite(x, dim % x.ndim, _spread(index, x, dim), values, *_held(x, dim))


def named(index: Tensor, count: int) -> Tensor:
    """Which of `count` positions occur in `index`."""
    flags = index.new_zeros(count, dtype=torch.bool)
    return flags.index_put((index.reshape(-1),), flags.new_ones(()))


@rewrite(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    return x.masked_fill(_spread(named(index, x.shape[dim]), x, dim), value) if x.ndim else NotImplemented


def from_front(index: Tensor, count: int) -> Tensor:
    """-1 becomes `count - 1`."""
    return torch.where(index < 0, index + count, index)


@rewrite(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten().index_select(0, from_front(index, x.numel()).flatten()).view(index.shape)


@rewrite(aten.put.default)
def put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    write = torch.index_add if accumulate else torch.index_copy
    return write(x.flatten(), 0, from_front(index, x.numel()).flatten(), values.flatten()).view(x.shape)


def places_in_mask(mask: Tensor) -> Tensor:
    """How many set elements come before each set one; 0 elsewhere. Only each row's count is needed of other rows."""
    counts = mask.sum(-1, keepdim=True)
    before = counts.flatten().cumsum(0).view(counts.shape) - counts
    return (before + mask.cumsum(-1) - 1).masked_fill(~mask, 0)


@rewrite(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Any:
    """How multimodal models put image features among the embeddings of text."""
    x, mask = torch.broadcast_tensors(x, mask)
    if not values.numel():
        return NotImplemented
    return torch.where(mask, values.flatten().index_select(0, places_in_mask(mask).flatten()).view(x.shape), x)


@rewrite(aten.masked_scatter_backward.default)
def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    total, mask = grad.new_zeros(sizes), mask.expand(grad.shape)
    if not total.numel():
        return total
    places, slopes = places_in_mask(mask).flatten(), grad.masked_fill(~mask, 0).flatten()
    return total.flatten().index_add(0, places, slopes).view(sizes)


@rule(own.pick.default)
def pick(call: Call) -> Rule:
    source, picked = _sides(call)
    return Rule(notation([source, picked, ["all"]], [picked]), linear_in=(0,))


@rule(own.place.default)
def place(call: Call) -> Rule:
    target, picked = _sides(call)
    return Rule(notation([picked, picked, ["all"]], [target]), linear_in=(0,))


@rule(own.overwrite.default)
def overwrite(call: Call) -> Rule:
    target, picked = _sides(call)
    return Rule(notation([target, picked, picked, ["all"]], [target]), whole=["picked"])
