"""What follows backward: unscaling, clipping, and the optimizer's step on a rank's shards."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, optim

from .kinds import step_fused
from .scaling import Scaling

Updates = Mapping[str, tuple[Tensor, Tensor]]
"""By name: what a rank has of a parameter, and of its gradient."""


class RankUpdate:
    """The `optimizer` that a rank's code takes. The parameters of `inner` are stand-ins for the rank's tensors."""

    def __init__(self, inner: optim.Optimizer, scaling: Scaling, confirm: Callable[[], None] = lambda: None) -> None:
        """`confirm` may raise, before anything has changed."""
        self.inner, self.scaling, self.confirm = inner, scaling, confirm
        self.by_name: dict[str, Tensor] = {}
        self.empty: dict[str, tuple[Tensor, Tensor]] = {}
        """Updates for other stages' parameters. With them, every rank's state has the same keys and counts."""
        self.can_be_recorded = False
        """Whether the latest step was one that a CUDA graph can repeat with another rate."""
        self.has_stepped = False

    def step(self, updates: Updates, squared_norm: Tensor | None, overflow: Tensor | None = None) -> None:
        """`overflow` is for gradients that the caller has scaled."""
        self.confirm()
        # The fused kernels assume that a gradient is laid out as its parameter is.
        grads = [grad.contiguous() for _, grad in updates.values()]
        overflow = overflow if squared_norm is None else self.scaling.apply(grads, squared_norm)
        complete = self.empty | {name: (param, grad) for (name, (param, _)), grad in zip(updates.items(), grads)}
        stand_ins = [self.by_name[name] for name in complete]
        for stand_in, (param, grad) in zip(stand_ins, complete.values()):
            stand_in.data, stand_in.grad = param, grad
        try:
            # A rate in a tensor has only 32 bits.
            self.can_be_recorded = self._update(overflow) and all(grad.itemsize <= 4 for grad in grads)
            self.has_stepped = True
        finally:
            for stand_in in stand_ins:
                stand_in.grad = None

    def _update(self, overflow: Tensor | None) -> bool:
        return step_fused(self.inner, overflow)


def blank(like: Tensor, device: torch.device) -> Tensor:
    """Takes no memory, and shows if its values are used."""
    nothing = torch.nan if like.is_floating_point() else 0
    return torch.full((), nothing, dtype=like.dtype, device=device).expand(like.shape)
