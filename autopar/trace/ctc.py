"""`ctc_loss` as an op that reads the lengths when the step runs. Torch's own reads them while it is traced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar.errors import TraceError
from autopar.ir.kernels import own
from autopar.rules.precision import widened


class _Ctc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        losses, slopes = own.ctc(*args)
        ctx.save_for_backward(slopes)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.saved_tensors[0] * grad.unsqueeze(1), *[None] * 5


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise TraceError(f'ctc_loss has no reduction "{reduction}"', fix='"none", "mean" or "sum"')
    scores = widened(log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1))
    lengths = [torch.as_tensor(each, device=scores.device).flatten() for each in (input_lengths, target_lengths)]
    if any(len(each) != scores.shape[1] for each in lengths):
        raise TraceError(f"ctc_loss needs {scores.shape[1]} lengths of each kind", fix="give one for each sample")
    losses = _Ctc.apply(scores, targets, *lengths, blank, zero_infinity)
    if reduction == "none":
        return losses.view(log_probs.shape[1:-1])
    return losses.sum() if reduction == "sum" else (losses / lengths[1].clamp(min=1)).mean()
