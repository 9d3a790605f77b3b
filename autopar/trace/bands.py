"""Finds the part of a mask's formula that depends only on the distance from query to key, which the host then knows.

(keys <= queries) & (keys > queries - 128) & padding   becomes   lowest=-127, highest=0, visible="x0"
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import shape_of
from autopar.layout.sizes import Size
from autopar.rank.kernels.blockwise import HIDING
from autopar.rank.kernels.formulas import function_of
from autopar.trace.masks import Formula, MaskOp, cast_to, dtype_of
from autopar.trace.positions import (
    POSITION_DTYPES,
    ByDistance,
    Ramp,
    before_shifts,
    by_distance,
    first_position,
    known_operand,
    packed_positions,
    same_elements,
)

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class MaskParts(NamedTuple):
    """As `attention` takes them."""

    lowest: int | None
    highest: int | None
    visible: Formula | None
    bias: Formula | None


def split_mask(graph: ShardedGraph, mask: Formula, highest: int | None, queries: int, keys: int) -> MaskParts:
    """The same attention, with as little as can be left to formulas. `highest` is the limit that it already has."""
    with torch_private.no_modes():
        analysis = _Distances(graph)
        conditions, bias = (_conditions(mask), None) if dtype_of(mask) == torch.bool else analysis.without_hiding(mask)
        lowest, left = None, []
        for condition in analysis.within_documents(conditions):
            known, is_band = analysis.of(condition), False
            if isinstance(known, ByDistance) and known.values.any():
                lowest, highest, is_band = _narrowed(lowest, highest, known)
            left += [] if is_band else [condition]
        if bias is not None and not left and isinstance(known := analysis.of(bias), ByDistance):
            # A finite number hides a key only from a query that sees another.
            is_zero = known.values == 0
            if is_zero.any() and (is_zero | (known.values.double() <= HIDING)).all():
                low, high, is_band = _narrowed(lowest, highest, by_distance(known.breaks, is_zero))
                if is_band and _leaves_each_a_key(low, high, queries, keys):
                    lowest, highest, bias = low, high, None
    if not any(isinstance(size, Size) for size in (lowest, highest, queries, keys)):
        lowest = None if lowest is None or lowest <= 1 - queries else lowest
        highest = None if highest is None or highest >= keys - 1 else highest
    visible = functools.reduce(lambda *both: MaskOp("and_", both, torch.bool), left) if left else None
    return MaskParts(lowest, highest, visible, bias)


def _leaves_each_a_key(lowest: int | None, highest: int | None, queries: int, keys: int) -> bool:
    if highest is not None and (highest < 0 or (lowest is not None and lowest > highest)):
        return False
    return lowest is None or lowest <= keys - queries


def _narrowed(lowest: int | None, highest: int | None, seen: ByDistance) -> tuple[int | None, int | None, bool]:
    """The band within which `seen` holds somewhere, and whether it does so everywhere in it."""
    found = seen.values.flatten().nonzero().flatten().tolist()
    lows = [lowest, seen.breaks[found[0] - 1] if found[0] else None]
    highs = [highest, seen.breaks[found[-1]] - 1 if found[-1] < len(seen.breaks) else None]
    lowest = max((each for each in lows if each is not None), default=None)
    return lowest, min((each for each in highs if each is not None), default=None), len(found) == 1


def _conditions(formula: Formula, holds: bool = True) -> list[Formula]:
    """Formulas that all hold exactly where this one `holds`."""
    if isinstance(formula, MaskOp) and all(isinstance(x, Formula) and dtype_of(x) == torch.bool for x in formula.args):
        if formula.name == "invert":
            return _conditions(formula.args[0], not holds)
        if formula.name == ("and_" if holds else "or_"):
            return [each for arg in formula.args for each in _conditions(arg, holds)]
    return [formula if holds else MaskOp("invert", (formula,), torch.bool)]


class _Distances:
    """What each formula is as a function of positions, if it is one."""

    def __init__(self, graph: ShardedGraph) -> None:
        self._graph = graph
        self._known: dict[Formula, Ramp | ByDistance | None] = {}
        self._packed: fx.Node | None = None

    def without_hiding(self, bias: Formula) -> tuple[list[Formula], Formula | None]:
        """The conditions outside of which it is -inf, and what it is within them. None is 0."""
        known, dtype = self.of(bias), dtype_of(bias)
        if isinstance(known, ByDistance) and ((known.values == 0) | (known.values == -math.inf)).all():
            return [MaskOp("eq", (bias, 0), torch.bool)], None
        if not isinstance(bias, MaskOp):
            return [], bias
        conditions, terms = [], []
        if bias.name in ("add", "to"):
            terms = [arg for arg in bias.args if not isinstance(arg, torch.dtype)]
        elif bias.name.startswith(("where.", "masked_fill.")):
            where, chosen, other = bias.args if bias.name.startswith("where.") else (*bias.args[1:], bias.args[0])
            for holds, seen, hidden in ((True, chosen, other), (False, other, chosen)):
                if self._number(hidden) == -math.inf:
                    conditions, terms = _conditions(where, holds), [seen]
        if not terms or not all(isinstance(term, Formula) and dtype_of(term).is_floating_point for term in terms):
            return [], bias
        parts = [self.without_hiding(term) for term in terms]
        rest = [cast_to(term, dtype) for _, term in parts if term is not None]
        total = MaskOp("add", tuple(rest), dtype) if len(rest) == 2 else next(iter(rest), None)
        return conditions + [each for found, _ in parts for each in found], total

    def within_documents(self, conditions: Sequence[Formula]) -> list[Formula]:
        """If one asks for the same document, the others may take `position_ids` for positions, but for a constant."""
        for condition in conditions:
            if isinstance(condition, MaskOp) and condition.name == "eq" and (ids := packed_positions(*condition.args)):
                if first_position(ids) is not None:  # Then there is one document.
                    self._packed = ids
                    return [each for each in conditions if each is not condition]
                self._packed, self._known = ids, {}
                break
        return list(conditions)

    def of(self, formula: Any) -> Any:
        if not isinstance(formula, Formula):
            return formula
        if formula not in self._known:
            self._known[formula] = self._op(formula) if isinstance(formula, MaskOp) else self._operand(formula)
        return self._known[formula]

    def _operand(self, node: fx.Node) -> Ramp | ByDistance | None:
        ids, shift = before_shifts(node)
        if self._packed is not None and same_elements(ids) is self._packed:
            is_key = shape_of(node)[3] != 1
            start = first_position(self._packed)
            return Ramp(int(not is_key), int(is_key), int(start is None), shift + (start or 0))
        return known_operand(self._graph, node)

    def _number(self, formula: Any) -> Any:
        known = self.of(formula)
        if isinstance(known, ByDistance):
            return None if known.breaks else known.values.item()
        return known if isinstance(known, int | float) else None

    def _ramp(self, formula: Any) -> Ramp | None:
        known, number = self.of(formula), self._number(formula)
        return known if isinstance(known, Ramp) else Ramp(0, 0, 0, number) if type(number) is int else None

    def _op(self, op: MaskOp) -> Ramp | ByDistance | None:
        given = [self.of(arg) for arg in op.args if isinstance(arg, Formula)]
        if op.table is None and all(isinstance(each, ByDistance) for each in given):
            return _applied(functools.partial(function_of(op.name), **op.options), [*map(self.of, op.args)])
        if op.name in _COMPARISONS:
            return self._compared(getattr(operator, op.name), *op.args)
        if op.dtype not in POSITION_DTYPES or (first := self._ramp(op.args[0])) is None:
            return None
        if op.name in ("to", "neg"):
            return first if op.name == "to" else Ramp(0, 0, 0, 0).plus(first, -1)
        second = self._ramp(op.args[1]) if op.name in ("add", "sub") else None
        return second and first.plus(second, 1 if op.name == "add" else -1)

    def _compared(self, test: Callable[..., Any], left: Any, right: Any) -> ByDistance | None:
        if (limit := self._ramp(right)) is None:
            return None
        if isinstance(left, MaskOp) and left.name == "abs" and (inner := self._ramp(left.args[0])):
            sides = [_against_zero(test, Ramp(0, 0, 0, 0).plus(inner, sign).plus(limit, -1)) for sign in (1, -1)]
            sign = _against_zero(operator.ge, inner)
            return _applied(torch.where, [sign, *sides]) if sign and all(sides) else None
        ramp = self._ramp(left)
        return ramp and _against_zero(test, ramp.plus(limit, -1))


def _against_zero(test: Callable[..., Any], ramp: Ramp) -> ByDistance | None:
    if ramp.unknown:
        return None
    if ramp.key == -ramp.query and ramp.key in (1, -1):
        zero = -ramp.start * ramp.key
        return by_distance([zero, zero + 1], test(torch.tensor([-ramp.key, 0, ramp.key], device="cpu"), 0))
    if test is operator.ge and all(isinstance(each, int) and each >= 0 for each in ramp):
        return by_distance([], torch.tensor([True], device="cpu"))
    return None


def _applied(function: Callable[..., Tensor], args: Sequence[Any]) -> ByDistance:
    breaks = sorted(dict.fromkeys(each for arg in args if isinstance(arg, ByDistance) for each in arg.breaks))

    def values(arg: ByDistance) -> Tensor:
        places = [0, *(sum(own <= each for own in arg.breaks) for each in breaks)]
        return arg.values[places] if arg.values.ndim else arg.values

    return by_distance(breaks, function(*(values(arg) if isinstance(arg, ByDistance) else arg for arg in args)))
