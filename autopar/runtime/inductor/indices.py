"""Look-ups and losses in a form that Inductor can fuse, and that still refuses a bad token or label.

Left alone, Inductor would count a negative index from the end, and abort the process for a large one on CPU threads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.rank import kernels
from autopar.runtime.inductor.opaque import opaque

aten = torch.ops.aten

_REFUSALS: dict[str, Callable[[Tensor, int], Any]] = {
    "embedding": lambda bad, count: F.embedding(bad, torch.empty(count, 1)),
    "gather": lambda bad, count: torch.empty(count).gather(0, bad),
    "nll": lambda bad, count: F.nll_loss(torch.empty(1, count), bad, ignore_index=0),
}
"""The smallest call of each op that raises torch's own error."""


@opaque("in_range", lambda index, *_: index.new_empty(index.shape))
def _in_range(index: Tensor, count: int, op: str, ignored: int | None) -> Tensor:
    is_bad = (index < 0) | (index >= count)
    bad = index[is_bad if ignored is None else is_bad & (index != ignored)]
    if len(bad):
        _REFUSALS[op](bad[:1], count)
    return index.clone(memory_format=torch.contiguous_format)


def _checked(index: Tensor, count: int, op: str, ignored: int | None = None) -> Tensor:
    """On an accelerator, Inductor's kernel asserts that an index is not too large, as torch's own does."""
    index = index.long()
    if index.is_cpu:
        return torch.ops.autopar_inductor.in_range(index, count, op, ignored)
    return beyond_if_negative(index, count, ignored)


def beyond_if_negative(index: Tensor, count: int, ignored: int | None) -> Tensor:
    is_negative = index < 0 if ignored is None else (index < 0) & (index != ignored)
    return index.masked_fill(is_negative, count + (ignored == count))


def _embedding(weight: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return aten.embedding(weight, _checked(ids, weight.shape[0], "embedding"))


def _gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    return aten.gather(x, dim, _checked(index, x.shape[dim] if x.ndim else 1, "gather"))


def _lookup(weight: Tensor, ids: Tensor, held: Tensor, count: int) -> Tensor:
    return kernels.lookup(weight, _checked(ids, count, "embedding"), held, count)


def _pick(x: Tensor, dim: int, index: Tensor, held: Tensor, count: int) -> Tensor:
    return kernels.pick(x, dim, _checked(index, count, "embedding"), held, count)


def _nll(op: Any) -> Callable[..., Any]:
    def loss(scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
        labels = _checked(target, scores.shape[min(1, scores.ndim - 1)], "nll", ignored)
        return op(scores, labels, weight, reduction, ignored)

    return loss


CHECKED: dict[Any, Callable[..., Any]] = {
    aten.embedding.default: _embedding,
    aten.gather.default: _gather,
    torch.ops.autopar.lookup.default: _lookup,
    torch.ops.autopar.pick.default: _pick,
    aten.nll_loss_forward.default: _nll(aten.nll_loss_forward.default),
    aten.nll_loss2d_forward.default: _nll(aten.nll_loss2d_forward.default),
}
