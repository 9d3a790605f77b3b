"""A mask as a formula, such as "x0 & (x1 == x2)", and its value or its bounds on a part of the scores.

`x0`, `x1`, ... are tensors. One with 4 dims broadcasts to [batch, heads, queries, keys], and one with none is a number.
Any other is a table, which only `x3[x1 - x2]` reads. Beside Python's operators there are `to(x, torch.float32)`,
`random_bits(rows, columns)`, and ATen's pointwise ops by name, as in `abs(x0)` and `where.self(x0, x1, x2)`.
A formula that changes the scores reads them as `score`. The text is parsed, and never run as Python.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import hashes

_OPERATORS: dict[type[ast.AST], str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv"}
_OPERATORS |= {ast.BitAnd: "and_", ast.BitOr: "or_", ast.Invert: "invert", ast.Eq: "eq", ast.NotEq: "ne"}
_OPERATORS |= {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.values()},
    "to": lambda x, dtype: x.to(dtype),
    "look_up": lambda table, *indices: table[indices],
    "random_bits": hashes.cross,
}

_MONOTONE = {"lt", "le", "gt", "ge", "invert", "where", "masked_fill", "minimum", "maximum", "relu", "sign"}
_MONOTONE |= {"clamp", "clamp_min", "clamp_max", "floor", "ceil", "exp", "log", "log1p", "sqrt", "tanh", "sigmoid"}
"""In each argument while the others are fixed, so they are least and greatest at corners."""
_MAY_WRAP = {"add", "sub", "rsub", "mul", "neg", "to"}
"""Monotone too, unless an integer overflows."""
_DIVISIONS = {"truediv", "div", "floor_divide"}
_SCORE = -1
_MOST_LOOKED_UP = 2**21
"""Of a table's elements, for the bounds of all tiles together."""


class Computed(NamedTuple):
    """The result of an earlier instruction."""

    number: int


class Instruction(NamedTuple):
    name: str
    args: tuple[Any, ...]
    options: Mapping[str, Any]


def function_of(name: str) -> Callable[..., Tensor]:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@functools.lru_cache(maxsize=256)
def parse(formula: str) -> list[Instruction]:
    """The last instruction gives the result. What the text repeats is computed once."""
    known: dict[str, tuple[Computed, Instruction]] = {}

    def visit(node: ast.expr) -> Any:
        text, options = ast.unparse(node), {}
        match node:
            case ast.Constant(value):
                return value
            case ast.Name("inf" | "nan"):
                return float(text)
            case ast.UnaryOp(ast.USub(), operand):
                return -visit(operand)
            case ast.Attribute(ast.Name("torch"), dtype):
                return getattr(torch, dtype)
            case ast.Name("score"):
                name, args = "operand", [_SCORE]
            case ast.Name(name):
                name, args = "operand", [int(name[1:])]
            case ast.UnaryOp(op, operand):
                name, args = _OPERATORS[type(op)], [visit(operand)]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                name, args = _OPERATORS[type(op)], [visit(left), visit(right)]
            case ast.Subscript(table, index):
                name, args = "look_up", [visit(table), *map(visit, getattr(index, "elts", [index]))]
            case ast.Call(function, given, named):
                name, args = ast.unparse(function), [*map(visit, given)]
                options = {str(each.arg): visit(each.value) for each in named}
            case _:
                raise ValueError(f"{text} is no part of a mask's formula")
        return known.setdefault(text, (Computed(len(known)), Instruction(name, tuple(args), options)))[0]

    visit(ast.parse(formula, mode="eval").body)
    return [instruction for _, instruction in known.values()]


def operands_of(formula: str) -> list[int]:
    numbers = [each.args[0] for each in parse(formula) if each.name == "operand"] if formula else []
    return [number for number in numbers if number != _SCORE]


def _run(formula: str, operand: Callable[[int], Tensor], apply: Callable[..., Tensor]) -> Tensor:
    values: list[Tensor] = []
    for name, args, options in parse(formula):
        given: Any = [values[arg.number] if isinstance(arg, Computed) else arg for arg in args]
        values.append(operand(*given) if name == "operand" else apply(name, *given, **options))
    return values[-1]


def part_of(x: Tensor, part: Sequence[slice]) -> Tensor:
    """What of an operand this part of the 4 dims reads."""
    return x[tuple(slice(None) if size == 1 else at for size, at in zip(x.shape, part))] if x.ndim == 4 else x


def evaluate(formula: str, operands: Sequence[Tensor], part: Sequence[slice], score: Any = None) -> Tensor:
    """On this part of the 4 dims. A dim on which it does not depend has the size 1."""

    def operand(number: int) -> Tensor:
        return score if number == _SCORE else part_of(operands[number], part)

    made = _run(formula, operand, lambda name, *args, **options: function_of(name)(*args, **options))
    return made if made.ndim else made.view(1, 1, 1, 1)


def bounds(formula: str, operands: Sequence[Tensor], height: int, width: int) -> Tensor:
    """For each tile of the scores, a value that none is below and one that none is above: [2, batch, down, across].

    This is interval arithmetic, so it takes time for each tile and not for each score.
    """

    def operand(number: int) -> Tensor:
        if (x := operands[number]).ndim != 4:
            return x
        ends = [_by_tile(_by_tile(x, 2, height, end), 3, width, end) for end in (torch.amin, torch.amax)]
        return _without_nan(torch.stack(ends))

    made = _run(formula, operand, _bounds_of)
    made = made if made.ndim else made.expand(2, 1, 1, 1, 1)
    return torch.stack([made[0].amin(1), made[1].amax(1)])


def _by_tile(x: Tensor, dim: int, size: int, end: Callable[..., Tensor]) -> Tensor:
    whole, rest = divmod(x.shape[dim], size)
    parts = [end(x.narrow(dim, 0, whole * size).unflatten(dim, (whole, size)), dim + 1)] if whole else []
    return torch.cat(parts + ([end(x.narrow(dim, whole * size, rest), dim, True)] if rest else []), dim)


def _is_range(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 5


def _bounds_of(name: str, *args: Any, **options: Any) -> Tensor:
    function, packet = functools.partial(function_of(name), **options), name.partition(".")[0]
    ranges = [arg for arg in args if _is_range(arg)]
    if not ranges:
        return function(*args)
    if name == "look_up":
        return _without_nan(_looked_up(*args))
    if name == "eq":
        return _bounds_of("le", *args) & _bounds_of("ge", *args)
    if name == "ne" or (name == "to" and args[1] == torch.bool):
        return ~_bounds_of("eq", args[0], args[1] if name == "ne" else 0).flip(0)
    if name == "abs":
        low, high = args[0]
        ends = _at_corners(function, args, may_wrap=True)
        return torch.stack([ends[0].masked_fill((low < 0) & (high > 0) & (ends[0] > 0), 0), ends[1]])
    is_logic = name in ("and_", "or_") and all(getattr(arg, "dtype", None) == torch.bool for arg in args)
    if is_logic or packet in _MONOTONE | _MAY_WRAP or (packet in _DIVISIONS and not _is_range(args[1])):
        return _at_corners(function, args, may_wrap=packet in _MAY_WRAP)
    return _anything(function(*(arg[:0] if _is_range(arg) else arg for arg in args)).dtype)


def _looked_up(table: Tensor, *indices: Tensor) -> Tensor:
    """Of the elements that each tile can read, as from a table of blocks. If those are many, of all."""
    ends = [index.expand(2, 1, 1, 1, 1) if not index.ndim else index for index in indices]
    ends = torch.broadcast_tensors(*(x.long().clamp(-size, size - 1) for x, size in zip(ends, table.shape)))
    counts = [int((high - low).max()) + 1 for low, high in ends]
    if math.prod(counts) * ends[0][0].numel() > _MOST_LOOKED_UP:
        return torch.stack([table.amin(), table.amax()]).view(2, 1, 1, 1, 1)
    steps = torch.meshgrid(*(torch.arange(count, device=table.device) for count in counts), indexing="ij")
    at = (torch.minimum(low[..., None] + step.flatten(), high[..., None]) for (low, high), step in zip(ends, steps))
    read = table[tuple(at)]
    return torch.stack([read.amin(-1), read.amax(-1)])


def _at_corners(function: Callable[..., Tensor], args: Sequence[Any], may_wrap: bool) -> Tensor:
    count = len(args)  # The two ends of each argument lie along a dim of its own.
    spread = [
        x[(None,) * at + (slice(None),) + (None,) * (count - 1 - at)] if _is_range(x) else x
        for at, x in enumerate(args)
    ]
    corners = function(*spread).flatten(0, count - 1)
    ends = torch.stack([corners.amin(0), corners.amax(0)])
    if may_wrap and not corners.is_floating_point() and corners.dtype != torch.bool:
        wide = (
            x.double() if torch.is_tensor(x) else torch.float64 if isinstance(x, torch.dtype) else x for x in spread
        )
        return ends.where((function(*wide).flatten(0, count - 1) == corners).all(0), _anything(ends.dtype))
    return _without_nan(ends)


def _without_nan(ends: Tensor) -> Tensor:
    return ends.where(~ends.isnan().any(0), _anything(ends.dtype)) if ends.is_floating_point() else ends


def _anything(dtype: torch.dtype) -> Tensor:
    ends: Any
    if dtype.is_floating_point or dtype == torch.bool:
        ends = [-math.inf, math.inf] if dtype.is_floating_point else [False, True]
    else:
        ends = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    return torch.tensor(ends, dtype=dtype, device="cpu").view(2, 1, 1, 1, 1)
