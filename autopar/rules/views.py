"""Ops that regroup, reorder or repeat dims."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.layout import Shape
from autopar.layout.sizes import TooSpecific, example, label
from autopar.rules.rule import REWRITES, Call, Rule, dims, notation, rewrite, rule

aten = torch.ops.aten


@rule(aten.reshape.default)
def reshape(call: Call) -> Rule:
    before, after, sizes = _common_factors(call.shape, call.result)
    return Rule(notation([before], [after]), linear_in=(0,), sizes=sizes, resize=lambda local: {"shape": local.shape})


def _common_factors(before: Shape, after: Shape) -> tuple[list[str], list[str], dict[str, int]]:
    """[6, 4] to [2, 12] is "(a b) c -> a (b c)". Where the dims do not nest, as in [6, 4] to [4, 6], none is shared."""
    if 0 in before:
        return ["_"] * len(before), ["_"] * len(after), {}
    edges = [[1, *itertools.accumulate(shape, lambda outer, size: outer * size)] for shape in (before, after)]
    # An edge is the number of elements outside a point of the shape. One that divides, or is divided by, every
    # edge of both shapes separates two factors in both.
    if edges[0][-1] != edges[1][-1]:
        raise TooSpecific(f"{list(before)} and {list(after)} have as many elements only for some sizes")
    every = sorted(dict.fromkeys([*edges[0], *edges[1]]), key=example)
    shared = [edge for edge in every if all(edge % other == 0 or other % edge == 0 for other in every)]
    sizes: dict[str, int] = {}
    sides: list[list[str]] = [[], []]
    for side, own in enumerate(edges):
        for start, stop in itertools.pairwise(own):
            between = every[every.index(start) : every.index(stop) + 1]
            points = [edge for edge in between if edge in (start, stop) or edge in shared]
            names = []
            for low, high in itertools.pairwise(points):
                nested = low in shared and high in shared and every.index(high) == every.index(low) + 1
                names.append(f"f{label(low)}" if nested else f"_{side}.{label(low)}")
                sizes[names[-1]] = high // low
            sides[side].append(f"({' '.join(names)})")
    return sides[0], sides[1], sizes


def _reorder(order: Sequence[int]) -> Rule:
    names = dims(len(order))
    return Rule(notation([names], [[names[dim] for dim in order]]), linear_in=(0,))


@rule(aten.permute.default)
def permute(call: Call) -> Rule:
    return _reorder(call["dims"])


@rule(aten.t.default)
def t(call: Call) -> Rule:
    return _reorder(range(len(call.shape))[::-1])


@rule(aten.transpose.int)
def transpose(call: Call) -> Rule:
    swapped = {call.dim("dim0"): call.dim("dim1"), call.dim("dim1"): call.dim("dim0")}
    return _reorder([swapped.get(dim, dim) for dim in range(len(call.shape))])


@rule(aten.expand.default)
def expand(call: Call) -> Rule:
    return Rule("... -> ...", linear_in=(0,), resize=lambda local: {"size": local.shape})


@rule(aten.view_as_real.default)
def view_as_real(call: Call) -> Rule:
    return Rule("... -> ... _")


@rule(aten.view_as_complex.default)
def view_as_complex(call: Call) -> Rule:
    return Rule("... _ -> ...", contiguous=True)


@rule(aten.view.dtype)
def view_as_dtype(call: Call) -> Rule:
    same_width = call["self"].element_size() == call["dtype"].itemsize
    return Rule("... -> ...") if same_width else Rule("... _ -> ... _", contiguous=True)


@rule(aten.unfold.default)
def unfold(call: Call) -> Rule:
    names = dims(len(call.shape), {call.dim("dimension"): "_"})
    return Rule(notation([names], [[*names, "_"]]), linear_in=(0,))


@rule(aten.unfold_backward.default)
def unfold_backward(call: Call) -> Rule:
    names = dims(len(call.result), {call["dim"] % max(1, len(call.result)): "_"})
    return Rule(notation([[*names, "_"]], [names]), linear_in=(0,), resize=lambda local: {"input_sizes": local.shape})


@rewrite(aten.repeat.default)
def repeat(tensor: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = [1] * (len(repeats) - tensor.ndim) + list(tensor.shape)
    spaced = tensor.reshape([size for dim in shape for size in (1, dim)])
    tiled = spaced.expand([size for pair in zip(repeats, shape) for size in pair])
    return tiled.contiguous().view([count * dim for count, dim in zip(repeats, shape)])


# The graph has values, not memory, so a copy of a view is recorded as that view.
REWRITES.update(
    {
        aten.expand_copy.default: aten.expand.default,
        aten.narrow_copy.default: aten.narrow.default,
        aten.permute_copy.default: aten.permute.default,
        aten.unbind_copy.int: aten.unbind.int,
        aten.view_copy.default: aten.reshape.default,
    }
)
