"""Torch's symbolic numbers, made to work out each sum, product and comparison once.

Making one fake tensor with a symbol in its shape takes dozens of these, and torch goes through sympy for each.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import Identity

from autopar.torch_private import patched

_ARITHMETIC = (
    *("add", "sub", "mul", "mod", "int_floordiv", "sym_min", "sym_max", "wrap_int", "wrap_bool"),
    *("eq", "ne", "lt", "le", "gt", "ge", "sym_and", "sym_or", "sym_not"),
)
_DECISIONS = ("guard_bool", "guard_or_false", "guard_or_true", "expect_true")
_REARRANGING = ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")


class SharingEnv(ShapeEnv):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._shared: dict[tuple[Any, ...], SymNode] = {}

    def shared(self, node: SymNode) -> SymNode:
        """The one node for this expression. Floats stay apart, as sympy takes -0.0 for 0.0."""
        if isinstance(node, _SharedNode) or node.pytype is float:
            return node
        if (key := (node.expr, node.pytype, node.constant)) not in self._shared:
            self._shared[key] = _SharedNode(node)
        return self._shared[key]

    def _get_user_frame(self) -> FrameType:
        """Only torch's logs show it, and torch's own search begins with a second of imports."""
        return sys._getframe(1)


class _SharedNode(SymNode):
    def __init__(self, node: SymNode) -> None:
        vars(self).update(vars(node))
        self.answers: dict[Any, Any] = {}
        self._plain = node.maybe_as_int() if node.pytype is int else None

    def maybe_as_int(self) -> int | None:
        """Torch's C++ asks before each operation. The answer changes only when a symbol is replaced."""
        return super().maybe_as_int() if self.shape_env.replacements else self._plain  # type: ignore[union-attr]


def _computed_once(name: str) -> Callable[..., SymNode]:
    compute = getattr(SymNode, name)

    def method(node: Any, *others: Any) -> SymNode:
        if (answer := node.answers.get((name, others))) is None:
            answer = node.answers[name, others] = node.shape_env.shared(compute(node, *others))
        return answer

    return method


def _decided_once(name: str) -> Callable[..., bool]:
    """The first decision leaves a guard, which holds for the later ones too."""
    decide = getattr(SymNode, name)

    def method(node: Any, *where: Any) -> bool:
        if (answer := node.answers.get(name)) is None:
            answer = decide(node, *where)
            if node.has_hint() and not node.shape_env._suppress_guards_tls():
                node.answers[name] = answer
        return answer

    return method


@contextlib.contextmanager
def rounding_as_python() -> Iterator[None]:
    """Sympy takes floats for exact. It would make `n * 0.1 * 3` into `0.30000000000000004 * n`, with another `ceil`."""
    with contextlib.ExitStack() as patches:
        for name in _REARRANGING:
            patches.enter_context(patched(SymNode, name, _in_order(getattr(SymNode, name))))
        yield


def _in_order(compute: Callable[..., SymNode]) -> Callable[..., SymNode]:
    def method(left: SymNode, right: SymNode) -> SymNode:
        result: Any = compute(_in_brackets(left), _in_brackets(right))
        if result.pytype is float and not result.expr.free_symbols:  # Sympy has the int 0 for `n * 0.0`.
            return result.wrap_float(result.hint)
        return result

    return method


def _in_brackets(node: SymNode) -> SymNode:
    if node.pytype is float and (node.expr.is_Add or node.expr.is_Mul):
        return SymNode(Identity(node.expr), node.shape_env, float, node.hint)
    return node


for _name in _ARITHMETIC:
    setattr(_SharedNode, _name, _computed_once(_name))
for _name in _DECISIONS:
    setattr(_SharedNode, _name, _decided_once(_name))
