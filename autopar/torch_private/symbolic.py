"""The private names of torch's symbolic shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from sympy.printing.str import StrPrinter
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Identity, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

from autopar.torch_private.numbers import SharingEnv, rounding_as_python

floor_div = FloorDiv


class Symbols:
    """What fake tensors know of the symbols in their shapes."""

    def __init__(self, shares: bool = True) -> None:
        """Torch's own tracer cannot follow numbers that are shared, as it knows each by its object."""
        kind = SharingEnv if shares else ShapeEnv
        self._env = kind(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)

    def new(self, name: str, example: int | float) -> sympy.Symbol:
        from torch._dynamo.source import ConstantSource  # It takes a second, which a launcher need not spend.

        if isinstance(example, float):
            return self._env.create_unspecified_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        return self._env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)

    def fake_mode(self) -> FakeTensorMode:
        mode = FakeTensorMode(shape_env=self._env, static_shapes=True)
        mode.cache_enabled = False  # `FakeResults` has the repeats, and an entry here costs as much as the op.
        return mode

    @contextlib.contextmanager
    def dispatching(self) -> Iterator[None]:
        """Many of torch's C++ kernels would fix a size in silence. Those in Python do not."""
        rounding = rounding_as_python() if isinstance(self._env, SharingEnv) else contextlib.nullcontext()
        with enable_python_dispatcher(), rounding:
            yield

    def number(self, expr: sympy.Expr, example: int | float) -> Any:
        if isinstance(example, float):
            return self._env.create_symfloatnode(expr, hint=example)
        number = self._env.create_symintnode(expr, hint=example)
        if isinstance(number, int) or not isinstance(self._env, SharingEnv):
            return number
        return torch.SymInt(self._env.shared(number.node))

    def replaced(self, expr: sympy.Expr) -> sympy.Expr:
        """Without the symbols that the trace has found to equal others, or a constant."""
        return self._env.replace(expr)

    def guards(self) -> list[Any]:
        checks = (check.expr for each in self._env.deferred_runtime_asserts.values() for check in each)
        equal = (sympy.Eq(symbol, value, evaluate=False) for symbol, value in self._env.replacements.items())
        return [*equal, *(guard.expr for guard in self._env.guards), *checks]


def expression_of(number: torch.SymInt | torch.SymFloat) -> sympy.Expr:
    return number.node.expr


def without_remainders(expr: sympy.Expr) -> sympy.Expr:
    """With quotients in their place, which shows that a padded length such as `n + -n % 4` is a multiple of 4."""
    return expr.replace(
        lambda part: isinstance(part, Mod | PythonMod) and all(each.is_integer for each in part.args),
        lambda part: part.args[0] - part.args[1] * FloorDiv(*part.args),
    )


def rounds_twice(expr: sympy.Basic) -> bool:
    """Whether it has operations on floats whose order matters, which torch's own tracer would not keep."""
    return expr.has(Identity)


class _Printer(PythonPrinter):
    def __init__(self, names: Mapping[sympy.Symbol, str]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, expr: sympy.Symbol) -> str:
        return self._names[expr]

    def _print_Identity(self, expr: sympy.Expr) -> str:
        return f"({self._print(expr.args[0])})"

    def _print_Add(self, expr: sympy.Expr, order: Any = None) -> str:
        """Sympy's own text has `a - b` where torch's has `a + (-1)*b`."""
        return StrPrinter._print_Add(self, expr) if expr.is_integer else super()._print_Add(expr)

    def _print_Mul(self, expr: sympy.Expr) -> str:
        return StrPrinter._print_Mul(self, expr) if expr.is_integer else super()._print_Mul(expr)


def python_text(expr: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> str:
    return _Printer(names).doprint(expr)
