"""What happens to the gradients between backward and the update: undoing the loss scale, and clipping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autopar import torch_private

FIRST_SCALE = 2.0**16
STEPS_TO_GROW = 2000
RETRY_DIVISOR = 16


@dataclass
class Scaling:
    """Every rank sees the same norm, so all of them skip the same steps and keep the same scale."""

    clip_norm: float | None
    loss_scale: float | None
    """With fp16: what the loss is multiplied by, so that small gradients do not vanish."""
    good_steps: int = 0
    grad_norm: Tensor | None = None

    @property
    def needs_norm(self) -> bool:
        return self.clip_norm is not None or self.loss_scale is not None

    def state_dict(self) -> dict[str, Any]:
        return {} if self.loss_scale is None else {"loss_scale": self.loss_scale, "good_steps": self.good_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A checkpoint may come from a run in another precision."""
        if self.loss_scale is not None:
            self.loss_scale, self.good_steps = state.get("loss_scale", FIRST_SCALE), state.get("good_steps", 0)

    def apply(self, gradients: Sequence[Tensor], squared_norm: Tensor) -> bool:
        """Scale one rank's gradients in place. Returns whether to step, which an overflow rules out."""
        scale = self.loss_scale or 1.0
        self.grad_norm = norm = squared_norm.sqrt() / scale
        if self.loss_scale is not None and not norm.isfinite():
            return False
        factor = norm.new_ones(()) if self.clip_norm is None else (self.clip_norm / (norm + 1e-6)).clamp(max=1.0)
        # On the CPU, reading the factor costs nothing and may save a pass over all gradients.
        if gradients and not (norm.is_cpu and factor == scale == 1):
            torch_private.multiply_all(gradients, factor / scale)
        return True

    def after_step(self) -> None:
        if self.loss_scale is None or self.grad_norm is None:
            return
        self.good_steps = self.good_steps + 1 if self.grad_norm.isfinite() else 0
        if not self.good_steps:
            self.loss_scale = max(self.loss_scale / 2, 2.0**-24)
        elif self.good_steps % STEPS_TO_GROW == 0:
            self.loss_scale = min(self.loss_scale * 2, 2.0**32)
