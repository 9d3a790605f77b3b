"""Ops that take a range of a dim, or build a dim from ranges. A rank does so with its part of each range."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.rules.rule import Call, Local, Rule, dims, notation, rewrite, rule

aten = torch.ops.aten


def _bound(index: int | None, default: int, size: int) -> int:
    """As `slice.indices` gives it, which takes no symbols."""
    if index is None:
        return default
    if isinstance(index, int) and index >= 2**62:  # How torch writes "to the end".
        return size
    return max(index + size, 0) if index < 0 else min(index, size)


def _ranged(call: Call, whole: Sequence[int]) -> tuple[list[str], list[str], dict[str, Any]]:
    """The dims of a tensor and of its slice, and the facts that relate them."""
    dim = call["dim"] % len(whole)
    start, stop = _bound(call["start"], 0, whole[dim]), _bound(call["end"], whole[dim], whole[dim])
    step = call["step"]
    if step != 1:
        if not whole[dim] or (stop - start + step - 1) // step * step != whole[dim]:
            return dims(len(whole), {dim: "_"}), dims(len(whole), {dim: "_"}), {}
        # It takes one of every group, as from an interleaved gate and up projection.
        lanes = {"whole": ("lane",), "resize": lambda local: {"start": start, "end": local.size("group") * step}}
        sizes = {"group": whole[dim] // step, "lane": step}
        return dims(len(whole), {dim: "(group lane)"}), dims(len(whole), {dim: "group"}), lanes | {"sizes": sizes}

    def resize(local: Local) -> dict[str, Any]:
        return {"start": local.start("part"), "end": local.start("part") + local.size("part")}

    facts = {"windows": {"part": ("all", start)}, "resize": resize}
    return dims(len(whole), {dim: "all"}), dims(len(whole), {dim: "part"}), facts


@rule(aten.slice.Tensor)
def slice_(call: Call) -> Rule:
    whole, part, facts = _ranged(call, call.shape)
    return Rule(notation([whole], [part]), linear_in=(0,), **facts)


@rule(aten.slice_scatter.default)
def slice_scatter(call: Call) -> Rule:
    whole, part, facts = _ranged(call, call.shape)
    return Rule(notation([whole, part], [whole]), additive=(0, 1), **facts)


@rule(aten.slice_backward.default)
def slice_backward(call: Call) -> Rule:
    whole, part, facts = _ranged(call, call.result)
    bounds = facts.pop("resize", lambda local: {})
    facts["resize"] = lambda local: {"input_sizes": local.shape, **bounds(local)}
    return Rule(notation([part], [whole]), linear_in=(0,), **facts)


@rewrite(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(tensor: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [aten.slice.Tensor(tensor, dim, start, stop) for start, stop in bounds]


@rewrite(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(tensor: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    starts = range(0, max(1, tensor.shape[dim]), max(1, size))
    return [aten.slice.Tensor(tensor, dim, start, start + size) for start in starts]


@rewrite(aten.unbind.int)
def unbind(tensor: Tensor, dim: int = 0) -> list[Tensor]:
    return [tensor.select(dim, index) for index in range(tensor.shape[dim])]


@rule(aten.cat.default)
def cat(call: Call) -> Rule:
    rank = len(call.result)
    dim = call["dim"] % rank
    starts = itertools.accumulate((tensor.shape[dim] for tensor in call["tensors"]), initial=0)
    windows = {f"part{index}": ("all", start) for index, start in zip(range(len(call.inputs)), starts)}
    parts = [dims(rank, {dim: name}) for name in windows]
    return Rule(notation(parts, [dims(rank, {dim: "all"})]), additive=range(len(parts)), windows=windows)


@rewrite(aten.cat.default)
def cat_without_placeholders(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`cat` skips a tensor of shape [0] whatever the others' shape. Key-value caches start as one."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    kept = [tensor.to(dtype) for tensor in tensors if tensor.shape != (0,)] or [tensors[0].to(dtype)]
    return torch.cat(kept, dim) if len(kept) > 1 else kept[0].contiguous()


@rewrite(aten.stack.default)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@rule(aten.constant_pad_nd.default)
def pad(call: Call) -> Rule:
    rank, amounts = len(call.shape), call["pad"]
    before, after, windows = dims(rank), dims(rank), {}
    edges = {rank - 1 - index: amounts[2 * index : 2 * index + 2] for index in range(len(amounts) // 2)}
    for dim, (left, right) in edges.items():
        if left < 0 or right < 0:
            before[dim] = after[dim] = "_"
        elif left or right:
            before[dim] = f"part{dim}"
            windows[before[dim]] = (after[dim], left)

    def local_edges(local: Local, dim: int) -> Sequence[int]:
        if before[dim] not in windows:
            return edges[dim]
        left = local.start(before[dim])
        return left, local.size(after[dim]) - left - local.size(before[dim])

    return Rule(
        notation([before], [after]),
        linear_in=(0,) if call["value"] == 0 else (),
        windows=windows,
        resize=lambda local: {"pad": [amount for dim in edges for amount in local_edges(local, dim)]},
    )


@rewrite(aten.constant_pad_nd.default)
def crop(tensor: Tensor, amounts: Sequence[int], value: float = 0) -> Any:
    """Padding by negative amounts, as the gradient of padding does, is slicing."""
    if any(amount > 0 for amount in amounts):
        return NotImplemented
    for back, (left, right) in enumerate(zip(amounts[::2], amounts[1::2]), start=1):
        tensor = aten.slice.Tensor(tensor, -back, -left, tensor.shape[-back] + right)
    return tensor.contiguous()


def _selected(call: Call, rank: int) -> tuple[list[str], list[str]]:
    whole = dims(rank, {call["dim"] % rank: "_"})
    return whole, [name for name in whole if name != "_"]


@rule(aten.select.int)
def select(call: Call) -> Rule:
    whole, part = _selected(call, len(call.shape))
    return Rule(notation([whole], [part]), linear_in=(0,))


@rule(aten.select_scatter.default)
def select_scatter(call: Call) -> Rule:
    whole, part = _selected(call, len(call.shape))
    return Rule(notation([whole, part], [whole]), additive=(0, 1))


@rule(aten.select_backward.default)
def select_backward(call: Call) -> Rule:
    whole, part = _selected(call, len(call.result))
    return Rule(notation([part], [whole]), linear_in=(0,), resize=lambda local: {"input_sizes": local.shape})
