"""The one form in which an op says what its dims mean, and the tables that hold rules and lowerings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch import Tensor

from autopar.layout import Shape
from autopar.rank.layouts import Reduction


class Local(Protocol):
    """The sizes of one shard of an op."""

    @property
    def shape(self) -> list[int]:
        """Of the first result."""

    def size(self, factor: str) -> int: ...

    def start(self, window: str) -> int:
        """Where a window starts in this shard of its factor."""

    def positions(self, factor: str) -> list[int] | None:
        """The global indices in this shard of a factor, as starts and stops in turn. None if it is not cut."""


@dataclass(frozen=True)
class Rule:
    """Facts about an op's dims, written as for einsum: `Rule("m k, k n -> m n", linear_in=(0, 1))`.

    The notation has one entry for each tensor argument in the op's schema (each element of a list), present or not,
    and one for each result. A dim is a factor, a product such as `(heads d)`, or `_` for one that must stay whole.
    `...` stands for any number of dims, which broadcast. A dim of size 1 has no factor.

    The promise: calling the op on a part of any factor gives that part of each result that has the factor, and one
    term of the `reduce` of each result that lacks it.

    whole      factors for which that does not hold
    lowered    factors for which it holds only of the op's lowering. A product, "kv group", lowers the op for a cut
               of that dim that is not a cut of one factor
    linear_in  entries in each of which the op is linear, the others held fixed
    additive   entries in which the op is linear together, as `add` is
    sizes      sizes that the shapes do not give away. A factor listed here counts even if its size is 1
    windows    factors that are a range of another: {"part": ("all", start)}
    contiguous whether the kernel needs contiguous operands
    resize     for an op that takes sizes as arguments: those arguments, by name, for one shard
    """

    notation: str
    whole: Sequence[str] = ()
    lowered: Sequence[str] = ()
    linear_in: Sequence[int] = ()
    additive: Sequence[int] = ()
    reduce: Reduction = "sum"
    sizes: Mapping[str, int] = field(default_factory=dict)
    windows: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    contiguous: bool = False
    resize: Callable[[Local], dict[str, Any]] | None = None


@dataclass(frozen=True)
class Call:
    """What a rule sees of one call: shapes, dtypes and arguments. `call["dim"]` is the argument of that name."""

    op: Any
    arguments: Mapping[str, Any]
    inputs: Sequence[Tensor | None]
    """One for each entry on the left of the notation; None where the call passes no tensor."""
    outputs: Sequence[Tensor | None]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def shape(self) -> Shape:
        """Of the first input."""
        return _shape(self.inputs[0])

    @property
    def result(self) -> Shape:
        """The shape of the first result."""
        return _shape(self.outputs[0])

    def dim(self, name: str = "dim") -> int:
        """A dim of the first input, counted from the front."""
        return self[name] % max(1, len(self.shape))


def _shape(tensor: Tensor | None) -> Shape:
    assert tensor is not None
    return tuple(tensor.shape)


def dims(count: int, special: Mapping[int, str] | None = None) -> list[str]:
    """`count` factor names: dims(3, {1: "_"}) is ["d0", "_", "d2"]."""
    return [(special or {}).get(dim, f"d{dim}") for dim in range(count)]


def last(names: Sequence[str], tensor: Tensor | None) -> list[str]:
    """Those of `names` that a tensor has when it broadcasts to them."""
    return [] if tensor is None else list(names[len(names) - tensor.ndim :])


def notation(inputs: Iterable[Iterable[str]], outputs: Iterable[Iterable[str]]) -> str:
    return " -> ".join(", ".join(" ".join(entry) for entry in side) for side in (inputs, outputs))


RULES: dict[Any, Callable[[Call], Rule | None]] = {}
LOWERINGS: dict[Any, Callable[..., Any]] = {}
REWRITES: dict[Any, Callable[..., Any]] = {}

_F = TypeVar("_F", bound=Callable[..., Any])


def _registrar(table: dict[Any, Any], ops: Iterable[Any]) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def rule(*ops: Any) -> Callable[[_F], _F]:
    """Register a function from a `Call` to its `Rule`, or to None for a call that it does not cover."""
    return _registrar(RULES, ops)


def lowering(*ops: Any) -> Callable[[_F], _F]:
    """Register the op's definition in simpler ops, used only when a `lowered` factor is cut."""
    return _registrar(LOWERINGS, ops)


def rewrite(*ops: Any) -> Callable[[_F], _F]:
    """Register what is always recorded in the op's place. It may call the op itself, or return NotImplemented."""
    return _registrar(REWRITES, ops)
