"""What a `mask_mod` or a `score_mod` computes for one element, and the same for all of them.

It is called once, on tensors with no dims, as torch's compiler calls it. Its ops are then repeated on rows and columns,
or spelled as a formula:

    score + table[h, q - k] * slope[h]   becomes   score + (x0[x1, x2 - x3] * x4)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopar import torch_private
from autopar.errors import TraceError
from autopar.ir.nodes import op_name
from autopar.ir.traits import op_traits
from autopar.rules.lookup import rule_for
from autopar.rules.pointwise import pointwise
from autopar.rules.precision import widened
from autopar.trace.masks import COPIES, SIGNS

aten = torch.ops.aten

BATCH, HEAD, QUERY, KEY, SCORE = range(5)
_INDEX = aten.index.Tensor
_SIGNS = SIGNS | {"div": "/", "bitwise_and": "&", "bitwise_or": "|"}
_MAKERS = ("new_ones", "new_zeros", "new_full", "new_empty", "ones_like", "zeros_like", "full_like", "empty_like")
_POINTWISE_ONLY = "pointwise ops on its arguments, and `tensor[i, j]` with a number for each dim"


@dataclass(frozen=True, eq=False)
class Element:
    """One of the function's arguments, for which `op` is None, or an op on other elements, tensors and numbers."""

    op: Any
    args: tuple[Any, ...]
    dtype: torch.dtype
    reads: frozenset[int]
    """Which of the arguments it depends on."""
    is_trained: bool = False
    """Whether it depends on a tensor that needs a gradient."""
    options: dict[str, Any] = field(default_factory=dict)


def element_of(mod: Callable[..., Any], like: Tensor, with_score: bool) -> Any:
    """An `Element`, or what it returns if that depends on no argument."""
    noting = _NotingOps()
    given = [noting.argument(dim, like.new_zeros((), dtype=torch.int64)) for dim in (BATCH, HEAD, QUERY, KEY)]
    if with_score:
        given.insert(0, noting.argument(SCORE, widened(like.new_zeros(()))))
    with noting, _NotingIndices(noting):
        made = mod(*given)
    if not isinstance(made, Tensor) or made.ndim:
        raise TraceError("a mask_mod or score_mod must return a tensor with no dims", fix=_POINTWISE_ONLY)
    return noting.known(made)


class _NotingOps(torch_private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, Element]] = {}
        self._has_gradients = torch.is_grad_enabled()

    def argument(self, number: int, tensor: Tensor) -> Tensor:
        self._known[id(tensor)] = tensor, Element(None, (number,), tensor.dtype, frozenset([number]))
        return tensor

    def known(self, item: Any) -> Any:
        return self._known[id(item)][1] if id(item) in self._known else item

    def note(self, made: Tensor, op: Any, args: Sequence[Any], options: dict[str, Any]) -> Tensor:
        elements = [arg for arg in args if isinstance(arg, Element)]
        reads = frozenset[int]().union(*(each.reads for each in elements))
        is_trained = any(each.is_trained for each in elements) or any(map(_needs_gradient, args))
        is_trained &= self._has_gradients and made.is_floating_point() and op is not aten.detach.default
        element = Element(op, tuple(args), made.dtype, reads, is_trained, options)
        if self._has_gradients and not torch.is_grad_enabled() and not made.ndim:
            element = Element(aten.detach.default, (element,), made.dtype, reads)
        self._known[id(made)] = made, element
        return made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
        if op_traits(func).random:
            raise TraceError("a mask_mod or score_mod draws random numbers", fix="draw outside it, and index that")
        flat = [each for arg in (*args, *kwargs.values()) for each in (arg if isinstance(arg, list) else [arg])]
        if func.namespace == "prim" or name in _MAKERS or not any(id(each) in self._known for each in flat):
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            raise TraceError("a mask_mod or score_mod reads its argument in Python", fix="torch.where, & and |")
        if name.endswith("_") and (pure := getattr(getattr(aten, name[:-1], None), func.__name__.split(".")[1], None)):
            made = self.__torch_dispatch__(pure, types, args, kwargs)
            return self.note(args[0], aten._to_copy.default, [self.known(made)], {})
        made = func(*args, **kwargs)
        is_same = func in (*COPIES, aten._to_copy.default) or (func.is_view and func is not aten.detach.default)
        is_pointwise = func is aten.detach.default or op_traits(func).pointwise or rule_for(func) is pointwise
        if func is aten.detach.default and made.ndim:  # Autograd's own.
            return made
        has_dims = any(isinstance(each, Tensor) and each.ndim for each in (made, *flat))
        if has_dims or func.namespace != "aten" or not isinstance(made, Tensor) or not (is_same or is_pointwise):
            raise TraceError(f"a mask_mod or score_mod calls {name}, which is not for one element", fix=_POINTWISE_ONLY)
        if is_same:
            return self.note(made, aten._to_copy.default, [self.known(args[0])], {})
        return self.note(made, func, [*map(self.known, args)], kwargs)


class _NotingIndices(TorchFunctionMode):
    """Torch would read an index that has no dims in Python."""

    def __init__(self, noting: _NotingOps) -> None:
        super().__init__()
        self._noting = noting

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        items = args[1] if isinstance(args[1], tuple) else [args[1]]
        table, *indices = map(self._noting.known, (args[0], *items))
        if not any(isinstance(each, Element) for each in (table, *indices)):
            return func(*args)
        if len(items) > args[0].ndim or not all(map(_is_index, items)):
            raise TraceError("a mask_mod or score_mod indexes a tensor by more than integers", fix=_POINTWISE_ONLY)
        earlier = table.args if isinstance(table, Element) else [table]
        return self._noting.note(args[0].new_zeros(args[0].shape[len(items) :]), _INDEX, [*earlier, *indices], {})


def _is_index(item: Any) -> bool:
    if isinstance(item, Tensor):
        return not item.ndim and item.dtype in (torch.int32, torch.int64)
    return type(item) in (int, torch.SymInt)


def _needs_gradient(item: Any) -> bool:
    return isinstance(item, Tensor) and item.requires_grad


class AllElements:
    """Elements as tensors with 4 dims, which broadcast to the scores of `q` and `k`."""

    def __init__(self, q: Tensor, k: Tensor) -> None:
        self._shape, self._device = (*q.shape[:3], k.shape[2]), q.device
        self._made: dict[Element, Tensor] = {}
        self.operands: list[Tensor] = []
        """Of the formulas so far."""

    def position(self, dim: int) -> Tensor:
        shape = [size if at == dim else 1 for at, size in enumerate(self._shape)]
        return torch.arange(self._shape[dim], device=self._device).view(shape)

    def tensor(self, item: Any) -> Any:
        """Expects that it does not read the score. A number stays one."""
        if not isinstance(item, Element):
            return item.view(1, 1, 1, 1) if isinstance(item, Tensor) else item
        if item not in self._made:
            self._made[item] = self._computed(item)
        return self._made[item]

    def _computed(self, item: Element) -> Tensor:
        if item.op is None:
            return self.position(item.args[0])
        if item.op is _INDEX:
            table, indices = item.args[0], [self._index(index) for index in item.args[1:]]
            while table.ndim > 3 and not _is_small(item):  # A formula would take it for an operand that broadcasts.
                size = table.shape[1]
                indices[:2], table = [indices[0] * size + indices[1] % size], table.flatten(0, 1)
            return aten.index(table, indices)
        args = [self.tensor(arg) for arg in item.args]
        return args[0].to(item.dtype) if item.op is aten._to_copy.default else item.op(*args, **item.options)

    def _index(self, index: Any) -> Tensor:
        is_number = not isinstance(index, Element | Tensor)
        return torch.full((1, 1, 1, 1), index, device=self._device) if is_number else self.tensor(index)

    def formula(self, item: Any, inner: bool = False) -> str:
        """What is no larger than a row, a column or the tensor that it reads is computed before, as an operand."""
        if isinstance(item, torch.SymInt | torch.SymFloat):
            item = int(item) if isinstance(item, torch.SymInt) else float(item)
        if not isinstance(item, Element | Tensor):
            return repr(item)
        if isinstance(item, Tensor) or _is_small(item):
            return self._operand(self.tensor(item))
        if item.op is None:
            return "score"
        if item.op is _INDEX:
            return self._look_up(item)
        if item.op is aten._to_copy.default:
            return f"to({self.formula(item.args[0])}, {item.dtype})"
        sign = _SIGNS.get(op_name(item.op))
        if sign and len(item.args) == 2 and not item.options:
            args = (self._index(arg) if isinstance(arg, torch.SymInt) else arg for arg in item.args)
            text = f" {sign} ".join(self.formula(arg, inner=True) for arg in args)
            return f"({text})" if inner else text
        named = [f"{name}={self.formula(value)}" for name, value in item.options.items()]
        return f"{item.op.__name__.removesuffix('.default')}({', '.join([*map(self.formula, item.args), *named])})"

    def _look_up(self, item: Element) -> str:
        table, *indices = item.args
        texts = [self.formula(x if isinstance(x, Element) else self._index(x)) for x in indices]
        while table.ndim > 3:  # As in `_computed`.
            size = self._operand(self._index(table.shape[1]))
            texts[:2], table = [f"({texts[0]}) * {size} + remainder.Tensor({texts[1]}, {size})"], table.flatten(0, 1)
        text = f"{self._operand(table)}[{', '.join(texts)}]"
        return f"to({text}, {item.dtype})" if item.dtype in (torch.float16, torch.bfloat16) else text

    def _operand(self, x: Tensor) -> str:
        """Gradients are summed over many blocks, so in at least 32 bits."""
        if x.dtype in (torch.float16, torch.bfloat16):
            name = self._operand(widened(x))
            return f"to({name}, {x.dtype})" if x.ndim == 4 else name
        if all(x is not each for each in self.operands):
            self.operands.append(x)
        return f"x{next(number for number, each in enumerate(self.operands) if each is x)}"


def _is_small(item: Element) -> bool:
    if SCORE in item.reads:
        return False
    is_direct = item.op is _INDEX and all(not isinstance(x, Element) or _is_along_one(x) for x in item.args[1:])
    return not {QUERY, KEY} <= item.reads or is_direct


def _is_along_one(index: Element) -> bool:
    return index.op is None or not {QUERY, KEY} & index.reads
