"""Recovers a mask's formula from the ops that build it, so that it never has to exist.

Views move down to the operands, which are then rows and columns:

    expand(tril(ones(S, S)) & padding[:, None, :])[:, None]   becomes   (x0 & (x1 <= x2)) & x3

What is not understood stays as it is, and is one more operand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.nodes import op_name, shape_of
from autopar.ir.records import origin_of, type_of
from autopar.ir.traits import op_traits
from autopar.ir.types import tensor_type
from autopar.layout import Shape
from autopar.layout.sizes import Size
from autopar.rules.lookup import rule_for
from autopar.rules.pointwise import pointwise

aten = torch.ops.aten

SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "and_": "&", "or_": "|"}
SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NAMES = {"div": "truediv", "bitwise_and": "and_", "bitwise_or": "or_", "bitwise_not": "invert"}
_NAMES_ON_FLAGS = {"logical_and": "and_", "logical_or": "or_", "logical_not": "invert", "mul": "and_", "add": "or_"}
COPIES = {aten.alias.default, aten.clone.default, aten.contiguous.default}
_CHOICES = ("where", "masked_fill")
_MOST_OPS = 64
"""A formula is computed anew in each layer, so a longer one costs more than it saves."""


@dataclass(frozen=True, eq=False)
class MaskOp:
    """A function of `rank/kernels/formulas.py`, on formulas and plain arguments."""

    name: str
    args: tuple[Any, ...]
    dtype: torch.dtype
    options: Mapping[str, Any] = field(default_factory=dict)
    table: fx.Node | None = None
    """What a look-up reads."""

    @functools.cached_property
    def length(self) -> int:
        return 1 + sum(arg.length for arg in self.args if isinstance(arg, MaskOp))


Formula = MaskOp | fx.Node


def dtype_of(formula: Formula) -> torch.dtype:
    return formula.dtype if isinstance(formula, MaskOp) else type_of(formula).dtype


def cast_to(formula: Formula, dtype: torch.dtype) -> Formula:
    return formula if dtype_of(formula) == dtype else MaskOp("to", (formula, dtype), dtype)


def spelled(formula: Any, operands: dict[fx.Node, str], inner: bool = False) -> str:
    """Its text. `operands` gets the names of those that are new."""
    if isinstance(formula, fx.Node):
        return operands.setdefault(formula, f"x{len(operands)}")
    if not isinstance(formula, MaskOp):
        return repr(formula)
    is_operator = formula.name in SIGNS or formula.name == "invert"
    args = [spelled(arg, operands, is_operator) for arg in formula.args]
    if formula.table is not None:
        return f"{spelled(formula.table, operands)}[{', '.join(args)}]"
    if formula.name in SIGNS:
        text = f" {SIGNS[formula.name]} ".join(args)
        return f"({text})" if inner else text
    named = [f"{name}={value!r}" for name, value in formula.options.items()]
    return f"~{args[0]}" if is_operator else f"{formula.name}({', '.join(args + named)})"


def _leaves(formula: Any) -> Iterator[fx.Node]:
    if isinstance(formula, fx.Node):
        yield formula
    elif isinstance(formula, MaskOp):
        for arg in formula.args:
            yield from _leaves(arg)


def is_matrix(node: fx.Node) -> bool:
    shape = shape_of(node)
    return len(shape) > 1 and shape[-1] not in (0, 1) and shape[-2] not in (0, 1)


class Masks:
    """The formulas of a graph's values. Their operands broadcast to the value. Layers share theirs."""

    def __init__(self, graph: ShardedGraph) -> None:
        self._graph = graph
        self._known: dict[fx.Node, Formula] = {}
        self._added: dict[Any, fx.Node] = {}
        self._final: dict[Formula, Formula] = {}
        self._open: list[fx.Node] = []

    def formula(self, mask: fx.Node) -> Formula:
        """With operands of 4 dims or of none."""
        if (found := self._of(mask)) not in self._final:
            self._open.append(mask)
            self._final[found] = self._viewed(found, 4, lambda leaf, shape: leaf)
            self._open.pop()
        return self._final[found]

    def _of(self, node: fx.Node) -> Formula:
        if node not in self._known:
            self._open.append(node)
            if node.target in COPIES:
                self._known[node] = self._of(node.all_input_nodes[0]) if len(self._open) < _MOST_OPS else node
            else:
                is_open = _is_worth_opening(node) and len(self._open) < _MOST_OPS
                found = self._derive(node) if is_open and not type_of(node).is_complex() else None
                self._known[node] = found if found is not None and _saves(found, node) else node
            self._open.pop()
        return self._known[node]

    def _derive(self, node: fx.Node) -> Formula | None:
        op: Any = node.target
        args = torch_private.flat_arguments(op, node.args, node.kwargs)
        shape, dtype = shape_of(node), type_of(node).dtype
        if op is aten.full.default:
            return self._filled(args[1], dtype, len(shape))
        if op is own.random_bits.default:
            key, draw, indices = args
            rows = self._add(own.row_hashes.default, (key, draw, indices[:-1]), shape[:-1], torch.int64)
            columns = self._add(own.column_hashes.default, (key, draw, indices[-1]), shape[-1:], torch.int64)
            return MaskOp("random_bits", (self._reshaped(rows, (*shape[:-1], 1)), columns), dtype)
        if op in (aten.tril.default, aten.triu.default):
            rows = self._reshaped(self._counter(shape[-2], args[1]), (shape[-2], 1))
            inside = MaskOp("le" if op is aten.tril.default else "ge", (self._counter(shape[-1]), rows), torch.bool)
            if dtype == torch.bool:
                return MaskOp("and_", (self._of(args[0]), inside), dtype)
            return MaskOp("where.self", (inside, self._of(args[0]), self._filled(0, dtype, 1)), dtype)
        if op in (aten.index.Tensor, own.index_along.default):
            table, indices = args[:2]
            if op is own.index_along.default:
                indices = [
                    self._reshaped(self._counter(size), (size, *[1] * (-1 - dim))) if dim else index
                    for index, dim, size in zip(indices, args[2], shape_of(table))
                ]
            is_plain = all(index is not None and dtype_of(index) in (torch.int32, torch.int64) for index in indices)
            if is_plain and len(indices) == len(shape_of(table)) < 4:
                return MaskOp("look_up", tuple(map(self._of, indices)), dtype, table=table)
            return None
        if op is aten.slice_scatter.default:
            return self._overwritten(*args)
        if op is aten._to_copy.default:
            return None if dtype_of(args[0]).is_complex else cast_to(self._of(args[0]), dtype)
        if op_traits(op).view:
            return self._view(node, args)
        is_pointwise = op_traits(op).pointwise or rule_for(op) is pointwise
        return self._pointwise(node) if is_pointwise and op.namespace == "aten" else None

    def _pointwise(self, node: fx.Node) -> Formula | None:
        op: Any = node.target
        dtypes = {dtype_of(value) for value in node.all_input_nodes}
        on_flags = dtypes == {torch.bool} == {dtype_of(node)} and all(isinstance(arg, fx.Node) for arg in node.args)
        name = (_NAMES | _NAMES_ON_FLAGS if on_flags else _NAMES).get(op_name(op), op_name(op))
        is_operator = len(node.args) == (2 if name in SIGNS else 1 if name == "invert" else None) and not node.kwargs
        is_operator = is_operator and isinstance(node.args[0], fx.Node)

        def argument(arg: Any) -> Any:
            if is_operator and isinstance(arg, Size) and isinstance(arg.example, int):
                return self._filled(arg, torch.int64, 0)
            return self._of(arg) if isinstance(arg, fx.Node) else arg

        args = tuple(map(argument, node.args))
        plain = [*(arg for arg in args if not isinstance(arg, Formula)), *node.kwargs.values()]
        if any(dtype.is_complex for dtype in dtypes) or any(type(x) not in _PLAIN for x in plain):
            return None
        name = name if is_operator else op.__name__.removesuffix(".default")
        return MaskOp(name, args, dtype_of(node), dict(node.kwargs))

    def _view(self, node: fx.Node, args: Sequence[Any]) -> Formula | None:
        op, source = node.target, args[0]
        before, after = shape_of(source), shape_of(node)
        change: Callable[[fx.Node, Shape], fx.Node]
        if not (before and after):  # A tensor with no dims has less say in a result's dtype.
            return self._reshaped(source, [1]) if after else None
        if op is aten.expand.default:
            return self._of(source)
        if op in (aten.t.default, aten.transpose.int, aten.permute.default):
            order = [dim % len(after) for dim in args[1]] if op is aten.permute.default else list(range(len(after)))
            if op is not aten.permute.default:
                first, second = args[1:] or (0, 1)
                order[first], order[second] = order[second], order[first]

            def change(leaf: fx.Node, shape: Shape) -> fx.Node:
                return self._add(aten.permute.default, (leaf, order), [shape[dim] for dim in order], dtype_of(leaf))

        elif op in (aten.slice.Tensor, aten.select.int):
            dim = args[1] % len(before)

            def change(leaf: fx.Node, shape: Shape) -> fx.Node:
                length = () if op is aten.select.int else (1 if shape[dim] == 1 else after[dim],)
                made = (*shape[:dim], *length, *shape[dim + 1 :])
                if shape[dim] == 1 or made == shape:
                    return self._reshaped(leaf, made)
                return self._add(op, (leaf, *args[1:]), made, dtype_of(leaf))

        elif op is aten.reshape.default and [n for n in before if n != 1] == [n for n in after if n != 1]:

            def change(leaf: fx.Node, shape: Shape) -> fx.Node:
                sizes = (size for size, old in zip(shape, before) if old != 1)
                return self._reshaped(leaf, [1 if new == 1 else next(sizes) for new in after])

        elif op is aten.reshape.default and before[-2:] == after[-2:]:

            def change(leaf: fx.Node, shape: Shape) -> fx.Node:
                if all(size == 1 for size in shape[:-2]):
                    return self._reshaped(leaf, shape[-2:])
                every = [*before[:-2], *shape[-2:]]
                leaf = self._add(aten.expand.default, (leaf, every), every, dtype_of(leaf))
                return self._reshaped(leaf, (*after[:-2], *shape[-2:]))

        else:
            return None
        return self._viewed(self._of(source), len(before), change)

    def _overwritten(self, base: fx.Node, part: fx.Node, dim: int, start: Any, _stop: Any, step: int) -> Formula | None:
        """`mask[:, :8] = True`."""
        shape, start = shape_of(base), start or 0
        dim, length = dim % len(shape), shape_of(part)[dim]
        if length == shape[dim]:
            return self._of(part)
        if step != 1 or not length:
            return None
        counter = self._counter(shape[dim], -(max(start + shape[dim], 0) if start < 0 else start))
        nearest = self._add(aten.clamp.default, (counter, 0, length - 1), shape_of(counter), torch.int64)
        inside = self._add(aten.eq.Tensor, (counter, nearest), shape_of(counter), torch.bool)

        def stretched(leaf: fx.Node, sizes: Shape) -> fx.Node:
            made = (*sizes[:dim], shape[dim], *sizes[dim + 1 :])
            args = leaf, dim, nearest
            return leaf if sizes[dim] == 1 else self._add(aten.index_select.default, args, made, dtype_of(leaf))

        inside = self._reshaped(inside, (shape[dim], *[1] * (len(shape) - 1 - dim)))
        new = self._viewed(self._of(part), len(shape), stretched)
        return MaskOp("where.self", (inside, new, self._of(base)), dtype_of(base))

    def _viewed(self, formula: Any, ndim: int, change: Callable[[fx.Node, Shape], fx.Node]) -> Any:
        """`change` gets each operand with `ndim` dims. One with none stays so."""
        if isinstance(formula, MaskOp):
            return replace(formula, args=tuple(self._viewed(arg, ndim, change) for arg in formula.args))
        if not isinstance(formula, fx.Node) or not shape_of(formula):
            return formula
        shape = (*[1] * ndim, *shape_of(formula))[-ndim:]
        return change(self._reshaped(formula, shape), shape)

    def _reshaped(self, value: fx.Node, shape: Sequence[int]) -> fx.Node:
        if shape_of(value) == tuple(shape):
            return value
        return self._add(aten.reshape.default, (value, [*shape]), shape, dtype_of(value))

    def _filled(self, value: Any, dtype: torch.dtype, ndim: int) -> fx.Node:
        return self._add(aten.full.default, ([1] * ndim, value), [1] * ndim, dtype, is_factory=True)

    def _counter(self, length: int, start: int = 0) -> fx.Node:
        return self._add(aten.arange.start, (start, start + length), [length], torch.int64, is_factory=True)

    def _add(
        self, op: Any, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype, is_factory: bool = False
    ) -> fx.Node:
        """Just before the value whose formula is being found."""
        node = self._open[-1]
        if (key := (node, op, repr(args), dtype)) not in self._added:
            with self._graph.fx.inserting_before(node):
                made = self._added[key] = self._graph.add(op, args, tensor_type(tuple(shape), dtype), origin_of(node))
            made.kwargs = {"dtype": dtype, "device": self._graph.device} if is_factory else {}
        return self._added[key]


_PLAIN = (bool, int, float, str, type(None))


def _is_worth_opening(node: fx.Node) -> bool:
    """A matrix is, also among further dims of size 1, as inside `repeat`. So is a row of 0 and -inf."""
    if torch_private.schema(node.target) is None:
        return False
    if node.target not in (aten.reshape.default, aten.expand.default):
        return is_matrix(node) or (dtype_of(node).is_floating_point and op_name(node.target) in _CHOICES)
    return is_matrix(node) or dtype_of(node).is_floating_point or len(shape_of(node)) > 4


def _saves(formula: Formula, node: fx.Node) -> bool:
    """Not if an operand is as large as the value, which is then better computed once for all layers.

    Flags that choose between numbers are kept even so, since a mask that is known to hide needs less care.
    """
    if isinstance(formula, MaskOp) and formula.length > _MOST_OPS:
        return False
    leaves = list(_leaves(formula))
    if isinstance(formula, MaskOp) and formula.length == 1 and formula.name.partition(".")[0] in _CHOICES:
        leaves = [leaf for leaf in leaves if dtype_of(leaf) != torch.bool or formula.dtype == torch.bool]
    sizes = [size for size in shape_of(node) if size != 1]
    return not any([size for size in shape_of(leaf) if size != 1] == sizes for leaf in leaves)
