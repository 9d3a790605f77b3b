"""Makes TRL's losses fit a trace: its fused head in plain ops, and a backward from the model's own loss."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autopar.errors import PlanError
from autopar.trace.marks import TRACING

HEAD_MODULE, HEAD_NAMES = "trl.trainer.utils", ("_ChunkedLogProbFunction", "_use_triton")
HEAD_ARGUMENTS = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping"),
    *("logit_scale", "outputs", "support_ids", "score_ids", "vocab_size"),
)


def is_trl(trainer: Any, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def loss_module(trainer: Any) -> str:
    """The module that defines its `compute_loss`."""
    own = (vars(each).get("compute_loss") for each in (trainer, *type(trainer).__mro__))
    modules = (getattr(each, "__module__", "") for each in own if each)
    return next(module for module in modules if not module.startswith("autopar."))


def is_plain_sft(trainer: Any) -> bool:
    """Whether its loss is the sum of the tokens' log-probabilities, times a number."""
    return (
        loss_module(trainer) == "trl.trainer.sft_trainer"
        and trainer.args.loss_type == "nll"
        and not (trainer.aux_loss_enabled or trainer.compute_loss_func or trainer.label_smoother)
    )


class StandIns:
    """What takes the place of some of TRL's functions while a trainer runs. Each is made once, as plans guard them.

    A trace meets `plain_head` for TRL's fused head, which launches Triton kernels and loops over the length. Eager code
    still runs TRL's own. And DPO leaves checkpointing on for its reference pass, where it does nothing: turning it off
    and on again adds hooks to the model, and so a compile, at each step.
    """

    def __init__(self, trainer: Any) -> None:
        self._stand_ins: dict[tuple[Any, str], Any] = {}
        is_dpo = is_trl(trainer, "DPOTrainer")
        if not (is_dpo or is_trl(trainer, "SFTTrainer")):
            return
        module: Any = sys.modules[HEAD_MODULE]
        function, uses_triton = module._ChunkedLogProbFunction, module._use_triton

        def apply(*arguments: Any) -> Any:
            return plain_head(*arguments) if is_tracing() else function.apply(*arguments)

        self._stand_ins[module, "_ChunkedLogProbFunction"] = types.SimpleNamespace(apply=apply)
        self._stand_ins[module, "_use_triton"] = lambda device: not is_tracing() and uses_triton(device)
        if is_dpo and hasattr(dpo := sys.modules["trl.trainer.dpo_trainer"], "disable_gradient_checkpointing"):
            self._stand_ins[dpo, "disable_gradient_checkpointing"] = lambda *_: contextlib.nullcontext()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        actual = {(module, name): getattr(module, name) for module, name in self._stand_ins}
        try:
            for (module, name), each in self._stand_ins.items():
                setattr(module, name, each)
            yield
        finally:
            for (module, name), each in actual.items():
                setattr(module, name, each)


def is_tracing() -> bool:
    return TRACING.get() is not None


def plain_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocabulary: int | None,
) -> tuple[Tensor | None, ...]:
    """TRL's `ChunkedLogProbFunction`. The compiler cuts it into blocks, as it does any large head."""
    if support_ids is not None or score_ids is not None:
        raise PlanError("TRL's fused head cannot be traced with support_ids or score_ids", fix="leave them out")
    vocabulary = weight.shape[0] if vocabulary is None else vocabulary
    if vocabulary < weight.shape[0]:
        weight, bias = weight[:vocabulary], None if bias is None else bias[:vocabulary]
    logits = functional.linear(hidden, weight.to(hidden.dtype), bias).float()
    logits = logits if scale == 1 else logits * scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    logits = logits if temperature == 1 else logits / temperature
    log_probs, inside = logits.log_softmax(1), targets.clamp(0, vocabulary - 1)
    made = {"log_probs": -functional.nll_loss(log_probs, inside, reduction="none").where(inside == targets, 0)}
    if "entropy" in outputs:
        made["entropy"] = -(log_probs.exp() * log_probs).sum(1)
    if "log_sum_sq_probs" in outputs:
        made["log_sum_sq_probs"] = (2 * log_probs.detach()).logsumexp(1)
    if "mean_logits" in outputs:
        made["mean_logits"] = logits.detach().mean(1)
    if "is_top1" in outputs:
        made["is_top1"] = logits.detach().argmax(1) == targets
    return tuple(map(made.get, ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "scores")))


class ThroughItsLoss:
    """Stands for the model in `SFTTrainer.compute_loss`, so that backward starts from the loss, as a pipeline needs."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, **inputs: Any) -> Any:
        if not (inputs.get("fused_lm_head") and torch.is_grad_enabled()):
            return self._model(**inputs)
        outputs = self._model(**inputs, num_items_in_batch=1)
        outputs.log_probs = _Terms.apply(outputs.loss, outputs.log_probs.detach())
        return outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _Terms(torch.autograd.Function):
    """The terms of which `loss` is the negative sum. Their gradient must be the same for all."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, terms: Tensor) -> Tensor:
        return terms.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        least, most = gradient.aminmax() if gradient.numel() else gradient.new_zeros(2)
        if least < most:
            raise PlanError("this version of SFTTrainer weighs its tokens differently", fix="TRL 1.21")
        return -most, None
