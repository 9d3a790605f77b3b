"""What happens to the gradients between backward and the update: undoing the loss scale, and clipping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private

FIRST_SCALE = 2.0**16
STEPS_TO_GROW = 2000
RETRY_DIVISOR = 16


class Scaling:
    """Every rank sees the same norm, so all of them skip the same steps and keep the same scale.

    With fp16 the scale follows the norms on their device, so that the host waits only when it is asked for it.
    """

    def __init__(self, clip_norm: float | None, loss_scale: float | None, good_steps: int = 0) -> None:
        self.clip_norm, self.is_scaled = clip_norm, loss_scale is not None
        self.grad_norm: Tensor | None = None
        with torch.inference_mode(False):
            self._scale = torch.tensor(loss_scale or 1.0, dtype=torch.float32, device="cpu")
            self._good_steps = torch.tensor(good_steps, device="cpu")

    @property
    def loss_scale(self) -> float | None:
        """With fp16: what the loss is multiplied by, so that small gradients do not vanish."""
        return self._scale.item() if self.is_scaled else None

    @property
    def needs_norm(self) -> bool:
        return self.clip_norm is not None or self.is_scaled

    def scale_on(self, device: torch.device) -> Tensor:
        """From then on it changes in place."""
        self._scale, self._good_steps = self._scale.to(device), self._good_steps.to(device)
        return self._scale

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self.loss_scale, "good_steps": int(self._good_steps)} if self.is_scaled else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A checkpoint may come from a run in another precision."""
        if self.is_scaled:
            self._scale.fill_(state.get("loss_scale", FIRST_SCALE))
            self._good_steps.fill_(state.get("good_steps", 0))

    def apply(self, gradients: Sequence[Tensor], squared_norm: Tensor, is_undone: bool = False) -> Tensor | None:
        """Scale one rank's gradients in place. With fp16, returns whether they overflowed, which rules a step out.

        If `is_undone`, they have been divided by the loss scale already.
        """
        norm, divides = squared_norm.sqrt(), self.is_scaled and not is_undone
        self.grad_norm = norm = norm / self.scale_on(norm.device) if divides else norm
        factor = norm.new_ones(()) if self.clip_norm is None else (self.clip_norm / (norm + 1e-6)).clamp(max=1.0)
        factor = factor / self._scale if divides else factor
        if gradients and not _is_known_to_be_one(factor):
            torch_private.multiply_all(gradients, factor)
        return ~norm.isfinite() if self.is_scaled else None

    def after_step(self) -> None:
        if not self.is_scaled or self.grad_norm is None:
            return
        scale, is_finite = self.scale_on(self.grad_norm.device), self.grad_norm.isfinite()
        grows = self._good_steps.add_(1).mul_(is_finite) % STEPS_TO_GROW == 0
        scale.copy_(torch.where(is_finite, scale + scale * grows, scale / 2)).clamp_(2.0**-24, 2.0**32)


def _is_known_to_be_one(factor: Tensor) -> bool:
    """On the CPU, reading it costs nothing and may save a pass over all gradients."""
    return factor.is_cpu and bool(factor == 1)
