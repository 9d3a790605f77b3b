"""Sizes that change between calls. A `Size` stands wherever an int does: in shapes, owners and an op's arguments.

Arithmetic gives another `Size`. What else a pass does with one decides for which calls its result holds:

    a == b, a in b    compares the expressions, so False means "not always", and nothing is assumed
    a < b, bool(a)    answers for the example, and notes a guard that later calls must meet
    example(a)        the example's value, with no guard: for decisions that change cost alone
    int(a), range(a)  raises `TooSpecific`, and that dim is then compiled for each of its sizes

One symbol may stand for the rows of unequal independent microbatches. It changes within a call, and is no part of the
call's values: a guard must hold for both lengths, and `at` and `example` answer for the longer.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import sympy
import torch

from autopar.rank.owners import forget_counts
from autopar.torch_private.symbolic import Symbols, floor_div, python_text, without_remainders

Values = tuple[int, ...]
"""One call's value for each symbol."""

_PART_NAME = "part_rows"


class TooSpecific(Exception):
    """Some code needs the value of these symbols, given by their numbers. None given: it may be any of them."""

    def __init__(self, why: str, symbols: Iterable[int] = ()) -> None:
        super().__init__(why)
        self.symbols = frozenset(symbols)


class Size:
    """Each expression has one object in its `Sizes`, so identity is equality."""

    def __init__(self, expr: sympy.Basic, sizes: Sizes) -> None:
        self.expr, self.sizes = expr, sizes

    @functools.cached_property
    def at(self) -> Callable[[Sequence[int]], Any]:
        """Its value in a call."""
        return self.sizes.compiled(self.expr)

    @functools.cached_property
    def example(self) -> Any:
        return self.at(self.sizes.examples)

    @functools.cached_property
    def symbols(self) -> frozenset[int]:
        return frozenset(map(self.sizes.symbols.index, self.expr.free_symbols - {self.sizes.part}))

    @functools.cached_property
    def differs_by_part(self) -> bool:
        return self.sizes.part in self.expr.free_symbols

    @functools.cached_property
    def _text(self) -> str:
        text = self.sizes.in_words(self.expr)
        return text if self.expr.is_Symbol else f"({text})"

    def __repr__(self) -> str:
        return self._text

    def __add__(self, other: Any) -> Any:
        return self.sizes.apply(operator.add, self, other)

    def __sub__(self, other: Any) -> Any:
        return self.sizes.apply(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return self.sizes.apply(operator.sub, other, self)

    def __mul__(self, other: Any) -> Any:
        return self.sizes.apply(operator.mul, self, other)

    def __floordiv__(self, other: Any) -> Any:
        return self.sizes.apply(_quotient, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.sizes.apply(_quotient, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return 0 - self

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Any) -> bool:
        return self.sizes.decide(sympy.Lt, self - other)

    def __le__(self, other: Any) -> bool:
        return self.sizes.decide(sympy.Le, self - other)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self.sizes.decide(sympy.Ne, self)

    def __index__(self, *_: Any) -> NoReturn:
        raise TooSpecific(f"a pass needs the value of {self}", self.symbols)

    __int__ = __float__ = __truediv__ = __rtruediv__ = __pow__ = __index__


class SizeGuards:
    def __init__(self) -> None:
        self.found: dict[Any, Callable[[Values], bool]] = {}
        """By what each says."""
        self._met: tuple[Values, int] = (), 0
        """The latest values that broke none, and how many there were. A call asks for its trace, then for its plan."""

    def broken_by(self, values: Values) -> Any | None:
        """They are tried in order, as an earlier one may keep a later one from dividing by 0."""
        known = self._met[1] if values == self._met[0] else 0
        for says, holds in itertools.islice(self.found.items(), known, None):
            if not holds(values):
                return says
        self._met = values, len(self.found)
        return None


class Sizes:
    """One trace's symbols, and all that has been assumed of them."""

    def __init__(self, symbols: Symbols | None = None) -> None:
        self.torch = symbols or Symbols()
        self.symbols: list[sympy.Symbol] = []
        self.names: list[str] = []
        self.examples: Values = ()
        self.part: sympy.Symbol | None = None
        """The rows of an independent microbatch, if those are unequal."""
        self.part_lengths: tuple[int, ...] = ()
        """Its two values, the larger first."""
        self.guards = SizeGuards()
        """Those of the trace and the passes, which are the same on all ranks."""
        self.rank_guards = SizeGuards()
        """Those that the code of this process's ranks adds, such as that a shard is not empty."""
        self.answers: dict[Any, Any] = {}
        """To the questions that are asked of the example, and again of each call's sizes."""
        self._noting = self.guards
        self._sizes: dict[sympy.Basic, Any] = {}
        self._results: dict[tuple[Any, ...], Any] = {}

    def symbol(self, name: str, example: Any) -> Size:
        """Torch treats the sizes 0 and 1 apart, so a symbol stands for larger ones; or for a float that was read."""
        self.symbols.append(symbol := self.torch.new(name, example))
        self.names.append(name)
        self.examples += (example,)
        if isinstance(example, int):
            self.assume(sympy.Ge(symbol, 2, evaluate=False))
        return self.of(symbol)

    def part_symbol(self, longer: int) -> Size:
        """For parts of so many rows, and of one fewer."""
        self.part, self.part_lengths = self.torch.new(_PART_NAME, longer), (longer, longer - 1)
        self.assume(sympy.Ge(self.part, 2, evaluate=False))
        return self.of(self.part)

    def in_part(self, size: Size, rows: int) -> Any:
        """What it is in a part of so many rows."""
        return self.of(self._with_rows(size.expr, rows)) if size.differs_by_part else size

    def _with_rows(self, expr: sympy.Basic, rows: int) -> sympy.Basic:
        if (expr, rows) not in self._results:
            if expr.free_symbols == {self.part}:  # Python computes it, so that floats are rounded as in the step.
                self._results[expr, rows] = sympy.sympify(self.compiled(expr, rows)(()))
            else:
                self._results[expr, rows] = expr.xreplace({self.part: sympy.Integer(rows)})
        return self._results[expr, rows]

    def of(self, expr: sympy.Basic) -> Any:
        """A `Size`, or a plain number if no symbol is left."""
        if expr not in self._sizes:
            plain = sympy.expand(without_remainders(expr).replace(floor_div, _quotient)) if expr.is_integer else expr
            if not plain.free_symbols:
                self._sizes[plain] = int(plain) if plain.is_integer else float(plain)
            self._sizes[expr] = self._sizes.setdefault(plain, Size(plain, self))
        return self._sizes[expr]

    def apply(self, op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if not (isinstance(left, int | Size) and isinstance(right, int | Size)):
            raise TooSpecific(f"a pass computes with {left} and {right}")
        if (op, left, right) not in self._results:
            first, second = (each.expr if isinstance(each, Size) else sympy.Integer(each) for each in (left, right))
            self._results[op, left, right] = self.of(op(first, second))
        return self._results[op, left, right]

    def decide(self, relation: Any, size: Size | int) -> bool:
        """How the example's `size` compares with 0. That becomes a guard."""
        if not isinstance(size, Size):
            return bool(relation(size, 0))
        if (relation, size) not in self._results:
            answer, says = bool(relation(size.example, 0)), relation(size.expr, 0)
            self._results[relation, size] = answer, says if answer else sympy.Not(says)
        answer, says = self._results[relation, size]
        self.assume(says)
        return answer

    def assume(self, says: Any, holds: Callable[[Values], bool] | None = None) -> None:
        """`says` is a sympy relation, or words for what `holds` checks."""
        if isinstance(says, sympy.Basic) and self.part in says.free_symbols:
            for rows in self.part_lengths:
                if (in_part := self._with_rows(says, rows)) is sympy.false:
                    self.assume(f"{self.in_words(says)} for a part of {rows} rows", lambda values: False)
                else:
                    self.assume(in_part)
        elif says is not sympy.true and says not in self._noting.found:
            self._noting.found[says] = holds or self.compiled(says)

    def broken_by_parts(self) -> str | None:
        """A guard that the example does not meet, which only its shorter parts can cause."""
        broken = self.guards.broken_by(self.examples)
        return None if broken is None else self.in_words(broken)

    def adopt_torchs_guards(self) -> None:
        for says in self.torch.guards():
            self.assume(says)

    def fixed(self) -> list[int]:
        """The numbers of the symbols whose values the trace has needed."""
        return [at for at, symbol in enumerate(self.symbols) if not self.torch.replaced(symbol).free_symbols]

    def in_words(self, says: Any) -> str:
        names: dict[Any, str] = dict(zip(self.symbols, self.names)) | {self.part: _PART_NAME}
        return says if isinstance(says, str) else python_text(says, names)

    @contextlib.contextmanager
    def for_a_rank(self) -> Iterator[None]:
        self._noting = self.rank_guards
        try:
            yield
        finally:
            forget_counts()  # A later pass must ask again, so that all ranks note what it assumes.
            self._noting = self.guards

    def compiled(self, expr: sympy.Basic, rows: int = 0) -> Callable[[Sequence[int]], Any]:
        """The source has only sympy's own text and our own names. `rows` are a part's, by default the longer one's."""
        places = {symbol: f"values[{at}]" for at, symbol in enumerate(self.symbols)}
        if self.part is not None:
            places[self.part] = f"({rows or self.part_lengths[0]})"
        return eval(f"lambda values: {python_text(expr, places)}", {"math": math, "torch": torch})


def _quotient(left: sympy.Expr, right: sympy.Expr) -> sympy.Expr:
    """Exact where `right` divides `left` for all values, so that (6 * n * m + 6 * n) // (m + 1) is 6 * n."""
    exact = sympy.cancel(left / right) if right.is_Add else sympy.expand(left / right)
    return exact if sympy.expand(exact).is_integer else floor_div(left, right)


def example(size: Any) -> Any:
    return size.example if isinstance(size, Size) else size


def examples(shape: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(example, shape))


def label(size: Any) -> str:
    """A word for a size, which no other size has. It is the same on all ranks, whichever sizes each has made."""
    return f"n{repr(size).encode().hex()}" if isinstance(size, Size) else str(size)
