"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.rules.rule import LOWERINGS, Call, Rule, dims, last, notation, rewrite, rule

aten = torch.ops.aten

_PRODUCTS = {
    aten.mm.default: "m k, k n -> m n",
    aten.bmm.default: "b m k, b k n -> b m n",
    aten.mv.default: "m k, k -> m",
    aten.dot.default: "k, k -> ",
}
_WITH_BIAS = {
    aten.addmm.default: aten.mm.default,
    aten.baddbmm.default: aten.bmm.default,
    aten.addmv.default: aten.mv.default,
}


@rule(*_PRODUCTS)
def product(call: Call) -> Rule:
    return Rule(_PRODUCTS[call.op], linear_in=(0, 1))


@rule(*_WITH_BIAS)
def product_with_bias(call: Call) -> Rule:
    plain = _PRODUCTS[_WITH_BIAS[call.op]]
    result = plain.split("->")[1].split()
    bias = " ".join(last(result, call["self"]))
    return Rule(f"{bias}, {plain}", lowered=["k"])


def _bias_after_product(multiply: Any) -> Callable[..., Tensor]:
    def lowered(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        if not (a.is_floating_point() or a.is_complex()):  # The kernels cast their scalars to the operands' type.
            alpha, beta = int(alpha), int(beta)
        result = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
        return result if beta == 0 else result + (bias if beta == 1 else bias * beta)

    return lowered


LOWERINGS.update({op: _bias_after_product(plain) for op, plain in _WITH_BIAS.items()})


@rewrite(aten.addbmm.default)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _bias_after_product(lambda a, b: torch.bmm(a, b).sum(0))(bias, a, b, beta, alpha)


@rule(aten._trilinear.default)
def trilinear(call: Call) -> Rule:
    """The kernel of `bilinear` and of its gradients. Each operand lacks the dims that it is expanded along."""
    names = dims(len(call.shape) + len(call["expand1"]))

    def without(argument: str) -> list[str]:
        lacking = {dim % len(names) for dim in call[argument]}
        return [name for dim, name in enumerate(names) if dim not in lacking]

    text = notation(map(without, ("expand1", "expand2", "expand3")), [without("sumdim")])
    return Rule(text, linear_in=(0, 1, 2))
