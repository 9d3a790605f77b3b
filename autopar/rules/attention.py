"""Attention, with as many or fewer key-value heads than query heads."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autopar.ir.kernels import own
from autopar.rank.kernels.attending import repeat_heads
from autopar.rules.rule import Call, Local, Rule, lowering, rule

HEADS, QUERIES, KEYS = "kv", "s", "t"
_QUERIES, _KEYS, _ROWS = "b (kv group) s _", "b kv t _", "b (kv group) s"


def _is_grouped(q: Tensor, k: Tensor) -> bool:
    return 1 < k.shape[1] < q.shape[1]


def _rule(call: Call, inputs: list[str], outputs: list[str]) -> Rule:
    """The mask's operands broadcast to the scores, but for tables. A band needs to know which queries a shard has."""
    operands = ["b (kv group) s _" if x.ndim == 4 else "_ " * x.ndim for x in call["operands"]]
    outputs = outputs or [operands[number] for number in call["trained"]]
    has_band = call["lowest"] is not None or call["highest"] is not None

    def resize(local: Local) -> dict[str, Any]:
        return {"queries": positions} if (positions := local.positions(QUERIES)) else {}

    return Rule(
        f"{', '.join(inputs + operands)} -> {', '.join(outputs)}",
        whole=[KEYS],
        lowered=["kv group"] if _is_grouped(call["q"], call["k"]) else [],
        resize=resize if has_band else None,
    )


@rule(own.attention.default)
def attention(call: Call) -> Rule:
    return _rule(call, [_QUERIES, _KEYS, _KEYS], [_QUERIES, _ROWS])


@rule(own.attention_backward.default)
def attention_backward(call: Call) -> Rule:
    return _rule(call, [_QUERIES, _QUERIES, _KEYS, _KEYS, _QUERIES, _ROWS], [_QUERIES, _KEYS, _KEYS])


@rule(own.attention_operand_gradients.default)
def attention_operand_gradients(call: Call) -> Rule:
    return _rule(call, [_QUERIES, _QUERIES, _KEYS, _KEYS, _QUERIES, _ROWS], [])


@lowering(own.attention.default)
def ungrouped_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **mask: Any) -> Any:
    """For a cut through a group of heads."""
    return own.attention(q, repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1]), *rest, **mask)


@lowering(own.attention_backward.default)
def ungrouped_attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **mask: Any) -> Any:
    repeated = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    grad_q, *shared = own.attention_backward(grad, q, *repeated, *rest, **mask)
    return grad_q, *(each.unflatten(1, (k.shape[1], -1)).sum(2) for each in shared)


@lowering(own.attention_operand_gradients.default)
def ungrouped_operand_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **mask: Any) -> Any:
    repeated = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    return own.attention_operand_gradients(grad, q, *repeated, *rest, **mask)
